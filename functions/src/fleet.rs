//! One reading of the boxes and the queue, and where it would put a job. Its parts are read apart,
//! so it only proposes: the commit that follows checks the records that it relies on.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use testbed_protocol::api::Group;
use testbed_protocol::{BoxId, Kind};

use crate::model::{Beat, BoxRecord, Slot, Waiter, age};
use crate::table::Stored;
use crate::{Control, Policy};

#[derive(Clone, Debug)]
pub struct Fleet<'a> {
    pub policy: &'a Policy,
    pub now: Timestamp,
    pub boxes: Vec<Stored<BoxRecord>>,
    pub beats: BTreeMap<BoxId, Beat>,
    pub waiters: Vec<Stored<Waiter>>,
}

impl Control {
    /// Three queries side by side, however many boxes there are.
    pub(crate) async fn fleet(&self) -> Result<Fleet<'_>> {
        self.fleet_with(self.table.list()).await
    }

    pub(crate) async fn fleet_with(
        &self,
        waiters: impl Future<Output = Result<Vec<Stored<Waiter>>>>,
    ) -> Result<Fleet<'_>> {
        // Taken first, so that a slow read cannot make anybody look silent.
        let now = self.now();
        let (boxes, beats, waiters) =
            tokio::try_join!(self.table.list(), self.table.list::<Beat>(), waiters)?;
        let beats = beats.into_iter().map(|beat| (beat.id.clone(), beat.into_inner())).collect();
        Ok(Fleet { policy: &self.policy, now, boxes, beats, waiters })
    }
}

impl Fleet<'_> {
    pub fn seen_at(&self, host: &BoxRecord) -> Timestamp {
        self.beats.get(&host.id).map_or(host.registered_at, |beat| beat.at)
    }

    pub fn silence(&self, host: &BoxRecord) -> Duration {
        age(self.seen_at(host), self.now)
    }

    pub fn heard(&self, host: &BoxRecord) -> bool {
        self.silence(host) < self.policy.silent_after
    }

    /// Whether it may be given a job.
    pub fn usable(&self, host: &BoxRecord) -> bool {
        let well = |beat: &Beat| beat.vitals.unhealthy.is_none() && host.sick_at < Some(beat.at);
        host.state.leaving().is_none()
            && self.heard(host)
            && self.beats.get(&host.id).is_some_and(well)
    }

    /// The slots of `kind` on usable boxes, free or not.
    pub fn slots(&self, kind: Kind) -> impl Iterator<Item = &Slot> {
        let usable = self.boxes.iter().filter(|host| self.usable(host));
        usable.flat_map(|host| &host.slots).filter(move |slot| slot.kind == kind)
    }

    /// The jobs that wait for a slot of `kind`, less those whose callers have fallen silent.
    pub fn waiting(&self, kind: Kind) -> impl Iterator<Item = &Stored<Waiter>> {
        let heard = |waiter: &Waiter| age(waiter.seen, self.now) < self.policy.waiter_silent_after;
        self.waiters.iter().filter(move |waiter| waiter.kind == kind && heard(waiter))
    }

    /// The index of the best box with a free slot for `waiter`: one that holds its layer, then its
    /// project, then spot, then the busiest. Ties go to the oldest, so that the others go idle.
    pub fn place(&self, waiter: &Waiter) -> Option<usize> {
        let open = |host: &BoxRecord| self.usable(host) && host.free_slot(waiter.kind).is_some();
        let merit = |host: &BoxRecord| {
            let listed = self.beats.get(&host.id).into_iter().flat_map(|beat| &beat.layers);
            let mut layers = listed.chain(host.slots.iter().flat_map(|slot| &slot.layer));
            (
                layers.any(|layer| Some(*layer) == waiter.layer),
                host.served.iter().any(|served| served.project == waiter.project),
                host.group == Group::Light,
                host.holders().count(),
                Reverse(host.registered_at),
            )
        };
        let open = (0..self.boxes.len()).filter(|&index| open(&self.boxes[index]));
        open.min_by_key(|&index| Reverse(merit(&self.boxes[index])))
    }
}
