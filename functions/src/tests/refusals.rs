//! Late, mistaken and racing writers. Each is refused, and changes nothing.

use futures::future::join_all;
use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::*;
use testbed_protocol::{BoxId, Digest, Generation, Outcome, SlotId};

use super::world::*;
use crate::api::{Caller, Handle};
use crate::model::Stage;

/// The lease with one part wrong at a time, each borrowed from a real neighbour if it can be.
fn near_misses(held: &Lease, neighbour: &Lease, other_box: &BoxId) -> Vec<Lease> {
    let with = |hold| Lease { hold, ..held.clone() };
    vec![
        Lease { box_id: other_box.clone(), ..held.clone() },
        Lease { box_id: "i-unknown".parse().unwrap(), ..held.clone() },
        with(Hold { job: neighbour.hold.job.clone(), ..held.hold.clone() }),
        with(Hold { job: "unknown".parse().unwrap(), ..held.hold.clone() }),
        with(Hold { slot: neighbour.hold.slot, ..held.hold.clone() }),
        with(Hold { slot: SlotId(9), ..held.hold.clone() }),
        with(Hold { generation: Generation(held.hold.generation.0 - 1), ..held.hold.clone() }),
        with(Hold { generation: Generation(held.hold.generation.0 + 1), ..held.hold.clone() }),
    ]
}

#[tokio::test(start_paused = true)]
async fn only_the_exact_holder_can_pull_renew_or_report() {
    let world = World::new();
    let [host, other_box] = [world.add(Group::Light).await, world.add(Group::Light).await];
    let (held, neighbour) = (lease(world.claim("a", Light).await), world.run("b", Light).await);
    let misses = near_misses(&held, &neighbour, &other_box);
    for _pulled in [false, true] {
        let commits = world.commits();
        for miss in &misses {
            assert!(
                refusal(world.from(&miss.box_id, pull(miss)).await)
                    .ends_with("has no such lease on this box")
            );
            assert_eq!(world.report(miss, verdict(PASS)).await, Reported::Superseded, "{miss:?}");
        }
        let forged = Pull { ticket: Digest::of(b"guess"), ..pull(&held) };
        assert_eq!(refusal(world.from(&host, forged).await), "job a has another ticket");
        assert_eq!(world.commits(), commits);
        world.start("a").await;
    }
    let wrong: Vec<_> = misses[2..].iter().map(|miss| miss.hold.clone()).collect();
    let holds = [&wrong[..], &[held.hold.clone(), neighbour.hold]].concat();
    assert_eq!(world.from(&host, heartbeat(None, holds)).await.unwrap().refused, wrong);
    let elsewhere = world.from(&other_box, heartbeat(None, vec![held.hold.clone()])).await.unwrap();
    assert_eq!(elsewhere.refused, [held.hold]);
}

#[tokio::test(start_paused = true)]
async fn strangers_and_unknown_names_are_refused() {
    let world = World::new();
    world.add(Group::Heavy).await;
    world.claim("a", Heavy).await;
    let (stranger, job, commits) =
        ("i-9".parse().unwrap(), || "b".parse().unwrap(), world.commits());
    assert_eq!(
        refusal(world.from(&stranger, register(None)).await),
        "box i-9 is in neither of this fleet's groups"
    );
    assert_eq!(
        refusal(world.from(&stranger, heartbeat(None, vec![])).await),
        "box i-9 is not registered"
    );
    assert_eq!(
        refusal(world.ask(Unlock { box_id: stranger, jobs: vec![] }).await),
        "there is no box i-9"
    );
    assert_eq!(refusal(world.ask(Poll { job: job() }).await), "there is no job \"b\"");
    assert_eq!(
        refusal(world.ask(Cancel { job: job(), problem: None }).await),
        "there is no job \"b\""
    );
    assert_eq!(refusal(world.ask(claim("a", Light)).await), "another job has the id a");
    let by_another = claim("a", Heavy).handle(&world.control, Caller("bob".into())).await;
    assert_eq!(refusal(by_another), "another job has the id a");
    assert_eq!(world.commits(), commits);
}

#[tokio::test(start_paused = true)]
async fn a_lease_expires_only_until_it_is_pulled() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    let (late, _) = (lease(world.claim("late", Heavy).await), world.claim("in-time", Light).await);
    world.pass(59).await;
    let running = world.start("in-time").await;
    world.pass(1).await;
    assert_eq!(refusal(world.from(&host, pull(&late)).await), "job late let its lease expire");
    let next = world.run("next", Heavy).await;
    assert_eq!((next.hold.slot, world.job("late").stage), (late.hold.slot, Stage::Queued));
    world.silence("late");
    world.finish(&next).await;
    assert_eq!(world.job("late").stage, Stage::Queued, "it waits for a sign of its caller");
    assert_eq!(
        lease(world.poll("late").await).hold.generation,
        Generation(next.hold.generation.0 + 1)
    );
    world.pass(60).await;
    assert_eq!(
        world.start("late").await.hold.generation,
        Generation(next.hold.generation.0 + 2),
        "its own poll renews it"
    );
    world.tick_after(24 * 3600).await;
    world.finish(&running).await;
}

