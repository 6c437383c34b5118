//! How jobs end, and what survives whom.

use rustix::process::{Pid, Signal, kill_process};

use super::*;

on_every_runtime!(
    a_stop_is_a_signal_and_never_a_success,
    a_deadline_ends_in_a_kill,
    no_process_outlives_the_command,
    a_new_agent_takes_over_and_starts_nothing_twice,
    a_dead_supervisor_loses_the_job_and_takes_it_along,
    destroying_removes_all_of_one_sandbox_and_none_of_another,
);

/// A number for `sleep` by which its process can be found.
fn marker() -> String {
    fastrand::u32(100_000_000..999_999_999).to_string()
}

async fn kill_supervisor(sandbox: &Sandbox) {
    let pid = sandbox.folder.connect().await.unwrap().peer_cred().unwrap().pid().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

async fn a_stop_is_a_signal_and_never_a_success(rig: Rig) {
    let sandbox = rig
        .start(script("trap 'echo bye; exit 0' INT; echo up; while :; do sleep 0.1; done"))
        .await;
    first_output(&sandbox).await;
    sandbox.stop(libc::SIGINT).await.unwrap();
    let ran = finish(&sandbox).await;
    assert_eq!((ran.outcome, ran.stdout.as_str()), (Outcome::Cancelled, "up\nbye\n"));

    let early = rig.bare().await;
    early.stop(libc::SIGTERM).await.unwrap();
    early.start(script("echo ran")).await.unwrap();
    let ran = finish(&early).await;
    assert_eq!(
        (ran.outcome, ran.stdout.as_str(), early.started()),
        (Outcome::Cancelled, "", false)
    );
}

async fn a_deadline_ends_in_a_kill(mut rig: Rig) {
    let limit = Duration::from_millis(200);
    rig.restart(|settings| settings.grace = limit);
    let stubborn = |role| steps([Step::shell("trap '' TERM; sleep 300", limit, role)]);
    assert_eq!(rig.run(stubborn(Role::Command)).await.outcome, Outcome::TimedOut { limit });
    assert_eq!(
        rig.run(stubborn(Role::Prepare)).await.problem(),
        "`trap '' TERM; sleep 300` did not finish in 200ms"
    );
}

async fn no_process_outlives_the_command(rig: Rig) {
    let marker = marker();
    let daemon =
        format!("mkfifo up; (setsid sh -c 'echo >up; sleep {marker}; :' &); read line <up");
    // An orphan that has ended stays in /proc until something reaps it.
    let orphan = "orphan=$(true & echo $!); while test -e /proc/$orphan; do sleep 0.01; done";
    rig.run(script(&format!("{daemon}; {orphan}"))).await.ok();
    assert!(!is_running(&marker));
}

async fn a_new_agent_takes_over_and_starts_nothing_twice(mut rig: Rig) {
    let job = || script("echo once; cat; exit 5");
    let first = rig.start(job()).await;
    first.stdin(0, b"ab").await.unwrap();
    let id = first.id().clone();
    drop(first);

    rig.restart(|_| ());
    let second = rig.sandboxes.attach(&id).await.unwrap().unwrap();
    assert_eq!((second.started(), second.stdin_offset()), (true, 2));
    second.start(job()).await.unwrap();
    second.stdin(2, b"c").await.unwrap();
    second.close_stdin().await.unwrap();
    soon(second.wait()).await;
    rig.sandboxes.destroy(&id).await.unwrap();
    until(|| !is_running(id.as_str())).await;

    let third = rig.sandboxes.attach(&id).await.unwrap().unwrap();
    third.start(job()).await.unwrap();
    let ran = finish(&third).await;
    assert_eq!((ran.outcome, ran.stdout.as_str()), (Outcome::Exited { code: 5 }, "once\nabc"));
}

async fn a_dead_supervisor_loses_the_job_and_takes_it_along(rig: Rig) {
    let marker = marker();
    let sandbox = rig.start(script(&format!("echo up; sleep {marker}"))).await;
    first_output(&sandbox).await;
    kill_supervisor(&sandbox).await;
    let ran = finish(&sandbox).await;
    assert_eq!(
        (ran.problem(), ran.stdout.as_str()),
        ("the job's supervisor died, so its command was not seen to end", "up\n")
    );
    assert!(sandbox.started());
    until(|| !is_running(&marker)).await;

    let spare = rig.bare().await;
    kill_supervisor(&spare).await;
    assert!(spare.start(script("true")).await.is_err());
    assert!(!spare.started() && !spare.is_alive());
}

async fn destroying_removes_all_of_one_sandbox_and_none_of_another(rig: Rig) {
    let marker = marker();
    let awkward = "mkdir -p $(seq -s / 600) locked/in; chmod 0 locked/in locked";
    let (doomed, neighbour) = (
        rig.start(script(&format!("{awkward}; echo up; sleep {marker}"))).await,
        rig.start(script("cat")).await,
    );
    first_output(&doomed).await;
    for _ in 0..2 {
        rig.sandboxes.destroy(doomed.id()).await.unwrap();
    }
    assert!(
        !is_running(&marker) && !doomed.folder.view().exists() && !doomed.folder.scratch().exists()
    );
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(doomed.id().as_str()));
    let ran = finish(&doomed).await;
    assert_eq!((ran.outcome, ran.stdout.as_str()), (Outcome::Cancelled, "up\n"));
    assert!(doomed.mount("late", &[]).await.is_err());

    rig.sandboxes.forget(doomed.id()).await.unwrap();
    rig.sandboxes.destroy(doomed.id()).await.unwrap();
    assert!(rig.sandboxes.attach(doomed.id()).await.unwrap().is_none());
    assert_eq!(rig.sandboxes.list().await.unwrap(), [neighbour.id().clone()].into());
    neighbour.close_stdin().await.unwrap();
    finish(&neighbour).await.ok();
}

