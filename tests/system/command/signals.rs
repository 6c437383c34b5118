//! Ctrl-C and `SIGTERM` in each phase: the job stops, and its slot is freed.

use insta::assert_snapshot;
use rustix::process::Signal;

use super::noise;
use crate::support::gateway::{Fault, Gateway};
use crate::support::{World, wait_until};

#[test]
fn the_job_gets_the_signal_and_cannot_turn_it_into_success() {
    let world = World::new();
    for (signal, name, code) in
        [(Signal::INT, "INT", 130), (Signal::TERM, "TERM", 143), (Signal::HUP, "TERM", 129)]
    {
        let script =
            format!("trap 'echo tidied; exit 0' {name}; echo ready; while :; do sleep 0.1; done");
        let report = world.path("report.json");
        let mut running = world.shell(&["--report", report.to_str().unwrap()], &script).spawn();
        let ran = running.wait_for_stdout("ready").signal(signal).finish();
        assert_eq!(ran.exits(code).says("is cancelled").stdout, "ready\ntidied\n");
        assert!(std::fs::read_to_string(report).unwrap().contains(r#""outcome": "cancelled""#));
    }
    world.wait_until_idle();
}

#[test]
fn a_second_ctrl_c_leaves_at_once_and_the_box_still_kills_the_job() {
    let world = World::new();
    let mut running = world.shell(&[], "trap '' INT TERM; echo ready; sleep 600").spawn();
    running.wait_for_stdout("ready").signal(Signal::INT);
    running.wait_for_stderr("press Ctrl-C again").signal(Signal::INT);
    running.finish().exits(130);
    world.testbed(&["wait"]).output().exits(130).says("was cancelled");
    world.wait_until_idle();
}

#[test]
fn nohup_keeps_a_run_alive() {
    let world = World::new();
    let nohup = world.program("nohup").args([world.binary()]);
    let mut running =
        nohup.args(["run", "-q", "--", "sh", "-c", "echo ready; cat"]).open_stdin().spawn();
    running.wait_for_stdout("ready").signal(Signal::HUP);
    assert_eq!(running.send("alive").close_stdin().finish().ok(), "ready\nalive");
}

#[test]
fn a_waiting_job_leaves_the_queue() {
    let world = World::new();
    let _holder = world.occupy_the_heavy_slot();
    let mut waiter = world.shell(&["--heavy"], "echo never").spawn();
    assert_snapshot!(waiter.wait_for_stderr("in the queue").signal(Signal::INT).finish().seen(), @"
    exit 130
    --- stderr
    testbed: heavy job JOB is number 1 in the queue (REASON)
    testbed: job JOB is cancelled
    ");
    assert_eq!(world.status()["queue"], serde_json::json!([]));
}

#[test]
fn a_sync_that_hangs_can_be_cancelled() {
    let world = World::new();
    world.settings("[policy]\nheartbeat = '500ms'");
    world.repo.write("large", noise(2 << 20));
    let gateway = Gateway::before(&world);
    gateway.conditions().faults.push_back(Fault::StallUp(100_000));
    let mut running = gateway.route(world.shell(&[], "echo never")).spawn();
    wait_until("the sync to stall", || gateway.conditions().struck == 1);
    assert_eq!(running.signal(Signal::TERM).finish().exits(143).stdout, "");
    world.wait_until_idle();
}

#[test]
fn before_can_be_cancelled() {
    let world = World::new();
    world.repo.write("testbed.toml", "before = 'echo preparing; exec sleep 600'");
    let mut running = world.shell(&[], "echo never").spawn();
    running.wait_for_stderr("preparing").signal(Signal::INT);
    assert_eq!(running.finish().exits(130).stdout, "");
    world.wait_until_idle();
}
