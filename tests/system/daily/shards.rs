//! `--shards`: one tree, many slots, one verdict.

use insta::assert_snapshot;

use super::detach;
use crate::support::World;

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort();
    lines
}

#[test]
fn more_shards_than_slots_all_run_with_their_numbers_and_their_own_artifacts() {
    let world = World::new();
    world.up(&["--heavy", "1:1", "--light", "0:0"]);
    let script =
        "printf '{shard}/{shards} '; printf $TESTBED_SHARD/$TESTBED_SHARDS; echo {shard} > out";
    let (ran, report) = world.reported(&["--shards", "3", "--artifact", "out"], script);
    assert_eq!(sorted(&ran.ok()), ["[1] 1/3 1/3", "[2] 2/3 2/3", "[3] 3/3 3/3"]);
    ran.says("3 of 3 shards passed");
    for (shard, facts) in (1..).zip(report["shards"].as_array().unwrap()) {
        assert_eq!(world.repo.read(&format!(".testbed/shard-{shard}/out")), format!("{shard}\n"));
        assert_eq!(facts["tree"], report["tree"]);
    }
    assert_eq!(world.repo.git(&["status", "--porcelain"]), "");

    world.shell(&["--shards", "1", "--artifact", "out"], "true").output().ok();
    assert!(!world.repo.path(".testbed/shard-1/out").exists());
    assert!(!world.repo.path(".testbed/shard-3").exists());
}

#[test]
fn detached_shards_have_one_id_and_one_verdict() {
    let world = World::new();
    let run = detach(&world, &["--shards", "2"], "echo from {shard}; test {shard} = 1 || exit 6");
    assert_snapshot!(world.testbed(&["wait", &run]).output().seen(), @"
    exit 6
    --- stderr
    testbed: shard 2: the command failed with exit 6 after TIME
    testbed: 1 of 2 shards passed
    hint: `testbed logs JOB-2` prints its output
    ");
    assert_eq!(world.testbed(&["logs"]).output().ok(), "[1] from 1\n[2] from 2\n");
    assert_eq!(world.testbed(&["logs", &format!("{run}-2")]).output().ok(), "from 2\n");
    world.testbed(&["wait", &format!("{run}-1")]).output().ok();
}

#[test]
fn a_shard_that_never_ran_is_no_pass() {
    let world = World::new();
    world.up(&["--heavy", "1:1", "--light", "0:0"]);
    let gate = world.gate("end");
    let flags = ["--heavy", "--shards", "2", "--queue-timeout", "1s"];
    let mut running = world.shell(&flags, &gate.wait()).spawn();
    crate::support::wait_until("a shard to give up", || {
        world.testbed(&["jobs"]).output().ok().contains("lost")
    });
    gate.open();
    running.finish().exits(125).says("no heavy slot became free").says("1 of 2 shards passed");
}
