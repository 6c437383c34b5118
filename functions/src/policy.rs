//! The control plane's timers and sizes. In a Lambda each is read from `TESTBED_<FIELD>`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use testbed_protocol::api::{Group, SlotSpec};
use testbed_protocol::{Kind, SlotId, duration, limits};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// How long every slot of a kind must have been busy before a waiting job adds boxes.
    #[serde(with = "duration")]
    pub busy_for: Duration,
    /// How long a box above the minimum may have no job.
    #[serde(with = "duration")]
    pub idle_for: Duration,
    /// How long a new box counts as coming. It is replaced if it has not registered by then.
    #[serde(with = "duration")]
    pub boot_within: Duration,
    /// How many boxes of a group are replaced at a time.
    pub replace_at_once: u32,

    #[serde(with = "duration")]
    pub heartbeat: Duration,
    /// A box that has been silent this long gets no job.
    #[serde(with = "duration")]
    pub silent_after: Duration,
    /// A silent box is lost after this long, if most of three or more boxes are heard.
    #[serde(with = "duration")]
    pub lost_after: Duration,
    /// The same, if some box or waiting job is heard.
    #[serde(with = "duration")]
    pub lost_in_doubt: Duration,
    /// The same, if nobody is heard, as when the API is down.
    #[serde(with = "duration")]
    pub lost_in_outage: Duration,

    /// How long a lease waits for its caller to connect.
    #[serde(with = "duration")]
    pub connect_within: Duration,
    /// How often the head of the queue polls. Those behind it poll more slowly.
    #[serde(with = "duration")]
    pub poll: Duration,
    /// A waiting job that has not polled for this long is passed over.
    #[serde(with = "duration")]
    pub waiter_silent_after: Duration,
    /// A waiting job that has not polled for this long is ended.
    #[serde(with = "duration")]
    pub waiter_gone_after: Duration,
    /// How long ended jobs and the scaler's decisions are kept.
    #[serde(with = "duration")]
    pub history: Duration,

    /// The memory of a heavy slot.
    pub heavy_mib: u64,
    /// The memory of a light slot.
    pub light_mib: u64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            busy_for: Duration::from_mins(2),
            idle_for: Duration::from_mins(60),
            boot_within: Duration::from_mins(10),
            replace_at_once: 2,
            heartbeat: Duration::from_secs(10),
            silent_after: Duration::from_secs(30),
            lost_after: Duration::from_secs(90),
            lost_in_doubt: Duration::from_mins(4),
            lost_in_outage: Duration::from_hours(2),
            connect_within: Duration::from_secs(60),
            poll: Duration::from_millis(250),
            waiter_silent_after: Duration::from_secs(20),
            waiter_gone_after: limits::REATTACH,
            history: Duration::from_hours(14 * 24),
            heavy_mib: 11 * 1024,
            light_mib: 4 * 1024,
        }
    }
}

impl Policy {
    pub(crate) fn slot(&self, slot: SlotId, kind: Kind) -> SlotSpec {
        let mib = match kind {
            Kind::Heavy => self.heavy_mib,
            Kind::Light => self.light_mib,
        };
        SlotSpec { slot, kind, memory: mib * limits::MIB }
    }
}

/// The slots of a group's boxes. Heavy jobs never run on spot because it has no slot for them.
pub(crate) fn slots_of(group: Group) -> [Kind; 2] {
    match group {
        Group::Heavy => [Kind::Heavy, Kind::Light],
        Group::Light => [Kind::Light, Kind::Light],
    }
}