#[tokio::test]
async fn a_job_that_kills_its_init_is_lost_and_leaves_no_process() {
    let (rig, marker) = (Rig::host().await.without_rights(), marker());
    let ran = rig.run(script(&format!("kill -9 $PPID; sleep {marker}"))).await;
    assert_eq!(ran.outcome.name(), "lost");
    assert!(!is_running(&marker));
}

#[tokio::test]
async fn a_sandbox_whose_folder_is_deleted_ends_itself() {
    let rig = Rig::host().await.without_rights();
    let sandbox = rig.start(script("sleep 300")).await;
    remove_tree(&sandbox.folder.0).await.unwrap();
    assert_ne!(soon(sandbox.wait()).await.outcome, SUCCESS);
    until(|| !is_running(sandbox.id().as_str())).await;
}

#[tokio::test]
#[ignore = "needs root: cargo xtask test-full"]
async fn a_full_disk_is_named_and_recorded() {
    let mut rig = Rig::host().await;
    let disk = tempfile::tempdir().unwrap();
    let small = disk.path();
    // A view is a file system of 1 MiB.
    mounts::share(small).unwrap();
    rig.sandboxes = testing::sandboxes(small).await;
    let sandbox = rig.start(script("cat /dev/zero >fill 2>/dev/null; echo full")).await;
    soon(sandbox.wait()).await;
    until(|| !is_running(sandbox.id().as_str())).await;
    rig.sandboxes = testing::sandboxes(small).await;
    assert!(rig.sandboxes.can_mount());
    let ran = finish(&rig.sandboxes.attach(sandbox.id()).await.unwrap().unwrap()).await;
    assert_eq!(ran.problem(), "the box's disk is full, so the job's output could not be kept");

    assert!(rig.sandboxes.create(&SandboxId::random(), &rig.spec).await.is_err());
    rig.sandboxes.destroy(sandbox.id()).await.unwrap();
    assert_eq!(rig.run(script("echo again")).await.ok(), "again\n");

    drop(rig);
    mounts::unmount(small).unwrap();
}
