//! Telling a lost box from an outage, and what becomes of its jobs.

use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::*;
use testbed_protocol::{BoxId, Outcome};

use super::world::*;
use crate::model::Stage;
use crate::scaler::{self, Notice};

/// So many boxes, each with a heavy job named for it.
async fn busy_fleet(world: &World, boxes: u32) -> Vec<Lease> {
    let mut leases = Vec::new();
    for _ in 0..boxes {
        let host = world.add(Group::Heavy).await;
        leases.push(world.run(host.as_str(), Heavy).await);
    }
    world.tick().await;
    leases
}

async fn lose(world: &World, host: &BoxId) {
    world.cloud.state().end(host);
    scaler::notice(&world.control, host, Notice::Gone).await.unwrap();
}

#[track_caller]
fn loss(world: &World, job: &str) -> String {
    let Some(Outcome::Lost { problem }) = world.outcome(job) else {
        panic!("{:?}", world.job(job))
    };
    problem.message
}

#[tokio::test(start_paused = true)]
async fn one_silent_box_among_many_is_lost_after_90_seconds() {
    let world = World::new();
    let held = busy_fleet(&world, 3).await.remove(0);
    world.silence(&held.box_id);
    world.tick_after(40).await;
    world.tick_after(49).await;
    assert_eq!(world.outcome("i-1"), None);
    world.events();
    world.tick_after(1).await;
    assert_eq!(
        loss(&world, "i-1"),
        "box i-1 was lost: silent for 1m 30s, while most boxes are heard"
    );
    assert_eq!(world.events(), ["Box Changed", "Job Ended", "Box Changed"]);
    assert_eq!((world.terminated(), world.counts()), (vec![held.box_id.clone()], (3, 0)));

    let orders = world.from(&held.box_id, heartbeat(None, vec![held.hold.clone()])).await.unwrap();
    assert_eq!(orders.refused, std::slice::from_ref(&held.hold));
    assert_eq!(world.report(&held, verdict(PASS)).await, Reported::Superseded);
}

#[tokio::test(start_paused = true)]
async fn with_too_few_boxes_to_tell_the_scaler_waits_longer() {
    for (boxes, silent) in [(2, 1), (4, 2)] {
        let world = World::new();
        busy_fleet(&world, boxes).await[..silent]
            .iter()
            .for_each(|held| world.silence(&held.box_id));
        world.tick_after(60).await;
        world.watch(239).await;
        assert_eq!(world.terminated(), []);
        world.tick_after(1).await;
        assert!(loss(&world, "i-1").ends_with("while others reach the API"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_ends_no_job_and_no_box() {
    let world = World::new();
    let leases = busy_fleet(&world, 3).await;
    let idle = world.add(Group::Light).await;
    world.claim("waiter", Heavy).await;
    for name in ["i-1", "i-2", "i-3", idle.as_str(), "waiter"] {
        world.silence(name);
    }
    world.watch(3700).await;
    // The tick comes when some have called in again, and the others are about to.
    for names in [["i-1", "i-2", idle.as_str()], ["i-3", "waiter", "waiter"]] {
        names.into_iter().for_each(|name| world.revive(name));
        world.tick_after(10).await;
    }
    assert_eq!(
        (world.terminated(), world.outcome("waiter")),
        (vec![idle], None),
        "that one was only idle"
    );
    for held in &leases {
        world.finish(held).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_stops_the_ticks_too_ends_nothing() {
    let world = World::new();
    busy_fleet(&world, 3).await;
    world.claim("waiter", Heavy).await;
    world.silence("i-1");
    world.tick_after(30).await;
    world.silence("waiter");
    world.tick_after(3 * 3600).await;
    assert_eq!([world.outcome("i-1"), world.outcome("waiter")], [None, None]);
}

#[tokio::test(start_paused = true)]
async fn boxes_that_are_about_to_fall_silent_are_no_witnesses() {
    let world = World::new();
    busy_fleet(&world, 3).await;
    world.silence("i-1");
    world.pass(15).await;
    world.silence("i-2");
    world.tick_after(15).await;
    world.revive("i-2");
    world.tick_after(100).await;
    assert_eq!(world.outcome("i-1"), None);
    world.tick_after(30).await;
    assert!(loss(&world, "i-1").ends_with("while most boxes are heard"));
}

#[tokio::test(start_paused = true)]
async fn a_lone_silent_box_is_given_up_in_the_end_or_for_a_waiting_job() {
    let world = World::new();
    world.silence(&busy_fleet(&world, 1).await[0].box_id);
    world.tick_after(60).await;
    world.watch(7190).await;
    assert_eq!(world.terminated(), []);
    world.tick_after(10).await;
    assert!(loss(&world, "i-1").ends_with("too long for an outage"));

    let world = World::new();
    world.cloud.state().heavy.max = 1;
    world.silence(&busy_fleet(&world, 1).await[0].box_id);
    world.claim("waiter", Heavy).await;
    world.tick_after(60).await;
    world.watch(240).await;
    world.boot().await;
    world.start("waiter").await;
}

#[tokio::test(start_paused = true)]
async fn missing_from_one_listing_is_not_a_death() {
    let world = World::new();
    let held = busy_fleet(&world, 1).await.remove(0);
    let hide = || world.cloud.state().hidden = Some(held.box_id.clone());
    for _ in 0..3 {
        hide();
        world.tick_after(60).await;
    }
    world.tick().await;
    world.silence(&held.box_id);
    hide();
    world.tick_after(120).await;
    world.tick_after(60).await;
    assert_eq!(
        (world.outcome("i-1"), world.status().await.boxes[0].draining.clone()),
        (None, None)
    );

    for _ in 0..2 {
        hide();
        world.tick_after(60).await;
    }
    assert!(loss(&world, "i-1").ends_with("and its group no longer has it"));

    hide();
    world.tick().await;
    assert_eq!(world.boot().await, [held.box_id], "it was forgotten, and is there after all");
    assert!(world.run("a", Heavy).await.hold.generation > held.hold.generation);
}

#[tokio::test(start_paused = true)]
async fn a_light_job_is_retried_once_and_only_for_a_caller_who_is_there() {
    let world = World::new();
    world.add(Group::Light).await;
    let first = world.run("a", Light).await;
    world.run("orphan", Light).await;
    world.silence("orphan");
    let other = world.add(Group::Light).await;
    lose(&world, &first.box_id).await;
    world.tick().await;
    let second = world.start("a").await;
    assert_eq!((&second.box_id, world.job("a").attempts), (&other, 2));
    assert_eq!(world.report(&first, verdict(PASS)).await, Reported::Superseded);
    assert_eq!(world.job("orphan").stage, Stage::Queued);
    world.watch(300).await;
    assert_eq!(loss(&world, "orphan"), "its box was lost, and its caller did not come back");
    lose(&world, &other).await;
    assert_eq!(loss(&world, "a"), "box i-2 was lost: its instance has ended");
}

#[tokio::test(start_paused = true)]
async fn heavy_and_detached_jobs_are_placed_again_only_if_they_had_not_begun() {
    for begun in [false, true] {
        let world = World::new();
        let host = world.add(Group::Heavy).await;
        world.claim("heavy", Heavy).await;
        world.ask(Claim { detached: true, ..claim("detached", Light) }).await.unwrap();
        for job in ["heavy", "detached"].into_iter().filter(|_| begun) {
            world.start(job).await;
        }
        lose(&world, &host).await;
        for job in ["heavy", "detached"] {
            assert_eq!(world.outcome(job).map(|outcome| outcome.name()), begun.then_some("lost"));
        }
    }
}
