//! A caller as the control plane sees it: it claims, polls, connects, and sometimes cancels or vanishes.

use std::rc::Rc;

use testbed_protocol::Kind;
use testbed_protocol::api::{Cancel, Claim, JobState, Poll};
use tokio::time::sleep;

use super::{Sim, seconds};
use crate::tests::world::{ada, chance, claim};

pub async fn run(sim: Rc<Sim>, number: u32) {
    let kind = if chance(0.35) { Kind::Heavy } else { Kind::Light };
    let claim =
        Claim { detached: chance(0.1), ..claim(&format!("w{}-{number}", fastrand::u8(..4)), kind) };
    let (me, job) = (ada(), claim.job.clone());
    let mut view = sim.insist(&me, &claim).await.unwrap();
    loop {
        if sim.strikes("caller vanished", 0.015) {
            return;
        }
        if sim.strikes("caller cancelled", 0.015) {
            view = sim.insist(&me, &Cancel { job: job.clone(), problem: None }).await.unwrap();
        }
        match &view.state {
            JobState::Queued { poll_after, .. } => sleep(*poll_after).await,
            JobState::Leased(lease) => {
                let agent = || {
                    sim.agents
                        .borrow()
                        .get(&lease.box_id)
                        .cloned()
                        .filter(|agent| !agent.partitioned.get())
                };
                if sim.strikes("caller slept", 0.05) {
                    sleep(seconds(30..120)).await;
                }
                match agent() {
                    Some(agent) if agent.connect(&sim, lease).await => {}
                    _ => sleep(seconds(5..15)).await,
                }
                while agent().is_some_and(|agent| agent.runs(&lease.hold)) {
                    sleep(seconds(1..2)).await;
                }
            }
            JobState::Ended { verdict, .. } => {
                return assert_eq!(
                    sim.world.outcome(job.as_str()).as_ref(),
                    Some(&verdict.outcome)
                );
            }
            JobState::Away { .. } => unreachable!("there is no fallback"),
        }
        view = sim.insist(&me, &Poll { job: job.clone() }).await.unwrap();
    }
}
