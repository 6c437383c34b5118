//! The planner: a pure function from what was observed to actions with reasons.
//!
//! This file finds the boxes that must go. [`super::capacity`] decides how many there should be.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use testbed_protocol::api::Group;
use testbed_protocol::{BoxId, JobId, Kind};

use super::watch::{Watch, roughly};
use super::{Observed, Outlook};
use crate::groups::GroupView;
use crate::model::{BoxRecord, BoxState, age};
use crate::policy::slots_of;

#[derive(Debug)]
pub struct Plan {
    pub actions: Vec<Action>,
    pub outlooks: BTreeMap<Kind, Outlook>,
}

#[derive(Debug)]
pub struct Action {
    pub step: Step,
    pub reason: String,
}

#[derive(Debug)]
pub enum Step {
    Grow {
        group: Group,
        desired: u32,
    },
    /// Moves a box between serving and outdated. It takes jobs in both states.
    Mark {
        id: BoxId,
        state: BoxState,
    },
    Drain {
        id: BoxId,
        shrink: bool,
    },
    /// Terminates a box, if it has had no job since it was observed.
    Retire {
        id: BoxId,
        shrink: bool,
    },
    /// Takes a box's jobs from it, and terminates it.
    GiveUp {
        id: BoxId,
    },
    /// Terminates an instance, unless it has registered by now.
    Discard {
        id: BoxId,
        group: Group,
        shrink: bool,
    },
    /// Removes the records of a terminated box.
    Forget {
        id: BoxId,
    },
    DropWaiter {
        job: JobId,
    },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Grow { group, desired } => write!(f, "grow {group} to {desired}"),
            Self::Mark { id, state: BoxState::Serving } => write!(f, "keep {id}"),
            Self::Mark { id, .. } => write!(f, "start replacing {id}"),
            Self::Drain { id, .. } => write!(f, "drain {id}"),
            Self::Retire { id, shrink: true } | Self::Discard { id, shrink: true, .. } => {
                write!(f, "terminate {id}")
            }
            Self::Retire { id, .. } | Self::Discard { id, .. } => write!(f, "replace {id}"),
            Self::GiveUp { id } => write!(f, "give up {id}"),
            Self::Forget { id } => write!(f, "forget {id}"),
            Self::DropWaiter { job } => write!(f, "drop job {job}"),
        }
    }
}

/// One group's part of the plan, and its counts as they will be once that is carried out.
pub struct Planner<'a> {
    pub observed: &'a Observed<'a>,
    pub watch: &'a Watch,
    pub view: &'a GroupView,
    pub actions: Vec<Action>,
    /// The boxes that this plan takes out of service.
    pub going: BTreeSet<&'a BoxId>,
    /// Boxes that are booting, or will be.
    pub coming: u32,
    /// How many more may be added.
    pub room: u32,
    /// How many more may be terminated with nothing in their place.
    pub spare: u32,
    /// Instances beyond the group's count, which it will not replace.
    pub surplus: u32,
    /// The boxes that this plan adds, and why.
    pub growth: Vec<(u32, String)>,
}

pub fn plan(observed: &Observed, watch: &Watch) -> Plan {
    let fleet = &observed.fleet;
    let mut groups: Vec<_> =
        observed.groups.iter().map(|view| Planner::new(observed, watch, view)).collect();
    for group in &mut groups {
        group.await_the_booting();
        group.remove_the_unfit();
    }
    let mut outlooks = BTreeMap::new();
    // Heavy first: its boxes bring light slots too.
    for kind in [Kind::Heavy, Kind::Light] {
        outlooks.insert(kind, super::capacity::scale_out(observed, watch, &mut groups, kind));
    }
    let mut actions = Vec::new();
    for mut group in groups {
        group.scale_in();
        group.roll_out();
        // The count is absolute, so it is set before any termination lowers it.
        actions.extend(group.grow_action());
        actions.append(&mut group.actions);
    }
    let abandoned = fleet.waiters.iter().filter(|waiter| watch.abandoned(fleet, waiter));
    actions.extend(abandoned.map(|waiter| Action {
        step: Step::DropWaiter { job: waiter.job.clone() },
        reason: "its caller stopped waiting".into(),
    }));
    Plan { actions, outlooks }
}

