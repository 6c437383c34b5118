//! Hands free slots to waiting jobs.
//!
//! Whoever frees a slot or joins the queue commits that first, and dispatches afterwards on a fresh
//! reading. Of two who race, one therefore sees both changes, and no wake-up is lost. If it dies
//! in between, the polls of the queue's head and the scaler's tick dispatch too.

use anyhow::Result;
use testbed_protocol::Kind;

use crate::Control;
use crate::fleet::Fleet;
use crate::model::{Job, Release, Waiter};
use crate::table::pause;

/// A refusal mostly means that another dispatcher is doing the same work.
const ROUNDS: u32 = 3;
/// The leases that one call takes back, and grants of a kind. The polls of the queue do the rest.
const AT_ONCE: usize = 32;

impl Control {
    /// For after a slot was freed. It costs one query when nobody waits, and cannot fail the call.
    pub(crate) async fn hand_over(&self) {
        let work = async {
            let waiters = self.table.list::<Waiter>().await?;
            if !waiters.is_empty() {
                self.dispatch(self.fleet_with(async { Ok(waiters) }).await?).await?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = work.await {
            tracing::warn!("cannot hand a slot over: {error:#}");
        }
    }

    /// Takes back expired leases and fills free slots. The answer is the fleet after that.
    pub(crate) async fn dispatch<'a>(&'a self, mut fleet: Fleet<'a>) -> Result<Fleet<'a>> {
        if self.expire_leases(&fleet).await? {
            fleet = self.fleet().await?;
        }
        for round in 0..ROUNDS {
            let heavy_done = self.fill(&mut fleet, Kind::Heavy).await?;
            let light_done = self.fill(&mut fleet, Kind::Light).await?;
            if heavy_done && light_done {
                break;
            }
            pause(round).await;
            fleet = self.fleet().await?;
        }
        Ok(fleet)
    }

    /// Whether there were any.
    async fn expire_leases(&self, fleet: &Fleet<'_>) -> Result<bool> {
        let mut expired = Vec::new();
        for host in &fleet.boxes {
            let holders = host.holders().filter(|holder| holder.expired(fleet.now));
            expired.extend(holders.map(|holder| (&host.id, &holder.assignment.hold)));
        }
        for (box_id, hold) in expired.iter().take(AT_ONCE) {
            self.evict(box_id, hold, &Release::Expired).await?;
        }
        Ok(!expired.is_empty())
    }

    /// `false` if `fleet` turned out to be stale.
    async fn fill(&self, fleet: &mut Fleet<'_>, kind: Kind) -> Result<bool> {
        let free = fleet.slots(kind).filter(|slot| slot.holder.is_none()).count();
        if free == 0 {
            return Ok(true);
        }
        let line = fleet.line(kind).into_iter().take(free.min(AT_ONCE));
        let next: Vec<Waiter> = line.map(|turn| turn.waiter.clone()).collect();
        for waiter in next {
            let job = self.table.get::<Job>(&waiter.job).await?;
            let Some((job, index)) = job.zip(fleet.place(&waiter)) else {
                return Ok(false);
            };
            let Some(host) = self.grant(&job, &fleet.boxes[index]).await? else {
                return Ok(false);
            };
            fleet.boxes[index] = host;
            fleet.waiters.retain(|other| other.job != waiter.job);
        }
        Ok(true)
    }
}
