//! `testbed local`.

use anyhow::Result;

use crate::context::Context;
use crate::{local, ui};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start the fleet, or give the running one new flags; `--local` alone starts it too
    Up(local::UpArgs),
    /// Cancel every job and stop the fleet; its caches stay
    Down,
    #[command(hide = true)]
    Serve,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let home = context.home()?;
    match args.action {
        Action::Up(args) => {
            local::up(home, args).await?;
            ui::note("the local fleet is up: use it with --local or TESTBED_LOCAL=1");
        }
        Action::Down => {
            local::down(home).await?;
            ui::note("the local fleet is down");
        }
        Action::Serve => local::serve(home).await?,
    }
    Ok(0)
}
