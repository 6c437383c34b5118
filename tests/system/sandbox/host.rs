use std::fs;

use rustix::process::{Signal, kill_process};

use super::processes_with;
use crate::support::{World, wait_until};

/// Starts a daemon that leaves its session, and waits until it runs. Only the daemon has `sleep SECONDS` in its arguments.
fn daemon(seconds: u32) -> String {
    format!("mkfifo up; (n={seconds} setsid sh -c 'echo >up; exec sleep $n' &); read line <up")
}

#[test]
fn a_job_has_the_callers_rights_and_variables_but_its_own_files_and_processes() {
    let (world, seconds) = (World::new(), fastrand::u32(1 << 30..));
    let script = format!(
        "{}; echo $(id -u) $HOME $MINE; rm README.md; git status --porcelain",
        daemon(seconds)
    );
    let uid = rustix::process::geteuid().as_raw();
    let expected = format!("{uid} {} mine\n D README.md\n", world.path("user").display());
    for _ in 0..2 {
        assert_eq!(world.shell(&["-q"], &script).env("MINE", "mine").output().ok(), expected);
        assert_eq!(processes_with(&format!("sleep {seconds}")), []);
    }
    assert_eq!(world.repo.git(&["status", "--porcelain"]), "");
}

#[test]
fn a_killed_supervisor_is_testbeds_failure_and_the_box_works_on() {
    let (world, seconds) = (World::new(), fastrand::u32(1 << 30..));
    let script = format!("{}; echo up; cat", daemon(seconds));
    let mut job = world.shell(&["--heavy"], &script).open_stdin().spawn();
    job.wait_for_stdout("up");
    // A supervisor's folder is its sandbox's, and only this job's has a workspace with that FIFO.
    let sandbox = walkdir::WalkDir::new(world.home())
        .into_iter()
        .flatten()
        .find(|entry| entry.path().ends_with("view/workspace/up"));
    let folder = fs::canonicalize(sandbox.unwrap().path().with_file_name("../..")).unwrap();
    let supervisor =
        processes_with(&format!("__supervisor {}", folder.file_name().unwrap().display()));
    kill_process(supervisor[0], Signal::KILL).unwrap();

    job.finish().exits(125).says("supervisor died");
    wait_until("the job's processes to end", || {
        processes_with(&format!("sleep {seconds}")).is_empty()
    });
    assert_eq!(world.shell(&["-q", "--heavy"], "echo next").output().ok(), "next\n");
}

#[test]
fn an_image_without_docker_says_so() {
    let ran = World::new().shell(&["--image", "acme/job:1"], "echo ran").output();
    assert_eq!(ran.exits(125).says("Docker does not answer").stdout, "");
}

#[test]
fn a_job_does_not_inherit_a_low_limit_on_open_files() {
    let script = "ulimit -Sn 512; exec testbed run -q -- sh -c 'ulimit -Sn; ulimit -Hn'";
    let limits = World::new().program("sh").args(["-c", script]).output().ok();
    let limits: Vec<u64> = limits.lines().map(|limit| limit.parse().unwrap()).collect();
    assert_eq!(limits[0], limits[1].min(1 << 20));
}
