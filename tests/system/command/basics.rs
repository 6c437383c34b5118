//! What goes in with a command, and what comes out as its verdict.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use insta::assert_snapshot;

use crate::support::{World, lab};

#[test]
fn a_run_says_its_kind_and_keeps_its_own_words_off_stdout() {
    let world = World::new();
    world.repo.write("README.md", "Not pushed.\n");
    assert_snapshot!(world.testbed(&["run", "--", "cat", "README.md"]).output().seen(), @"
    exit 0
    --- stdout
    Not pushed.
    --- stderr
    testbed: light job JOB on BOX
    ");
    assert_snapshot!(world.shell(&[], "printf 'build broke' >&2; exit 3").output().seen(), @"
    exit 3
    --- stderr
    testbed: heavy job JOB on BOX
    build broke
    testbed: the command failed with exit 3 after TIME
    hint: `testbed logs JOB` prints its output
    ");
    assert_snapshot!(world.sh("echo out; echo err >&2; exit 3").seen(), @"
    exit 3
    --- stdout
    out
    --- stderr
    err
    ");

    world.shell(&["--light"], "echo build").output().says("light job");
    world.shell(&["--heavy"], "true").output().says("heavy job");
    world.repo.write("testbed.toml", "heavy = ['git status']\nbefore = 'echo build'");
    world.shell(&[], "git status").output().says("heavy job");
    world.shell(&[], "true").output().says("light job");
}

#[test]
fn arguments_arrive_as_typed_in_the_callers_subfolder() {
    let world = World::new();
    world.repo.write("apps/my wéb/here.txt", "here");
    let typed: [&[u8]; 8] =
        [b"a b", b"'\"", b"$HOME `id`", b"two\nlines", b"", b"--", b"--local", b"\xff*"];
    let printf = world.testbed(&["run", "-q", "--", "printf", "%s|"]);
    let ran = printf.args(typed.map(OsStr::from_bytes)).output();
    assert_eq!(ran.exits(0).stdout_bytes, [&typed.join(&b'|')[..], b"|"].concat());

    // The `--` may be left out, and the flags after the program are then its own.
    let echo = world.testbed(&["run", "-q", "echo", "--heavy", "--", "x"]);
    assert_eq!(echo.output().ok(), "--heavy -- x\n");

    let inside = world.shell(&["-q"], "cat here.txt").cwd(world.repo.path("apps/my wéb"));
    assert_eq!(inside.output().ok(), "here");
}

#[test]
fn the_exit_status_tells_the_command_from_testbed() {
    let world = World::new();
    world.sh("kill -TERM $$").exits(143);
    let quoted = world.testbed(&["run", "make && make test"]).output();
    quoted.exits(127).says("try `-- sh -c '...'`");
    world.testbed(&["run", "--", "./README.md"]).output().exits(126);
    assert_snapshot!(world.testbed(&["run", "--", "no-such-program"]).output().seen(), @"
    exit 127
    --- stderr
    testbed: light job JOB on BOX
    testbed: no-such-program: command not found
    testbed: the command failed with exit 127 after TIME
    hint: `testbed logs JOB` prints its output
    ");

    let (ran, report) = world.reported(&[], "kill -KILL $$");
    assert_eq!((ran.code, &report["outcome"]), (137, &"exited".into()));
    let (ran, report) = world.reported(&[], "exit 125");
    assert_eq!((ran.code, &report["outcome"]), (125, &"exited".into()));

    let (ran, report) = world.reported(&["-q", "--timeout", "1s"], "exec sleep 600");
    assert_eq!(report["outcome"], "timed_out");
    assert_snapshot!(ran.seen(), @"
    exit 124
    --- stderr
    error: the command was stopped at its time limit of 1s
    hint: raise the limit with --timeout
    ");
}

#[test]
fn the_report_describes_the_run() {
    let world = World::new();
    let (ran, report) = world.reported(&["--heavy"], "exit 7");
    for key in ["job", "box"] {
        ran.says(report[key].as_str().unwrap());
    }
    assert!(report["phases_ms"]["scan"].is_u64());
    assert!(report["bytes_sent"].as_u64().unwrap() > 0);
    assert!(report["phases_ms"]["total"].as_u64() >= report["phases_ms"]["command"].as_u64());
    let facts = ["version", "kind", "outcome", "exit_code", "attempts"].map(|key| &report[key]);
    assert_snapshot!(serde_json::json!(facts), @r#"[1,"heavy","exited",7,1]"#);

    assert_eq!(world.reported(&[], "true").1["tree"], report["tree"]);
    world.repo.write("new", "");
    assert_ne!(world.reported(&[], "true").1["tree"], report["tree"]);
}

#[test]
fn an_old_report_does_not_outlive_a_run_that_fails_early() {
    let world = World::new();
    world.repo.write("report.json", r#"{"exit_code": 0}"#);
    let run = world.shell(&["--report", "report.json"], "true").env_remove("TESTBED_LOCAL");
    run.output().exits(125);
    assert!(!world.repo.path("report.json").exists());
}

#[test]
fn the_host_runtime_has_the_callers_variables_but_no_path_into_the_worktree() {
    let world = World::new();
    let inside = world.repo.path(".venv").display().to_string();
    let run = world.shell(
        &["-q", "-e", "SET=a=b", "-e", "PASSED", "-e", "MISSING"],
        r#"echo "$SET $PASSED $PLAIN ${VIRTUAL_ENV-unset} $LIST""#,
    );
    let run = run.env("PASSED", "passed").env("PLAIN", "plain").env("VIRTUAL_ENV", &inside);
    assert_snapshot!(run.env("LIST", format!("/a:{inside}/bin:/b")).output().seen(), @"
    exit 0
    --- stdout
    a=b passed plain unset /a:/b
    --- stderr
    warning: MISSING is not set here, so the job does not get it
    ");
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_container_gets_only_the_variables_that_are_named() {
    let world = World::in_lab();
    let config = format!("image = '{}'\nenv = ['NAMED', 'UNSET']", lab::BUSYBOX);
    world.repo.write("testbed.toml", config);
    let run = world.shell(&["-q", "-e", "FLAG=f"], r#"echo "$NAMED $FLAG ${OTHER-none} $CI""#);
    assert_eq!(run.env("NAMED", "n").env("OTHER", "o").output().ok(), "n f none 1\n");
}

#[test]
fn before_runs_first_and_its_failure_is_not_the_commands() {
    let world = World::new();
    world.repo.write(".gitignore", ".env*\n").write(".env.test", "sent\n").write(".env", "kept");
    let config = "include = ['.env.test']\nbefore = 'echo preparing; cat .env* > made'";
    world.repo.write("testbed.toml", config);
    assert_snapshot!(world.sh("cat made").seen(), @"
    exit 0
    --- stdout
    sent
    --- stderr
    preparing
    ");

    world.repo.write("testbed.toml", "before = 'echo no compiler; exit 2'");
    let (ran, report) = world.reported(&["-q"], "echo never");
    assert_eq!(report["outcome"], "setup_failed");
    assert_snapshot!(ran.seen(), @"
    exit 125
    --- stderr
    no compiler
    error: the command never started: `echo no compiler; exit 2` exited with status 2
    hint: it runs before the command; see its output above
    ");
}

#[test]
fn a_waiting_job_shows_its_place_and_has_a_deadline() {
    let world = World::new();
    let mut holder = world.occupy_the_heavy_slot();
    assert_snapshot!(world.shell(&["--heavy", "--queue-timeout", "1s"], "true").output().seen(), @"
    exit 125
    --- stderr
    testbed: heavy job JOB is number 1 in the queue (REASON)
    error: no heavy slot became free in 1s (REASON)
    hint: see who holds them with `testbed status`, or add boxes with `testbed local up --heavy MIN:MAX`
    ");

    let mut waiter = world.shell(&["--heavy"], "echo served").spawn();
    waiter.wait_for_stderr("number 1 in the queue");
    holder.close_stdin().finish().ok();
    assert_snapshot!(waiter.finish().seen(), @"
    exit 0
    --- stdout
    served
    --- stderr
    testbed: heavy job JOB is number 1 in the queue (REASON)
    testbed: heavy job JOB on BOX
    ");
    world.wait_until_idle();
}

#[test]
fn a_run_from_a_git_hook_cannot_write_to_the_callers_repository() {
    let world = World::new();
    let linked = world.repo.worktree("linked");
    world.repo.script(".git/hooks/pre-commit", "testbed run -q -- git tag from-job");
    let commit = world.program("git").args(["commit", "--allow-empty", "-m", "Hooked"]);
    commit.cwd(linked.root()).output().ok();
    assert_eq!(world.testbed(&["jobs", "--json"]).output().json()[0]["outcome"]["code"], 0);
    assert_eq!(world.repo.git(&["tag"]), "");
}
