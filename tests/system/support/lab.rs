//! What `cargo xtask test-full` provides: a Docker engine, images and an XFS volume.

use std::path::PathBuf;
use std::process::Command;

/// A shell and the basic tools.
pub const BUSYBOX: &str = "testbed-lab/busybox";
/// Debian with git, Node, npm, pnpm and psql.
pub const JOB: &str = "testbed-lab/job";
/// Behaves like the official Postgres image.
pub const POSTGRES: &str = "testbed-lab/postgres";

/// One of the lab's variables. A test that needs the lab fails without it; it never skips.
pub fn var(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `cargo xtask test-full`"))
}

/// A roomy folder on XFS with reflinks.
pub fn xfs() -> PathBuf {
    var("TESTBED_LAB_XFS").into()
}

/// Runs the `docker` client against the lab's engine and returns what it printed.
#[track_caller]
pub fn docker(args: &[&str]) -> String {
    let mut docker = Command::new("docker");
    docker.args(args).env("DOCKER_HOST", var("DOCKER_HOST"));
    super::Call::new(docker).output().ok()
}
