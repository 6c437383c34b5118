//! Replacing boxes that are sick, never came up, run an old image or are under notice.

use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::*;

use super::world::*;
use crate::scaler::{self, Notice};

fn new_image(world: &World) {
    world.cloud.state().image = Some("ami-2".into());
}

/// The images of the boxes that take jobs.
async fn serving(world: &World) -> Vec<String> {
    let boxes = world.status().await.boxes.into_iter().filter(|host| host.draining.is_none());
    boxes.filter_map(|host| host.ami).collect()
}

#[tokio::test(start_paused = true)]
async fn a_sick_box_finishes_its_job_and_is_replaced() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    let held = world.run("a", Heavy).await;
    world.sicken(&host);
    world.tick_after(10).await;
    world.tick_after(7200).await;
    assert_eq!(
        world.status().await.boxes[0].draining.as_deref(),
        Some("unhealthy: /data is 91% full")
    );
    world.finish(&held).await;
    world.tick().await;
    assert_eq!((world.terminated(), world.boot().await.len()), (vec![host], 1));
    let actions: Vec<_> =
        world.status().await.decisions.into_iter().map(|decision| decision.action).collect();
    assert_eq!(actions, ["replace i-1", "drain i-1"]);
}

#[tokio::test(start_paused = true)]
async fn sick_boxes_are_replaced_a_few_at_a_time() {
    let world = World::new();
    world.cloud.state().heavy.min = 5;
    world.cloud.state().launch();
    world.boot().await.iter().for_each(|host| world.sicken(host));
    for terminated in [2, 4, 5] {
        world.tick_after(60).await;
        world.tick_after(60).await;
        assert_eq!((world.terminated().len(), world.counts()), (terminated, (5, 0)));
        world.boot().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_box_that_never_registers_is_replaced_while_a_job_waits_for_it() {
    let world = World::new();
    world.claim("a", Heavy).await;
    for (seconds, terminated) in [(0, 0), (60, 0), (599, 0), (1, 1), (60, 1)] {
        world.tick_after(seconds).await;
        assert_eq!((world.terminated().len(), world.counts()), (terminated, (1, 0)));
    }
    world.cancel("a").await;
    world.tick_after(600).await;
    assert_eq!((world.terminated().len(), world.counts()), (2, (0, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_box_that_never_registers_and_turns_out_to_be_the_minimum_is_replaced() {
    let world = World::new();
    world.cloud.state().heavy.desired = 1;
    world.tick().await;
    world.cloud.state().next_minimum = Some(1);
    for (seconds, terminated) in [(600, 0), (60, 1)] {
        world.tick_after(seconds).await;
        assert_eq!((world.terminated().len(), world.counts()), (terminated, (1, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_box_that_is_sick_from_birth_is_not_replaced_for_nobody() {
    let world = World::new();
    world.sicken(&world.add(Group::Heavy).await);
    world.tick_after(60).await;
    assert_eq!(world.counts(), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_late_registration_and_the_boot_deadline_exclude_each_other() {
    let world = World::new();
    world.cloud.state().heavy.min = 1;
    world.tick().await;
    world.pass(600).await;
    world.wire.race("box", world.tick(), world.boot()).await;
    assert_eq!(world.terminated(), []);

    world.cloud.state().heavy.min = 2;
    world.tick().await;
    world.pass(600).await;
    world.cloud.state().throttle_next = true;
    let late = "i-2".parse().unwrap();
    let (registered, _) =
        world.wire.race("box", world.from(&late, register(None)), world.tick()).await;
    assert_eq!(refusal(registered), "box i-2 is being terminated: it has not registered in 10m");
    world.tick().await;
    assert_eq!(world.terminated(), [late]);
}

#[tokio::test(start_paused = true)]
async fn a_new_image_rolls_out_a_few_at_a_time_without_a_gap() {
    let world = World::new();
    for _ in 0..5 {
        world.add(Group::Heavy).await;
    }
    let held = world.run("long", Heavy).await;
    new_image(&world);
    for _ in 0..5 {
        for _ in 0..2 {
            world.tick_after(60).await;
            assert!(serving(&world).await.len() >= 5);
        }
        assert!(world.boot().await.len() <= 2);
    }
    assert_eq!((serving(&world).await, world.counts()), (vec!["ami-2".to_owned(); 5], (6, 0)));
    world.finish(&held).await;
    world.tick().await;
    assert_eq!((world.terminated().len(), world.counts()), (5, (5, 0)));
}

#[tokio::test(start_paused = true)]
async fn an_image_that_cannot_boot_costs_no_capacity_and_can_be_taken_back() {
    let world = World::new();
    world.cloud.state().heavy.min = 1;
    world.cloud.state().launch();
    world.boot().await;
    new_image(&world);
    for _ in 0..8 {
        world.tick_after(600).await;
        assert_eq!(serving(&world).await, ["ami-1"]);
        assert!(world.counts().0 <= 2);
    }
    assert!(world.terminated().len() >= 2, "it keeps trying");
    world.cloud.state().image = Some("ami-1".into());
    world.tick_after(600).await;
    assert!(world.status().await.decisions.iter().any(|decision| decision.action == "keep i-1"));
    world.tick_after(600).await;
    world.tick_after(600).await;
    assert_eq!((serving(&world).await.len(), world.counts()), (1, (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn at_the_maximum_old_boxes_go_one_at_a_time_when_nobody_waits() {
    let world = World::new();
    world.cloud.state().heavy.max = 2;
    world.add(Group::Heavy).await;
    world.add(Group::Heavy).await;
    let (a, b) = (world.run("a", Heavy).await, world.run("b", Heavy).await);
    world.claim("waiter", Heavy).await;
    new_image(&world);
    world.tick_after(60).await;
    assert_eq!(serving(&world).await.len(), 2);
    world.cancel("waiter").await;
    world.tick_after(60).await;
    world.tick_after(60).await;
    assert_eq!(serving(&world).await.len(), 1);
    world.finish(&a).await;
    world.finish(&b).await;
    for expected in [&["ami-1"][..], &["ami-2"], &["ami-2", "ami-2"]] {
        world.tick_after(60).await;
        world.tick_after(60).await;
        assert_eq!(
            (serving(&world).await, world.counts()),
            (expected.iter().map(|ami| ami.to_string()).collect(), (2, 0))
        );
        world.boot().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_only_possible_box_is_replaced_when_it_is_idle() {
    let world = World::new();
    world.cloud.state().heavy.max = 1;
    let host = world.add(Group::Heavy).await;
    let held = world.run("a", Heavy).await;
    new_image(&world);
    world.tick_after(60).await;
    assert_eq!(serving(&world).await, ["ami-1"]);
    world.finish(&held).await;
    world.tick().await;
    assert_eq!((world.terminated(), world.counts()), (vec![host], (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_spot_notice_drains_the_box_and_lets_its_job_finish() {
    for notice in [Notice::SpotInterruption, Notice::Rebalance] {
        let world = World::new();
        let host = world.add(Group::Light).await;
        let held = world.run("a", Light).await;
        world.events();
        for id in [&host, &host, &"i-stranger".parse().unwrap()] {
            scaler::notice(&world.control, id, notice).await.unwrap();
        }
        assert_eq!(world.events(), ["Box Changed"]);
        assert!(matches!(world.claim("b", Light).await.state, JobState::Queued { .. }));
        world.tick().await;
        assert_eq!((world.counts(), world.terminated()), ((0, 2), vec![]));
        world.finish(&held).await;
        world.tick().await;
        assert_eq!(world.terminated(), [host]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_box_that_its_group_is_ending_gets_no_more_jobs() {
    let world = World::new();
    let host = world.add(Group::Light).await;
    let held = world.run("a", Light).await;
    world.cloud.state().end(&host);
    world.tick().await;
    assert_eq!(world.status().await.boxes[0].draining.as_deref(), Some("its group is ending it"));
    world.finish(&held).await;
}
