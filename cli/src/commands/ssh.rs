//! `testbed ssh`: a box has no open port but the agent's, so the shell comes through SSM.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, bail, ensure};
use testbed_protocol::Problem;

use crate::context::Context;
use crate::fleet::Target;

#[derive(clap::Args)]
pub struct Args {
    /// A box's id, or a prefix that only one box has
    #[arg(value_name = "BOX")]
    name: String,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let fleet = context.fleet().await?;
    ensure!(
        fleet.target != Target::Local,
        Problem::new(
            "a local box is this machine",
            "for a shell in a job, use `testbed run -t -- bash`"
        )
    );
    let found = fleet.find_box(&args.name).await?;
    let error = Command::new("aws")
        .args(["ssm", "start-session", "--target", found.box_id.as_str()])
        .args(["--region", &fleet.client.region().await?])
        .exec();
    bail!(Problem::new(
        format!("cannot run `aws`: {error}"),
        "install the AWS CLI and its Session Manager plugin",
    ))
}
