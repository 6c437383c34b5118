//! The samples in `events/` through their handlers, and what the Lambdas do with bad ones.

use std::path::Path;
use std::time::Duration;

use axum::body::to_bytes;
use serde_json::{Value, json};
use testbed_protocol::api::Group;
use testbed_protocol::{BoxId, Kind};
use tower::ServiceExt;

use super::world::{World, lease};
use crate::api::{Caller, Identity};
use crate::aws::{self, Environment};
use crate::model::Job;
use crate::{Policy, scaler};

const BOX: &str = "i-0123456789abcdef0";
const JOB: &str = "5f3c9a1e7b20d846";
const EVENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../events");

fn sample(name: &str) -> Value {
    let text = std::fs::read_to_string(Path::new(EVENTS).join(format!("{name}.json")));
    serde_json::from_str(&text.unwrap()).unwrap()
}

fn samples_of(function: &str) -> Vec<String> {
    let names = std::fs::read_dir(EVENTS).unwrap().map(|file| file.unwrap().path());
    let names = names.map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned());
    names.filter(|name| name.starts_with(function)).collect()
}

/// The samples' instance is in `group`, and has not registered.
fn world(group: Group) -> World {
    let world = World::new();
    let mut cloud = world.cloud.state();
    cloud.group(group).live.push(BOX.parse().unwrap());
    cloud.group(group).desired = 1;
    drop(cloud);
    world
}

async fn invoke(world: &World, event: &Value) -> (u16, Value) {
    let request = lambda_http::request::from_str(&event.to_string()).unwrap();
    let service = aws::api_service(world.control.clone(), "testbed-BoxRole".into());
    let response = service.oneshot(request).await.unwrap();
    let status = response.status().as_u16();
    (
        status,
        serde_json::from_slice(&to_bytes(response.into_body(), usize::MAX).await.unwrap()).unwrap(),
    )
}

