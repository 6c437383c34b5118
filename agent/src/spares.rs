//! A sandbox that stands ready for each slot's next job, like the one that its last job had.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use testbed_protocol::api::Hold;
use testbed_protocol::{SandboxId, SlotId};

use crate::journal::{Answer, Journal};
use crate::retry;
use crate::sandbox::{Sandbox, SandboxSpec, Sandboxes};

#[derive(Clone)]
pub struct Spares {
    journal: Arc<Journal>,
    sandboxes: Sandboxes,
    slots: Arc<Mutex<HashMap<SlotId, Spare>>>,
}

#[derive(Clone)]
struct Spare {
    id: SandboxId,
    spec: SandboxSpec,
    /// `None` if it could not be made. The next job then makes its own, and meets the reason.
    made: Shared<BoxFuture<'static, Option<Sandbox>>>,
}

impl Spares {
    pub fn new(journal: Arc<Journal>, sandboxes: Sandboxes) -> Self {
        Self {
            journal,
            sandboxes,
            slots: Arc::default(),
        }
    }

    /// Starts to make a spare for `slot`, unless it has one.
    pub fn renew(&self, slot: SlotId, spec: &SandboxSpec) {
        let (mut slots, id) = (self.slots(), SandboxId::random());
        if slots.contains_key(&slot) || self.journal.add_sandbox(&id, slot).is_err() {
            return;
        }
        let (sandboxes, new_id, new_spec) = (self.sandboxes.clone(), id.clone(), spec.clone());
        let making = tokio::spawn(async move { sandboxes.create(&new_id, &new_spec).await });
        let made = making.map(|made| made.ok()?.ok()).boxed().shared();
        slots.insert(
            slot,
            Spare {
                id,
                spec: spec.clone(),
                made,
            },
        );
    }

    /// Gives the slot's spare to the attempt at `hold`, waiting if it is still being made.
    pub async fn take(&self, hold: &Hold, spec: &SandboxSpec) -> Result<Option<Sandbox>> {
        let Some(spare) = self.slots().get(&hold.slot).cloned() else {
            return Ok(None);
        };
        let sandbox = if spare.spec == *spec {
            spare.made.clone().await
        } else {
            None
        };
        let sandbox = sandbox.filter(Sandbox::is_alive);
        // Nothing is awaited from here on, so the spare is always either the slot's or the attempt's.
        if self.journal.take_sandbox(&spare.id, hold)? != Answer::Applied {
            return Ok(None);
        }
        self.slots().remove(&hold.slot);
        if sandbox.is_none() {
            let spares = self.clone();
            tokio::spawn(async move {
                spare.made.await;
                retry::briefly("remove a spare", || spares.remove(&spare.id)).await
            });
        }
        Ok(sandbox)
    }

    /// Removes all of a sandbox, and then its row.
    pub async fn remove(&self, id: &SandboxId) -> Result<()> {
        self.sandboxes.destroy(id).await?;
        self.sandboxes.forget(id).await?;
        self.journal.drop_sandbox(id)
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<SlotId, Spare>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
