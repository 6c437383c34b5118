//! `status`, `sync`, `unlock`, `ip`, `ssh`, `local down`, `put-env` and `ci-box`.

use insta::assert_snapshot;
use serde_json::json;

use crate::command::noise;
use crate::lifecycle::probe;
use crate::support::World;
use crate::support::gateway::Gateway;

fn first_box(world: &World) -> String {
    world.status()["boxes"][0]["box_id"].as_str().unwrap().to_owned()
}

#[test]
fn status_shows_who_holds_and_who_waits_as_plain_text() {
    let world = World::new();
    let _holder = world.occupy_the_heavy_slot();
    super::detach(&world, &["--heavy"], "echo '\x1b[2J\u{9b}\n'");
    for verb in ["status", "jobs"] {
        let shown = world.testbed(&[verb]).output().ok();
        assert!(shown.contains("echo holding") && shown.contains(r"\u{1b}[2J"), "{shown}");
        assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
    }
    let json = world.testbed(&["status", "--json"]).output();
    assert!(!json.ok().contains(['\x1b', '\u{9b}']));
    let status = json.json();
    assert!(status["queue"][0]["command"].as_str().unwrap().contains("\x1b[2J\u{9b}"));
    assert_eq!(status["boxes"][0]["slots"][0]["job"]["project"], "shop");
    assert_eq!(status["queue"][0]["kind"], "heavy");
    world.testbed(&["cancel"]).output().ok();
    super::wait_for_carriers(&world);
}

#[test]
fn sync_warms_a_box_and_runs_nothing() {
    let world = World::new();
    let marker = world.path("ran");
    world.repo.write("testbed.toml", format!("before = 'touch {}'", marker.display()));
    world.repo.write(".gitignore", ".env\n").write(".env", "").write("large", noise(300_000));
    let dry = world.testbed(&["sync", "--dry-run"]).env_remove("TESTBED_LOCAL").output();
    assert_eq!(dry.ok(), ".gitignore\nlarge\ntestbed.toml\n");
    dry.says("a job would see 4 files (293.").says("3 of them not committed").says("--all");
    let all = world.testbed(&["sync", "--dry-run", "--all"]).output();
    assert_eq!(all.ok(), ".gitignore\nREADME.md\nlarge\ntestbed.toml\n");
    let listed = world.testbed(&["sync", "--dry-run", "--json"]).output().json();
    assert_eq!(listed["files"][1], json!({"path": "README.md", "bytes": 8, "committed": true}));
    assert_eq!(listed["files"][2], json!({"path": "large", "bytes": 300_000, "committed": false}));
    assert!(!world.home().join("local").exists());

    world.up(&["--heavy", "1:1", "--light", "0:0"]);
    assert_snapshot!(world.testbed(&["sync"]).output().seen(), @"
    exit 0
    --- stderr
    testbed: light job JOB on BOX
    testbed: the box has the worktree, and is ready to run it
    ");
    assert!(!marker.exists());
    let (_, report) = world.reported(&[], "true");
    assert_eq!(report["tree"], listed["tree"]);
    assert!(report["bytes_sent"].as_u64().unwrap() < 20_000);
}

#[test]
fn unlock_stops_the_job_and_frees_its_slot() {
    let world = World::new();
    let mut holder = world.occupy_the_heavy_slot();
    let name = first_box(&world);
    assert_snapshot!(world.testbed(&["unlock", &name, "9"]).output().seen(), @"
    exit 125
    --- stderr
    error: BOX has no slot 9
    hint: `testbed status` lists the slots
    ");
    assert_snapshot!(world.testbed(&["unlock", &name, "--grace", "2m"]).output().seen(), @"
    exit 0
    --- stderr
    testbed: slot 0 of BOX is free: job JOB has stopped
    testbed: slot 1 of BOX was free already
    ");
    holder.finish().exits(130);
    world.shell(&["--heavy"], "true").output().ok();
}

#[test]
fn local_down_ends_the_jobs_that_wait() {
    let world = World::new();
    let mut holder = world.occupy_the_heavy_slot();
    let mut waiter = world.shell(&["--heavy"], "echo never").spawn();
    waiter.wait_for_stderr("in the queue");
    super::detach(&world, &["--heavy"], "echo never");
    world.testbed(&["local", "down"]).output().ok();
    assert_snapshot!(waiter.finish().seen(), @"
    exit 125
    --- stderr
    testbed: heavy job JOB is number 1 in the queue (REASON)
    error: the local fleet was stopped
    hint: run it again: the fleet starts on first use
    ");
    assert_ne!(holder.finish().code, 0);
    super::wait_for_carriers(&world);
    // The next fleet does not find them in its queue.
    world.testbed(&["wait"]).output().exits(125).says("the local fleet was stopped");
}

#[test]
fn a_waiting_job_outlasts_a_killed_control_plane_but_not_local_down() {
    let world = World::new();
    let _holder = world.occupy_the_heavy_slot();
    let mut waiter = world.shell(&["--heavy"], "echo never").spawn();
    waiter.wait_for_stderr("in the queue");
    let daemon = world.home().join("local/daemon.pid");
    probe::kill(&daemon);
    world.up(&["--heavy", "1:1", "--light", "0:0"]);
    assert!(waiter.is_running(), "{waiter}");
    probe::kill(&daemon);
    world.testbed(&["local", "down"]).output().ok();
    waiter.finish().exits(125).says("the local fleet was stopped");
}

#[test]
fn ip_and_ssh_find_a_box_by_its_prefix() {
    let world = World::new();
    world.up(&["--heavy", "1:1", "--light", "0:0"]);
    let name = first_box(&world);
    assert_eq!(world.testbed(&["ip", &name[..3]]).output().ok(), "127.0.0.1\n");
    assert_snapshot!(world.testbed(&["ip", "i-0"]).output().seen(), @"
    exit 125
    --- stderr
    error: there is no box `i-0`
    hint: `testbed status` lists the boxes
    ");
    assert_snapshot!(world.testbed(&["ssh", &name]).output().seen(), @"
    exit 125
    --- stderr
    error: a local box is this machine
    hint: for a shell in a job, use `testbed run -t -- bash`
    ");

    let gateway = Gateway::before(&world);
    let ssh =
        || gateway.route(world.testbed(&["ssh", &name[..3]])).env("PATH", world.repo.path("bin"));
    assert_snapshot!(ssh().output().seen(), @"
    exit 125
    --- stderr
    error: cannot run `aws`: No such file or directory (os error 2)
    hint: install the AWS CLI and its Session Manager plugin
    ");
    std::fs::create_dir(world.repo.path("bin")).unwrap();
    std::os::unix::fs::symlink("/bin/echo", world.repo.path("bin/aws")).unwrap();
    assert_eq!(
        ssh().output().ok(),
        format!("ssm start-session --target {name} --region eu-west-1\n")
    );
}

#[test]
fn the_old_name_and_the_old_verb_still_answer() {
    let world = World::new();
    std::os::unix::fs::symlink(world.binary(), world.path("ci-box")).unwrap();
    let ci_box = |args: &[&str]| world.program(world.path("ci-box")).args(args).output();
    assert_eq!(ci_box(&["run", "--", "cat", "README.md"]).ok(), "A shop.\n");
    assert_snapshot!(ci_box(&["put-env", "--all", ".env"]).seen(), @"
    exit 125
    --- stderr
    error: nothing was sent: boxes keep no env files, and secrets live in Infisical
    hint: add them there and run with `--secrets GRANT`; pass any other variable with `-e NAME`
    ");
}
