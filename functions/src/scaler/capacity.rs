//! How many boxes there should be: out for a backlog, in when idle, and over to a new image.

use std::cmp::Reverse;

use jiff::Timestamp;
use testbed_protocol::Kind;
use testbed_protocol::api::Group;

use super::plan::{Action, Planner, Step};
use super::watch::{Watch, roughly};
use super::{Observed, Outlook};
use crate::model::{BoxRecord, BoxState, age};
use crate::policy::slots_of;

/// Adds the boxes that the jobs waiting for `kind` need, less those that are coming.
pub fn scale_out(
    observed: &Observed,
    watch: &Watch,
    groups: &mut [Planner],
    kind: Kind,
) -> Outlook {
    let fleet = &observed.fleet;
    let per_box = |group: &Planner| {
        slots_of(group.view.group).iter().filter(|slot| **slot == kind).count() as u32
    };
    let offering = || groups.iter().filter(|group| per_box(group) > 0);
    let coming_slots: u32 = offering().map(|group| group.coming * per_box(group)).sum();
    let mut coming: u32 = offering().map(|group| group.coming).sum();
    // Light jobs get on-demand boxes only when there can be no spot ones.
    let spot = |group: &Planner| group.view.group == Group::Light;
    let open = |group: &Planner| per_box(group) > 0 && group.view.max > 0;
    let groups = groups.iter_mut().filter(|group| open(group));
    let Some(group) = groups.max_by_key(|group| (!group.stalled(), spot(group))) else {
        return Outlook::Closed;
    };

    let waiting = fleet.waiting(kind).count() as u32;
    let free = fleet.slots(kind).filter(|slot| slot.holder.is_none()).count() as u32;
    let short = waiting.saturating_sub(free + coming_slots);
    if let Some(starved) = fleet.starved_since(kind) {
        let busy = roughly(fleet.policy.busy_for + age(starved, fleet.now));
        let cause = match fleet.slots(kind).next() {
            None => "no box has such a slot".to_owned(),
            Some(_) => format!("every such slot has been busy for {busy}"),
        };
        let jobs = if waiting == 1 { "job waits" } else { "jobs wait" };
        coming += group
            .grow(short.div_ceil(per_box(group)), format!("{waiting} {kind} {jobs}, and {cause}"));
    }
    // Stalled only while a box is being tried for. Else each new job would leave for the fallback
    // before a tick saw it, and a fleet that has been mended would never start again.
    let trying = waiting > 0 || coming > 0;
    let overdue = |since: &Timestamp| age(*since, fleet.now) >= fleet.policy.boot_within;
    if trying && watch.dry.get(&kind).is_some_and(overdue) {
        Outlook::Stalled
    } else if coming > 0 {
        Outlook::Coming(coming)
    } else if group.at_maximum() {
        Outlook::AtMaximum
    } else {
        Outlook::CanGrow
    }
}

impl<'a> Planner<'a> {
    /// Adds as many of `boxes` as the maximum allows, and answers how many that is.
    fn grow(&mut self, boxes: u32, reason: String) -> u32 {
        let added = boxes.min(self.room);
        if added > 0 {
            self.room -= added;
            self.coming += added;
            let clamped = if added < boxes { "; that is the maximum" } else { "" };
            self.growth.push((added, format!("{reason}{clamped}")));
        }
        added
    }

    pub fn grow_action(&mut self) -> Option<Action> {
        let (added, reasons): (Vec<u32>, Vec<String>) = self.growth.drain(..).unzip();
        let desired = self.view.desired + added.iter().sum::<u32>();
        let step = Step::Grow { group: self.view.group, desired };
        (!added.is_empty()).then(|| Action { step, reason: reasons.join("; ") })
    }

    fn at_maximum(&self) -> bool {
        self.view.desired >= self.view.max
    }

