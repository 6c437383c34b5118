//! The whole control plane under faults: the real handlers, store and scaler, with simulated time,
//! callers, boxes and groups. All chance comes from one seed, so a seed replays a failure:
//!
//!     TESTBED_SIM_SEED=7 cargo test -p testbed-functions --lib under_faults
//!
//! A step is one DynamoDB call. The ledger checks the table after each one that writes, the cloud
//! checks each change of a group, and the agents and callers check what they see.

mod agent;
mod caller;
mod faults;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use agent::Agent;
use testbed_protocol::{BoxId, JobId, Outcome, Problem};
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::world::{World, chance};
use crate::api::Handle;
use crate::model::Stage;
use crate::{Policy, scaler};

const STORM: Duration = Duration::from_mins(20);
/// By the end of this every job must have ended, and the fleet must be at its minimum.
const CALM: Duration = Duration::from_mins(60);
const MINIMUM: (u32, u32) = (1, 0);

struct Sim {
    world: World,
    stormy: Cell<bool>,
    api_down: Cell<bool>,
    agents: RefCell<BTreeMap<BoxId, Rc<Agent>>>,
    /// For each job, how often a command was started, and what boxes have reported.
    truth: RefCell<HashMap<JobId, (u32, Vec<Outcome>)>>,
    tasks: RefCell<Vec<JoinHandle<()>>>,
}

/// An API call's answer: `None` if there was none, and an error if it was refused.
type Answer<T> = Option<Result<T, Problem>>;

fn seconds(range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range.start * 1000..range.end * 1000))
}

impl Sim {
    /// Whether a fault with this chance strikes now.
    fn strikes(&self, what: &str, probability: f64) -> bool {
        let strikes = self.stormy.get() && chance(probability);
        if strikes {
            self.world.tally.add(what);
        }
        strikes
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.tasks.borrow_mut().push(spawn_local(task));
    }

    /// Passes on the panic of any task.
    async fn reap(&self) {
        let ended: Vec<_> =
            self.tasks.borrow_mut().extract_if(.., |task| task.is_finished()).collect();
        for task in ended {
            task.await.unwrap();
        }
    }

    async fn call<C: Handle<From: Clone> + Clone>(
        self: &Rc<Self>,
        from: &C::From,
        call: &C,
    ) -> Answer<C::Reply> {
        sleep(Duration::from_millis(fastrand::u64(5..50))).await;
        if self.api_down.get() || self.strikes("request lost", 0.02) {
            return None;
        }
        if self.strikes("request doubled", 0.03) {
            let (sim, from, call) = (self.clone(), from.clone(), call.clone());
            self.spawn(async move {
                sleep(seconds(0..20) / fastrand::u32(1..200)).await;
                call.handle(&sim.world.control, from).await.ok();
            });
        }
        let limit = if self.strikes("Lambda killed", 0.02) { fastrand::u64(..60) } else { 15_000 };
        let handled = call.clone().handle(&self.world.control, from.clone());
        let answer = timeout(Duration::from_millis(limit), handled).await.ok()?;
        if self.strikes("reply lost", 0.02) {
            return None;
        }
        answer.map_or_else(|error| error.downcast().ok().map(Err), |reply| Some(Ok(reply)))
    }

    async fn insist<C: Handle<From: Clone> + Clone>(
        self: &Rc<Self>,
        from: &C::From,
        call: &C,
    ) -> Result<C::Reply, Problem> {
        loop {
            match self.call(from, call).await {
                Some(answer) => return answer,
                None => sleep(seconds(1..8)).await,
            }
        }
    }

    async fn schedule(self: Rc<Self>) {
        loop {
            timeout(seconds(30..90), self.world.bus.wake.notified()).await.ok();
            let missed = self.strikes("tick missed", 0.1);
            for _ in 0..if missed { 0 } else { 1 + u32::from(self.strikes("tick doubled", 0.2)) } {
                let limit =
                    if self.strikes("tick killed", 0.1) { fastrand::u64(..200) } else { 50_000 };
                let sim = self.clone();
                self.spawn(async move {
                    timeout(Duration::from_millis(limit), scaler::tick(&sim.world.control))
                        .await
                        .ok();
                });
            }
        }
    }

    fn at_rest(&self) -> bool {
        let counts = self.world.counts();
        let live = self.world.cloud.state().live().len();
        let ledger = &self.world.wire.state().ledger;
        let all_ended = ledger.jobs.values().all(|job| matches!(job.stage, Stage::Ended { .. }));
        let idle = self.agents.borrow().values().all(|agent| agent.idle());
        all_ended && idle && counts == MINIMUM && live == 1 && ledger.boxes.len() == 1
    }

