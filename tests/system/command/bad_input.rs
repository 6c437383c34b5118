//! Each mistake gets an error with a hint, status 125, and leaves no lease behind.

use axum::http::StatusCode;
use insta::assert_snapshot;
use serde_json::{Value, json};
use testbed_protocol::{VERSION, limits};

use super::closed_port;
use crate::support::gateway::Gateway;
use crate::support::{Call, World};

/// Runs a command through a gateway that changes one field of each lease, and of each box.
fn with_spoiled_lease(field: &'static str, value: Value) -> String {
    let world = World::new();
    world.up(&["--light", "1:1"]);
    spoil(&world, &["state", "boxes/0", "boxes/1"], field, value)
}

fn spoil(world: &World, places: &'static [&str], field: &'static str, value: Value) -> String {
    let gateway = Gateway::before(world);
    gateway.conditions().edit = Some(Box::new(move |_, body| {
        for place in places {
            if let Some(found) = body.pointer_mut(&format!("/{place}/{field}")) {
                *found = value.clone();
            }
        }
    }));
    let ran = gateway.route(world.shell(&["-q"], "echo never")).output();
    let jobs = world.testbed(&["jobs", "--json"]).output().json();
    assert_eq!(jobs[0]["outcome"]["outcome"], "lost");
    world.wait_until_idle();
    ran.seen()
}

