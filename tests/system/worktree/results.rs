//! `--artifact` and `--pull`.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::{World, lab};

#[test]
fn pull_applies_changes_and_keeps_the_users_edits() {
    let world = World::new();
    let repo = &world.repo;
    repo.write("edit", "old")
        .write("both", "old")
        .write("gone/a", "old")
        .write(".gitignore", "out\n");
    let gate = world.gate("edit");
    let script = format!(
        "echo ready; {}; rm -r gone; echo job | tee edit both new out; exit 3",
        gate.wait()
    );
    let mut run = world.shell(&["--pull"], &script).spawn();
    run.wait_for_stdout("ready");
    repo.write("both", "mine");
    gate.open();
    run.finish().exits(3).says("both.testbed-");
    assert_eq!(["edit", "new", "both"].map(|path| repo.read(path)), ["job\n", "job\n", "mine"]);
    assert_eq!(world.program("sh").args(["-c", "cat both.testbed-*"]).output().ok(), "job\n");
    assert!(!repo.path("gone").exists() && !repo.path("out").exists());
}

fn a_job_cannot_reach_past_the_worktree(world: &World, flags: &[&str]) {
    let (repo, outside) = (&world.repo, world.path("outside"));
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("secret"), "the box's").unwrap();
    repo.write(".gitignore", "out\n").write("testbed.toml", "# mine\n").commit("Settings");
    symlink(&outside, repo.path("out")).unwrap();
    let script = format!(
        "mkdir -p out sub/.GIT; echo job | tee out/a sub/.GIT/config .git/hooks/pre-commit testbed.toml README.md report
         ln -s '{0}' folder; ln -s '{0}/secret' file; mkfifo fifo",
        outside.display()
    );
    world
        .shell(&[flags, &["--artifact", "**"]].concat(), &script)
        .output()
        .exits(0)
        .says("not written");
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(
        ["README.md", "testbed.toml", "report"].map(|path| repo.read(path)),
        ["A shop.\n", "# mine\n", "job\n"]
    );
    for path in ["sub", "folder", "file", "fifo", ".git/hooks/pre-commit"] {
        assert!(repo.path(path).symlink_metadata().is_err(), "{path} came home");
    }
}

#[test]
fn a_job_on_the_host_sends_nothing_past_the_worktree() {
    a_job_cannot_reach_past_the_worktree(&World::new(), &[]);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_job_in_a_container_sends_nothing_past_the_worktree() {
    a_job_cannot_reach_past_the_worktree(&World::in_lab(), &["--image", lab::BUSYBOX]);
}
