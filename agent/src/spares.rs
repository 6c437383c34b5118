//! Sandboxes that stand ready for each slot's next job, like the one that its last job had.
//!
//! A slot keeps one. Docker takes half a second to make another, mostly waiting, so a slot whose jobs come
//! faster than that has several made at once.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use testbed_protocol::api::Hold;
use testbed_protocol::{SandboxId, SlotId};

use crate::journal::{Answer, Journal};
use crate::retry;
use crate::sandbox::{Sandbox, SandboxSpec, Sandboxes};

const MOST_PER_SLOT: usize = 3;
/// A spare that has stood for this long shows that the rush is over.
const CALM: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Spares {
    journal: Arc<Journal>,
    sandboxes: Sandboxes,
    slots: Arc<Mutex<HashMap<SlotId, Stock>>>,
}

#[derive(Default)]
struct Stock {
    /// The oldest first.
    spares: VecDeque<Spare>,
    /// How many to keep beyond the first.
    extra: usize,
}

#[derive(Clone)]
struct Spare {
    id: SandboxId,
    ordered: Instant,
    spec: SandboxSpec,
    /// `None` if it could not be made. The next job then makes its own, and meets the reason.
    made: Shared<BoxFuture<'static, Option<Sandbox>>>,
}

impl Spares {
    pub fn new(journal: Arc<Journal>, sandboxes: Sandboxes) -> Self {
        Self { journal, sandboxes, slots: Arc::default() }
    }

    /// Starts to make the spares that `slot` lacks.
    pub fn renew(&self, slot: SlotId, spec: &SandboxSpec) {
        let mut slots = self.slots.lock();
        let stock = slots.entry(slot).or_default();
        while stock.spares.len() <= stock.extra {
            let id = SandboxId::random();
            if self.journal.add_sandbox(&id, slot).is_err() {
                return;
            }
            let (sandboxes, new_id, new_spec) = (self.sandboxes.clone(), id.clone(), spec.clone());
            let making = tokio::spawn(async move { sandboxes.create(&new_id, &new_spec).await });
            let made = making.map(|made| made.ok()?.ok()).boxed().shared();
            stock.spares.push_back(Spare { id, ordered: Instant::now(), spec: spec.clone(), made });
        }
    }

    /// Gives the slot's first fitting spare to the attempt at `hold`, waiting if it is still being made.
    /// Those before it are removed.
    pub async fn take(&self, hold: &Hold, spec: &SandboxSpec) -> Result<Option<Sandbox>> {
        let first = || self.slots.lock().get(&hold.slot)?.spares.front().cloned();
        while let Some(spare) = first() {
            let late = spare.made.clone().now_or_never().is_none();
            let sandbox = if spare.spec == *spec { spare.made.clone().await } else { None };
            // Nothing is awaited from here on, so the spare is always either the slot's or the attempt's.
            if self.journal.take_sandbox(&spare.id, hold)? != Answer::Applied {
                break;
            }
            let mut slots = self.slots.lock();
            let stock = slots.entry(hold.slot).or_default();
            stock.spares.retain(|other| other.id != spare.id);
            if let Some(sandbox) = sandbox.filter(Sandbox::is_alive) {
                stock.extra = extra_after(stock.extra, late, spare.ordered.elapsed());
                return Ok(Some(sandbox));
            }
            stock.extra = 0;
            let spares = self.clone();
            tokio::spawn(async move {
                spare.made.await;
                retry::briefly("remove a spare", || spares.remove(&spare.id)).await
            });
        }
        Ok(None)
    }

    /// Removes all of a sandbox, and then its row.
    pub async fn remove(&self, id: &SandboxId) -> Result<()> {
        self.sandboxes.destroy(id).await?;
        self.sandboxes.forget(id).await?;
        self.journal.drop_sandbox(id)
    }
}

/// How many extra spares to keep once a job has taken one of this `age`, which came `late` or not.
fn extra_after(extra: usize, late: bool, age: Duration) -> usize {
    match late {
        true => (extra + 1).min(MOST_PER_SLOT - 1),
        false if age >= CALM => 0,
        false => extra,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stock_grows_while_jobs_wait_for_it_and_shrinks_after_a_pause() {
        let soon = Duration::from_secs(1);
        assert_eq!([0, 1, 2].map(|extra| extra_after(extra, true, soon)), [1, 2, 2]);
        assert_eq!([soon, CALM].map(|age| extra_after(2, false, age)), [2, 0]);
    }
}
