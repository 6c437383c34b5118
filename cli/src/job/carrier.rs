//! `--detach`: a background copy of the CLI carries the frozen snapshot through the queue and the
//! sync, and leaves once the job has started. It gets the plan through a pipe, never a file.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures::future::try_join_all;
use testbed_protocol::Problem;
use testbed_protocol::api::{JobView, Poll};
use testbed_snapshot::Snapshot;

use super::Run;
use super::plan::Plan;
use super::tree::{Scanned, spawn_scan};
use crate::context::Context;
use crate::fleet::Fleet;
use crate::{background, interrupt, ui};

/// Under the state folder: the snapshots that are being carried.
pub const FOLDER: &str = "carried";
const KEEP_PLACE: Duration = Duration::from_secs(5);

fn folder(home: &Path, plan: &Plan) -> PathBuf {
    home.join(FOLDER).join(plan.record.id.as_str())
}

/// Starts a carrier for a run whose slots are claimed, and prints its id.
pub(super) async fn hand_over(run: &Run) -> Result<u8> {
    let folder = folder(&run.home, &run.plan);
    let Some(scanned) = interrupt::unless_signalled(scan_and_keep_place(run)).await else {
        run.withdraw_all(None).await;
        return Ok(interrupt::exit_code(interrupt::signalled().await));
    };
    let handed = scanned.and_then(|scanned| {
        fs::create_dir_all(&folder)?;
        scanned.snapshot.save(&folder)?;
        run.plan.record.save(&run.home)?;
        spawn(run).context("cannot start the background process")
    });
    if let Err(error) = handed {
        fs::remove_dir_all(&folder).ok();
        run.withdraw_all(Some(Problem::of(&error))).await;
        return Err(error);
    }
    let (kind, id) = (run.plan.kind, &run.plan.record.id);
    ui::note(format!("{kind} job {id} is detached: `testbed wait {id}` gives its verdict"));
    ui::print(id);
    Ok(0)
}

/// A first scan of a large worktree can outlast the queue's patience with a silent waiter.
async fn scan_and_keep_place(run: &Run) -> Result<Arc<Scanned>> {
    loop {
        match tokio::time::timeout(KEEP_PLACE, run.scan.clone()).await {
            Ok(scanned) => return Ok(scanned?),
            Err(_) => poll_all(run).await?,
        };
    }
}

async fn poll_all(run: &Run) -> Result<Vec<JobView>> {
    let parts = run.plan.record.parts().into_iter();
    try_join_all(parts.map(async |part| run.fleet.call(&Poll { job: part.job }).await)).await
}

fn spawn(run: &Run) -> Result<()> {
    let carrier = background::command(&run.home)?.arg("carry").stdin(Stdio::piped()).spawn()?;
    Ok(carrier.stdin.expect("it is piped").write_all(&serde_json::to_vec(&run.plan)?)?)
}

/// The carrier itself. Nobody reads what it says: a failure becomes the job's outcome.
pub async fn carry(context: &Context) -> Result<u8> {
    let plan: Plan = serde_json::from_reader(io::stdin().lock())?;
    let home = context.home()?;
    let folder = folder(home, &plan);
    let carried = async {
        interrupt::listen()?;
        let saved = folder.clone();
        let run = Run {
            home: home.to_owned(),
            fleet: Fleet::connect(home, &plan.record.target).await?,
            scan: spawn_scan(move || Snapshot::load(&saved)),
            began: Instant::now(),
            plan,
        };
        run.drive(poll_all(&run).await?).await;
        Ok(0)
    };
    let carried = carried.await;
    fs::remove_dir_all(&folder)?;
    carried
}
