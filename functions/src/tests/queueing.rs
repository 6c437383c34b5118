//! Who is served next, and how waiting jobs poll.

use std::time::Duration;

use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::Outcome;
use testbed_protocol::api::*;

use super::world::scene::Scene;
use super::world::*;
use crate::Policy;
use crate::api::Caller;
use crate::model::Stage;
use crate::scaler::Outlook;

/// The position, the milliseconds to the next poll, and the reason.
fn place(view: JobView) -> (u32, u128, String) {
    match view.state {
        JobState::Queued { position, reason, poll_after, .. } => {
            (position, poll_after.as_millis(), reason)
        }
        other => panic!("job {} does not wait: {other:?}", view.job),
    }
}

/// Finishes `held`, and starts the job that the release itself handed the slot to.
async fn next(world: &World, held: &Lease) -> Lease {
    world.finish(held).await;
    let offered = |job: &&crate::model::Job| matches!(job.stage, Stage::Offered { .. });
    let job = world.wire.state().ledger.jobs.values().find(offered).unwrap().claim.job.clone();
    world.start(job.as_str()).await
}

#[tokio::test(start_paused = true)]
async fn worktrees_take_turns_at_one_slot() {
    let world = World::new();
    world.add(Group::Heavy).await;
    let mut held = world.run("a-1", Heavy).await;
    for job in ["a-2", "a-3", "a-4", "b-1", "b-2", "c-1"] {
        world.claim(job, Heavy).await;
    }
    let mut served = Vec::new();
    for _ in 0..6 {
        held = next(&world, &held).await;
        served.push(held.hold.job.to_string());
    }
    assert_eq!(served, ["b-1", "c-1", "a-2", "b-2", "a-3", "a-4"]);
}