impl<'a> Planner<'a> {
    fn new(observed: &'a Observed, watch: &'a Watch, view: &'a GroupView) -> Self {
        let live = view.live.len() as u32;
        let mut planner = Self {
            observed,
            watch,
            view,
            actions: Vec::new(),
            going: BTreeSet::new(),
            coming: 0,
            room: 0,
            spare: view.desired.saturating_sub(view.min),
            surplus: live.saturating_sub(view.desired),
            growth: Vec::new(),
        };
        if !planner.stalled() {
            planner.coming = view.desired.saturating_sub(live);
            planner.room = view.max.saturating_sub(view.desired);
        }
        planner
    }

    /// Whether the group has failed to launch what it was asked for, as when there is no spot capacity.
    pub fn stalled(&self) -> bool {
        let (fleet, unfilled) = (&self.observed.fleet, self.watch.unfilled.get(&self.view.group));
        unfilled.is_some_and(|since| age(*since, fleet.now) >= fleet.policy.boot_within)
    }

    pub fn boxes(&self) -> impl Iterator<Item = &'a BoxRecord> + use<'a> {
        let group = self.view.group;
        self.observed.fleet.boxes.iter().map(|host| &**host).filter(move |host| host.group == group)
    }

    /// Whether a job waits that a box of this group could run.
    pub fn wanted(&self) -> bool {
        let mut kinds = slots_of(self.view.group).into_iter();
        kinds.any(|kind| self.observed.fleet.waiting(kind).next().is_some())
    }

    pub fn act(&mut self, step: Step, reason: impl Into<String>) {
        self.actions.push(Action { step, reason: reason.into() });
    }

    /// Counts the termination of a live instance, and answers whether it is to lower the count.
    fn count_termination(&mut self, shrink: bool) -> bool {
        if self.surplus > 0 {
            self.surplus -= 1;
        } else if shrink && self.spare > 0 {
            self.spare -= 1;
            return true;
        } else {
            self.coming += 1;
        }
        false
    }

    /// Terminates a box that has no job, and drains one that has.
    pub fn remove(&mut self, host: &'a BoxRecord, shrink: bool, reason: impl Into<String>) {
        let id = host.id.clone();
        self.going.insert(&host.id);
        if host.idle_since().is_some() {
            let shrink = self.observed.live(&id) && self.count_termination(shrink);
            self.act(Step::Retire { id, shrink }, reason);
        } else if host.state.leaving().is_none() {
            self.act(Step::Drain { id, shrink }, reason);
        }
    }

    /// Counts the instances that may still register, and terminates those that are overdue.
    fn await_the_booting(&mut self) {
        let (watch, fleet) = (self.watch, &self.observed.fleet);
        for (id, since) in watch.booting.iter().filter(|(id, _)| self.view.live.contains(id)) {
            let waited = age(*since, fleet.now);
            if waited < fleet.policy.boot_within {
                self.coming += 1;
            } else {
                // An image that cannot boot would else be replaced for ever, for nobody.
                let shrink = self.count_termination(!self.wanted());
                let step = Step::Discard { id: id.clone(), group: self.view.group, shrink };
                self.act(step, format!("it has not registered in {}", roughly(waited)));
            }
        }
    }

    fn remove_the_unfit(&mut self) {
        let (observed, watch, fleet) = (self.observed, self.watch, &self.observed.fleet);
        let mut sick = Vec::new();
        for host in self.boxes() {
            let id = host.id.clone();
            let complaint = fleet.beats.get(&id).and_then(|beat| beat.vitals.unhealthy.as_ref());
            if let BoxState::Terminating { reason, shrink } = &host.state {
                if watch.gone(observed, &id) {
                    self.act(Step::Forget { id }, reason);
                } else if observed.live(&id) {
                    self.remove(host, *shrink, reason);
                }
            } else if let Some(reason) = watch.lost(observed, host) {
                if observed.live(&id) {
                    self.count_termination(false);
                }
                self.act(Step::GiveUp { id }, reason);
            } else if let BoxState::Draining { reason, shrink } = &host.state {
                self.remove(host, *shrink, reason);
            } else if observed.leaving(&id) {
                self.remove(host, false, "its group is ending it");
            } else if let Some(complaint) = complaint {
                sick.push((host, complaint));
            }
        }
        // They get no job meanwhile, and a fault that they share must not restart the fleet at once.
        let at_once = fleet.policy.replace_at_once.saturating_sub(self.coming);
        for (host, complaint) in sick.into_iter().take(at_once as usize) {
            // An image that is sick from birth would else be replaced for ever, for nobody.
            let shrink = host.served.is_empty() && !self.wanted();
            self.remove(host, shrink, format!("unhealthy: {complaint}"));
        }
    }
}