#[tokio::test(start_paused = true)]
async fn the_api_samples_make_a_whole_run() {
    let world = world(Group::Heavy);
    let run = [
        ("register", "/slots/0/kind", json!("heavy")),
        ("claim", "/state/box_id", json!(BOX)),
        ("poll", "/state/state", json!("leased")),
        ("pull", "/pulled", json!(true)),
        (
            "status",
            "/boxes/0/slots/0/job/caller",
            json!("arn:aws:sts::111122223333:assumed-role/Developer/ada"),
        ),
        ("cancel", "/attempts", json!(1)),
        ("heartbeat", "/assignments/0/cancel", json!(true)),
        ("report", "", json!("accepted")),
        ("unlock", "", json!([])),
        ("find", "/state/verdict/outcome/code", json!(0)),
        ("jobs", "/0/job", json!(JOB)),
    ];
    assert_eq!(samples_of("api-").len(), run.len());
    for (verb, part, expected) in run {
        let mut event = sample(&format!("api-{verb}"));
        if let Some(lease) = world.wire.state().ledger.jobs.values().find_map(Job::lease) {
            // No sample can know the generation or the ticket.
            let ticket = json!(lease.ticket.as_ref().unwrap().digest()).to_string();
            let body = event["body"]
                .as_str()
                .unwrap()
                .replace(&format!("\"{}\"", "7e".repeat(32)), &ticket);
            event["body"] = body
                .replace("\"generation\":1", &format!("\"generation\":{}", lease.hold.generation.0))
                .into();
        }
        let (status, reply) = invoke(&world, &event).await;
        assert_eq!((status, reply.pointer(part)), (200, Some(&expected)), "{verb}: {reply}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_route_refuses_the_other_side_and_the_nameless() {
    let world = world(Group::Heavy);
    let authorizer = |name| sample(name)["requestContext"]["authorizer"].clone();
    for name in samples_of("api-") {
        let mut event = sample(&name);
        let by_box = event["rawPath"].as_str().unwrap().starts_with("/box/");
        let other_side = authorizer(if by_box { "api-claim" } else { "api-pull" });
        for wrong in
            [other_side, json!(null), json!({ "iam": null }), json!({ "iam": { "userArn": null } })]
        {
            event["requestContext"]["authorizer"] = wrong;
            // Local mode's way to name a box means nothing here.
            event["headers"]["x-testbed-local-box"] = BOX.into();
            let (status, reply) = invoke(&world, &event).await;
            assert!(status == 403 && reply["hint"].is_string(), "{name}: {status} {reply}");
        }
    }
    assert_eq!(world.wire.state().calls, 0);
}

#[tokio::test(start_paused = true)]
async fn bad_requests_are_refused_and_added_fields_are_not() {
    let world = world(Group::Heavy);
    for (part, value, status, says) in [
        ("/headers/x-testbed-protocol", "0", 400, "upgrade the testbed CLI"),
        ("/headers/x-testbed-protocol", "2", 400, "upgrade the stack"),
        ("/headers/x-testbed-protocol", "one", 400, "names no protocol version"),
        ("/body", "{", 400, "bad request"),
        ("/body", r#"{"limit":-1}"#, 400, "bad request"),
        ("/rawPath", "/caller/dance", 404, "no such call"),
        ("/body", r#"{"limit":1,"added":true}"#, 200, "[]"),
    ] {
        let mut event = sample("api-jobs");
        *event.pointer_mut(part).unwrap() = value.into();
        let answer = invoke(&world, &event).await;
        assert!(answer.0 == status && answer.1.to_string().contains(says), "{value}: {answer:?}");
    }
    world.wire.state().down = true;
    assert_eq!(invoke(&world, &sample("api-jobs")).await, (503, json!({ "message": "try again" })));
}

#[test]
fn an_arn_names_a_box_only_under_the_box_role() {
    let caller =
        |resource: &str| Some(Identity::Caller(Caller(format!("arn:aws:sts::1:{resource}"))));
    for (resource, expected) in [
        ("assumed-role/Box/i-1", Some(Identity::Box("i-1".parse().unwrap()))),
        ("assumed-role/Box/../i-1", None),
        ("assumed-role/Box2/i-1", caller("assumed-role/Box2/i-1")),
        ("user/assumed-role/Box/i-1", caller("user/assumed-role/Box/i-1")),
        ("assumed-role/Dev/from-profile-1799053200", caller("assumed-role/Dev/from-profile")),
        ("assumed-role/Dev/ada-lovelace1815", caller("assumed-role/Dev/ada-lovelace1815")),
        ("user/ada-1799053200", caller("user/ada-1799053200")),
    ] {
        assert_eq!(Identity::from_arn(&format!("arn:aws:sts::1:{resource}"), "Box"), expected);
    }
    assert_eq!(Identity::from_arn("ada", "Box"), None);
}

#[tokio::test(start_paused = true)]
async fn each_scaler_sample_ends_in_a_tick() {
    let triggers = [
        ("schedule", None),
        ("wake", None),
        ("spot-interruption", Some("EC2 is taking the spot instance back")),
        ("rebalance", Some("EC2 may soon take the spot instance back")),
    ];
    assert_eq!(samples_of("scaler-").len(), triggers.len());
    for (trigger, draining) in triggers {
        let world = world(Group::Light);
        invoke(&world, &sample("api-register")).await;
        assert_eq!(
            lease(world.claim("a", Kind::Light).await).box_id,
            BOX.parse::<BoxId>().unwrap()
        );
        world.claim("b", Kind::Heavy).await;
        let metrics = aws::on_trigger(&world.control, &sample(&format!("scaler-{trigger}"))).await;
        assert_eq!((metrics.unwrap().unwrap().waiting_jobs, world.counts().0), (1, 1));
        assert_eq!(world.status().await.boxes[0].draining.as_deref(), draining);
        assert_eq!(world.tally.counts().contains_key("groups prepared"), trigger == "schedule");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wake_that_meets_a_tick_waits_for_it() {
    let world = World::new();
    let (wake, control) = (sample("scaler-wake"), &world.control);
    let woken = async {
        tokio::time::sleep(Duration::from_millis(10)).await;
        aws::on_trigger(control, &wake).await
    };
    let (first, second) = tokio::join!(scaler::tick(control), woken);
    assert!(first.unwrap().is_some() && second.unwrap().is_some());
}

#[test]
fn settings_come_from_the_environment() {
    let with = |variables: &'static [(&str, &str)]| {
        Environment(move |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    };
    let set = with(&[
        ("TESTBED_IDLE_FOR", "15m"),
        ("TESTBED_REPLACE_AT_ONCE", "3"),
        ("TESTBED_BUSY_FOR", ""),
    ]);
    assert_eq!(
        set.policy().unwrap(),
        Policy { idle_for: Duration::from_mins(15), replace_at_once: 3, ..Policy::default() }
    );
    assert!(set.secrets().unwrap().is_none());
    let bad = with(&[("TESTBED_IDLE_FOR", "15"), ("TESTBED_INFISICAL_IDENTITY", "id")]);
    assert_eq!(bad.policy().unwrap_err().to_string(), "TESTBED_IDLE_FOR cannot be \"15\"");
    assert_eq!(bad.secrets().unwrap_err().to_string(), "TESTBED_INFISICAL_URL is not set");
    let grants = r#"[{"name":"ci","project_id":"p","environment":"e","path":"/","projects":["*"],"callers":["*"]}]"#;
    let all = Environment(|name: &str| {
        Some(if name == "TESTBED_GRANTS" { grants } else { name }.to_owned())
    });
    let secrets = all.secrets().unwrap().unwrap();
    assert_eq!(
        (secrets.url.as_str(), secrets.grants[0].name.as_str()),
        ("TESTBED_INFISICAL_URL", "ci")
    );
}
