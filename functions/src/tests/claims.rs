//! A job's way through the API.

use axum::http::Request;
use serde_json::json;
use testbed_protocol::Kind::{Heavy, Light};
use testbed_protocol::api::Group::{Heavy as OnDemand, Light as Spot};
use testbed_protocol::api::*;
use testbed_protocol::{Digest, Generation, Outcome, Problem, VERSION, limits};
use tower::ServiceExt;

use super::world::*;
use crate::api::{Caller, Handle, local_service};
use crate::table::Record;

#[tokio::test(start_paused = true)]
async fn every_call_of_a_run_can_be_repeated() {
    let world = World::new();
    let host = world.add(OnDemand).await;
    let first = world.claim("a", Heavy).await;
    assert_eq!(world.claim("a", Heavy).await, first);
    assert_eq!((first.attempts, first.bucket.as_str()), (0, "s3://logs/eu-west-1"));
    let held = world.start("a").await;
    assert_eq!(world.start("a").await, held);
    assert_eq!(held, lease(first));
    world.register(&host).await;
    let orders = world.from(&host, heartbeat(None, vec![held.hold.clone()])).await.unwrap();
    assert!(
        matches!(&orders.assignments[..], [one] if one.pulled && !one.cancel)
            && orders.refused.is_empty()
    );
    assert_eq!(world.job("a").expires(), None);

    world.finish(&held).await;
    world.finish(&held).await;
    let ended = world.claim("a", Heavy).await;
    assert_eq!(ended.state, JobState::Ended { verdict: PASS.into(), box_id: Some(host) });
    assert_eq!(ended.attempts, 1);
    assert!(world.job("a").expires().is_some_and(|at| at > epoch() + world.control.policy.history));
    assert_eq!(world.events(), ["Box Changed", "Job Ended"]);
    assert_eq!(world.run("b", Heavy).await.hold.generation, Generation(held.hold.generation.0 + 1));
}

#[tokio::test(start_paused = true)]
async fn leases_follow_an_agent_that_restarts_at_another_address() {
    let world = World::new();
    let host = world.add(Spot).await;
    let leases = [lease(world.claim("offered", Light).await), world.run("running", Light).await];
    let (address, certificate) = ("127.0.0.1:9".parse().unwrap(), Digest::of(b"another"));
    world.from(&host, Register { address, certificate, ..register(None) }).await.unwrap();
    for held in leases {
        assert_eq!(
            world.start(held.hold.job.as_str()).await,
            Lease { address, certificate, ..held }
        );
    }
    world.finish(&world.start("running").await).await;
    assert_eq!(world.run("later", Light).await.address, address);
}

