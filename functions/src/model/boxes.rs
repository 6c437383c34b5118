//! A box and its slots, in one record: so a slot cannot be leased while its box is being drained.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::{Assignment, Group, Hold, Vitals};
use testbed_protocol::{BoxId, Digest, Generation, Kind, SlotId};

use super::{Mark, Waiter, clip};
use crate::policy::slots_of;
use crate::table::Record;

const WORKTREES_REMEMBERED: usize = 16;
const LAYERS_REMEMBERED: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BoxRecord {
    pub id: BoxId,
    pub group: Group,
    pub state: BoxState,
    /// `None` for a box that was ended because it never registered: this record keeps it out.
    pub agent: Option<Agent>,
    pub registered_at: Timestamp,
    pub slots: Vec<Slot>,
    /// The worktrees that it served last, the latest first.
    pub served: Vec<Served>,
    /// When it last refused a job as unhealthy. Only a later heartbeat can say that it is well.
    pub sick_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum BoxState {
    Serving,
    /// On an old image. It serves until its group has so many boxes on the new one.
    Outdated {
        fresh_wanted: u32,
    },
    /// It finishes its jobs and takes no more. With `shrink`, nothing is to replace it.
    Draining {
        reason: String,
        shrink: bool,
    },
    /// It has no job, and its group has been or will be told to end it.
    Terminating {
        reason: String,
        shrink: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agent {
    pub address: SocketAddr,
    pub certificate: Digest,
    pub ami: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub id: SlotId,
    pub kind: Kind,
    pub generation: Generation,
    pub holder: Option<Holder>,
    /// Since when it has had a job, or a job waiting for it, without a break.
    pub busy_since: Timestamp,
    pub freed_at: Timestamp,
    /// The layer of its last job, which no heartbeat may have listed yet.
    pub layer: Option<Mark>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub assignment: Assignment,
    pub worktree: Mark,
    /// Unless it is pulled by then.
    pub expires: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Served {
    pub worktree: Mark,
    pub project: Mark,
    pub at: Timestamp,
}

impl Record for BoxRecord {
    const PARTITION: &'static str = "box";

    fn key(&self) -> String {
        self.id.to_string()
    }
}

impl BoxState {
    /// Why the box takes no more jobs, if it does not.
    pub fn leaving(&self) -> Option<&str> {
        match self {
            Self::Serving | Self::Outdated { .. } => None,
            Self::Draining { reason, .. } | Self::Terminating { reason, .. } => Some(reason),
        }
    }
}

impl BoxRecord {
    pub fn new(id: BoxId, group: Group, agent: Option<Agent>, now: Timestamp) -> Self {
        let slot = |(id, kind)| Slot {
            id: SlotId(id),
            kind,
            // So that it rises even for a box that was forgotten, and turns up again.
            generation: Generation(now.as_millisecond().unsigned_abs()),
            holder: None,
            busy_since: now,
            freed_at: now,
            layer: None,
        };
        Self {
            id,
            group,
            state: BoxState::Serving,
            agent,
            registered_at: now,
            slots: (0..).zip(slots_of(group)).map(slot).collect(),
            served: Vec::new(),
            sick_at: None,
        }
    }

    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.slots.iter().filter_map(|slot| slot.holder.as_ref())
    }

    /// The holder whose job, slot and generation are those of `hold`.
    pub fn holder_mut(&mut self, hold: &Hold) -> Option<&mut Holder> {
        let mut holders = self.slots.iter_mut().filter_map(|slot| slot.holder.as_mut());
        holders.find(|holder| holder.assignment.hold == *hold)
    }

    pub fn free_slot(&self, kind: Kind) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.kind == kind && slot.holder.is_none())
    }

    /// `None` while it has a job.
    pub fn idle_since(&self) -> Option<Timestamp> {
        let last_freed = self.slots.iter().map(|slot| slot.freed_at).max();
        last_freed.filter(|_| self.holders().next().is_none())
    }

    /// Fills the free slot that `holder` names.
    pub(crate) fn fill(&mut self, holder: Holder, waiter: &Waiter, now: Timestamp) {
        self.serve(&holder, now);
        let slot = &mut self.slots[usize::from(holder.assignment.hold.slot.0)];
        if waiter.since > slot.freed_at {
            slot.busy_since = now;
        }
        slot.generation = holder.assignment.hold.generation;
        slot.holder = Some(holder);
    }

    /// Frees the slot of `hold`, or answers `None` if that is not its holder.
    pub(crate) fn free(&mut self, hold: &Hold, now: Timestamp) -> Option<&mut Slot> {
        let holder = self.holder_mut(hold)?.clone();
        self.serve(&holder, now);
        let slot = &mut self.slots[usize::from(hold.slot.0)];
        slot.holder = None;
        slot.freed_at = now;
        Some(slot)
    }

    fn serve(&mut self, holder: &Holder, at: Timestamp) {
        let (worktree, project) = (holder.worktree, Mark::of(holder.assignment.project.as_str()));
        self.served.retain(|served| served.worktree != worktree);
        self.served.insert(0, Served { worktree, project, at });
        self.served.truncate(WORKTREES_REMEMBERED);
    }
}

impl Holder {
    pub fn expired(&self, now: Timestamp) -> bool {
        !self.assignment.pulled && self.expires <= now
    }
}

/// A box's last heartbeat. It has a record of its own, so that it never conflicts with a claim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Beat {
    pub id: BoxId,
    pub at: Timestamp,
    pub vitals: Vitals,
    pub layers: Vec<Mark>,
}

impl Beat {
    pub fn new(id: BoxId, mut vitals: Vitals, layers: &[String], at: Timestamp) -> Self {
        vitals.unhealthy.iter_mut().for_each(|reason| clip(reason, 300));
        vitals.disks.truncate(4);
        vitals.disks.iter_mut().for_each(|disk| clip(&mut disk.name, 100));
        let layers = layers.iter().take(LAYERS_REMEMBERED).map(|key| Mark::of(key)).collect();
        Self { id, at, vitals, layers }
    }
}

impl Record for Beat {
    const PARTITION: &'static str = "beat";

    fn key(&self) -> String {
        self.id.to_string()
    }

    /// A heartbeat that races the removal of its box leaves one behind.
    fn expires(&self) -> Option<Timestamp> {
        Some(self.at + std::time::Duration::from_hours(7 * 24))
    }
}
