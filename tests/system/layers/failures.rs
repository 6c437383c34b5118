//! A set-up that fails, hangs or is interrupted leaves no layer, and says what to do.

use std::fs;

use rustix::process::Signal;

use super::{one_light_box, runtimes, set_up, setup_fails, stored};
use crate::lifecycle::probe;
use crate::support::{Gate, World, wait_until};

#[test]
fn a_failed_set_up_shows_its_output_and_is_tried_again() {
    let world = World::new();
    let mended = world.path("mended");
    let run =
        format!("echo half >> made; echo no such package; [ -e '{}' ] || exit 7", mended.display());
    set_up(&world, None, &run, "");
    setup_fails(&world).says("no such package").says("status 7");
    world.sh("true").exits(125).says("no such package");
    assert_eq!(world.shell(&["--no-setup"], "ls").output().ok(), "README.md\ntestbed.toml\n");

    fs::write(mended, "").unwrap();
    assert_eq!(world.sh("cat made").ok(), "half\n");
}

#[test]
fn a_set_up_that_hangs_meets_its_deadline() {
    let world = World::new();
    set_up(&world, None, "sleep 600", "timeout = '1s'");
    setup_fails(&world).says("set-up").says("1s");
}

#[test]
fn an_input_outside_the_repository_or_a_broken_glob_is_refused() {
    let world = World::new();
    for input in ["../secrets", "/etc/passwd", "src/[a"] {
        set_up(&world, None, "true", &format!("inputs = [{input:?}]"));
        world.sh("true").exits(125).says(input);
    }
}

#[test]
#[ignore = "needs Docker and namespaces: cargo xtask test-full"]
fn a_set_up_that_rewrites_source_fails_and_names_the_file() {
    for (world, image) in runtimes() {
        world.repo.write("deps/app.lock", "1\n");
        set_up(&world, image, "touch made; echo 2 >> deps/app.lock", "inputs = ['deps']");
        setup_fails(&world).says("set-up changed the source file deps/app.lock");
        assert!(stored(&world, "/layers/v1/").is_empty());
        assert_eq!(world.repo.read("deps/app.lock"), "1\n");
    }
}

/// A set-up that stops at a gate, half done. Each start adds a line to the file `runs`.
fn gated(world: &World) -> (Gate, impl Fn() -> usize) {
    let (gate, runs) = (world.gate("set-up"), world.path("runs"));
    let run = format!(
        "echo half >> made; echo >> '{}'; {}; echo whole >> made",
        runs.display(),
        gate.wait()
    );
    set_up(world, None, &run, "");
    one_light_box(world);
    (gate, move || fs::read(&runs).unwrap_or_default().len())
}

#[test]
#[ignore = "needs namespaces: cargo xtask test-full"]
fn when_the_builder_is_cancelled_the_next_job_starts_afresh() {
    let world = World::in_lab();
    let (gate, runs) = gated(&world);
    let mut builder = world.shell(&[], "cat made").spawn();
    wait_until("set-up to start", || runs() == 1);
    let mut waiter = world.shell(&[], "cat made").spawn();
    waiter.wait_for_stderr("waiting for another job");

    builder.signal(Signal::INT).finish().exits(130);
    wait_until("the waiter to take over", || runs() == 2);
    gate.open();
    assert_eq!(waiter.finish().ok(), "half\nwhole\n");
}

#[test]
#[ignore = "needs namespaces: cargo xtask test-full"]
fn a_crash_of_the_agent_loses_a_half_made_layer_and_keeps_a_whole_one() {
    let world = World::in_lab();
    let (gate, runs) = gated(&world);
    let kill_agent = || probe::kill(&probe::boxes(&world)[0].pid_file());
    let mut interrupted = world.shell(&[], "cat made").spawn();
    wait_until("set-up to start", || runs() == 1);
    kill_agent();
    // The orphaned set-up may now end, with nobody to check it.
    gate.open();
    interrupted.finish();
    assert_eq!(world.sh("cat made").ok(), "half\nwhole\n");
    assert_eq!(runs(), 2);

    kill_agent();
    assert_eq!(world.sh("cat made").ok(), "half\nwhole\n");
    assert_eq!(runs(), 2);
}

#[test]
fn a_lockfile_whose_package_manager_is_missing_does_not_stop_a_plain_command() {
    let mut world = World::new();
    let tools = world.path("tools");
    fs::create_dir(&tools).unwrap();
    let find = "for tool in sh git rm chmod; do command -v $tool; done";
    for tool in world.program("sh").args(["-c", find]).output().ok().lines() {
        std::os::unix::fs::symlink(tool, tools.join(tool.rsplit('/').next().unwrap())).unwrap();
    }
    world.set_env("PATH", tools);
    world.repo.write("package.json", r#"{"scripts": {"postinstall": "exit 1"}}"#);
    world.repo.write("pnpm-lock.yaml", "lockfileVersion: '9.0'\n");
    let job = world.shell(&[], "echo plain").output();
    job.says("running without dependencies: pnpm-lock.yaml needs pnpm, which is not on your PATH");
    assert_eq!(job.ok(), "plain\n");

    world.repo.write("pnpm-lock.yaml", "a: 1\n<<<<<<< HEAD\n  b: 2\n");
    setup_fails(&world).says("pnpm-lock.yaml").says("--no-setup");
}
