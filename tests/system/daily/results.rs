//! `--artifact`, `--pull`, and the verdict that is made from them.

use insta::assert_snapshot;

use crate::support::{World, lab};

const JUNIT: &str = r#"<testsuites><testsuite name="cart">
    <testcase classname="cart.test.ts" name="adds"/>
    <testcase classname="cart.test.ts" name="removes"><failure message="expected 1 to be 0"/></testcase>
    <testcase name="pays &#155;2J"><error/></testcase>
</testsuite></testsuites>"#;

#[test]
fn a_failed_run_brings_its_artifacts_and_names_its_failing_tests() {
    let world = World::new();
    world.repo.write("web/[id]/junit", JUNIT).write(".gitignore", "out/\n");
    let script =
        "mkdir -p out/deep ../out; cp junit out/deep/junit.xml; touch out/other ../out/up; exit 1";
    let run = world.shell(&["--artifact", "./out/**/*.xml", "--artifact", "../out"], script);
    assert_snapshot!(run.cwd(world.repo.path("web/[id]")).output().seen(), @r"
    exit 1
    --- stderr
    testbed: light job JOB on BOX
    testbed: fetched 2 artifacts: web/[id]/out/deep/junit.xml, web/out/up
    testbed: the command failed with exit 1 after TIME
    testbed: 2 tests failed:
      cart.test.ts > removes: expected 1 to be 0
      pays \u{9b}2J
    hint: `testbed logs JOB` prints its output
    ");
    assert_eq!(world.repo.read("web/[id]/out/deep/junit.xml"), JUNIT);
    assert!(!world.repo.path("web/[id]/out/other").exists());

    world
        .shell(&["--artifact", "none/*"], "true")
        .output()
        .exits(0)
        .says("no artifact matches none/*");
}

#[test]
fn pull_applies_changes_and_never_overwrites_the_users_own() {
    let world = World::new();
    for file in ["changed", "deleted", "contested"] {
        world.repo.write(file, "old\n");
    }
    world.repo.write("testbed.toml", "").write(".gitignore", "ignored\n").commit("Add files");
    let script = "for f in changed contested added ignored testbed.toml; do echo '# job' > $f; done
        rm deleted; echo ready; cat";
    let mut running = world.shell(&["--pull"], script).open_stdin().spawn();
    running.wait_for_stdout("ready");
    world.repo.write("contested", "mine\n");
    assert_snapshot!(running.close_stdin().finish().seen(), @"
    exit 0
    --- stdout
    ready
    --- stderr
    testbed: light job JOB on BOX
    testbed: pulled 2 files: added, changed
    testbed: deleted 1 file: deleted
    warning: contested changed here meanwhile: yours is kept, and the job's is in contested.testbed-JOB
    warning: not written: testbed.toml (a job may not change testbed.toml)
    ");

    let files = ["changed", "added", "contested", "testbed.toml"].map(|file| world.repo.read(file));
    assert_eq!(files, ["# job\n", "# job\n", "mine\n", ""]);
    assert!(!world.repo.path("deleted").exists() && !world.repo.path("ignored").exists());
}

#[test]
fn a_stopped_command_gives_its_artifacts_and_pulls_nothing() {
    let world = World::new();
    world.repo.write(".gitignore", "trace\n");
    let script = "echo half > README.md; echo kept > trace; echo ready; exec sleep 600";
    let mut running = world.shell(&["--pull", "--artifact", "trace"], script).spawn();
    running.wait_for_stdout("ready");
    world.testbed(&["cancel"]).output().ok();
    assert_snapshot!(running.finish().seen(), @"
    exit 130
    --- stdout
    ready
    --- stderr
    testbed: light job JOB on BOX
    warning: nothing is pulled, since the command did not run to its end
    testbed: fetched 1 artifact: trace
    error: job JOB was cancelled
    hint: `testbed logs JOB` prints its output
    ");
    assert_eq!([world.repo.read("README.md"), world.repo.read("trace")], ["A shop.\n", "kept\n"]);
}

#[test]
fn an_artifact_never_replaces_a_source() {
    let world = World::new();
    world.shell(&["--artifact", "*.md"], "echo job > README.md; echo job > new.md").output().ok();
    assert_eq!([world.repo.read("README.md"), world.repo.read("new.md")], ["A shop.\n", "job\n"]);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn running_out_of_memory_names_the_limit_and_the_flag() {
    let world = World::in_lab();
    world.settings("[policy]\nlight_mib = 64");
    let (ran, report) = world.reported(&["-q", "--image", lab::BUSYBOX], "exec tail /dev/zero");
    assert_eq!(report["outcome"], "out_of_memory");
    ran.exits(137).says("a light slot has 64 MiB\nhint: run it with --heavy");
}
