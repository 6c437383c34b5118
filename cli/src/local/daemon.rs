//! `testbed local serve`: the API on a socket, and the scaler on a timer.
//!
//! SIGTERM ends the daemon alone. SIGINT, or a long time with no job, ends the fleet with it.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use testbed_agent::PidFile;
use testbed_functions::Control;
use testbed_functions::api::{Caller, Handle, local_service};
use testbed_functions::embedded::Engine;
use testbed_functions::scaler::{self, Notice};
use testbed_protocol::api::{BoxStatus, Cancel, FleetStatus, Jobs, Status};
use testbed_protocol::limits::GIB;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::boxes::{Boxes, GROUPS, places};
use super::folder::Folder;
use super::settings::{Settings, UpArgs};
use crate::fleet::stopped;

const READY_WITHIN: Duration = Duration::from_secs(30);
const TEND_EVERY: Duration = Duration::from_millis(250);
const TIDY_EVERY: Duration = Duration::from_mins(5);
const BUCKET_BYTES: u64 = 4 * GIB;

struct Daemon {
    control: Arc<Control>,
    boxes: Arc<Boxes>,
    wake: Arc<Notify>,
    engine: Engine,
    user: Caller,
}

pub async fn serve(home: &Path) -> Result<()> {
    testbed_agent::log_to_stderr();
    let folder = Folder::open(home)?;
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // One that is just stopping by itself must be gone first.
    super::process::stop(&folder.daemon_lock(), rustix::process::Signal::TERM).await?;
    let _alone = PidFile::hold(&folder.daemon_lock())?;
    let daemon = Daemon::open(folder.clone()).await?;

    let listener = listen(&folder).context("cannot listen")?;
    let api = local_service(daemon.control.clone(), daemon.user.0.clone());
    tokio::spawn(axum::serve(listener, api).into_future());

    let life = async {
        timeout(READY_WITHIN, daemon.ready()).await.ok();
        std::io::stdout().write_all(b"\n").ok();
        daemon.idle().await;
    };
    tokio::select! {
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => {}
        // From here on callers start a new daemon, which waits for this one.
        () = life => drop(fs::remove_file(folder.socket())),
        _ = futures::future::join3(daemon.scale(), daemon.tend(), daemon.tidy()) => {}
    }
    logged(daemon.empty_queue().await);
    daemon.retire_boxes().await
}

/// Replaces an earlier daemon's socket in one step: a caller who found none would give up.
fn listen(folder: &Folder) -> Result<UnixListener> {
    let new = folder.join("new.sock");
    fs::remove_file(&new).ok();
    let listener = UnixListener::bind(&new)?;
    fs::rename(new, folder.socket())?;
    Ok(listener)
}

impl Daemon {
    async fn open(folder: Folder) -> Result<Self> {
        let (flags, settings) = (UpArgs::read(&folder)?, Settings::read(&folder)?);
        let engine = Engine::open(&folder.join("table.sqlite"))?;
        fs::create_dir_all(folder.join("bucket/jobs"))?;
        let boxes = Arc::new(Boxes { folder, flags, settings, children: Default::default() });
        let wake = Arc::new(Notify::new());
        let control = Arc::new(Control {
            table: engine.table(),
            groups: boxes.clone(),
            events: wake.clone(),
            clock: Box::new(Timestamp::now),
            policy: boxes.settings.policy.clone(),
            secrets: boxes.settings.secrets.clone(),
            bucket: format!("file://{}", boxes.folder.join("bucket").display()),
        });
        scaler::forget_lease(&control).await?;
        let user = Caller(std::env::var("USER").unwrap_or_else(|_| "local".into()));
        let daemon = Self { control, boxes, wake, engine, user };
        daemon.forget_retired().await?;
        Ok(daemon)
    }

    async fn status(&self) -> Result<FleetStatus> {
        Status {}.handle(&self.control, self.user.clone()).await
    }

