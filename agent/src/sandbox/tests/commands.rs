//! What a command gets, and what comes back from it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use testbed_protocol::TerminalSize;

use super::*;

on_every_runtime!(
    arguments_variables_and_folder_arrive_as_given,
    statuses_are_a_shells,
    preparation_comes_first_and_aside,
    stdin_is_taken_once_and_in_order,
    unread_stdin_holds_nothing_up,
    a_terminal_has_a_size_and_keys,
    secrets_are_masked_and_stored_nowhere,
);

fn program(argv: &[&str]) -> Step {
    Step { argv: argv.iter().map(OsString::from).collect(), ..Step::shell("", LONG, Role::Command) }
}

async fn arguments_variables_and_folder_arrive_as_given(rig: Rig) {
    let show = r#"printf '[%s]' "$@" "${PWD##*/workspace}" "$CARGO_PKG_NAME"; printf %s "$ODD" | od -An -tx1 >/dev/stderr"#;
    let mut launch = steps([Step {
        cwd: "new/sub".into(),
        ..program(&["sh", "-c", show, "-", "a b", "$HOME", "'\"\n", ""])
    }]);
    launch
        .env
        .extend([("ODD".into(), "first".into()), ("ODD".into(), OsString::from_vec(vec![0xff]))]);
    let ran = rig.run(launch).await;
    assert_eq!(ran.ok(), "[a b][$HOME]['\"\n][][/new/sub][]");
    assert_eq!(ran.stderr.trim(), "ff");
}

async fn statuses_are_a_shells(rig: Rig) {
    let prepare =
        Step::shell("echo >plain; echo '#!/gone' >orphan; chmod +x orphan", LONG, Role::Prepare);
    for (argv, code, stderr) in [
        (&["sh", "-c", "exit 3"][..], 3, ""),
        (&["sh", "-c", "kill -9 $$"], 137, ""),
        (&["nonesuch"], 127, "testbed: nonesuch: command not found\n"),
        (&["./plain"], 126, "testbed: cannot run ./plain: Permission denied (os error 13)\n"),
        (&["./orphan"], 126, "testbed: cannot run ./orphan: its interpreter is missing\n"),
    ] {
        let ran = rig.run(steps([prepare.clone(), program(argv)])).await;
        assert_eq!((ran.outcome, ran.stderr.as_str()), (Outcome::Exited { code }, stderr));
    }
}

async fn preparation_comes_first_and_aside(rig: Rig) {
    let prepare = |script| Step::shell(script, LONG, Role::Prepare);
    let sandbox = rig
        .start(steps([prepare("cat; echo one"), prepare("echo two >&2"), program(&["cat"])]))
        .await;
    sandbox.stdin(0, b"input").await.unwrap();
    sandbox.close_stdin().await.unwrap();
    let ran = finish(&sandbox).await;
    assert_eq!((ran.ok(), ran.stderr.as_str()), ("input", "one\ntwo\n"));

    let ran = rig.run(steps([prepare("exit 4\nmore"), program(&["echo", "ran"])])).await;
    assert_eq!(
        (ran.outcome.name(), ran.problem(), ran.stdout.as_str()),
        ("setup_failed", "`exit 4...` exited with status 4", "")
    );
}

async fn stdin_is_taken_once_and_in_order(rig: Rig) {
    let sandbox = rig.start(script("cat")).await;
    let long = "x".repeat(300_000);
    for (offset, bytes) in [(0, "abc"), (0, "ab"), (1, "bcde"), (5, &long)] {
        sandbox.stdin(offset, bytes.as_bytes()).await.unwrap();
    }
    let gap = sandbox.stdin(300_006, b"!").await.unwrap_err();
    assert_eq!(gap.to_string(), "stdin skips from byte 300005 to 300006");
    sandbox.close_stdin().await.unwrap();
    assert!(finish(&sandbox).await.ok() == format!("abcde{long}"));
    assert_eq!(sandbox.stdin_offset(), 300_005);
}

async fn unread_stdin_holds_nothing_up(rig: Rig) {
    let flood = vec![0; 2 * limits::MIB as usize];
    let deaf = rig.start(script("sleep 300")).await;
    let stop = async {
        until(|| deaf.stdin_offset() > 0).await;
        deaf.stop(libc::SIGTERM).await
    };
    soon(async { tokio::try_join!(deaf.stdin(0, &flood), stop) }).await.unwrap();
    assert_eq!(deaf.wait().await.outcome, Outcome::Cancelled);

    let closed = rig.start(script("exec sleep 300 <&-")).await;
    soon(closed.stdin(0, &flood)).await.unwrap();
    assert!(closed.is_alive());
}