#[tokio::test(start_paused = true)]
async fn the_worktree_with_the_fewest_running_goes_first() {
    let world = World::new();
    world.add(Group::Light).await;
    world.add(Group::Heavy).await;
    for (job, kind) in [("a-1", Light), ("a-2", Heavy), ("b-1", Light)] {
        world.run(job, kind).await;
    }
    let held = world.run("c-1", Light).await;
    for job in ["a-3", "b-2", "b-3", "d-1"] {
        world.claim(job, Light).await;
    }
    let queue: Vec<_> =
        world.status().await.queue.into_iter().map(|job| job.job.to_string()).collect();
    assert_eq!(queue, ["d-1", "b-2", "a-3", "b-3"]);
    assert_eq!(next(&world, &held).await.hold.job.as_str(), "d-1");
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_take_a_slot_that_is_being_handed_over() {
    let world = World::new();
    world.add(Group::Heavy).await;
    let held = world.run("a", Heavy).await;
    world.claim("waiter", Heavy).await;
    let ((), newcomer) =
        world.wire.race("waiter", world.finish(&held), world.claim("newcomer", Heavy)).await;
    assert_eq!(place(newcomer).0, 1);
    assert!(world.job("waiter").lease().is_some());
}

#[tokio::test(start_paused = true)]
async fn joining_the_queue_during_a_release_loses_no_wake_up() {
    let world = World::new();
    world.add(Group::Heavy).await;
    let held = world.run("a", Heavy).await;
    let (claimed, ()) =
        world.wire.race("waiter", world.claim("b", Heavy), world.finish(&held)).await;
    let held = lease(claimed);
    world.wire.race("job", world.finish(&held), world.claim("c", Heavy)).await;
    assert!(world.job("c").lease().is_some());
}

#[tokio::test(start_paused = true)]
async fn only_those_who_may_be_next_poll_fast() {
    let world = World::new();
    assert_eq!(
        place(world.claim("a-1", Light).await),
        (1, 500, "no box with a light slot is up".into())
    );
    world.add(Group::Light).await;
    world.run("b-1", Light).await;
    assert_eq!(place(world.claim("a-2", Light).await), (1, 250, "2 of 2 light slots busy".into()));
    for (job, expected) in
        [("b-2", (2, 250)), ("a-3", (3, 750)), ("c-1", (1, 250)), ("d-1", (2, 500))]
    {
        let (position, millis, _) = place(world.claim(job, Light).await);
        assert_eq!((position, millis), expected, "{job}");
    }
    let calls = world.wire.state().calls;
    assert_eq!(place(world.poll("a-3").await).0, 3);
    assert_eq!(world.wire.state().calls - calls, 2, "a poll reads its own two records and no more");
    world.pass(3).await;
    assert_eq!(place(world.poll("a-3").await).0, 5);
    world.cancel("d-1").await;
    for (millis, position) in [(1100, 5), (200, 4)] {
        tokio::time::sleep(Duration::from_millis(millis)).await;
        assert_eq!(
            place(world.poll("a-3").await).0,
            position,
            "the fifth place holds for five polls"
        );
    }
    assert_eq!(
        place(world.poll("a-2").await).1,
        500,
        "a newer worktree with none running is ahead"
    );
}

#[tokio::test(start_paused = true)]
async fn showing_that_the_caller_is_there_costs_a_poll_one_write() {
    let world = World::with(|control| control.policy.poll = Duration::from_secs(2));
    world.claim("a", Heavy).await;
    let calls = world.wire.state().calls;
    world.pass(5).await;
    assert_eq!(world.wire.state().calls - calls, 3);
}

#[test]
fn the_longer_the_queue_the_longer_a_place_holds() {
    let policy = Policy::default();
    for (waiting, job, millis) in [(100, "j10", 2500), (101, "j10", 5000), (500, "j500", 300_000)] {
        let mut scene = Scene::new(&policy);
        scene.queue(Heavy, waiting);
        let place = scene.fleet().place_in_line(&job.parse().unwrap(), Heavy, Outlook::CanGrow);
        assert_eq!(place.stale_at, epoch() + Duration::from_millis(millis), "of {waiting}");
    }
}

#[test]
fn a_waiter_is_told_to_poll_four_times_before_it_would_be_passed_over() {
    let policy = Policy { poll: Duration::from_mins(1), ..Policy::default() };
    let mut scene = Scene::new(&policy);
    scene.queue(Heavy, 1);
    let place = scene.fleet().place_in_line(&"j1".parse().unwrap(), Heavy, Outlook::CanGrow);
    assert_eq!(place.poll_after, Duration::from_secs(5));
    scene.quiet.insert("j1".into());
    for (seconds, waiting) in [(19, 1), (1, 0)] {
        scene.pass(seconds);
        assert_eq!(scene.fleet().waiting(Heavy).count(), waiting);
    }
}

#[test]
fn a_box_that_has_come_up_since_the_last_tick_ends_a_stall() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [id] = scene.add(Group::Heavy);
    scene.occupy(&id, Heavy);
    scene.queue(Heavy, 1);
    let place = scene.fleet().place_in_line(&"j2".parse().unwrap(), Heavy, Outlook::Stalled);
    assert_eq!((place.reason.as_str(), place.stranded), ("1 of 1 heavy slots busy", false));
}