    async fn run(self: Rc<Self>, storm: Duration) {
        self.spawn(self.clone().schedule());
        self.spawn(faults::weather(self.clone()));
        let (start, mut jobs) = (Instant::now(), 0);
        while self.stormy.get() || !self.at_rest() {
            self.stormy.set(start.elapsed() < storm);
            assert!(start.elapsed() < storm + CALM, "no rest: {:#?}", self.world.status().await);
            let arrivals = if chance(0.004) { fastrand::u32(3..8) } else { chance(0.02).into() };
            for _ in (0..arrivals).filter(|_| self.stormy.get()) {
                jobs += 1;
                self.spawn(caller::run(self.clone(), jobs));
            }
            agent::follow_the_cloud(&self);
            sleep(Duration::from_secs(1)).await;
            self.reap().await;
        }
        self.audit();
    }

    fn audit(&self) {
        let (truth, tally) = (self.truth.borrow(), &self.world.tally);
        for (id, job) in &self.world.wire.state().ledger.jobs {
            let Stage::Ended { verdict, .. } = &job.stage else {
                unreachable!("the fleet is at rest")
            };
            let (starts, reported) = truth.get(id).cloned().unwrap_or_default();
            assert!(starts <= job.attempts, "job {id} ran more often than it says");
            if let Outcome::Exited { .. } = verdict.outcome {
                assert!(
                    reported.contains(&verdict.outcome),
                    "no box reported the outcome of job {id}"
                );
            }
            tally.add(format!("outcome {}", verdict.outcome.name()));
            if job.attempts == 2 {
                tally.add("job retried");
            }
        }
        for event in self.world.bus.events.lock().unwrap().iter() {
            if let crate::events::Event::BoxChanged { change, reason, .. } = event {
                let mut causes = RARE_CAUSES.into_iter().filter(|cause| reason.contains(cause));
                tally.add(causes.next().map_or(format!("box {change:?}"), str::to_owned));
            }
        }
    }
}

/// Why boxes go, in the scaler's words.
const RARE_CAUSES: [&str; 7] = [
    "has had no job",
    "has not registered",
    "unhealthy",
    "the current image is",
    "no longer has it",
    "while most boxes are heard",
    "while others reach the API",
];

const RARE_BRANCHES: [&str; 21] = [
    "API outage",
    "Lambda killed",
    "box partitioned",
    "caller vanished",
    "commit refused",
    "job refused",
    "job retried",
    "outcome cancelled",
    "outcome exited",
    "outcome lost",
    "reply lost",
    "report superseded",
    "request doubled",
    "request lost",
    "spot reclaimed",
    "stale index",
    "table Conflict",
    "table LostReply",
    "table Throttle",
    "tick doubled",
    "tick missed",
];

/// One storm and the calm after it. The answer counts what happened, the steps included.
fn simulate(seed: u64, storm: Duration) -> BTreeMap<String, u64> {
    println!("seed {seed}");
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    LocalSet::new().block_on(&runtime.unwrap(), async {
        // Short lives and slow polls spend the steps on change, not on waiting.
        let policy = Policy {
            busy_for: Duration::from_secs(30),
            idle_for: Duration::from_mins(3),
            boot_within: Duration::from_mins(3),
            lost_in_doubt: Duration::from_mins(2),
            waiter_gone_after: Duration::from_mins(2),
            poll: Duration::from_secs(5),
            ..Policy::default()
        };
        let world = World::with(|control| control.policy = policy);
        {
            let cloud = &mut *world.cloud.state();
            (cloud.heavy.min, cloud.light.min) = MINIMUM;
            (cloud.heavy.max, cloud.light.max) = (4, 3);
        }
        let (api_down, agents, truth, tasks) = Default::default();
        let sim = Rc::new(Sim { world, stormy: Cell::new(true), api_down, agents, truth, tasks });
        sim.clone().run(storm).await;
        let mut counts = sim.world.tally.counts();
        counts.insert("steps".into(), sim.world.wire.state().calls);
        counts
    })
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn the_promises_hold_under_faults() {
    let chosen = setting("TESTBED_SIM_SEED");
    let steps = setting("TESTBED_SIM_STEPS").unwrap_or(1);
    let mut total = BTreeMap::<String, u64>::new();
    let unmet = |total: &BTreeMap<_, _>| {
        let rare = RARE_CAUSES.into_iter().chain(RARE_BRANCHES);
        rare.filter(|what| chosen.is_none() && !total.contains_key(*what)).collect::<Vec<_>>()
    };
    for (storms, seed) in (chosen.unwrap_or(0)..).enumerate() {
        for (what, count) in simulate(seed, STORM) {
            *total.entry(what).or_default() += count;
        }
        if unmet(&total).is_empty() && total["steps"] >= steps {
            break;
        }
        assert!(storms < 20 || unmet(&total).is_empty(), "never reached: {:?}", unmet(&total));
    }
    println!("{total:#?}");
}

#[test]
fn a_seed_replays() {
    assert_eq!(simulate(1, STORM / 5), simulate(1, STORM / 5));
}