async fn a_terminal_has_a_size_and_keys(rig: Rig) {
    let session = "stty -echo; stty size </dev/tty; read line; stty size >&2; cat; echo $line $TERM; exec cat";
    let sandbox = rig
        .start(Launch { tty: Some(TerminalSize { rows: 24, columns: 80 }), ..script(session) })
        .await;
    first_output(&sandbox).await;
    sandbox.resize(TerminalSize { rows: 50, columns: 132 }).await.unwrap();
    sandbox.stdin(0, b"typed\n\x04").await.unwrap();
    // A shell can lose a signal as it execs, so Ctrl-C waits until the last `cat` has answered.
    sandbox.stdin(7, b"there\n").await.unwrap();
    let expected = "24 80\r\n50 132\r\ntyped xterm-256color\r\nthere\r\n";
    until(|| sandbox.output_end() >= expected.len() as u64).await;
    sandbox.stdin(13, b"\x03").await.unwrap();
    let ran = finish(&sandbox).await;
    assert_eq!((ran.outcome, ran.stdout.as_str()), (Outcome::Exited { code: 130 }, expected));
}

async fn secrets_are_masked_and_stored_nowhere(rig: Rig) {
    let [secret, plain] = [(); 2].map(|()| format!("value-{}", SandboxId::random()));
    let mut launch = script(r#"echo "a $KEY b"; echo "$KEY" >&2; cat; printf %.3s "$KEY""#);
    launch.secrets.push(("KEY".into(), secret.as_str().into()));
    launch.env.push(("PLAIN".into(), plain.as_str().into()));
    let sandbox = rig.start(launch).await;
    first_output(&sandbox).await;
    assert!(!is_running(&secret) && !is_running(&plain));
    sandbox.close_stdin().await.unwrap();
    let ran = finish(&sandbox).await;
    assert_eq!((ran.ok(), ran.stderr.as_str()), ("a *** b\nval", "***\n"));

    for entry in walkdir::WalkDir::new(&sandbox.folder.0)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file())
    {
        let stored = String::from_utf8_lossy(&fs::read(entry.path()).unwrap()).into_owned();
        assert!(!stored.contains(&secret) && !stored.contains(&plain), "{entry:?}");
    }
}

#[tokio::test]
async fn a_detached_job_has_no_input() {
    let launch = Launch { attached: false, ..script("cat") };
    assert_eq!(Rig::host().await.run(launch).await.ok(), "");
}

const FLOOD_BYTES: u64 = limits::SPOOL_BYTES + 16 * limits::MIB;

fn flood(attached: bool) -> Launch {
    Launch { attached, ..script(&format!("head -c {FLOOD_BYTES} /dev/zero; exit 7")) }
}

/// The bytes that can be read and those that are cut, acknowledging each piece.
async fn consume(sandbox: &Sandbox) -> (u64, u64) {
    let (mut reader, mut kept, mut cut) = (sandbox.output(0), 0, 0);
    while let Some(piece) = soon(reader.next()).await.unwrap() {
        *(if matches!(piece, Output::Cut(_)) { &mut cut } else { &mut kept }) += piece.len();
        sandbox.acknowledge(reader.cursor()).await.unwrap();
    }
    (kept, cut)
}

#[tokio::test]
async fn a_full_spool_holds_an_attached_job_back() {
    let rig = Rig::host().await;
    let [resumed, cancelled] = [rig.start(flood(true)).await, rig.start(flood(true)).await];
    until(|| resumed.output_end().min(cancelled.output_end()) >= limits::SPOOL_BYTES).await;

    cancelled.stop(libc::SIGINT).await.unwrap();
    assert_eq!(soon(cancelled.wait()).await.outcome, Outcome::Cancelled);
    assert!(resumed.output_end() <= limits::SPOOL_BYTES + limits::CHUNK_BYTES as u64);
    assert_eq!(consume(&resumed).await, (FLOOD_BYTES, 0));
    assert_eq!(resumed.wait().await.outcome, Outcome::Exited { code: 7 });
}

#[tokio::test]
async fn a_detached_job_runs_on_and_loses_its_middle() {
    let rig = Rig::host().await;
    let sandbox = rig.start(flood(false)).await;
    assert_eq!(soon(sandbox.wait()).await.outcome, Outcome::Exited { code: 7 });
    let (kept, cut) = consume(&sandbox).await;
    assert_eq!(kept + cut, FLOOD_BYTES);
    assert!((limits::LOG_HEAD_BYTES + limits::LOG_TAIL_BYTES..limits::SPOOL_BYTES).contains(&kept));
}
