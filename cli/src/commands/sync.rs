//! `testbed sync`: a job with no command, which leaves a box warm.

use anyhow::Result;
use serde_json::json;

use super::run::Common;
use crate::context::{Checkout, Context};
use crate::job::{self, plan::Plan};
use crate::ui::{self, text};

#[derive(clap::Args)]
pub struct Args {
    /// List the files that a box would get, and send nothing
    #[arg(long)]
    dry_run: bool,

    /// With --dry-run: print JSON
    #[arg(long, requires = "dry_run")]
    json: bool,

    #[command(flatten)]
    common: Common,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let checkout = args.common.begin()?;
    if args.dry_run {
        return list(context, &checkout, args.json);
    }
    let mut plan = Plan::new(context, &checkout)?;
    plan.command = "testbed sync".into();
    args.common.apply(&mut plan)?;
    let status = job::start(context.home()?, checkout, plan).await?;
    if status == 0 {
        ui::note("the box has the worktree, and is ready to run it");
    }
    Ok(status)
}

fn list(context: &Context, checkout: &Checkout, json: bool) -> Result<u8> {
    let snapshot = checkout.scan(context.home()?)?;
    if json {
        let files = snapshot.entries();
        let files = files.map(|file| json!({"path": file.path.to_string(), "bytes": file.size}));
        let files: Vec<_> = files.collect();
        ui::print_json(&json!({"tree": snapshot.id().to_string(), "files": files}))?;
        return Ok(0);
    }
    for file in snapshot.entries() {
        ui::print(text::printable(&file.path.to_string()));
    }
    ui::note(format!(
        "{} of {}, {} not committed; a box is sent only what it lacks",
        text::count(snapshot.files() as usize, "file"),
        text::bytes(snapshot.bytes()),
        snapshot.uncommitted()?.len(),
    ));
    Ok(0)
}