#[tokio::test(start_paused = true)]
async fn a_tick_fills_a_slot_that_nobody_handed_over_and_plans_for_those_who_are_left() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    world.from(&host, heartbeat(Some("no Docker".into()), vec![])).await.unwrap();
    for job in ["a", "b", "c"] {
        world.claim(job, Heavy).await;
    }
    world.from(&host, heartbeat(None, vec![])).await.unwrap();
    let metrics = world.tick().await;
    assert_eq!((metrics.running_jobs, metrics.waiting_jobs), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_silent_waiter_is_passed_over_and_later_dropped() {
    let world = World::new();
    world.add(Group::Heavy).await;
    let held = world.run("a", Heavy).await;
    for job in ["gone", "asleep", "awake"] {
        world.claim(job, Heavy).await;
    }
    world.silence("gone");
    world.silence("asleep");
    world.tick_after(20).await;
    assert_eq!(world.status().await.queue.len(), 1);
    assert_eq!(next(&world, &held).await.hold.job.as_str(), "awake");
    world.watch(299).await;
    assert_eq!(world.outcome("gone"), None);
    world.tick_after(1).await;
    assert_eq!(world.outcome("gone"), Some(Outcome::Cancelled));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_wakes_as_it_is_dropped_keeps_its_place() {
    let world = World::new();
    world.cloud.state().heavy.max = 0;
    world.claim("asleep", Heavy).await;
    world.silence("asleep");
    world.pass(300).await;
    let (_, woken) = world.wire.race("job", world.tick(), world.poll("asleep")).await;
    assert_eq!((place(woken).0, world.outcome("asleep")), (1, None));
}

#[tokio::test(start_paused = true)]
async fn a_job_goes_away_only_when_no_box_comes_up() {
    let world = World::new();
    let (control, id) = (&world.control, "a".parse().unwrap());
    let send = async |caller| {
        control.send_away(&id, &caller, control.now() + Duration::from_mins(5)).await.unwrap()
    };
    world.claim("a", Heavy).await;
    world.tick().await;
    world.tick_after(599).await;
    assert_eq!(send(ada()).await, None);
    assert!(
        !control.keep_away(&id, None, epoch()).await.unwrap()
            && !control.end_away(&id, PASS).await.unwrap()
    );
    world.tick_after(1).await;
    world.pass(2).await;
    assert!(
        matches!(world.poll("a").await.state, JobState::Queued { stranded: true, reason, .. } if reason.ends_with("none comes up"))
    );
    assert_eq!(
        [send(Caller("bob".into())).await, send(ada()).await, send(ada()).await],
        [None, Some(vec![]), None]
    );

    let url = Some("https://github.example/run/1".to_owned());
    assert!(control.keep_away(&id, url.clone(), epoch()).await.unwrap());
    assert!(control.keep_away(&id, None, control.now() + Duration::from_mins(10)).await.unwrap());
    world.tick_after(599).await;
    assert_eq!(world.poll("a").await.state, JobState::Away { url });
    world.tick_after(1).await;
    assert!(matches!(world.outcome("a"), Some(Outcome::Lost { .. })));
    assert!(!control.end_away(&id, PASS).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_fleet_that_failed_is_tried_again_before_the_next_job_goes_away() {
    let world = World::new();
    let stranded = |view: JobView| matches!(view.state, JobState::Queued { stranded: true, .. });
    world.claim("a", Heavy).await;
    world.tick().await;
    world.tick().await;
    world.cancel("a").await;
    world.tick_after(600).await;
    assert_eq!(world.counts(), (0, 0), "its box never registered");

    assert!(!stranded(world.claim("b", Heavy).await));
    world.tick().await;
    world.pass(2).await;
    assert!(stranded(world.poll("b").await), "it need not wait out another boot");
    world.cancel("b").await;
    world.tick().await;
    assert!(stranded(world.claim("c", Heavy).await), "nor need a job that comes during that boot");
    world.boot().await;
    world.start("c").await;
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_away_ends_by_its_report_or_a_cancel() {
    let world = World::new();
    world.cloud.state().heavy.max = 0;
    world.tick().await;
    for job in ["reported", "cancelled"] {
        assert!(place(world.claim(job, Heavy).await).2.ends_with("the group's maximum is 0"));
        let deadline = epoch() + Duration::from_mins(5);
        world.control.send_away(&job.parse().unwrap(), &ada(), deadline).await.unwrap().unwrap();
    }
    assert!(world.control.end_away(&"reported".parse().unwrap(), PASS).await.unwrap());
    world.cancel("cancelled").await;
    world.tick_after(600).await;
    assert_eq!(
        [world.outcome("reported"), world.outcome("cancelled")],
        [Some(PASS), Some(Outcome::Cancelled)]
    );
}
