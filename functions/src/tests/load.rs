//! Many claimers, many boxes and long queues.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::*;
use testbed_protocol::{Problem, limits};
use tokio::time::{Instant, sleep};

use super::world::wire::LATENCY;
use super::world::*;
use crate::embedded::Engine;
use crate::model::{Agent, Beat, BoxRecord, Job, Waiter};
use crate::table::Write;

/// Repeats a call that failed without a refusal, as the client does.
async fn insist<T>(call: impl AsyncFn() -> Result<T>) -> T {
    loop {
        match call().await {
            Ok(answer) => return answer,
            Err(error) => assert!(!error.is::<Problem>(), "{error}"),
        }
        sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn sixty_four_claimers_share_four_slots() {
    for faults in [0.0, 0.04] {
        fastrand::seed(64);
        let world = World::with(|control| control.policy.silent_after = Duration::MAX);
        world.add(Group::Light).await;
        world.add(Group::Light).await;
        world.wire.state().faults = faults;
        let occupied = RefCell::new(HashSet::new());
        let claimer = async |number: u32| {
            let job = format!("w{}-{number}", number % 8);
            let mut view = insist(async || world.ask(claim(&job, Light)).await).await;
            while let JobState::Queued { poll_after, .. } = view.state {
                sleep(poll_after).await;
                view = insist(async || world.ask(Poll { job: view.job.clone() }).await).await;
            }
            let held = lease(view);
            insist(async || world.from(&held.box_id, pull(&held)).await).await;
            let slot = (held.box_id.clone(), held.hold.slot);
            assert!(occupied.borrow_mut().insert(slot.clone()), "{slot:?} is shared");
            sleep(Duration::from_millis(fastrand::u64(..100))).await;
            occupied.borrow_mut().remove(&slot);
            let report = Report { hold: held.hold.clone(), ending: verdict(PASS) };
            insist(async || world.from(&held.box_id, report.clone()).await).await;
            assert_eq!((world.outcome(&job), world.job(&job).leases), (Some(PASS), 1));
        };
        join_all((0..64).map(claimer)).await;
        let met = world.tally.counts();
        println!("{met:?}, {} calls until {}", world.wire.state().calls, world.control.now());
        assert_eq!(met.len(), if faults > 0.0 { 5 } else { 1 }, "{met:?}");
    }
}

/// Writes the records of heavy boxes and waiting heavy jobs straight to the table.
async fn populate(world: &World, boxes: std::ops::Range<u32>, waiters: std::ops::Range<u32>) {
    let (now, mut writes) = (world.control.now(), Vec::new());
    let layers: Vec<_> = (0..64).map(|layer| layer.to_string()).collect();
    let Register { address, certificate, ami, vitals } = register(Some("ami-1".into()));
    for _ in boxes {
        let mut cloud = world.cloud.state();
        cloud.heavy.max += 1;
        cloud.heavy.desired += 1;
        cloud.launch();
        let (id, agent) =
            (cloud.heavy.live.last().unwrap(), Agent { address, certificate, ami: ami.clone() });
        writes.push(Write::create(&BoxRecord::new(id.clone(), Group::Heavy, Some(agent), now)));
        writes.push(Write::create(&Beat::new(id.clone(), vitals.clone(), &layers, now)));
    }
    for number in waiters {
        let job =
            Job::new(claim(&format!("w{}-{number}", number % 30), Heavy), ada().0, vec![], now);
        writes.extend([Write::create(&job), Write::create(&job.waiter(now))]);
    }
    store(world, &writes).await;
}

async fn store(world: &World, writes: &[Write]) {
    for chunk in writes.chunks(100) {
        assert!(world.control.table.commit(chunk).await.unwrap().applied());
    }
}

/// The DynamoDB calls of `work` one after another, its calls in all, and the items that it reads.
async fn cost(world: &World, name: &str, work: impl Future) -> (u32, u64, u64) {
    let counters = || {
        let wire = world.wire.state();
        (wire.calls, wire.items_read)
    };
    let (start, before) = (Instant::now(), counters());
    work.await;
    let in_a_row = start.elapsed().div_duration_f64(2 * LATENCY).round() as u32;
    let cost = (in_a_row, counters().0 - before.0, counters().1 - before.1);
    println!("{name}: {cost:?}");
    cost
}

#[tokio::test(start_paused = true)]
async fn a_run_makes_as_few_calls_with_200_boxes_as_with_2() {
    for boxes in [2, 200] {
        let world = World::new();
        populate(&world, 0..boxes, 0..0).await;
        let fleet = 2 * u64::from(boxes);
        assert_eq!(cost(&world, "claim", world.claim("a", Heavy)).await, (2, 5, fleet + 1));
        let held = lease(world.poll("a").await);
        assert_eq!(cost(&world, "pull", world.from(&held.box_id, pull(&held))).await, (2, 3, 2));
        assert_eq!(
            cost(&world, "heartbeat", world.from(&held.box_id, heartbeat(None, vec![]))).await,
            (2, 2, 1)
        );
        assert_eq!(cost(&world, "report", world.finish(&held)).await, (3, 4, 2));
        world.tick().await;
        assert_eq!(cost(&world, "tick", world.tick()).await, (5, 7, fleet + 1));
    }
}

#[tokio::test(start_paused = true)]
async fn two_hundred_boxes_serve_2000_waiting_jobs_across_pages() {
    let world = World::new();
    populate(&world, 0..200, 0..0).await;
    // Fills the boxes with few reads of the queue, which is slow in a debug build.
    populate(&world, 0..0, 0..200).await;
    while world.tick().await.running_jobs < 200 {}
    populate(&world, 0..0, 200..2200).await;
    let everything = 2 * 200 + 2000;

    let (in_a_row, _, items) = cost(&world, "claim", world.claim("w0-last", Heavy)).await;
    assert!(
        in_a_row <= 7 && items <= 2 * everything + 5,
        "one reading to queue it, one to find its place"
    );
    assert_eq!(cost(&world, "poll", world.poll("w0-last")).await, (1, 2, 2));
    let held = world.start("w0-0").await;
    let (in_a_row, _, items) = cost(&world, "report", world.finish(&held)).await;
    assert!(in_a_row <= 6 && items <= everything + 5);
    let (in_a_row, _, items) = cost(&world, "tick", world.tick()).await;
    assert!(in_a_row <= 5 && items <= everything + 5);

    world.wire.state().page = Some(64);
    let metrics = world.tick().await;
    assert_eq!((metrics.boxes, metrics.running_jobs, metrics.waiting_jobs), (200, 200, 2000));
    let position = world.claim("w0-later", Heavy).await.state;
    assert!(
        matches!(position, JobState::Queued { position: 2001, poll_after, .. } if poll_after.as_secs() == 5),
        "{position:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_and_names_its_limit() {
    // A claim reads only the waiters. Without their jobs the ledger would object, so there is none.
    let world = World::with(|control| control.table = Engine::in_memory().unwrap().table());
    let first = Job::new(claim("w", Heavy), ada().0, vec![], epoch()).waiter(epoch());
    let waiter = |number| Waiter { job: format!("w{number}").parse().unwrap(), ..first.clone() };
    let writes: Vec<_> = (0..limits::QUEUE).map(|number| Write::create(&waiter(number))).collect();
    store(&world, &writes).await;
    assert_eq!(
        refusal(world.ask(claim("a", Heavy)).await),
        "the queue is full: 5000 heavy jobs wait"
    );
}