    /// The boxes that take jobs now, and will after this plan.
    fn serving(&self) -> Vec<&'a BoxRecord> {
        let usable = self.boxes().filter(|host| self.observed.fleet.usable(host));
        usable.filter(|host| !self.going.contains(&host.id)).collect()
    }

    fn outdated(&self, host: &BoxRecord) -> bool {
        let ami = host.agent.as_ref().and_then(|agent| agent.ami.as_ref());
        ami.zip(self.observed.image.as_ref()).is_some_and(|(own, current)| own != current)
    }

    /// Terminates the boxes that have been idle too long, while the minimum still serves.
    pub fn scale_in(&mut self) {
        if self.wanted() {
            return;
        }
        let (observed, fleet, serving) = (self.observed, &self.observed.fleet, self.serving());
        let above_minimum = (serving.len() as u32).saturating_sub(self.view.min);
        let idle_for = |host: &'a BoxRecord| Some((host, age(host.idle_since()?, fleet.now)));
        let mut idle: Vec<_> = serving.into_iter().filter_map(idle_for).collect();
        idle.retain(|(host, idle)| *idle >= fleet.policy.idle_for && observed.live(&host.id));
        idle.sort_by_key(|(host, idle)| Reverse((self.outdated(host), *idle)));
        idle.truncate(above_minimum.min(self.spare + self.surplus) as usize);
        for (host, idle) in idle {
            self.remove(host, true, format!("it has had no job for {}", roughly(idle)));
        }
    }

    /// Replaces boxes on an old image. Each serves until its successor does, so a new image that
    /// cannot boot costs no capacity.
    pub fn roll_out(&mut self) {
        let Some(image) = &self.observed.image else {
            return;
        };
        let reason = format!("the current image is {image}");
        let (old, fresh): (Vec<_>, Vec<_>) =
            self.serving().into_iter().partition(|host| self.outdated(host));
        for host in fresh.iter().filter(|host| host.state != BoxState::Serving) {
            self.act(Step::Mark { id: host.id.clone(), state: BoxState::Serving }, &reason);
        }
        let fresh = fresh.len() as u32;
        let draining = |host: &&BoxRecord| matches!(host.state, BoxState::Draining { .. });
        let mut underway = self.boxes().filter(draining).count() as u32;
        let (mut awaited, mut unmarked) = (0, Vec::new());
        for host in old {
            match host.state {
                BoxState::Outdated { fresh_wanted } if fresh_wanted <= fresh => {
                    self.remove(host, true, &reason)
                }
                BoxState::Outdated { fresh_wanted } => awaited = awaited.max(fresh_wanted),
                _ => {
                    unmarked.push(host);
                    continue;
                }
            }
            underway += 1;
        }
        // Makes up for a successor that was asked for and did not come.
        self.grow(awaited.saturating_sub(fresh + self.coming), reason.clone());

        unmarked.sort_by_key(|host| host.holders().count());
        let at_once = self.observed.fleet.policy.replace_at_once.saturating_sub(underway);
        for host in unmarked.iter().take(at_once.min(self.room) as usize) {
            self.grow(1, format!("{} is on an old image", host.id));
            let state = BoxState::Outdated { fresh_wanted: fresh + self.coming };
            self.act(Step::Mark { id: host.id.clone(), state }, &reason);
        }
        if self.at_maximum() && !self.stalled() {
            self.replace_in_place(reason);
        }
    }

    /// At the maximum no successor can start first. One old box goes at a time, when it is missed least.
    fn replace_in_place(&mut self, reason: String) {
        if self.coming > 0 || !self.going.is_empty() || self.wanted() {
            return;
        }
        let mut old = self.serving();
        let alone = old.len() == 1;
        old.retain(|host| self.outdated(host) && (!alone || host.idle_since().is_some()));
        let next = old.into_iter().min_by_key(|host| match host.state {
            BoxState::Outdated { fresh_wanted } => (fresh_wanted, 0),
            _ => (u32::MAX, host.holders().count()),
        });
        if let Some(host) = next {
            self.remove(host, false, reason);
        }
    }
}
