//! The scaler on real agent processes: out, in, over to a new image, and past a lost box.

mod losses;
mod scaling;

use serde_json::Value;

use crate::support::{Gate, Running, World, wait_for};

/// Quick timers. Those that give a box up stay long, unless a test adds to `policy`.
fn settings(world: &World, ami: &str, policy: &str) {
    let quick = "busy_for = '200ms'\nheartbeat = '200ms'\npoll = '50ms'";
    world.settings(&format!("tick = '200ms'\nami = '{ami}'\n[policy]\n{quick}\n{policy}"));
}

/// A job that says `started`, waits at `gate`, and says `passed`.
fn gated(world: &World, kind: &str, gate: &Gate) -> Running {
    world.shell(&[kind], &format!("echo started; {}; echo passed", gate.wait())).spawn()
}

#[track_caller]
fn passes(mut job: Running, gate: &Gate) {
    gate.open();
    assert_eq!(job.finish().ok(), "started\npassed\n");
}

/// Waits until the fleet has `count` boxes, and returns them.
#[track_caller]
fn boxes(world: &World, count: usize) -> Vec<Value> {
    let listed = || world.status()["boxes"].as_array().cloned();
    wait_for(&format!("{count} boxes"), || listed().filter(|boxes| boxes.len() == count))
}
