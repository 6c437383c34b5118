//! Since when the scaler has seen each thing that only matters if it lasts. It stores times and
//! never counts ticks, which come irregularly.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::Group;
use testbed_protocol::{BoxId, Kind};

use super::Observed;
use crate::fleet::Fleet;
use crate::model::{BoxRecord, BoxState, Waiter, age};

/// With fewer boxes, one that is silent cannot be told from an outage.
const ENOUGH_TO_TELL: usize = 3;
/// Ticks come at most two minutes apart. A longer gap may hide an outage that stopped them too.
const BLIND_AFTER: Duration = Duration::from_secs(150);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    /// Instances that have not registered.
    pub booting: BTreeMap<BoxId, Timestamp>,
    /// Groups with fewer instances than they should have.
    pub unfilled: BTreeMap<Group, Timestamp>,
    /// Kinds that a job has waited for, and that no box has offered since.
    pub dry: BTreeMap<Kind, Timestamp>,
    /// Boxes that their group does not list.
    missing: BTreeMap<BoxId, Timestamp>,
    silent: BTreeMap<BoxId, Timestamp>,
    /// Some box or waiting job reaches the API.
    some_heard: Option<Timestamp>,
    /// Most boxes do.
    most_heard: Option<Timestamp>,
    updated_at: Option<Timestamp>,
}

impl Watch {
    pub fn update(&mut self, observed: &Observed) {
        let (fleet, now) = (&observed.fleet, observed.fleet.now);
        if self.updated_at.replace(now).is_some_and(|last| age(last, now) > BLIND_AFTER) {
            (self.silent, self.some_heard, self.most_heard) = Default::default();
        }
        let hosts = || fleet.boxes.iter();
        let live = observed.groups.iter().flat_map(|group| &group.live);
        let unregistered = live.filter(|id| hosts().all(|host| host.id != **id));
        carry(&mut self.booting, unregistered.cloned(), now);
        let unfilled =
            observed.groups.iter().filter(|group| group.live.len() < group.desired as usize);
        carry(&mut self.unfilled, unfilled.map(|group| group.group), now);
        let missing = hosts().filter(|host| !observed.live(&host.id));
        carry(&mut self.missing, missing.map(|host| host.id.clone()), now);
        let silent = hosts().filter(|host| !fleet.heard(host));
        carry(&mut self.silent, silent.map(|host| host.id.clone()), now);

        let kinds = [Kind::Heavy, Kind::Light];
        let waits = |kind| fleet.waiting(kind).next().is_some();
        let dry = |&kind: &Kind| {
            fleet.slots(kind).next().is_none() && (waits(kind) || self.dry.contains_key(&kind))
        };
        let dry: Vec<_> = kinds.into_iter().filter(dry).collect();
        carry(&mut self.dry, dry, now);

        let expected =
            || hosts().filter(|host| !matches!(host.state, BoxState::Terminating { .. }));
        let some = expected().any(|host| fleet.heard(host)) || kinds.into_iter().any(waits);
        self.some_heard = some.then(|| self.some_heard.unwrap_or(now));
        // As an outage begins, boxes fall silent one by one: those about to are no witnesses.
        let witnesses =
            expected().filter(|host| fleet.silence(host) < fleet.policy.silent_after / 2);
        let all = expected().count();
        let most = all >= ENOUGH_TO_TELL && 2 * witnesses.count() > all;
        self.most_heard = most.then(|| self.most_heard.unwrap_or(now));
    }

    /// Whether its group is rid of the box. Its absence from one listing does not prove that.
    pub fn gone(&self, observed: &Observed, id: &BoxId) -> bool {
        observed.leaving(id)
            || self.missing.get(id).is_some_and(|since| *since < observed.fleet.now)
    }

    /// Why a box is to be given up, if it is. Its silence counts only from when others were heard,
    /// so the boxes that are last to come back from an outage are not lost for it.
    pub fn lost(&self, observed: &Observed, host: &BoxRecord) -> Option<String> {
        let Fleet { policy, now, .. } = observed.fleet;
        let (noticed, silence) = (*self.silent.get(&host.id)?, observed.fleet.silence(host));
        let lasted = |heard: Option<Timestamp>, limit| {
            heard.is_some_and(|since| age(since.max(noticed), now) >= limit)
        };
        let evidence = if self.gone(observed, &host.id) {
            "and its group no longer has it"
        } else if silence >= policy.lost_after && lasted(self.most_heard, policy.silent_after) {
            "while most boxes are heard"
        } else if lasted(self.some_heard, policy.lost_in_doubt) {
            "while others reach the API"
        } else if age(noticed, now) >= policy.lost_in_outage {
            "which is too long for an outage"
        } else {
            return None;
        };
        Some(format!("silent for {}, {evidence}", roughly(silence)))
    }

    /// Whether a waiting job's caller has gone for good, and not just met an outage.
    pub fn abandoned(&self, fleet: &Fleet, waiter: &Waiter) -> bool {
        let (since, limit) = match self.some_heard {
            Some(heard) => (heard.max(waiter.seen), fleet.policy.waiter_gone_after),
            None if fleet.boxes.is_empty() => (waiter.seen, fleet.policy.waiter_gone_after),
            None => (waiter.seen, fleet.policy.lost_in_outage),
        };
        age(since, fleet.now) >= limit
    }
}

/// Makes `since` hold just the keys that are true now, each with the time when it was first seen.
fn carry<K: Ord>(
    since: &mut BTreeMap<K, Timestamp>,
    keys: impl IntoIterator<Item = K>,
    now: Timestamp,
) {
    let dated = keys.into_iter().map(|key| {
        let first = since.get(&key).copied().unwrap_or(now);
        (key, first)
    });
    *since = dated.collect();
}

pub fn roughly(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(time.as_secs()))
}
