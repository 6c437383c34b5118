//! What the pure planners see, with no table behind it. Time moves only when told to, so a test can
//! stand exactly on a deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use testbed_protocol::api::{Group, Register};
use testbed_protocol::{BoxId, Kind};

use super::cloud::empty;
use super::{ada, claim, epoch, register};
use crate::Policy;
use crate::fleet::Fleet;
use crate::groups::GroupView;
use crate::model::{Agent, Beat, BoxRecord, Job};
use crate::scaler::Observed;
use crate::scaler::plan::{Plan, plan};
use crate::scaler::watch::Watch;
use crate::table::Stored;

pub struct Scene<'a> {
    pub observed: Observed<'a>,
    pub watch: Watch,
    /// The boxes and waiting jobs that [`Scene::pass`] does not speak for.
    pub quiet: BTreeSet<String>,
    launched: u32,
    claimed: u32,
}

impl<'a> Scene<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        let fleet =
            Fleet { policy, now: epoch(), boxes: vec![], beats: BTreeMap::new(), waiters: vec![] };
        let groups = vec![empty(Group::Heavy, 8), empty(Group::Light, 4)];
        let observed = Observed { fleet, groups, image: Some("ami-1".into()) };
        Self { observed, watch: Watch::default(), quiet: BTreeSet::new(), launched: 0, claimed: 0 }
    }

    pub fn fleet(&mut self) -> &mut Fleet<'a> {
        &mut self.observed.fleet
    }

    pub fn group(&mut self, group: Group) -> &mut GroupView {
        self.observed.groups.iter_mut().find(|view| view.group == group).unwrap()
    }

    /// Adds an instance that has not registered.
    pub fn launch(&mut self, group: Group) -> BoxId {
        self.launched += 1;
        let id: BoxId = format!("i-{}", self.launched).parse().unwrap();
        let view = self.group(group);
        view.desired += 1;
        view.live.push(id.clone());
        id
    }

    pub fn register(&mut self, id: &BoxId, group: Group) {
        let Register { address, certificate, ami, vitals } = register(self.observed.image.clone());
        let (agent, fleet) = (Agent { address, certificate, ami }, self.fleet());
        fleet.beats.insert(id.clone(), Beat::new(id.clone(), vitals, &[], fleet.now));
        let host = BoxRecord::new(id.clone(), group, Some(agent), fleet.now);
        fleet.boxes.push(Stored::unwritten(host));
    }

    /// Adds boxes on the current image, ready for jobs.
    pub fn add<const N: usize>(&mut self, group: Group) -> [BoxId; N] {
        let ids = [(); N].map(|()| self.launch(group));
        ids.iter().for_each(|id| self.register(id, group));
        ids
    }

    pub fn edit<T>(&mut self, id: &BoxId, edit: impl FnOnce(&mut BoxRecord) -> T) -> T {
        let stored = self.fleet().boxes.iter_mut().find(|host| host.id == *id).unwrap();
        let mut host = (**stored).clone();
        let answer = edit(&mut host);
        *stored = Stored::unwritten(host);
        answer
    }

    /// A new job, of a worktree of its own.
    pub fn job(&mut self, kind: Kind) -> Job {
        self.claimed += 1;
        Job::new(claim(&format!("j{}", self.claimed), kind), ada().0, vec![], self.fleet().now)
    }

    /// Leases a slot of the box to a new job.
    pub fn occupy(&mut self, id: &BoxId, kind: Kind) -> Job {
        let (job, Fleet { policy, now, .. }) = (self.job(kind), self.fleet());
        let (policy, now) = (*policy, *now);
        self.edit(id, |host| {
            let leased;
            (leased, *host) = job.leased(host, policy, now).unwrap();
            leased
        })
    }

    pub fn queue(&mut self, kind: Kind, jobs: u32) {
        for _ in 0..jobs {
            let job = self.job(kind);
            self.fleet().waiters.push(Stored::unwritten(job.waiter(job.claimed_at)));
        }
    }

    /// Lets time pass, at the end of which every box beats and every waiting job polls.
    pub fn pass(&mut self, seconds: u64) {
        let (fleet, speaks) = (&mut self.observed.fleet, |name: &str| !self.quiet.contains(name));
        fleet.now += Duration::from_secs(seconds);
        for beat in fleet.beats.values_mut().filter(|beat| speaks(beat.id.as_str())) {
            beat.at = fleet.now;
        }
        for stored in fleet.waiters.iter_mut().filter(|waiter| speaks(waiter.job.as_str())) {
            let mut waiter = (**stored).clone();
            waiter.seen = fleet.now;
            *stored = Stored::unwritten(waiter);
        }
    }

    pub fn plan(&mut self) -> Plan {
        self.watch.update(&self.observed);
        plan(&self.observed, &self.watch)
    }

    /// What a tick would do after so long. Nothing is carried out.
    pub fn steps_after(&mut self, seconds: u64) -> Vec<String> {
        self.pass(seconds);
        self.plan().actions.iter().map(|action| action.step.to_string()).collect()
    }
}
