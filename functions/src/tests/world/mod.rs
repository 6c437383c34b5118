//! A control plane with simulated edges, and shorthand for its callers and boxes.
//! Tests run on tokio's paused clock, so an hour passes in no time.

pub mod cloud;
pub mod ledger;
pub mod scene;
pub mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use cloud::Cloud;
use futures::future::BoxFuture;
use jiff::Timestamp;
use testbed_protocol::api::*;
use testbed_protocol::{BoxId, Digest, JobId, Kind, Outcome, Problem};
use tokio::sync::Notify;
use tokio::time::Instant;
use wire::Wire;

use crate::api::{Caller, Handle};
use crate::events::{Event, Events};
use crate::model::{Job, Stage};
use crate::scaler::{self, Metrics};
use crate::{Control, Policy, embedded};

pub const PASS: Outcome = Outcome::Exited { code: 0 };

/// 2027-01-04, 09:00 UTC.
pub const fn epoch() -> Timestamp {
    Timestamp::constant(1_799_053_200, 0)
}

pub fn chance(probability: f64) -> bool {
    probability > 0.0 && fastrand::f64() < probability
}

/// Counts how often each rare thing has happened.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<BTreeMap<String, u64>>>);

impl Tally {
    pub fn add(&self, what: impl Into<String>) {
        *self.0.lock().unwrap().entry(what.into()).or_default() += 1;
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.0.lock().unwrap().clone()
    }
}

#[derive(Default)]
pub struct Bus {
    pub events: Mutex<Vec<Event>>,
    pub wake: Notify,
}

impl Events for Bus {
    fn publish(&self, event: Event) -> BoxFuture<'_, Result<()>> {
        self.events.lock().unwrap().push(event.clone());
        self.wake.publish(event)
    }
}

pub struct World {
    pub control: Arc<Control>,
    pub wire: Wire,
    pub cloud: Arc<Cloud>,
    pub bus: Arc<Bus>,
    pub tally: Tally,
    /// The boxes and waiting jobs that [`World::pass`] does not speak for.
    quiet: Mutex<BTreeSet<String>>,
    complaints: Mutex<BTreeMap<BoxId, String>>,
}

pub fn ada() -> Caller {
    Caller("arn:aws:sts::111122223333:assumed-role/Dev/ada".into())
}

/// The worktree is the job's name up to a dash: `a-1` and `a-2` share one.
pub fn claim(job: &str, kind: Kind) -> Claim {
    Claim {
        job: job.parse().unwrap(),
        kind,
        project: "shop".parse().unwrap(),
        worktree: job.split('-').next().unwrap().parse().unwrap(),
        command: "pnpm test".into(),
        detached: false,
        grants: Vec::new(),
        layer: None,
    }
}

pub fn register(ami: Option<String>) -> Register {
    let address = "203.0.113.7:7420".parse().unwrap();
    Register { address, certificate: Digest::of(b"certificate"), ami, vitals: Vitals::default() }
}

pub fn heartbeat(unhealthy: Option<String>, holds: Vec<Hold>) -> Heartbeat {
    Heartbeat { vitals: Vitals { unhealthy, ..Vitals::default() }, holds, layers: Vec::new() }
}

pub fn pull(lease: &Lease) -> Pull {
    Pull { hold: lease.hold.clone(), ticket: lease.ticket.as_ref().unwrap().digest() }
}

pub fn verdict(outcome: Outcome) -> Ending {
    Ending::Verdict(outcome.into())
}

#[track_caller]
pub fn lease(view: JobView) -> Lease {
    match view.state {
        JobState::Leased(lease) => lease,
        other => panic!("job {} has no lease: {other:?}", view.job),
    }
}

/// The message of a refusal, as against an error that means "try again".
#[track_caller]
pub fn refusal<T: std::fmt::Debug>(answer: Result<T>) -> String {
    answer.unwrap_err().downcast::<Problem>().unwrap().message
}

impl World {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(adjust: impl FnOnce(&mut Control)) -> Self {
        let (tally, bus, start) = (Tally::default(), Arc::new(Bus::default()), Instant::now());
        let wire = Wire::new(tally.clone());
        let cloud = Arc::new(Cloud::new(wire.clone(), tally.clone()));
        let mut control = Control {
            table: embedded::table_over(wire.clone()),
            groups: cloud.clone(),
            events: bus.clone(),
            clock: Box::new(move || epoch() + start.elapsed()),
            policy: Policy::default(),
            secrets: None,
            bucket: "s3://logs/eu-west-1".into(),
        };
        adjust(&mut control);
        let (quiet, complaints) = Default::default();
        Self { control: Arc::new(control), wire, cloud, bus, tally, quiet, complaints }
    }

    pub async fn ask<C: Handle<From = Caller>>(&self, call: C) -> Result<C::Reply> {
        call.handle(&self.control, ada()).await
    }

