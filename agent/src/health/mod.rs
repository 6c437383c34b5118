//! Whether this box should take jobs.
//!
//! A box is sick only if a new one would do better. So Infisical never makes it sick, nor does a
//! Postgres that has not worked since boot, nor anything on a machine that local boxes share with
//! their user. Those faults fail the jobs that meet them, and no others.

mod memory;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use testbed_protocol::api::Vitals;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::disk::Guard;
use crate::sandbox::Sandboxes;
use crate::secrets::Secrets;
use crate::services::postgres;
use memory::Memory;

const INTERVAL: Duration = Duration::from_secs(5 * 60);
/// Long enough for Docker to restart, or for the last job's containers to give their memory back.
const PATIENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(500);

/// What a box needs if its jobs run in containers.
pub struct Containers {
    pub sandboxes: Sandboxes,
    pub postgres_image: String,
    /// Tells this agent's probe from another's on the same engine.
    pub prober: String,
}

pub struct Health {
    disk: Arc<Guard>,
    containers: Option<Containers>,
    faults: Mutex<Faults>,
    /// Asks for a sweep before the next one is due.
    nudge: Notify,
    probing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Faults {
    disk: Option<String>,
    docker: Option<String>,
    memory: Option<String>,
    postgres: Postgres,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Postgres {
    /// Every box from this image would be the same.
    #[default]
    NeverWorked,
    Works,
    Broke(String),
}

impl Postgres {
    fn after(&self, probe: &Result<()>) -> Self {
        match (self, probe) {
            (_, Ok(())) => Self::Works,
            (Self::NeverWorked, Err(_)) => Self::NeverWorked,
            (_, Err(error)) => Self::Broke(format!("{error:#}")),
        }
    }
}

impl Faults {
    fn first(&self) -> Option<String> {
        let postgres = match &self.postgres {
            Postgres::Broke(why) => Some(why),
            Postgres::NeverWorked | Postgres::Works => None,
        };
        [&self.disk, &self.docker, &self.memory]
            .into_iter()
            .flatten()
            .chain(postgres)
            .next()
            .cloned()
    }
}

impl Health {
    pub fn new(disk: Arc<Guard>, containers: Option<Containers>) -> Arc<Self> {
        Arc::new(Self {
            containers: containers.filter(|_| disk.is_dedicated()),
            disk,
            faults: Mutex::default(),
            nudge: Notify::new(),
            probing: tokio::sync::Mutex::default(),
        })
    }

    /// Why the box must refuse the job, if it must. A well box answers in the time of a Docker ping.
    pub async fn before_job(&self) -> Option<String> {
        if self.disk.refusal().is_some() {
            self.sweep().await;
        } else if self.disk.needs_cleaning() {
            self.nudge.notify_one();
        }
        self.examine().await;
        // Only now: with every slot taken, running jobs may rightly use nearly all of it.
        if self.disk.is_dedicated() {
            let shortage = patiently(|| async { Memory::shortage_now() }).await;
            self.faults.lock().memory = shortage;
        }
        self.faults.lock().first()
    }

    /// For a heartbeat. A full disk is reported only once a sweep has failed to mend it.
    pub fn vitals(&self) -> Vitals {
        if self.disk.refusal().is_some() != self.faults.lock().disk.is_some() {
            self.nudge.notify_one();
        }
        let memory = Memory::read().unwrap_or_default();
        Vitals {
            unhealthy: self.faults.lock().first(),
            disks: self.disk.usage().unwrap_or_default(),
            memory_free: memory.free,
            memory_total: memory.total,
            ..Vitals::default()
        }
    }

    /// Sweeps and probes, now and every five minutes. Never returns.
    pub async fn watch(&self, secrets: &Secrets) {
        let sweeps = async {
            loop {
                self.sweep().await;
                self.faults.lock().memory = None;
                self.examine().await;
                timeout(INTERVAL, self.nudge.notified()).await.ok();
            }
        };
        let probes = async {
            loop {
                if let ((), Err(error)) = tokio::join!(self.probe_postgres(), secrets.probe()) {
                    tracing::warn!("jobs that need secrets will fail: {error:#}");
                }
                sleep(INTERVAL).await;
            }
        };
        tokio::join!(sweeps, probes);
    }

    /// Runs every check once, whoever would be to blame, and changes nothing.
    pub async fn check(&self, secrets: &Secrets) -> Vec<(&'static str, Result<()>)> {
        let fault = |why: Option<String>| why.map_or(Ok(()), |why| Err(anyhow!(why)));
        let mut results =
            vec![("disk", fault(self.disk.refusal())), ("memory", fault(Memory::shortage_now()))];
        if let Some(containers) = &self.containers {
            results.push(("docker", fault(containers.docker_fault().await)));
            results.push(("postgres", containers.start_postgres().await));
        }
        if secrets.has_infisical() {
            results.push(("infisical", secrets.probe().await));
        }
        results
    }

    async fn sweep(&self) {
        self.disk.sweep().await;
        self.faults.lock().disk = self.disk.refusal();
    }

    async fn examine(&self) {
        if self.disk.refusal().is_none() {
            self.faults.lock().disk = None;
        }
        if let Some(containers) = &self.containers {
            let fault = containers.docker_fault().await;
            self.faults.lock().docker = fault;
        }
    }

    /// Finds out whether Postgres still starts here, for [`Self::before_job`] to report.
    pub async fn probe_postgres(&self) {
        let Some(containers) = &self.containers else {
            return;
        };
        let _alone = self.probing.lock().await;
        let mut probe = containers.start_postgres().await;
        if probe.is_err() {
            // One stumble on a busy box is not worth a new box.
            probe = containers.start_postgres().await;
        }
        if let Err(error) = &probe {
            tracing::warn!("jobs that need Postgres will fail: {error:#}");
        }
        let mut faults = self.faults.lock();
        faults.postgres = faults.postgres.after(&probe);
    }
}

/// The fault that `look` finds, unless it passes soon.
async fn patiently<F: Future<Output = Option<String>>>(look: impl Fn() -> F) -> Option<String> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let fault = look().await?;
        if Instant::now() >= deadline {
            return Some(fault);
        }
        sleep(PAUSE).await;
    }
}

impl Containers {
    async fn docker_fault(&self) -> Option<String> {
        let ping = || async { anyhow::Ok(self.sandboxes.docker().await?.ping().await?) };
        patiently(|| async {
            let answered = matches!(timeout(PATIENCE, ping()).await, Ok(Ok(_)));
            (!answered).then(|| "Docker does not answer".into())
        })
        .await
    }

    async fn start_postgres(&self) -> Result<()> {
        postgres::probe(&self.sandboxes, &self.postgres_image, &self.prober).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_fault_that_lasts_counts() {
        let lasting = |time| {
            let end = Instant::now() + time;
            patiently(move || async move { (Instant::now() < end).then(|| "down".into()) })
        };
        assert_eq!(lasting(PATIENCE - PAUSE).await, None);
        assert_eq!(lasting(2 * PATIENCE).await, Some("down".into()));
    }

    #[test]
    fn postgres_makes_a_box_sick_only_if_it_once_worked() {
        let mut faults = Faults::default();
        let mut after = |works: bool| {
            faults.postgres =
                faults.postgres.after(&if works { Ok(()) } else { Err(anyhow!("broken")) });
            faults.first()
        };
        assert_eq!([after(false), after(false), after(true)], [None, None, None]);
        assert_eq!([after(false), after(false)], [Some("broken".into()), Some("broken".into())]);
        assert_eq!(after(true), None);
    }
}
