//! Carries out a plan's actions. A box is terminated only after a commit has shown that it has no job
//! and can get none. Each action can stop half way: the next plan sees how far it got.

use anyhow::{Context, Result};
use testbed_protocol::{BoxId, Outcome, Problem};

use super::Observed;
use super::plan::{Action, Step};
use crate::Control;
use crate::events::Change;
use crate::groups::Terminated;
use crate::leases::Tries;
use crate::model::{Beat, BoxRecord, BoxState, Job, Release};
use crate::table::{Stored, Write};

impl Control {
    pub(super) async fn execute(&self, observed: &Observed<'_>, action: &Action) -> Result<()> {
        let Action { step, reason } = action;
        let fleet = &observed.fleet;
        let seen = |id: &BoxId| {
            fleet.boxes.iter().find(|host| host.id == *id).context("it was not observed")
        };
        let done = match step {
            Step::Grow { group, desired } => {
                self.groups.grow(*group, *desired).await?;
                true
            }
            Step::Mark { id, state } => self.move_serving_box(id, state).await?,
            Step::Drain { id, shrink } => return self.drain(id, reason, *shrink).await,
            Step::GiveUp { id } => return self.give_up(id, reason, observed.live(id)).await,
            Step::Retire { id, shrink } => {
                self.retire(seen(id)?, reason, *shrink, observed.live(id)).await?
            }
            Step::Discard { id, group, shrink } => {
                let state = BoxState::Terminating { reason: reason.clone(), shrink: *shrink };
                let barred =
                    BoxRecord { state, ..BoxRecord::new(id.clone(), *group, None, fleet.now) };
                let (bar, barred) = Stored::create(barred);
                self.table.commit(&[bar]).await?.applied()
                    && self.retire(&barred, reason, *shrink, true).await?
            }
            Step::Forget { id } => {
                let writes = [seen(id)?.delete(), Write::remove::<Beat>(id.to_string())];
                return self.table.commit(&writes).await.map(drop);
            }
            Step::DropWaiter { job } => {
                let waiter = fleet.waiters.iter().find(|waiter| waiter.job == *job);
                // If the waiter is unchanged at the commit, the job was queued when it was read.
                if let Some((job, waiter)) = self.table.get::<Job>(job).await?.zip(waiter) {
                    let outcome = match job.attempts {
                        0 => Outcome::Cancelled,
                        _ => Outcome::Lost {
                            problem: Problem::new(
                                "its box was lost, and its caller did not come back",
                                "run it again",
                            ),
                        },
                    };
                    self.end_unleased(&job, waiter.delete(), outcome).await?;
                }
                return Ok(());
            }
        };
        if done {
            self.decided(step.to_string(), reason).await;
        }
        Ok(())
    }

    /// Changes the state of a box that takes jobs. `false` if it takes none, or does not exist.
    async fn move_serving_box(&self, id: &BoxId, state: &BoxState) -> Result<bool> {
        let mut tries = Tries::default();
        loop {
            tries.next().await?;
            let host = self.table.get::<BoxRecord>(id).await?;
            let Some(host) = host.filter(|host| host.state.leaving().is_none()) else {
                return Ok(false);
            };
            let moved = BoxRecord { state: state.clone(), ..(*host).clone() };
            if self.table.commit(&[host.replace(&moved)]).await?.applied() {
                return Ok(true);
            }
        }
    }

    pub(super) async fn drain(&self, id: &BoxId, reason: &str, shrink: bool) -> Result<()> {
        let state = BoxState::Draining { reason: reason.to_owned(), shrink };
        if self.move_serving_box(id, &state).await? {
            self.decided(Step::Drain { id: id.clone(), shrink }.to_string(), reason).await;
            self.box_changed(id, Change::Draining, reason).await;
        }
        Ok(())
    }

    pub(super) async fn give_up(&self, id: &BoxId, reason: &str, live: bool) -> Result<()> {
        // First, so that no job takes the place of one that is evicted.
        self.move_serving_box(id, &BoxState::Draining { reason: reason.to_owned(), shrink: false })
            .await?;
        let host = self.table.get::<BoxRecord>(id).await?;
        let Some(host) = host.filter(|host| !matches!(host.state, BoxState::Terminating { .. }))
        else {
            return Ok(());
        };
        self.decided(Step::GiveUp { id: id.clone() }.to_string(), reason).await;
        self.box_changed(id, Change::Lost, reason).await;
        let why = Release::BoxLost { reason: reason.to_owned() };
        for holder in host.holders() {
            self.evict(id, &holder.assignment.hold, &why).await?;
        }
        if let Some(host) = self.table.get::<BoxRecord>(id).await? {
            self.retire(&host, reason, false, live).await?;
        }
        Ok(())
    }

    /// Ends a box, and its instance if that is `live`. `false` if the box stays after all.
    async fn retire(
        &self,
        host: &Stored<BoxRecord>,
        reason: &str,
        shrink: bool,
        live: bool,
    ) -> Result<bool> {
        let state = BoxState::Terminating { reason: reason.to_owned(), shrink };
        let (close, closed) = host.succeed(BoxRecord { state, ..(**host).clone() });
        if host.idle_since().is_none() || !self.table.commit(&[close]).await?.applied() {
            return Ok(false);
        }
        if live && self.groups.terminate(&host.id, shrink).await? == Terminated::AtMinimum {
            // Back to what it was. If that is `Terminating`, an earlier call may have worked.
            self.table.commit(&[closed.replace(host)]).await?.applied();
            return Ok(false);
        }
        self.box_changed(&host.id, Change::Terminated, reason).await;
        Ok(true)
    }
}