    pub async fn from<C: Handle<From = BoxId>>(&self, id: &BoxId, call: C) -> Result<C::Reply> {
        call.handle(&self.control, id.clone()).await
    }

    /// Adds a box to a group, ready for jobs.
    pub async fn add(&self, group: Group) -> BoxId {
        let id = {
            let mut cloud = self.cloud.state();
            cloud.group(group).desired += 1;
            cloud.launch();
            cloud.group(group).live.last().unwrap().clone()
        };
        self.register(&id).await;
        id
    }

    pub async fn register(&self, id: &BoxId) {
        let ami = self.cloud.state().launched[id].clone();
        self.from(id, register(ami)).await.unwrap();
    }

    /// Registers the instances that have been launched, and answers which they are.
    pub async fn boot(&self) -> Vec<BoxId> {
        let mut booting = self.cloud.state().live();
        booting.retain(|id| !self.wire.state().ledger.boxes.contains_key(id));
        for id in &booting {
            self.register(id).await;
        }
        booting
    }

    pub async fn claim(&self, job: &str, kind: Kind) -> JobView {
        self.ask(claim(job, kind)).await.unwrap()
    }

    pub async fn poll(&self, job: &str) -> JobView {
        self.ask(Poll { job: job.parse().unwrap() }).await.unwrap()
    }

    pub async fn cancel(&self, job: &str) -> JobView {
        self.ask(Cancel { job: job.parse().unwrap(), problem: None }).await.unwrap()
    }

    /// Connects to the box of a job that has a lease.
    pub async fn start(&self, job: &str) -> Lease {
        let lease = lease(self.poll(job).await);
        self.from(&lease.box_id, pull(&lease)).await.unwrap();
        lease
    }

    pub async fn run(&self, job: &str, kind: Kind) -> Lease {
        self.claim(job, kind).await;
        self.start(job).await
    }

    pub async fn report(&self, lease: &Lease, ending: Ending) -> Reported {
        self.from(&lease.box_id, Report { hold: lease.hold.clone(), ending }).await.unwrap()
    }

    pub async fn finish(&self, lease: &Lease) {
        assert_eq!(self.report(lease, verdict(PASS)).await, Reported::Accepted);
    }

    pub async fn status(&self) -> FleetStatus {
        self.ask(Status {}).await.unwrap()
    }

    pub async fn tick(&self) -> Metrics {
        scaler::tick(&self.control).await.unwrap().unwrap()
    }

    pub fn silence(&self, box_or_job: impl ToString) {
        self.quiet.lock().unwrap().insert(box_or_job.to_string());
    }

    pub fn revive(&self, box_or_job: impl ToString) {
        self.quiet.lock().unwrap().remove(&box_or_job.to_string());
    }

    pub fn sicken(&self, id: &BoxId) {
        self.complaints.lock().unwrap().insert(id.clone(), "/data is 91% full".into());
    }

    /// Lets time pass, at the end of which every box beats and every waiting job polls.
    pub async fn pass(&self, seconds: u64) {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        let speaks = |name: &str| !self.quiet.lock().unwrap().contains(name);
        let (boxes, waiters) =
            (self.cloud.state().live(), self.wire.state().ledger.waiters.clone());
        for id in boxes.iter().filter(|id| speaks(id.as_str())) {
            let complaint = self.complaints.lock().unwrap().get(id).cloned();
            // Refused while it boots.
            self.from(id, heartbeat(complaint, Vec::new())).await.ok();
        }
        for job in waiters.iter().filter(|job| speaks(job.as_str())) {
            self.poll(job.as_str()).await;
        }
    }

    pub async fn tick_after(&self, seconds: u64) -> Metrics {
        self.pass(seconds).await;
        self.tick().await
    }

    /// Like [`Self::tick_after`], with ticks meanwhile: else the scaler suspects an outage.
    pub async fn watch(&self, seconds: u64) {
        for passed in (0..seconds).step_by(140) {
            self.tick_after((seconds - passed).min(140)).await;
        }
    }

    pub fn job(&self, job: &str) -> Job {
        self.wire.state().ledger.jobs[&job.parse::<JobId>().unwrap()].clone()
    }

    pub fn outcome(&self, job: &str) -> Option<Outcome> {
        match self.job(job).stage {
            Stage::Ended { verdict, .. } => Some(verdict.outcome),
            _ => None,
        }
    }

    /// The desired counts of the heavy and the light group.
    pub fn counts(&self) -> (u32, u32) {
        let cloud = self.cloud.state();
        (cloud.heavy.desired, cloud.light.desired)
    }

    pub fn terminated(&self) -> Vec<BoxId> {
        self.cloud.state().terminated.clone()
    }

    pub fn commits(&self) -> u64 {
        self.wire.state().ledger.commits
    }

    /// The types of the events since this was last asked.
    pub fn events(&self) -> Vec<&'static str> {
        self.bus.events.lock().unwrap().drain(..).map(|event| event.detail_type()).collect()
    }
}
