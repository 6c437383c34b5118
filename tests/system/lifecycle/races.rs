//! A writer is held just before it acts, a cancel gets in first, and then it is let go.

use rustix::process::Signal;

use super::probe::{LocalBox, Plan, one_box};
use crate::support::{World, lab, wait_for, wait_until};

fn cancel_at(
    world: &World,
    host: &LocalBox,
    plan: &Plan,
    point: &str,
    flags: &[&str],
    docker: bool,
) {
    plan.arm(point);
    let report = world.path("report.json");
    let flags = [&["-q", "--report", report.to_str().unwrap()], flags].concat();
    let mut run = world.shell(&flags, "sleep 600").spawn();
    wait_for(point, || plan.reached());
    run.signal(Signal::INT);
    let latest = || {
        host.journal("SELECT coalesce(ending, '') FROM attempts ORDER BY generation DESC LIMIT 1")
            .remove(0)
    };
    wait_until("the cancel to be journalled", || latest().contains("cancelled"));
    plan.disarm();
    run.finish().exits(130);
    host.wait_until_clean(docker);
    assert!(latest().contains("cancelled"), "{point}: {}", latest());
    assert!(std::fs::read_to_string(report).unwrap().contains("cancelled"));
}

#[test]
fn a_late_step_towards_the_start_is_refused() {
    let mut world = World::new();
    let plan = Plan::for_world(&mut world);
    let host = one_box(&world, &[]);
    for write in ["Preparing", "take sandbox", "Starting", "Running"] {
        cancel_at(&world, &host, &plan, &format!("before journal {write}"), &[], false);
    }
    assert_eq!(world.sh("echo free").ok(), "free\n");
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_container_that_is_made_after_the_cancel_is_removed() {
    for point in ["before docker create container", "after docker start container"] {
        let mut world = World::in_lab();
        let plan = Plan::for_world(&mut world);
        cancel_at(&world, &one_box(&world, &[]), &plan, point, &["--image", lab::BUSYBOX], true);
    }
}

#[test]
fn a_job_whose_caller_never_returns_is_cancelled() {
    let world = World::new();
    let host = one_box(world.settings("reattach = '3s'"), &[]);
    let mut run = world.shell(&["-q"], "echo begun; sleep 600").spawn();
    run.wait_for_stdout("begun").signal(Signal::KILL);
    host.wait_until_clean(false);
    let jobs = world.testbed(&["jobs", "--json"]).output().json();
    assert_eq!(jobs[0]["outcome"]["outcome"], "cancelled");
}