#[tokio::test(start_paused = true)]
async fn on_the_local_socket_a_box_names_itself_and_all_others_are_the_user() {
    let world = World::new();
    world.add(OnDemand).await;
    let post = async |path: &str, box_id: Option<&str>, body: String| {
        let mut request = Request::post(path).header(VERSION_HEADER, VERSION.to_string());
        if let Some(id) = box_id {
            request = request.header(LOCAL_BOX_HEADER, id);
        }
        let service = local_service(world.control.clone(), "ada".into());
        service.oneshot(request.body(body).unwrap()).await.unwrap().status().as_u16()
    };
    assert_eq!(post(Claim::PATH, None, json!(claim("a", Heavy)).to_string()).await, 200);
    assert_eq!(world.job("a").caller, "ada");
    for (box_id, status) in [(Some("i-1"), 200), (Some("no id"), 403), (None, 403)] {
        let beat = json!(heartbeat(None, vec![])).to_string();
        assert_eq!(post(Heartbeat::PATH, box_id, beat).await, status, "{box_id:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn cancel_ends_a_job_that_no_box_has_and_asks_the_box_for_any_other() {
    let world = World::new();
    let host = world.add(OnDemand).await;
    for job in ["offered", "queued", "running"] {
        world.claim(job, Heavy).await;
    }
    for job in ["queued", "offered", "offered"] {
        assert!(
            matches!(world.cancel(job).await.state, JobState::Ended { verdict, .. } if verdict.outcome == Outcome::Cancelled)
        );
    }
    assert!(world.job("running").lease().is_some(), "the slot was handed over");
    let held = world.start("running").await;
    let problem = Problem::plain("cannot reach the box");
    let giving_up = Cancel { job: held.hold.job.clone(), problem: Some(problem.clone()) };
    assert_eq!(lease(world.ask(giving_up).await.unwrap()), held);
    assert_eq!(lease(world.cancel("running").await), held);
    assert!(world.from(&host, heartbeat(None, vec![])).await.unwrap().assignments[0].cancel);
    world.report(&held, verdict(Outcome::Cancelled)).await;
    assert_eq!(world.outcome("running"), Some(Outcome::Lost { problem }));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_job_is_not_placed_again_and_keeps_a_true_exit() {
    let world = World::new();
    world.add(Spot).await;
    let (refused, exited) = (world.run("refused", Light).await, world.run("exited", Light).await);
    world.cancel("refused").await;
    world.cancel("exited").await;
    world.report(&refused, Ending::Refused { reason: "no".into(), unhealthy: false }).await;
    world.finish(&exited).await;
    assert_eq!(
        [world.outcome("refused"), world.outcome("exited")],
        [Some(Outcome::Cancelled), Some(PASS)]
    );
}

#[tokio::test(start_paused = true)]
async fn listings_show_the_jobs_and_give_a_ticket_only_to_its_caller() {
    let world = World::new();
    let host = world.add(OnDemand).await;
    let done = world.run("ab12", Heavy).await;
    world.finish(&done).await;
    let running = world.run("ab12-1", Heavy).await;
    world.claim("0d34", Heavy).await;
    let find = |prefix: &str| Find { prefix: prefix.into() };
    assert_eq!(world.ask(find("ab12")).await.unwrap().job, done.hold.job);
    assert_eq!(lease(world.ask(find("ab12-")).await.unwrap()), running);
    assert_eq!(world.ask(find("0")).await.unwrap(), world.poll("0d34").await);
    let others = find("ab12-").handle(&world.control, Caller("bob".into())).await.unwrap();
    assert_eq!(lease(others), Lease { ticket: None, ..running });
    assert_eq!(refusal(world.ask(find("ab")).await), "ab could be job ab12 or job ab12-1");
    for prefix in ["", "x", "A B"] {
        assert_eq!(refusal(world.ask(find(prefix)).await), format!("there is no job {prefix:?}"));
    }

    let jobs = world.ask(Jobs { limit: u32::MAX }).await.unwrap();
    let shown: Vec<_> = jobs
        .iter()
        .map(|job| (job.job.as_str(), job.started_at.is_some(), job.outcome.clone()))
        .collect();
    assert_eq!(shown, [("0d34", false, None), ("ab12-1", true, None), ("ab12", true, Some(PASS))]);
    for limit in [0, 2] {
        assert_eq!(world.ask(Jobs { limit }).await.unwrap(), jobs[..limit as usize]);
    }
    let status = world.status().await;
    assert_eq!((&status.boxes[0].box_id, &status.queue[..]), (&host, &jobs[..1]));
    let slots: Vec<_> = status.boxes[0].slots.iter().map(|slot| slot.job.as_ref()).collect();
    assert_eq!(slots, [Some(&jobs[1]), None]);
}

#[tokio::test(start_paused = true)]
async fn no_text_is_too_long_to_store() {
    let world = World::new();
    let (host, long) = (world.add(OnDemand).await, "é".repeat(300_000));
    world
        .ask(Claim { command: format!("x{long}"), layer: Some(long.clone()), ..claim("a", Heavy) })
        .await
        .unwrap();
    assert_eq!(world.job("a").claim.command.len(), limits::COMMAND_SHOWN_BYTES - 1);
    let (held, problem) = (world.start("a").await, Problem::new(&long, &long));
    world.ask(Cancel { job: held.hold.job.clone(), problem: Some(problem.clone()) }).await.unwrap();
    assert_eq!(
        world.report(&held, verdict(Outcome::SetupFailed { problem })).await,
        Reported::Accepted
    );
    world.from(&host, heartbeat(Some(long), vec![])).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_grant_is_only_for_its_projects_and_callers() {
    let rule = |name, environment, projects: &str, callers: &str| {
        json!({
            "name": name, "project_id": "p", "environment": environment, "path": "/ci",
            "projects": [projects], "callers": [callers],
        })
    };
    let grants = [
        rule("ci", "blog-env", "blog", "*"),
        rule("ci", "shop-env", "sh*", "arn:aws:sts::111122223333:assumed-role/Dev/*"),
        rule("other-project", "dev", "shop2", "*"),
        rule("other-caller", "dev", "*", "*/Ops/*"),
    ];
    let secrets =
        json!({ "url": "https://secrets.example", "identity_id": "id", "grants": grants });
    let world =
        World::with(|control| control.secrets = Some(serde_json::from_value(secrets).unwrap()));
    let host = world.add(OnDemand).await;
    assert_eq!(
        world.from(&host, register(None)).await.unwrap().infisical.unwrap().identity_id,
        "id"
    );
    let naming = |names: &[&str]| Claim {
        grants: names.iter().map(|name| name.to_string()).collect(),
        ..claim("a", Heavy)
    };
    let commits = world.commits();
    for (name, why) in
        [("other-project", "is not for"), ("other-caller", "is not for"), ("c*", "has no grant")]
    {
        assert!(refusal(world.ask(naming(&["ci", name])).await).contains(why), "{name}");
    }
    assert!(
        refusal(World::new().ask(naming(&["ci"])).await).ends_with("this fleet has no Infisical")
    );
    assert_eq!(world.commits(), commits);
    let held = lease(world.ask(naming(&["ci", "ci"])).await.unwrap());
    let grant = Grant {
        name: "ci".into(),
        project_id: "p".into(),
        environment: "shop-env".into(),
        path: "/ci".into(),
    };
    assert_eq!(world.from(&host, pull(&held)).await.unwrap().grants, [grant]);
}
