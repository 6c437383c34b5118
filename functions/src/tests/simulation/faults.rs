//! The faults that last a while, and what operators do meanwhile.

use std::rc::Rc;

use testbed_protocol::api::{Status, Unlock};
use tokio::time::sleep;

use super::{Sim, seconds};
use crate::scaler::{self, Notice};
use crate::tests::world::{ada, chance};

pub async fn weather(sim: Rc<Sim>) {
    let set = |faults: f64, page| {
        sim.world.wire.state().faults = faults / 10.0;
        sim.world.wire.state().page = page;
        sim.world.cloud.state().faults = faults;
    };
    while sim.stormy.get() {
        // Short pages let a listing show half of a commit.
        set(0.1, chance(0.2).then_some(3));
        sleep(seconds(10..50)).await;
        if sim.strikes("API outage", 0.04) {
            sim.world.wire.state().down = chance(0.5);
            sim.api_down.set(true);
            sleep(seconds(60..400)).await;
            sim.api_down.set(false);
            sim.world.wire.state().down = false;
        }
        if sim.strikes("new image", 0.04) {
            sim.world.cloud.state().image = Some(format!("ami-{}", fastrand::u8(1..4)));
        }
        if sim.strikes("spot comes or goes", 0.04) {
            sim.world.cloud.state().no_spot ^= true;
        }
        sim.spawn(operator(sim.clone()));
        sim.spawn(misfortune(sim.clone()));
    }
    set(0.0, None);
    sim.world.cloud.state().no_spot = false;
}

async fn operator(sim: Rc<Sim>) {
    if chance(0.3)
        && let Some(Ok(status)) = sim.call(&ada(), &Status {}).await
        && let Some(host) = fastrand::choice(status.boxes)
        && sim.strikes("unlock", 0.3)
    {
        let jobs = host.slots.into_iter().filter_map(|slot| Some(slot.job?.job)).collect();
        sim.call(&ada(), &Unlock { box_id: host.box_id, jobs }).await;
    }
}

/// Befalls one box.
async fn misfortune(sim: Rc<Sim>) {
    let Some((id, agent)) = fastrand::choice(sim.agents.borrow().clone()) else {
        return;
    };
    let spot = sim.world.cloud.state().light.live.contains(&id);
    if sim.strikes("box partitioned", 0.12) {
        agent.hurt.set(true);
        agent.partitioned.set(true);
        sleep(seconds(20..400)).await;
        agent.partitioned.set(false);
    } else if sim.strikes("box sick", 0.05) {
        agent.sick.set(true);
    } else if sim.strikes("box unlisted", 0.1) {
        sim.world.cloud.state().hidden = Some(id);
    } else if spot && sim.strikes("spot reclaimed", 0.25) {
        if chance(0.5) {
            scaler::notice(&sim.world.control, &id, Notice::SpotInterruption).await.ok();
            sleep(seconds(0..120)).await;
        }
        agent.hurt.set(true);
        sim.world.cloud.state().end(&id);
    }
}
