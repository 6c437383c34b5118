//! `--detach`, `wait`, `logs`, `cancel` and `jobs`.

use insta::assert_snapshot;
use rustix::process::Signal;
use testbed_protocol::limits::{LOG_HEAD_BYTES, LOG_TAIL_BYTES};

use super::{detach, wait_for_carriers};
use crate::support::World;
use crate::support::gateway::Gateway;

#[test]
fn a_detached_job_queues_with_the_tree_of_its_call_and_delivers_on_wait() {
    let world = World::new();
    let mut holder = world.occupy_the_heavy_slot();
    world.repo.write("note", "at the call\n").write(".gitignore", "out/\n");
    let report = world.path("report.json");
    let flags = [
        "--heavy",
        "--artifact",
        "out/*",
        "--report",
        report.to_str().unwrap(),
        "-e",
        "WORD=hush-hush",
    ];
    let job = detach(&world, &flags, "cat note -; mkdir out; echo ${#WORD} > out/a; exit 5");
    world.repo.write("note", "edited later\n");
    assert_snapshot!(world.testbed(&["wait", "--for", "100ms"]).output().seen(), @"
    exit 75
    --- stderr
    testbed: job JOB is number 1 in the queue (REASON)
    hint: run this again; `testbed logs JOB` prints the output so far
    ");

    holder.close_stdin().finish().ok();
    // From anywhere, and with no flag to say which fleet.
    let wait = world.testbed(&["wait", &job[..6]]).cwd("/").env_remove("TESTBED_LOCAL");
    assert_snapshot!(wait.output().seen(), @"
    exit 5
    --- stderr
    testbed: fetched 1 artifact: out/a
    testbed: the command failed with exit 5 after TIME
    hint: `testbed logs JOB` prints its output
    ");
    assert_eq!(world.repo.read("out/a"), "9\n");
    assert!(std::fs::read_to_string(report).unwrap().contains(r#""exit_code": 5"#));
    assert_eq!(world.testbed(&["logs"]).output().ok(), "at the call\n");

    wait_for_carriers(&world);
    let search = world.program("grep").args(["-rlsa", "--devices=skip", "hush-hush"]);
    assert_eq!(search.args([world.home()]).output().stdout, "");
}

#[test]
fn the_background_process_holds_no_pipe_of_the_callers_open() {
    let world = World::new();
    let mut holder = world.occupy_the_heavy_slot();
    // This returns only when every copy of its stdout is closed.
    world.program("sh").args(["-c", "testbed run --heavy --detach -- true 7>&1"]).output().ok();
    holder.close_stdin().finish().ok();
    world.testbed(&["wait"]).output().ok();
    wait_for_carriers(&world);
}

#[test]
fn logs_says_where_the_output_of_a_job_on_github_is() {
    let world = World::new();
    let gateway = Gateway::before(&world);
    gateway.route(world.shell(&[], "true")).output().ok();
    gateway.conditions().edit = Some(Box::new(|_, job| {
        job["state"] = serde_json::json!({"state": "away", "url": "https://runs.invalid/1"});
    }));
    let logs = gateway.route(world.testbed(&["logs"])).output();
    logs.exits(0).says("its output stays there: https://runs.invalid/1");
}

#[test]
fn watchers_come_and_go_without_touching_the_job() {
    let world = World::new();
    let gate = world.gate("end");
    detach(&world, &[], &format!("echo one; {}; echo two >&2", gate.wait()));
    let mut waiting = world.testbed(&["wait"]).spawn();
    let mut following = world.testbed(&["logs", "-f"]).spawn();
    following.wait_for_stdout("one").signal(Signal::INT).finish();
    waiting.signal(Signal::TERM).finish();
    assert_eq!(world.testbed(&["logs"]).output().ok(), "one\n");
    world.repo.write("earlier.json", r#"{"exit_code": 0}"#);
    let wait = world.testbed(&["wait", "--for", "0s", "--report", "earlier.json"]);
    wait.output().exits(75).says("still runs on");
    assert!(!world.repo.path("earlier.json").exists());

    let mut following = world.testbed(&["logs", "-f"]).spawn();
    following.wait_for_stdout("one");
    gate.open();
    assert_snapshot!(following.finish().seen(), @"
    exit 0
    --- stdout
    one
    --- stderr
    two
    ");
    assert_snapshot!(world.testbed(&["wait"]).output().seen(), @"
    exit 0
    --- stderr
    testbed: job JOB passed
    ");
}

#[test]
fn logs_and_artifacts_outlast_the_box() {
    let world = World::new();
    detach(&world, &["--artifact", "out"], "echo logged; echo made > out");
    world.wait_until_idle();
    world.testbed(&["local", "down"]).output().ok();
    assert_eq!(world.testbed(&["logs"]).output().ok(), "logged\n");
    world.testbed(&["wait"]).output().ok();
    assert_eq!(world.repo.read("out"), "made\n");
}

#[test]
fn a_log_over_its_cap_keeps_head_and_tail_and_marks_the_cut() {
    let world = World::new();
    let size = 2 * (LOG_HEAD_BYTES + LOG_TAIL_BYTES);
    detach(&world, &[], &format!("echo head; head -c {size} /dev/zero; echo tail"));
    world.testbed(&["wait"]).output().ok();
    let logs = world.testbed(&["logs"]).output();
    logs.exits(0).says("of output are cut here");
    assert!(logs.stdout.starts_with("head\n") && logs.stdout.ends_with("\0tail\n"));
    assert!(logs.stdout.len() < size as usize * 2 / 3);
}

#[test]
fn cancel_stops_a_job_wherever_it_stands() {
    let world = World::new();
    let mut holder = world.occupy_the_heavy_slot();
    let running = world.testbed(&["jobs", "--json"]).output().json()[0]["job"].clone();
    detach(&world, &["--heavy"], "echo never");
    assert_snapshot!(world.testbed(&["cancel"]).output().seen(), @"
    exit 0
    --- stderr
    testbed: job JOB is cancelled
    ");
    assert_snapshot!(world.testbed(&["wait"]).output().seen(), @"
    exit 130
    --- stderr
    error: job JOB was cancelled before it started
    ");
    assert_snapshot!(world.testbed(&["logs"]).output().seen(), @"
    exit 0
    --- stderr
    testbed: job JOB has no log (outcome: cancelled)
    ");

    world.testbed(&["cancel", running.as_str().unwrap()]).output().ok();
    holder.finish().exits(130).says("was cancelled");

    world.sh("true").ok();
    assert_snapshot!(world.testbed(&["cancel"]).output().seen(), @"
    exit 0
    --- stderr
    testbed: job JOB had already ended (exited)
    ");
    world.wait_until_idle();
}

#[test]
fn each_worktree_has_its_own_last_job() {
    let world = World::new();
    let other = world.repo.worktree("other");
    assert_snapshot!(world.testbed(&["logs"]).output().seen(), @"
    exit 125
    --- stderr
    error: no job has been started from this worktree
    hint: name one: `testbed jobs` lists them
    ");
    world.sh("echo main").ok();
    world.shell(&[], "echo other; exit 2").cwd(other.root()).output().exits(2);
    world.testbed(&["sync"]).output().ok();
    assert_eq!(world.testbed(&["logs"]).output().ok(), "main\n");
    world.testbed(&["wait"]).cwd(other.root()).output().exits(2);
    assert_snapshot!(world.testbed(&["wait", "zz"]).output().seen(), @r#"
    exit 125
    --- stderr
    error: there is no job "zz"
    hint: `testbed jobs` lists the latest
    "#);

    let listing = world.testbed(&["jobs"]).output().ok();
    let lines: Vec<Vec<&str>> =
        listing.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(lines[0], ["JOB", "PROJECT", "CALLER", "KIND", "OUTCOME", "TOOK", "AGE", "COMMAND"]);
    assert_eq!((lines[2][1], &lines[2][3..6]), ("shop", &["light", "exit", "2"][..]));
    assert!(listing.contains("sh -c 'echo other; exit 2'"), "{listing}");
}

#[test]
fn the_log_of_a_detached_job_shows_why_its_set_up_failed() {
    let world = World::new();
    world.repo.write("testbed.toml", "[setup]\nrun = 'echo no such $((1 + 1)); exit 1'");
    detach(&world, &[], "echo never");
    world.testbed(&["wait"]).output().exits(125).says("the command never started");
    world.testbed(&["logs"]).output().exits(0).says("no such 2");
}