#[tokio::test(start_paused = true)]
async fn an_unlocked_holder_is_told_to_stop_and_cannot_touch_the_next() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    let (stuck, neighbour) = (world.run("stuck", Heavy).await, world.run("neighbour", Light).await);
    world.claim("next", Heavy).await;
    let unlock = Unlock { box_id: host.clone(), jobs: vec![stuck.hold.job.clone()] };
    assert_eq!(world.ask(unlock.clone()).await.unwrap(), unlock.jobs);
    assert!(world.job("next").lease().is_some());
    assert_eq!(world.ask(unlock).await.unwrap(), [], "a repeat spares the next job");
    let next = world.start("next").await;
    assert!(next.hold.generation > stuck.hold.generation);
    let holds = vec![stuck.hold.clone(), neighbour.hold];
    assert_eq!(
        world.from(&host, heartbeat(None, holds)).await.unwrap().refused,
        std::slice::from_ref(&stuck.hold)
    );
    assert_eq!(world.report(&stuck, verdict(PASS)).await, Reported::Superseded);
    assert!(
        matches!(world.outcome("stuck"), Some(Outcome::Lost { problem }) if problem.message.contains("ada unlocked"))
    );
    world.finish(&next).await;
}

#[tokio::test(start_paused = true)]
async fn of_two_claims_for_one_slot_the_slower_queues() {
    let world = World::new();
    world.add(Group::Heavy).await;
    let (slower, faster) =
        world.wire.race("job", world.claim("a", Heavy), world.claim("b", Heavy)).await;
    assert!(matches!((slower.state, faster.state), (JobState::Queued { .. }, JobState::Leased(_))));
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_loses_twice_gets_its_slot_through_the_queue() {
    // The losers' pauses are random, and must leave them racing each other.
    fastrand::seed(1);
    let world = World::new();
    world.add(Group::Light).await;
    world.add(Group::Light).await;
    world.events();
    let views = join_all(["a", "b", "c"].map(|job| world.claim(job, Light))).await;
    assert!(views.iter().all(|view| matches!(view.state, JobState::Leased(_))), "{views:?}");
    assert_eq!(world.events(), ["Job Queued"]);
}

#[tokio::test(start_paused = true)]
async fn a_doubled_claim_gets_one_lease_or_one_place() {
    let world = World::new();
    world.add(Group::Light).await;
    for kind in [Light, Heavy] {
        let job = kind.to_string();
        let (slower, faster) =
            world.wire.race("job", world.claim(&job, kind), world.claim(&job, kind)).await;
        assert_eq!(slower, faster);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pull_and_a_cancel_agree_on_who_was_first() {
    let world = World::new();
    let host = world.add(Group::Light).await;
    let held = lease(world.claim("a", Light).await);
    let (pulled, _) =
        world.wire.race("job", world.from(&host, pull(&held)), world.cancel("a")).await;
    assert_eq!(refusal(pulled), "job a has no such lease on this box");

    world.claim("b", Light).await;
    let (cancelled, held) = world.wire.race("job", world.cancel("b"), world.start("b")).await;
    assert_eq!((lease(cancelled), world.job("b").stop), (held, Some(Outcome::Cancelled)));
}

#[tokio::test(start_paused = true)]
async fn of_two_endings_the_first_is_the_outcome() {
    let world = World::new();
    let host = world.add(Group::Light).await;
    let (a, b) = (world.run("a", Light).await, world.run("b", Light).await);
    let unlock = |held: &Lease| {
        world.ask(Unlock { box_id: host.clone(), jobs: vec![held.hold.job.clone()] })
    };
    let (late, _) = world.wire.race("job", world.report(&a, verdict(PASS)), unlock(&a)).await;
    assert_eq!(late, Reported::Superseded);
    let (late, ()) = world.wire.race("job", unlock(&b), world.finish(&b)).await;
    assert_eq!((late.unwrap(), world.outcome("b")), (vec![], Some(PASS)));
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_skips_a_job_that_was_cancelled_under_it() {
    let world = World::new();
    world.add(Group::Heavy).await;
    let held = world.run("a", Heavy).await;
    world.claim("b", Heavy).await;
    world.claim("c", Heavy).await;
    world.wire.race("waiter", world.finish(&held), world.cancel("b")).await;
    assert_eq!(world.outcome("b"), Some(Outcome::Cancelled));
    assert!(world.job("c").lease().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_restarted_agent_does_not_undo_a_lease_made_meanwhile() {
    let world = World::new();
    let host = world.add(Group::Heavy).await;
    let ((), held) = world.wire.race("box", world.register(&host), world.run("a", Heavy)).await;
    world.finish(&held).await;
}
