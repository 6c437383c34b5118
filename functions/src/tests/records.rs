//! What the records allow by themselves. Two Lambdas' readings and clocks differ, so a handler may ask
//! for any move at any time.

use std::time::Duration;

use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::Group;

use super::world::epoch;
use super::world::scene::Scene;
use crate::Policy;
use crate::model::{BoxState, Job, Release, Stage};
use crate::table::Record;

fn pulled(job: Job) -> Job {
    let stage = Stage::Running { lease: job.lease().unwrap().clone() };
    Job { stage, started_at: Some(epoch()), attempts: 1, ..job }
}

#[test]
fn only_a_queued_job_gets_a_lease_and_only_of_a_box_that_serves() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [id] = scene.add(Group::Light);
    let (leased, queued) = (scene.occupy(&id, Light), scene.job(Light));
    scene.edit(&id, |host| {
        assert!(queued.leased(host, &policy, epoch()).is_some());
        assert_eq!(leased.leased(host, &policy, epoch()), None);
        host.state = BoxState::Draining { reason: "it is old".into(), shrink: false };
        assert_eq!(queued.leased(host, &policy, epoch()), None);
    });
}

#[test]
fn a_job_and_its_slot_agree_on_when_a_lease_expires() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [id] = scene.add(Group::Heavy);
    let offered = scene.occupy(&id, Heavy);
    let running = pulled(offered.clone());
    let mut holder = scene.edit(&id, |host| host.holders().next().unwrap().clone());
    for (job, seconds, expired) in
        [(&offered, 59, false), (&offered, 60, true), (&running, 60, false)]
    {
        let now = epoch() + Duration::from_secs(seconds);
        holder.assignment.pulled = *job == running;
        assert_eq!(holder.expired(now), expired, "{:?} at {seconds}", job.stage);
        assert_eq!(job.released(&Release::Expired, &policy, now).is_some(), expired);
    }
}

#[test]
fn a_job_that_waits_again_shows_no_start() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [id] = scene.add(Group::Light);
    let lost = Release::BoxLost { reason: "it is silent".into() };
    let (job, _) = pulled(scene.occupy(&id, Light)).released(&lost, &policy, epoch()).unwrap();
    assert_eq!((job.summary().started_at, job.stage), (None, Stage::Queued));
}

#[test]
fn a_slot_is_busy_without_a_break_if_the_next_job_was_there_when_it_was_freed() {
    let policy = Policy::default();
    for (gap, busy_from) in [(0, 0), (1, 61)] {
        let mut scene = Scene::new(&policy);
        let [id] = scene.add(Group::Heavy);
        let hold = scene.occupy(&id, Heavy).lease().unwrap().hold.clone();
        scene.pass(60);
        let now = scene.fleet().now;
        assert!(scene.edit(&id, |host| host.free(&hold, now).is_some()));
        scene.pass(gap);
        scene.occupy(&id, Heavy);
        let slot = scene.fleet().slots(Heavy).next().unwrap();
        assert_eq!(slot.busy_since, epoch() + Duration::from_secs(busy_from));
    }
}

#[test]
fn a_box_and_a_waiter_are_never_tidied_away_and_burden_no_index() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    scene.add::<1>(Group::Heavy);
    scene.queue(Heavy, 1);
    let (host, waiter) = (&scene.observed.fleet.boxes[0], &scene.observed.fleet.waiters[0]);
    assert_eq!([host.expires(), host.created(), waiter.expires(), waiter.created()], [None; 4]);
}
