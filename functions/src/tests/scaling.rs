//! Scaling out and in.

use testbed_protocol::Kind;
use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::*;

use super::world::*;
use crate::scaler;

async fn queue(world: &World, kind: Kind, jobs: std::ops::Range<u32>) {
    for number in jobs {
        world.claim(&format!("{kind}-{number}"), kind).await;
    }
}

fn wakes(world: &World) -> usize {
    world.events().iter().filter(|event| **event == "Scaler Wake").count()
}

async fn last_decision(world: &World) -> String {
    let Decision { action, reason, .. } = &world.status().await.decisions[0];
    format!("{action}: {reason}")
}

async fn reason(world: &World, job: &str) -> String {
    world.pass(5).await;
    let JobState::Queued { reason, .. } = world.poll(job).await.state else {
        panic!("{job} does not wait")
    };
    reason
}

#[tokio::test(start_paused = true)]
async fn an_empty_fleet_grows_at_once_and_counts_what_is_booting() {
    let world = World::new();
    queue(&world, Heavy, 0..2).await;
    queue(&world, Light, 0..5).await;
    for (seconds, expected) in [(0, 1), (1, 0), (1, 1), (9, 0)] {
        world.pass(seconds).await;
        assert_eq!(wakes(&world), expected, "one for the first job, and one for all the rest");
    }
    world.tick().await;
    assert_eq!(world.counts(), (2, 2), "the two heavy boxes bring two light slots");
    for seconds in [0, 60, 500] {
        world.tick_after(seconds).await;
        assert_eq!(world.counts(), (2, 2));
    }
    assert_eq!(
        reason(&world, "heavy-0").await,
        "no box with a heavy slot is up, 2 boxes are starting"
    );
    assert_eq!(wakes(&world), 0);
    world.boot().await;
    assert_eq!(world.tick().await.running_jobs, 7);
    assert_eq!(world.status().await.decisions.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn two_busy_minutes_add_the_boxes_that_the_backlog_needs() {
    let world = World::new();
    world.add(Group::Heavy).await;
    world.pass(600).await;
    let first = world.run("first", Heavy).await;
    world.pass(50).await;
    queue(&world, Heavy, 0..4).await;
    world.pass(50).await;
    world.finish(&first).await;
    world.start("heavy-0").await;
    world.tick_after(19).await;
    assert_eq!(world.counts(), (1, 0));
    assert_eq!(wakes(&world), 0);
    world.tick_after(1).await;
    assert_eq!(wakes(&world), 1);
    assert_eq!(world.counts(), (4, 0), "a hand-over is no break");
    assert_eq!(
        last_decision(&world).await,
        "grow heavy to 4: 3 heavy jobs wait, and every such slot has been busy for 2m"
    );
}

#[tokio::test(start_paused = true)]
async fn busy_slots_with_no_waiter_add_nothing() {
    let world = World::new();
    world.add(Group::Heavy).await;
    world.run("a", Heavy).await;
    world.tick_after(7200).await;
    assert_eq!((world.counts(), world.terminated()), ((1, 0), vec![]));
}

#[tokio::test(start_paused = true)]
async fn demand_past_the_maximum_is_clamped() {
    let world = World::new();
    world.cloud.state().heavy.max = 2;
    queue(&world, Heavy, 0..3).await;
    world.tick().await;
    assert_eq!(
        last_decision(&world).await,
        "grow heavy to 2: 3 heavy jobs wait, and no box has such a slot; that is the maximum"
    );
    world.boot().await;
    world.start("heavy-0").await;
    world.start("heavy-1").await;
    world.tick_after(300).await;
    assert_eq!(
        reason(&world, "heavy-2").await,
        "2 of 2 heavy slots busy, the group is at its maximum"
    );
}

#[tokio::test(start_paused = true)]
async fn light_jobs_get_on_demand_boxes_only_when_there_is_no_spot() {
    let world = World::new();
    world.cloud.state().light.max = 0;
    queue(&world, Light, 0..2).await;
    world.tick().await;
    assert_eq!(world.counts(), (2, 0));
    queue(&world, Heavy, 0..5).await;
    queue(&world, Light, 2..9).await;
    world.tick().await;
    assert_eq!(world.counts(), (8, 0), "both backlogs share one maximum");

    let world = World::new();
    world.cloud.state().no_spot = true;
    queue(&world, Light, 0..2).await;
    for (seconds, counts) in [(0, (0, 1)), (60, (0, 1)), (599, (0, 1)), (1, (2, 1)), (60, (2, 1))] {
        world.tick_after(seconds).await;
        assert_eq!(world.counts(), counts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_or_unanswered_growth_is_made_once() {
    let world = World::new();
    queue(&world, Heavy, 0..2).await;
    world.cloud.state().throttle_next = true;
    world.tick().await;
    assert_eq!(last_decision(&world).await, "failed to grow heavy to 2: rate exceeded");
    world.cloud.state().lose_next_reply = true;
    world.tick().await;
    world.tick().await;
    assert_eq!(world.counts(), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn ticks_that_overlap_take_turns_and_a_dead_one_blocks_for_a_minute() {
    let world = World::new();
    let tick = async || scaler::tick(&world.control).await.unwrap().is_some();
    queue(&world, Heavy, 0..1).await;
    assert_eq!(world.wire.race("decision", tick(), tick()).await, (true, false));
    assert_eq!(world.wire.race("scaler", tick(), tick()).await, (false, true));
    assert_eq!(world.counts(), (1, 0));

    let die = async || tokio::time::timeout(5 * wire::LATENCY, tick()).await.unwrap_err();
    die().await;
    world.pass(59).await;
    assert!(!tick().await);
    world.pass(1).await;
    assert!(tick().await);
    die().await;
    scaler::forget_lease(&world.control).await.unwrap();
    assert!(tick().await);
}

#[tokio::test(start_paused = true)]
async fn idle_boxes_go_after_an_hour_down_to_the_minimum() {
    let world = World::new();
    world.cloud.state().light.min = 1;
    world.cloud.state().light.max = 4;
    let busy = world.add(Group::Heavy).await;
    let held = world.run("a", Heavy).await;
    let idle = world.add(Group::Heavy).await;
    world.boot().await;
    world.add(Group::Light).await;
    world.tick_after(3599).await;
    assert_eq!(world.counts(), (2, 2));
    world.tick_after(1).await;
    assert_eq!((world.counts(), &world.terminated()[0]), ((1, 1), &idle));
    world.finish(&held).await;
    world.tick_after(3599).await;
    assert_eq!(world.status().await.boxes.len(), 2, "the terminated ones are forgotten");
    world.tick_after(1).await;
    assert_eq!(last_decision(&world).await, format!("terminate {busy}: it has had no job for 1h"));
    world.tick_after(7200).await;
    assert_eq!((world.counts(), world.terminated().len()), ((0, 1), 3));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_lands_after_the_idle_check_keeps_its_box() {
    let world = World::new();
    world.add(Group::Heavy).await;
    world.pass(3600).await;
    let (_, held) = world.wire.race("box", world.tick(), world.run("a", Heavy)).await;
    assert_eq!(world.terminated(), []);
    world.finish(&held).await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_chose_a_box_before_its_drain_does_not_land_there() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    world.pass(3600).await;
    let (claimed, _) = world.wire.race("box", world.claim("a", Heavy), world.tick()).await;
    assert!(matches!(claimed.state, JobState::Queued { .. }));
    assert_eq!(world.terminated(), [host]);
}

#[tokio::test(start_paused = true)]
async fn a_throttled_termination_is_tried_again_and_an_unanswered_one_is_not() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    world.add(Group::Heavy).await;
    world.finish(&world.run("warm", Heavy).await).await;
    world.pass(1800).await;
    world.run("keeps", Heavy).await;
    world.cloud.state().throttle_next = true;
    world.tick_after(1800).await;
    let draining =
        world.status().await.boxes.into_iter().find(|other| other.box_id != host).unwrap();
    assert_eq!(
        (world.counts(), draining.draining.as_deref()),
        ((2, 0), Some("it has had no job for 1h"))
    );
    assert!(
        refusal(world.from(&draining.box_id, register(None)).await).contains("is being terminated")
    );
    world.cloud.state().lose_next_reply = true;
    world.tick_after(60).await;
    world.tick_after(60).await;
    assert_eq!((world.counts(), world.terminated()), ((1, 0), vec![draining.box_id]));
}

#[tokio::test(start_paused = true)]
async fn a_box_that_turns_out_to_be_the_minimum_serves_again() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    world.cloud.state().next_minimum = Some(1);
    world.tick_after(3600).await;
    assert_eq!(world.tally.counts()["refused at the minimum"], 1);
    assert_eq!(world.run("a", Heavy).await.box_id, host);
}

#[tokio::test(start_paused = true)]
async fn an_idle_box_beyond_its_groups_count_goes_without_lowering_it() {
    let world = World::new();
    world.add(Group::Light).await;
    world.add(Group::Light).await;
    world.cloud.state().light.desired = 1;
    world.cloud.state().light.min = 1;
    world.tick_after(3600).await;
    assert_eq!((world.counts(), world.cloud.state().live().len()), ((0, 1), 1));
}

#[tokio::test(start_paused = true)]
async fn metrics_tell_an_empty_fleet_from_a_sick_one() {
    let world = World::new();
    assert_eq!(world.tick().await.embedded("ci")["NoHealthyBox"], 0);
    let host = world.add(Group::Heavy).await;
    world.run("a", Heavy).await;
    world.claim("b", Heavy).await;
    assert_eq!(world.tick().await.embedded("ci")["NoHealthyBox"], 0);
    world.pass(45).await;
    let mut beat = heartbeat(Some("out of inodes".into()), vec![]);
    let disk = DiskUse {
        name: "/data".into(),
        bytes_used: 1,
        bytes_total: 10,
        inodes_used: 9,
        inodes_total: 10,
    };
    beat.vitals.disks = vec![DiskUse::default(), disk];
    world.from(&host, beat).await.unwrap();
    let line = world.tick().await.embedded("ci");
    let directive = &line["_aws"]["CloudWatchMetrics"][0];
    assert_eq!(
        (&directive["Namespace"], &line[directive["Dimensions"][0][0].as_str().unwrap()]),
        (&"Testbed".into(), &"ci".into())
    );
    let names = directive["Metrics"]
        .as_array()
        .unwrap()
        .iter()
        .map(|metric| metric["Name"].as_str().unwrap());
    let values: Vec<_> = names.map(|name| format!("{name}={}", line[name])).collect();
    let expected = "QueueWaitSeconds=45 WaitingJobs=1 RunningJobs=1 Boxes=1 HealthyBoxes=0 DiskPercent=90 NoHealthyBox=1";
    assert_eq!(values.join(" "), expected);
}
