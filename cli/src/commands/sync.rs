//! `testbed sync`: a job with no command, which leaves a box warm.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::json;

use super::run::Common;
use crate::context::{Checkout, Context};
use crate::job::{self, plan::Plan};
use crate::ui::{self, text};

#[derive(clap::Args)]
pub struct Args {
    /// List the files whose content is not in your commit, and send nothing
    #[arg(long)]
    dry_run: bool,

    /// With --dry-run: list every file that a job would see
    #[arg(long, requires = "dry_run")]
    all: bool,

    /// With --dry-run: print every file as JSON, with its size and whether it is committed
    #[arg(long, requires = "dry_run")]
    json: bool,

    #[command(flatten)]
    common: Common,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let checkout = args.common.begin()?;
    if args.dry_run {
        return list(context, &checkout, &args);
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

/// No box is asked, so this cannot know which of the files one has already.
fn list(context: &Context, checkout: &Checkout, args: &Args) -> Result<u8> {
    let snapshot = checkout.scan(context.home()?)?;
    let uncommitted = snapshot.uncommitted()?;
    let differs: HashSet<_> = uncommitted.iter().map(|file| file.path.as_bytes()).collect();
    let files = snapshot.entries().map(|file| (file, !differs.contains(file.path.as_bytes())));
    if args.json {
        let files = files.map(|(file, committed)| {
            json!({"path": file.path.to_string(), "bytes": file.size, "committed": committed})
        });
        let files: Vec<_> = files.collect();
        ui::print_json(&json!({"tree": snapshot.id().to_string(), "files": files}))?;
        return Ok(0);
    }
    for (file, _) in files.filter(|(_, committed)| args.all || !committed) {
        ui::print(text::printable(&file.path.to_string()));
    }
    ui::note(format!(
        "a job would see {} ({}), {} of them not committed ({})",
        text::count(snapshot.files() as usize, "file"),
        text::bytes(snapshot.bytes()),
        uncommitted.len(),
        text::bytes(uncommitted.iter().map(|file| file.size).sum()),
    ));
    if !args.all {
        ui::hint("a box that lacks your commit is sent that too; --all lists every file");
    }
    Ok(0)
}