#[test]
fn mistakes_are_caught_before_anything_starts() {
    let world = World::new();
    let run = |args: &[&str]| world.testbed(&["run"]).args(args).output();
    assert_snapshot!(world.shell(&[], "true").cwd(world.path("user")).output().seen(), @"
    exit 125
    --- stderr
    error: WORLD/user is not in a git worktree
    hint: run testbed inside a repository, or make one with `git init`
    ");
    assert_snapshot!(run(&["--", "ci-box", "status"]).seen(), @"
    exit 125
    --- stderr
    error: a job cannot be testbed itself
    hint: leave out the second `testbed run --`
    ");
    assert_snapshot!(run(&["--timeout", "60", "--", "true"]).seen(), @"
    exit 125
    --- stderr
    error: invalid value '60' for '--timeout <DURATION>': expected a number and a unit, such as 90s, 30m or 2h

    For more information, try '--help'.
    ");
    assert_snapshot!(run(&["--preset", "e2e"]).seen(), @"
    exit 125
    --- stderr
    error: testbed.toml has no preset named `e2e`
    hint: add a `[presets.e2e]` table with a `run` key
    ");
    assert_snapshot!(run(&["--artifact", "../out", "--", "true"]).seen(), @"
    exit 125
    --- stderr
    error: --artifact ../out lies outside the worktree
    hint: have the command write it inside, and name it from this folder
    ");
    for args in [
        &[][..],
        &["--no-such-flag", "--", "true"],
        &["--heavy", "--light", "--", "true"],
        &["--pull", "--detach", "--", "true"],
        &["--pull", "--shards", "2", "--", "true"],
        &["--shards", "0", "--", "true"],
        &["--artifact", "[", "--", "true"],
        &["--report", "README.md/report.json", "--", "true"],
        &["-e", "=value", "--", "true"],
    ] {
        run(args).exits(125).says("error: ");
    }

    world
        .repo
        .write("testbed.toml", "project = 'shop'\n\n[presets.e2e]\nrun = 'a'\ntimeuot = '1m'");
    assert_snapshot!(run(&["--", "true"]).seen(), @"
    exit 125
    --- stderr
    error: testbed.toml, line 5, in `presets.e2e`: unknown key `timeuot`, expected one of `run`, `kind`, `timeout`, `image`, `env`, `postgres`, `docker`, `secrets`, `artifacts`, `pull`, `shards`
    hint: testbed's docs/configuration.md lists every key
    ");
    assert!(!world.home().join("local").exists());
}

#[test]
fn a_run_past_a_limit_is_refused_before_anything_starts() {
    let world = World::new();
    let refused = |call: Call, limit: &str| {
        call.output().exits(125).says(limit);
    };
    let huge = "x".repeat(110_000);
    refused(world.testbed(&["run", "echo"]).args([&huge; 10]), "the limit is 1 MiB");
    refused(world.shell(&["--shards", "65"], "true"), "1..=64");
    refused(world.shell(&["--timeout", "25h"], "true"), "the limit is 1day");
    world.repo.write("testbed.toml", "presets.a = { run = 'true', shards = 65 }");
    refused(world.testbed(&["run", "--preset", "a"]), "expected 1 to 64");
    world.repo.write("testbed.toml", format!("setup.run = '{}'", "x".repeat(limits::FRAME_BYTES)));
    refused(world.testbed(&["sync"]), "over the limit of 8388608");
    assert!(!world.home().join("local").exists());
}

#[test]
fn a_path_past_the_limit_is_named() {
    let world = World::new();
    world.repo.write(vec!["a".repeat(200); 16].join("/"), "");
    world.sh("echo never").exits(125).says("the limit of 3072 bytes");
    world.wait_until_idle();
}

#[test]
fn without_local_nothing_runs_on_this_machine() {
    let world = World::new();
    let marker = world.path("ran");
    let run = || world.shell(&[], &format!("touch {}", marker.display())).env("TESTBED_LOCAL", "0");
    assert_snapshot!(run().output().seen(), @"
    exit 125
    --- stderr
    error: no endpoint is configured
    hint: set `endpoint` in testbed.toml or TESTBED_ENDPOINT, or run on this machine with --local
    ");
    assert_snapshot!(run().env("TESTBED_ENDPOINT", "shop.invalid").output().seen(), @r#"
    exit 125
    --- stderr
    error: the endpoint "shop.invalid" is not a URL: relative URL without a base
    hint: use the `endpoint` line that `cargo xtask deploy` printed
    "#);
    assert!(!marker.exists() && !world.home().join("local").exists());
}

#[test]
fn a_job_cannot_call_its_own_fleet() {
    let world = World::new();
    assert_snapshot!(world.sh("testbed status").seen(), @"
    exit 125
    --- stderr
    error: a job cannot call its own fleet: it could wait for the slot that it holds
    hint: this is already running on a box, so run the command directly
    ");
    assert_eq!(world.sh("echo cargo test -p testbed").ok(), "cargo test -p testbed\n");
}

#[test]
fn calls_are_signed_and_bad_credentials_are_named() {
    let world = World::new();
    let gateway = Gateway::before(&world);
    let run =
        || gateway.route(world.shell(&["-q"], "echo ${PRIVATE-unsent}")).env("PRIVATE", "sent");
    assert_eq!(run().output().ok(), "unsent\n");
    let authorization = gateway.conditions().authorization.clone();
    assert!(authorization.starts_with("AWS4-HMAC-SHA256 Credential=test/"));
    assert!(authorization.contains("/eu-west-1/execute-api/"));

    let none = run().env_remove("AWS_ACCESS_KEY_ID").output();
    none.exits(125).says("error: cannot get AWS credentials").says("hint: run `aws sso login`");

    gateway.conditions().edit = Some(Box::new(|status, body| {
        *status = StatusCode::FORBIDDEN;
        *body = json!({"message": "The security token included in the request is expired"});
    }));
    assert_snapshot!(run().output().seen(), @"
    exit 125
    --- stderr
    error: AWS refused the call: The security token included in the request is expired
    hint: if your credentials have expired, run `aws sso login`; else ask for the callers' policy
    ");
}

#[test]
fn an_api_that_does_not_answer_is_named() {
    let world = World::new();
    let gateway = Gateway::before(&world);
    gateway.go_offline();
    assert_snapshot!(gateway.route(world.shell(&[], "true")).output().seen(), @"
    exit 125
    --- stderr
    error: no answer from http://ADDRESS: 502 Bad Gateway
    hint: check the network and the endpoint; `testbed doctor` tests both
    ");
}

#[test]
fn a_protocol_mismatch_says_which_side_to_upgrade() {
    let world = World::new();
    let gateway = Gateway::before(&world);
    let run = || gateway.route(world.shell(&["-q"], "echo fine")).output();
    gateway.conditions().version = Some(VERSION - 1);
    run().exits(125).says("hint: upgrade the testbed CLI");
    gateway.conditions().version = Some(VERSION + 1);
    run().exits(125).says("hint: upgrade the stack");
    world.wait_until_idle();

    gateway.conditions().version = None;
    gateway.conditions().edit = Some(Box::new(|_, body| {
        body["added"] = true.into();
        body["state"]["added"] = true.into();
    }));
    assert_eq!(run().ok(), "fine\n");
}

#[test]
fn a_caller_who_reaches_no_box_does_not_wait_for_another() {
    let socket = closed_port();
    assert_snapshot!(with_spoiled_lease("address", json!(socket.local_addr().unwrap())), @"
    exit 125
    --- stderr
    error: cannot reach the box at ADDRESS: Connection refused (os error 111)
    hint: your address may be outside the stack's allowed CIDRs; `testbed doctor` tests the path
    ");
}

#[test]
#[ignore = "takes 25 s: cargo xtask test-full"]
fn a_box_that_is_unreachable_twice_is_given_up() {
    let (world, socket) = (World::new(), closed_port());
    world.settings("[policy]\nconnect_within = '15s'").up(&["--light", "1:1"]);
    let seen = spoil(&world, &["state"], "address", json!(socket.local_addr().unwrap()));
    assert!(seen.starts_with("exit 125") && seen.contains("cannot reach the box"), "{seen}");
}

#[test]
fn a_wrong_certificate() {
    assert_snapshot!(with_spoiled_lease("certificate", json!("ab".repeat(32))), @"
    exit 125
    --- stderr
    error: the certificate at ADDRESS is not the box's
    hint: something on your network may intercept TLS; nothing was sent to it
    ");
}

#[test]
fn a_wrong_ticket() {
    assert_snapshot!(with_spoiled_lease("ticket", json!("wrong")), @"
    exit 125
    --- stderr
    error: job JOB has another ticket
    hint: run it again
    ");
}
