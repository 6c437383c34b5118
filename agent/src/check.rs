//! `testbed-agent check`: every health check once, for the image's test phase and for operators.

use anyhow::{Result, ensure};
use testbed_protocol::api::Infisical;

use crate::agent::{health, sandbox_settings};
use crate::sandbox::Sandboxes;
use crate::secrets::Secrets;
use crate::settings::Settings;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,

    /// Also log in to the Infisical at this URL
    #[arg(long, env = "TESTBED_INFISICAL_URL", requires = "infisical_identity")]
    infisical_url: Option<String>,

    /// The id of the identity to log in as
    #[arg(long, env = "TESTBED_INFISICAL_IDENTITY", requires = "infisical_url")]
    infisical_identity: Option<String>,
}

pub async fn check(Args { settings, infisical_url, infisical_identity }: Args) -> Result<()> {
    std::fs::create_dir_all(&settings.state)?;
    // A name and a folder of its own, so that it cannot disturb an agent at work.
    let (id, scratch) = ("check".parse()?, tempfile::tempdir_in(&settings.data)?);
    let sandboxes = Sandboxes::open(sandbox_settings(&id, scratch.path(), None)).await?;
    let infisical = infisical_url.zip(infisical_identity);
    let secrets = Secrets::new(infisical.map(|(url, identity_id)| Infisical { url, identity_id }));
    let results = health(&settings, &id, &sandboxes, Vec::new()).check(&secrets).await;
    for (name, result) in &results {
        match result {
            Ok(()) => println!("ok      {name}"),
            Err(error) => println!("FAILED  {name}: {error:#}"),
        }
    }
    ensure!(results.iter().all(|(_, result)| result.is_ok()), "this box is not fit for jobs");
    Ok(())
}
