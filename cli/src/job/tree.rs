//! The worktree on its way to a box: scanned once, off the event loop, and sent as often as needed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use testbed_protocol::Problem;
use testbed_protocol::pipe::Pipe;
use testbed_snapshot::Snapshot;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::ui::Meter;

/// Work that ends sooner than this shows no progress.
const SLOW: Duration = Duration::from_millis(750);
const LOOK_EVERY: Duration = Duration::from_millis(125);

/// A scan that every shard and every attempt can wait for.
pub type Scan = Shared<BoxFuture<'static, Result<Arc<Scanned>, Problem>>>;

pub struct Scanned {
    pub snapshot: Snapshot,
    pub took: Duration,
}

pub fn spawn_scan(scan: impl FnOnce() -> Result<Snapshot> + Send + 'static) -> Scan {
    let timed = || {
        let began = Instant::now();
        let snapshot = scan()?;
        let took = began.elapsed();
        anyhow::Ok(Arc::new(Scanned { snapshot, took }))
    };
    let scanned = spawn_blocking(timed).map(|joined| {
        let scanned = joined.unwrap_or_else(|panic| Err(panic.into()));
        scanned.map_err(|error| Problem::of(&error))
    });
    scanned.boxed().shared()
}

/// The scan, if it has ended well.
pub fn scanned(scan: &Scan) -> Option<Arc<Scanned>> {
    scan.clone().now_or_never()?.ok()
}

/// Waits for the scan, and sends what the box lacks.
pub async fn sync(scan: Scan, mut pipe: Pipe) -> Result<()> {
    let scanned = metered("reading the worktree", || None, scan).await?;
    let (report, bytes) = watch::channel(None);
    let sending = spawn_blocking(move || {
        let sent = scanned.snapshot.send(&mut pipe, |progress| {
            report.send_replace(progress.total.map(|total| (progress.sent, total)));
        });
        match sent {
            Err(error) if !pipe.is_broken() => Err(error.context("cannot send the worktree")),
            // The reading side sees the same break, and the next connection syncs again.
            _ => Ok(()),
        }
    });
    metered("sending the worktree", || *bytes.borrow(), sending).await?
}

/// The clock drives the meter, and not the work: a transfer that has stalled must show too.
async fn metered<T>(
    words: &str,
    bytes: impl Fn() -> Option<(u64, u64)>,
    work: impl Future<Output = T>,
) -> T {
    let (mut meter, mut work) = (Meter::after(SLOW), std::pin::pin!(work));
    loop {
        match tokio::time::timeout(LOOK_EVERY, &mut work).await {
            Ok(done) => return done,
            Err(_) => meter.show(words, bytes()),
        }
    }
}
