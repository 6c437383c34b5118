//! A box as the control plane sees it: it boots, beats, pulls, runs and reports.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use testbed_protocol::api::{Ending, Hold, Lease, Report, Reported};
use testbed_protocol::{BoxId, Outcome, SlotId};
use tokio::time::{Instant, sleep};

use super::{Answer, Sim, seconds};
use crate::api::Handle;
use crate::tests::world::{heartbeat, pull, register, verdict};

#[derive(Default)]
pub struct Agent {
    pub partitioned: Cell<bool>,
    pub sick: Cell<bool>,
    /// It was cut off or reclaimed at some time, so its jobs may have been taken from it.
    pub hurt: Cell<bool>,
    dead: Cell<bool>,
    /// The latest attempt of each slot.
    slots: RefCell<BTreeMap<SlotId, Rc<Attempt>>>,
    unreported: RefCell<Vec<Rc<Attempt>>>,
}

struct Attempt {
    hold: Hold,
    running: Cell<bool>,
}

/// Starts an agent on each new instance, and stops those whose instance has ended.
pub fn follow_the_cloud(sim: &Rc<Sim>) {
    sim.world.cloud.state().launch();
    let (live, mut agents) = (sim.world.cloud.state().live(), sim.agents.borrow_mut());
    for (id, agent) in agents.extract_if(.., |id, _| !live.contains(id)) {
        agent.dead.set(true);
        agent.unreported.borrow().iter().for_each(|attempt| agent.check_loss(sim, &id, attempt));
    }
    for id in live {
        agents.entry(id.clone()).or_insert_with(|| {
            let agent = Rc::<Agent>::default();
            sim.spawn(agent.clone().live(sim.clone(), id));
            agent
        });
    }
}

impl Agent {
    pub fn idle(&self) -> bool {
        self.unreported.borrow().is_empty()
    }

    pub fn runs(&self, hold: &Hold) -> bool {
        self.unreported.borrow().iter().any(|attempt| attempt.hold == *hold)
    }

    /// Only an unlock, or a fault of the box's own, takes a job from under a running command.
    fn check_loss(&self, sim: &Sim, id: &BoxId, attempt: &Attempt) {
        let outcome = sim.world.outcome(attempt.hold.job.as_str());
        let unlocked = matches!(&outcome, Some(Outcome::Lost { problem }) if problem.message.contains("unlocked"));
        let asked = unlocked || outcome == Some(Outcome::Cancelled);
        assert!(
            !attempt.running.get() || self.hurt.get() || asked,
            "box {id} lost {:?}: {outcome:?}",
            attempt.hold
        );
    }

    async fn call<C: Handle<From = BoxId> + Clone>(
        &self,
        sim: &Rc<Sim>,
        id: &BoxId,
        call: &C,
    ) -> Answer<C::Reply> {
        if self.partitioned.get() || self.dead.get() {
            return None;
        }
        sim.call(id, call).await
    }

    async fn live(self: Rc<Self>, sim: Rc<Sim>, id: BoxId) {
        if sim.strikes("box never boots", 0.15) {
            return;
        }
        sleep(seconds(20..90)).await;
        let (mut registered, ami) = (false, sim.world.cloud.state().launched[&id].clone());
        while !self.dead.get() {
            if !registered || sim.strikes("agent restarted", 0.01) {
                registered =
                    matches!(self.call(&sim, &id, &register(ami.clone())).await, Some(Ok(_)));
            }
            if registered {
                registered = self.beat(&sim, &id).await;
            }
            sleep(Duration::from_secs(10)).await;
        }
    }

    /// `false` if the box is unknown.
    async fn beat(self: &Rc<Self>, sim: &Rc<Sim>, id: &BoxId) -> bool {
        let attempts = self.unreported.borrow().clone();
        let holds = attempts.iter().map(|attempt| attempt.hold.clone()).collect();
        let beat = heartbeat(self.sick.get().then(|| "the disk is full".into()), holds);
        let orders = match self.call(sim, id, &beat).await {
            Some(Ok(orders)) => orders,
            answer => return answer.is_none(),
        };
        for attempt in attempts {
            let cancelled =
                orders.assignments.iter().any(|order| order.hold == attempt.hold && order.cancel);
            if orders.refused.contains(&attempt.hold) {
                self.check_loss(sim, id, &attempt);
            } else if !cancelled {
                continue;
            }
            attempt.running.set(false);
        }
        for order in orders.assignments.into_iter().filter(|order| order.pulled) {
            // A pull that was applied and never answered.
            self.admit(sim, id, order.hold, false);
        }
        true
    }

    /// A caller connects. The answer is whether the box has its job now.
    pub async fn connect(self: &Rc<Self>, sim: &Rc<Sim>, lease: &Lease) -> bool {
        if !self.runs(&lease.hold)
            && let Some(Ok(assignment)) = self.call(sim, &lease.box_id, &pull(lease)).await
        {
            self.admit(sim, &lease.box_id, assignment.hold, !assignment.cancel);
        }
        self.runs(&lease.hold)
    }

    fn admit(self: &Rc<Self>, sim: &Rc<Sim>, id: &BoxId, hold: Hold, run: bool) {
        let mut slots = self.slots.borrow_mut();
        if let Some(last) = slots.get(&hold.slot) {
            if hold.generation <= last.hold.generation {
                assert!(
                    hold.generation < last.hold.generation || hold == last.hold,
                    "{hold:?} shares a lease"
                );
                return;
            }
            self.check_loss(sim, id, last);
            last.running.set(false);
        }
        let run = run && !self.sick.get() && !sim.strikes("job refused", 0.05);
        let attempt = Rc::new(Attempt { hold, running: Cell::new(run) });
        slots.insert(attempt.hold.slot, attempt.clone());
        self.unreported.borrow_mut().push(attempt.clone());
        sim.spawn(self.clone().attempt(sim.clone(), id.clone(), attempt, run));
    }

    async fn attempt(self: Rc<Self>, sim: Rc<Sim>, id: BoxId, attempt: Rc<Attempt>, run: bool) {
        let hold = attempt.hold.clone();
        let mut ending =
            Ending::Refused { reason: "it cannot start".into(), unhealthy: self.sick.get() };
        if run {
            sim.truth.borrow_mut().entry(hold.job.clone()).or_default().0 += 1;
            let end = Instant::now() + seconds(1..150);
            while attempt.running.get() && Instant::now() < end {
                sleep(Duration::from_secs(1)).await;
            }
            let exited = Outcome::Exited { code: fastrand::u8(..) };
            let outcome = if attempt.running.replace(false) { exited } else { Outcome::Cancelled };
            sim.truth.borrow_mut().get_mut(&hold.job).unwrap().1.push(outcome.clone());
            ending = verdict(outcome);
        }
        let report = Report { hold: hold.clone(), ending };
        while !self.dead.get() {
            match self.call(&sim, &id, &report).await.map(Result::unwrap) {
                Some(Reported::Accepted) => break,
                Some(Reported::Superseded) => {
                    sim.world.tally.add("report superseded");
                    break;
                }
                None => sleep(seconds(1..8)).await,
            }
        }
        self.unreported.borrow_mut().retain(|other| other.hold != hold);
    }
}
