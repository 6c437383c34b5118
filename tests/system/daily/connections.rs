//! A connection may break at any byte, and the caller still gets each byte once.

use rustix::process::Signal;

use crate::command::noise;
use crate::support::gateway::{Fault, Gateway};
use crate::support::{World, wait_until};

#[test]
fn output_and_artifacts_arrive_exactly_through_many_cuts() {
    let world = World::new();
    let data = noise(2 << 20);
    world.repo.write("data", &data).write(".gitignore", "copy\n");
    world.testbed(&["sync"]).output().ok();
    let gateway = Gateway::before(&world);
    // Early in the output, in the handshake, all through the output, and last in the results.
    let cuts = [5_000, 10, 900, 70_000, 300_001, 1_000_000, 1_000_000, 5 << 20];
    gateway.conditions().faults.extend(cuts.map(Fault::CutDown));

    // The job lasts until all of its output has arrived, so none of that comes from the bucket.
    let script = "cat data; cat data >&2; echo END; cat - data data data > copy; exit 4";
    let run = world.shell(&["-q", "--artifact", "copy"], script);
    let mut running = gateway.route(run).open_stdin().spawn();
    wait_until("the last cut to be armed", || gateway.conditions().faults.is_empty());
    let ran = running.wait_for_stdout("END\n").close_stdin().finish();
    assert!(ran.exits(4).stdout_bytes == [&data, &b"END\n"[..]].concat());
    assert!(ran.stderr_bytes == data);
    assert!(std::fs::read(world.repo.path("copy")).unwrap() == data.repeat(3));
    assert_eq!(gateway.conditions().struck, cuts.len());
}

#[test]
fn the_sync_and_stdin_survive_cuts() {
    let world = World::new();
    let (file, input) = (noise(300_000), noise(3 << 20));
    world.repo.write("file", &file);
    let gateway = Gateway::before(&world);
    let cuts = [2_000, 100_000, 700_000, 700_000, 700_000];
    gateway.conditions().faults.extend(cuts.map(Fault::CutUp));

    let ran = gateway.route(world.shell(&["-q"], "cat file -")).stdin(input.clone()).output();
    assert!(ran.exits(0).stdout_bytes == [file, input].concat());
    assert_eq!(gateway.conditions().struck, cuts.len());
}

#[test]
fn a_job_that_ends_out_of_its_callers_reach_is_delivered_from_the_bucket() {
    let world = World::new();
    let (gateway, gate) = (Gateway::before(&world), world.gate("end"));
    let script = format!("echo before; {}; echo after; echo made > out; exit 3", gate.wait());
    let mut running = gateway.route(world.shell(&["--artifact", "out"], &script)).spawn();
    running.wait_for_stdout("before");

    gateway.go_offline();
    running.wait_for_stderr("reconnecting");
    gate.open();
    world.wait_until_idle();
    // The API comes back, and the box does not.
    gateway.conditions().faults.extend([Fault::CutDown(0); 100]);
    gateway.conditions().offline = false;
    assert_eq!(running.finish().exits(3).stdout, "before\nafter\n");
    assert_eq!(world.repo.read("out"), "made\n");
}

#[test]
fn an_attached_job_whose_caller_never_returns_is_cancelled() {
    let world = World::new();
    world.settings("reattach = '2s'");
    let mut running = world.shell(&[], "echo ready; exec sleep 600").spawn();
    running.wait_for_stdout("ready").signal(Signal::KILL);
    wait_until("the caller to die", || !running.is_running());
    world.testbed(&["wait"]).output().exits(130);
    assert_eq!(world.testbed(&["logs"]).output().ok(), "ready\n");
}

#[test]
fn a_running_job_is_resumed_though_the_credentials_have_expired() {
    let world = World::new();
    let gateway = Gateway::before(&world);
    let mut running = gateway.route(world.shell(&[], "echo ready; cat")).open_stdin().spawn();
    running.wait_for_stdout("ready");

    gateway.go_offline();
    let mut conditions = gateway.conditions();
    conditions.edit = Some(Box::new(|status, _| *status = axum::http::StatusCode::FORBIDDEN));
    conditions.faults.extend([Fault::CutDown(0); 2]);
    conditions.offline = false;
    drop(conditions);
    assert_eq!(running.send("resumed").close_stdin().finish().ok(), "ready\nresumed");
}
