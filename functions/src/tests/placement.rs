//! Which box a job gets.

use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::Group::{Heavy as OnDemand, Light as Spot};
use testbed_protocol::api::*;
use testbed_protocol::{Outcome, Verdict, limits};

use super::world::scene::Scene;
use super::world::*;
use crate::Policy;
use crate::model::Stage;

#[tokio::test(start_paused = true)]
async fn a_box_has_the_slots_of_its_group() {
    let world = World::new();
    let (big, small) = ((Heavy, 11 * limits::GIB), (Light, 4 * limits::GIB));
    for (group, expected) in [(OnDemand, [big, small]), (Spot, [small, small])] {
        let host = world.add(group).await;
        let slots = world.from(&host, register(None)).await.unwrap().slots;
        assert_eq!(slots.iter().map(|slot| (slot.kind, slot.memory)).collect::<Vec<_>>(), expected);
    }
    world.run("a", Heavy).await;
    assert!(
        matches!(world.claim("b", Heavy).await.state, JobState::Queued { .. }),
        "heavy never runs on spot"
    );
}

#[tokio::test(start_paused = true)]
async fn light_jobs_go_to_spot_and_pack() {
    let world = World::new();
    let hosts = [
        world.add(OnDemand).await,
        world.add(OnDemand).await,
        world.add(Spot).await,
        world.add(Spot).await,
    ];
    let place = async |job: &str, kind| {
        let claim = Claim { project: job.parse().unwrap(), ..claim(job, kind) };
        let held = lease(world.ask(claim).await.unwrap());
        (hosts.iter().position(|host| *host == held.box_id).unwrap(), held)
    };
    let ((first, to_finish), (second, _)) = (place("h1", Heavy).await, place("h2", Heavy).await);
    assert_eq!((first, second), (0, 1));
    world.finish(&to_finish).await;
    for (job, expected) in [("a", 2), ("b", 2), ("c", 3), ("d", 3), ("e", 1), ("f", 0)] {
        assert_eq!(place(job, Light).await.0, expected, "{job}");
    }
}

#[tokio::test(start_paused = true)]
async fn placement_prefers_the_layer_and_then_the_project() {
    let world = World::new();
    let [warm, listed, spot] =
        [world.add(OnDemand).await, world.add(OnDemand).await, world.add(Spot).await];
    let held = world.run("first", Heavy).await;
    world
        .report(&held, Ending::Verdict(Verdict { layer: Some("made".into()), ..PASS.into() }))
        .await;
    let beat =
        Heartbeat { layers: vec!["other".into(), "listed".into()], ..heartbeat(None, vec![]) };
    world.from(&listed, beat).await.unwrap();
    for (job, project, layer, expected) in [
        ("a", "shop", None, &warm),
        ("b", "blog", Some("unknown"), &spot),
        ("c", "shop", Some("listed"), &listed),
        ("d", "blog", Some("made"), &warm),
    ] {
        let claim = Claim {
            project: project.parse().unwrap(),
            layer: layer.map(Into::into),
            ..claim(job, Light)
        };
        let held = lease(world.ask(claim).await.unwrap());
        assert_eq!(&held.box_id, expected, "{job}");
        world.finish(&held).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_or_sick_box_gets_no_job_until_it_is_heard_and_well() {
    let world = World::new();
    let host = world.add(OnDemand).await;
    world.silence(&host);
    world.pass(29).await;
    world.run("in-time", Light).await;
    world.pass(1).await;
    world.claim("a", Heavy).await;
    world.from(&host, heartbeat(Some("no Docker".into()), vec![])).await.unwrap();
    world.pass(3).await;
    assert_eq!(world.job("a").stage, Stage::Queued);
    world.revive(&host);
    world.pass(3).await;
    world.start("a").await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_costs_the_job_nothing() {
    let world = World::new();
    let [sick, well] = [world.add(OnDemand).await, world.add(OnDemand).await];
    let held = world.run("a", Heavy).await;
    world.events();
    let refused = Ending::Refused { reason: "the disk is full".into(), unhealthy: true };
    for _ in 0..2 {
        assert_eq!(world.report(&held, refused.clone()).await, Reported::Accepted);
    }
    assert_eq!(world.events(), ["Job Queued", "Scaler Wake"]);
    assert_eq!((world.start("a").await.box_id, world.job("a").attempts), (well, 1));
    assert!(matches!(world.claim("b", Heavy).await.state, JobState::Queued { .. }));
    world.pass(2).await;
    assert_eq!(world.start("b").await.box_id, sick, "a later heartbeat says that it is well");
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_always_refused_ends() {
    let world = World::new();
    world.add(OnDemand).await;
    world.claim("a", Heavy).await;
    for _ in 0..10 {
        let held = lease(world.poll("a").await);
        world.report(&held, Ending::Refused { reason: "no".into(), unhealthy: false }).await;
    }
    assert!(
        matches!(world.outcome("a"), Some(Outcome::Lost { problem }) if problem.message == "box i-1 refused the job: no")
    );
}

#[test]
fn a_box_is_usable_until_it_is_silent_and_only_after_a_heartbeat_later_than_its_refusal() {
    let policy = Policy::default();
    let mut scene = Scene::new(&policy);
    let [id] = scene.add(OnDemand);
    scene.edit(&id, |host| host.sick_at = Some(epoch()));
    assert_eq!(scene.fleet().slots(Heavy).count(), 0);
    scene.pass(1);
    scene.quiet.insert(id.to_string());
    for (seconds, slots) in [(29, 1), (1, 0)] {
        scene.pass(seconds);
        assert_eq!(scene.fleet().slots(Heavy).count(), slots);
    }
}
