//! Boxes that hang, and slots that are taken away.

use std::path::Path;

use rustix::process::{Signal, kill_process};

use super::{boxes, settings};
use crate::lifecycle::probe;
use crate::support::{Running, World, wait_until};

/// One box of each group, so that the other one shows that the API is up.
const TWO_BOXES: [&str; 4] = ["--heavy", "1:1", "--light", "1:1"];

fn two_boxes() -> World {
    let world = World::new();
    settings(&world, "one", "");
    world.up(&TWO_BOXES);
    world
}

/// Hangs the agent of a group's box, and returns the box's id.
fn hang(world: &World, group: &str) -> String {
    let mut hosts = probe::boxes(world).into_iter();
    let host = hosts.find(|host| host.id().starts_with(group)).unwrap();
    let id = host.id();
    kill_process(host.pid(), Signal::STOP).unwrap();
    // Only now, so that a slow start of the test cannot pass for silence.
    settings(world, "one", "silent_after = '3s'\nlost_in_doubt = '5s'");
    world.up(&TWO_BOXES);
    id
}

/// A script that says `first` and never ends, but says `again` and ends if it has run before.
fn once(marker: &Path) -> String {
    format!(
        "if mkdir '{}' 2>/dev/null; then echo first; sleep 600; else echo again; fi",
        marker.display()
    )
}

fn started(mut job: Running) -> Running {
    job.wait_for_stdout("first");
    job
}

#[test]
fn a_light_job_that_loses_its_box_runs_again_unless_it_has_read_stdin() {
    let world = two_boxes();
    let report = world.path("report.json");
    let flags = ["--light", "--report", report.to_str().unwrap()];
    let mut retried = started(world.shell(&flags, &once(&world.path("retried"))).spawn());
    let reading = format!("read line; {}", once(&world.path("reader")));
    let mut reader = started(world.shell(&["--light"], &reading).stdin("a line\n").spawn());
    let lost = hang(&world, "light");

    let ran = retried.finish();
    assert_eq!(ran.says(&format!("lost its box {lost}")).ok(), "first\nagain\n");
    let report: serde_json::Value =
        serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap();
    assert!(report["attempts"] == 2 && report["box"] != lost, "{report}");
    assert_eq!(reader.finish().exits(125).says("stdin").stdout, "first\n");
}

#[test]
fn a_heavy_job_that_loses_its_box_is_lost_and_the_box_is_replaced() {
    let world = two_boxes();
    let mut job = started(world.shell(&["--heavy"], &once(&world.path("ran"))).spawn());
    let lost = hang(&world, "heavy");
    let ran = job.finish();
    assert_eq!(ran.exits(125).says(&format!("box {lost} was lost")).stdout, "first\n");
    let (ran, report) = world.reported(&["--heavy"], "echo next");
    assert_eq!(ran.ok(), "next\n");
    assert_ne!(report["box"], lost);
    wait_until("the lost box to be forgotten", || {
        boxes(&world, 2).iter().all(|host| host["box_id"] != lost)
    });
}

#[test]
fn a_job_moves_on_from_a_box_that_never_answers() {
    let world = World::new();
    // The box is silent by the time that the lease expires, as it is by default.
    settings(&world, "one", "silent_after = '14s'\nconnect_within = '15s'");
    world.up(&TWO_BOXES);
    let host = probe::boxes(&world).into_iter().find(|host| host.id().starts_with("light"));
    let agent = host.unwrap().pid();
    kill_process(agent, Signal::STOP).unwrap();
    let (ran, report) = world.reported(&["--light"], "echo moved");
    kill_process(agent, Signal::CONT).unwrap();
    assert_eq!(ran.says(" on light-").says(" on heavy-").ok(), "moved\n");
    assert_eq!(report["attempts"], 1);
}

#[test]
fn an_unlocked_job_is_stopped_before_the_next_one_has_its_slot() {
    let world = World::new();
    // With so slow a heartbeat, only the next lease can tell the box.
    world.settings("[policy]\nheartbeat = '1h'\nsilent_after = '2h'");
    let lock = world.path("lock");
    let mut stuck = started(
        world
            .shell(
                &["--heavy"],
                &format!("flock '{}' sh -c 'echo first; sleep 600'", lock.display()),
            )
            .spawn(),
    );
    let mut next =
        world.shell(&["--heavy"], &format!("flock -n '{}' echo alone", lock.display())).spawn();
    next.wait_for_stderr("in the queue");
    let host = boxes(&world, 1)[0]["box_id"].clone();
    world.testbed(&["unlock", host.as_str().unwrap(), "0"]).output().ok();
    assert_eq!(next.finish().ok(), "alone\n");
    assert_ne!(stuck.finish().code, 0);
}
