//! The scaler: observe, plan, act. It is the only writer of the groups.
//!
//! A tick trusts nothing but what it reads, and holds a lease in the table while it works. So ticks
//! may be doubled, late, missed or cut short, and the next one still reaches the right state.

mod capacity;
mod execute;
mod metrics;
pub(crate) mod plan;
mod wake;
pub(crate) mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
pub use metrics::Metrics;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::Decision;
use testbed_protocol::{BoxId, Kind};
use watch::Watch;

use crate::Control;
use crate::fleet::Fleet;
use crate::groups::GroupView;
use crate::table::{Record, Stored, Write};

/// Longer than the Lambda's timeout, so it never runs out under a live tick.
const LEASE: Duration = Duration::from_secs(60);
/// A tick starts no action after this long, and leaves the rest to the next.
const WORK: Duration = Duration::from_secs(35);

/// What one tick leaves for the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Memory {
    leased_until: Option<Timestamp>,
    watch: Watch,
    outlooks: BTreeMap<Kind, Outlook>,
}

impl Memory {
    const KEY: &str = "memory";
}

impl Record for Memory {
    const PARTITION: &'static str = "scaler";

    fn key(&self) -> String {
        Self::KEY.to_owned()
    }
}

/// What a job that waits for a kind of slot can hope for, as of the last tick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outlook {
    #[default]
    CanGrow,
    Coming(u32),
    AtMaximum,
    /// The maximum is 0.
    Closed,
    /// Jobs have waited for longer than a boot may take, and no box has come up.
    Stalled,
}

/// A decision, kept for `testbed status`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Decided {
    key: String,
    kept_until: Timestamp,
    pub decision: Decision,
}

impl Record for Decided {
    const PARTITION: &'static str = "decision";

    fn key(&self) -> String {
        self.key.clone()
    }

    fn expires(&self) -> Option<Timestamp> {
        Some(self.kept_until)
    }

    fn created(&self) -> Option<Timestamp> {
        Some(self.decision.at)
    }
}

/// All that a plan is made from.
pub(crate) struct Observed<'a> {
    pub fleet: Fleet<'a>,
    pub groups: Vec<GroupView>,
    pub image: Option<String>,
}

impl Observed<'_> {
    fn live(&self, id: &BoxId) -> bool {
        self.groups.iter().any(|group| group.live.contains(id))
    }

    fn leaving(&self, id: &BoxId) -> bool {
        self.groups.iter().any(|group| group.leaving.contains(id))
    }
}

/// News about one box that should not wait for the tick to find it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    SpotInterruption,
    Rebalance,
    /// It has ended for certain, with whatever ran on it.
    Gone,
}

/// Acts on a notice. One about a stranger's instance does nothing.
pub async fn notice(control: &Control, id: &BoxId, notice: Notice) -> Result<()> {
    match notice {
        Notice::SpotInterruption => {
            control.drain(id, "EC2 is taking the spot instance back", false).await
        }
        Notice::Rebalance => {
            control.drain(id, "EC2 may soon take the spot instance back", false).await
        }
        Notice::Gone => control.give_up(id, "its instance has ended", false).await,
    }
}

/// Brings the fleet one step closer to what it should be. `None` if another tick is at work.
pub async fn tick(control: &Control) -> Result<Option<Metrics>> {
    let started = control.now();
    let Some(leased) = take_lease(control, started).await? else {
        return Ok(None);
    };
    let mut memory = Memory { leased_until: None, ..(*leased).clone() };
    let metrics = work(control, &mut memory, started + WORK).await;
    // Refused only if the lease ran out, and then a later tick knows better.
    control.table.commit(&[leased.replace(&memory)]).await?.applied();
    metrics.map(Some)
}

/// Frees the lease of a tick that died. Only for a process that knows that it is the only scaler.
pub async fn forget_lease(control: &Control) -> Result<()> {
    if let Some(memory) = control.table.get::<Memory>(Memory::KEY).await? {
        let freed = Memory { leased_until: None, ..(*memory).clone() };
        control.table.commit(&[memory.replace(&freed)]).await?.applied();
    }
    Ok(())
}

async fn take_lease(control: &Control, now: Timestamp) -> Result<Option<Stored<Memory>>> {
    let leased_until = Some(now + LEASE);
    let (write, leased) = match control.table.get::<Memory>(Memory::KEY).await? {
        None => Stored::create(Memory { leased_until, ..Memory::default() }),
        Some(memory) if memory.leased_until > Some(now) => return Ok(None),
        Some(memory) => memory.succeed(Memory { leased_until, ..(*memory).clone() }),
    };
    Ok(control.table.commit(&[write]).await?.applied().then_some(leased))
}

async fn work(control: &Control, memory: &mut Memory, deadline: Timestamp) -> Result<Metrics> {
    // The groups are read before the table, so a box that registers in between is in both.
    let (groups, image) = tokio::join!(control.groups.describe(), control.groups.image());
    let fleet = control.dispatch(control.fleet().await?).await?;
    control.end_overdue_errands().await?;
    let image = image.unwrap_or_else(|error| {
        tracing::warn!("replacing no box for its image: {error:#}");
        None
    });
    let observed = Observed { fleet, groups: groups?, image };
    memory.watch.update(&observed);
    let plan = plan::plan(&observed, &memory.watch);
    memory.outlooks = plan.outlooks;
    for action in plan.actions.iter().take_while(|_| control.now() < deadline) {
        if let Err(error) = control.execute(&observed, action).await {
            tracing::error!("cannot {}: {error:#}", action.step);
            control.decided(format!("failed to {}", action.step), &format!("{error:#}")).await;
        }
    }
    Ok(Metrics::of(&observed.fleet))
}

impl Control {
    pub(crate) async fn outlook(&self, kind: Kind) -> Result<Outlook> {
        let memory = self.table.get::<Memory>(Memory::KEY).await?;
        Ok(memory.and_then(|memory| memory.outlooks.get(&kind).copied()).unwrap_or_default())
    }

    /// Keeps a decision. The fleet does not depend on that, so a failure is only logged.
    async fn decided(&self, action: String, reason: &str) {
        tracing::info!(reason, "{action}");
        let (at, mut reason) = (self.now(), reason.to_owned());
        crate::model::clip(&mut reason, 500);
        let decided = Decided {
            key: format!("{at:.6} {action}"),
            kept_until: at + self.policy.history,
            decision: Decision { at, action, reason },
        };
        if let Err(error) = self.table.commit(&[Write::overwrite(&decided)]).await {
            tracing::warn!("cannot keep a decision: {error:#}");
        }
    }
}