    /// Returns when each group has its minimum, and no box of an earlier `local up` takes jobs.
    async fn ready(&self) {
        let ami = Some(self.boxes.ami());
        loop {
            if let Ok(FleetStatus { mut boxes, now, .. }) = self.status().await {
                let silent =
                    |host: &BoxStatus| host.seen_at + self.control.policy.silent_after < now;
                boxes.retain(|host| host.draining.is_none() && !silent(host));
                let count = |group| boxes.iter().filter(|host| host.group == group).count() as u32;
                let filled = GROUPS
                    .into_iter()
                    .all(|group| count(group) >= self.boxes.flags.bounds(group).min);
                if filled && boxes.iter().all(|host| host.ami == ami) {
                    return;
                }
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Returns when no job has waited, run or ended for `idle_stop`.
    async fn idle(&self) {
        let (limit, mut active) = (self.boxes.settings.idle_stop, Instant::now());
        let mut latest = Vec::new();
        while active.elapsed() < limit {
            sleep(limit / 10).await;
            let jobs = Jobs { limit: 1 }.handle(&self.control, self.user.clone()).await;
            let changed = jobs.is_ok_and(|jobs| std::mem::replace(&mut latest, jobs) != latest);
            let at_rest = self.status().await.is_ok_and(|status| {
                let mut slots = status.boxes.iter().flat_map(|host| &host.slots);
                status.queue.is_empty() && slots.all(|slot| slot.job.is_none())
            });
            if changed || !at_rest {
                active = Instant::now();
            }
        }
    }

    async fn scale(&self) {
        loop {
            logged(scaler::tick(&self.control).await);
            timeout(self.boxes.settings.tick, self.wake.notified()).await.ok();
        }
    }

    async fn tend(&self) {
        loop {
            logged(self.boxes.tend().await);
            sleep(TEND_EVERY).await;
        }
    }

    /// Does the work of the table's TTL and the bucket's lifecycle rule.
    async fn tidy(&self) {
        loop {
            logged(self.engine.sweep());
            logged(trim_bucket(
                &self.boxes.folder.join("bucket/jobs"),
                self.control.policy.history,
            ));
            sleep(TIDY_EVERY).await;
        }
    }

    /// Before the boxes stop, so that no waiting job is handed a slot that they free.
    async fn empty_queue(&self) -> Result<()> {
        for waiting in self.status().await?.queue {
            let cancel = Cancel { job: waiting.job, problem: Some(stopped()) };
            cancel.handle(&self.control, self.user.clone()).await?;
        }
        Ok(())
    }

    async fn retire_boxes(&self) -> Result<()> {
        let places = places(&self.boxes.folder)?;
        let retired =
            futures::future::join_all(places.iter().map(|place| place.retire(&self.boxes.folder)));
        let retired: Result<()> = retired.await.into_iter().collect();
        self.forget_retired().await.and(retired)
    }

    /// Tells the table of the boxes that are gone, as EC2's events would.
    async fn forget_retired(&self) -> Result<()> {
        let places = places(&self.boxes.folder)?;
        for host in self.status().await?.boxes {
            if places.iter().all(|place| place.id != host.box_id) {
                scaler::notice(&self.control, &host.box_id, Notice::Gone).await?;
            }
        }
        Ok(())
    }
}

/// Keeps the newest jobs' logs and results that are younger than `history` and fit the cap.
fn trim_bucket(jobs: &Path, history: Duration) -> Result<()> {
    let mut stored = Vec::new();
    for job in fs::read_dir(jobs)? {
        let job = job?;
        let files = fs::read_dir(job.path())?.filter_map(|file| file.ok()?.metadata().ok());
        let age = job.metadata()?.modified()?.elapsed().unwrap_or_default();
        stored.push((age, files.map(|file| file.len()).sum::<u64>(), job.path()));
    }
    stored.sort();
    let mut total = 0;
    for (age, bytes, path) in stored {
        total += bytes;
        if age > history || total > BUCKET_BYTES {
            fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}

fn logged<T>(result: Result<T>) {
    if let Err(error) = result {
        tracing::error!("{error:#}");
    }
}
