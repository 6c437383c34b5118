//! The agent dies, at every moment that it could.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::{Signal, kill_process};

use super::probe::{Plan, kill, one_box};
use crate::support::{World, lab, wait_for, wait_until};

/// Kills the agent at each point of a job in turn, until a job passes them all. Returns their names.
fn sweep(mut world: World, image: Option<&str>) -> BTreeSet<String> {
    let plan = Plan::for_world(&mut world);
    // A caller's `Bye` can die with the agent, and the next one then waits for it this long.
    world.settings("reattach = '20s'");
    let host = one_box(&world, &image.map_or(vec![], |image| vec!["--image", image]));
    let starts = world.path("starts");
    let script = match image {
        Some(_) => "echo out; echo err >&2; exit 7".to_owned(),
        None => format!("echo >> '{}'; echo out; echo err >&2; exit 7", starts.display()),
    };
    let mut points = BTreeSet::new();
    for count in 0.. {
        plan.arm(count);
        let (ran, report) = world.reported(&["-q"], &script);
        host.wait_until_clean(image.is_some());
        plan.disarm();
        let point = plan.reached();
        assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (7, "out\n", "err\n"), "{point:?}");
        assert_eq!(report["attempts"], 1, "{point:?}");
        if image.is_none() {
            assert_eq!(fs::read(&starts).unwrap().len(), count + 1, "starts, after {point:?}");
        }
        let job = report["job"].as_str().unwrap();
        let started = host.journal(&format!(
            "SELECT ending FROM attempts WHERE job = '{job}' AND ending LIKE '%verdict%'"
        ));
        assert_eq!(started.len(), 1, "{point:?}");
        assert_eq!(world.testbed(&["logs", job]).output().stdout, "out\n", "{point:?}");
        let Some(point) = point else { break };
        points.insert(point);
    }
    points
}

#[test]
fn a_crash_at_any_journal_write_costs_the_job_nothing() {
    let points = sweep(World::new(), None);
    for write in
        ["admit", "Preparing", "take sandbox", "Starting", "Running", "Cleaning", "drop sandbox"]
    {
        for side in ["before", "after"] {
            assert!(
                points.contains(&format!("{side} journal {write}")),
                "{side} {write}: {points:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_crash_at_any_docker_call_costs_the_job_nothing() {
    let points = sweep(World::in_lab(), Some(lab::BUSYBOX));
    for call in ["create network", "create container", "start container"] {
        assert!(points.iter().any(|point| point.ends_with(call)), "{call}: {points:?}");
    }
}

fn killed_in_mid_job(world: World, flags: &[&str]) {
    let host = one_box(&world, flags);
    let script = "seq 1 50000; read word; seq 50001 100000; echo $word >&2; exit 3";
    let mut run = world.shell(&["-q"], script).open_stdin().spawn();
    run.wait_for_stdout("\n1000\n");
    kill(&host.pid_file());
    run.send("still here\n");
    kill(&host.pid_file());
    let ran = run.finish();
    assert_eq!((ran.code, &*ran.stderr), (3, "still here\n"));
    assert!(ran.stdout == (1..=100_000).map(|line| format!("{line}\n")).collect::<String>());
}

#[test]
fn a_job_outlives_its_agent() {
    killed_in_mid_job(World::new(), &[]);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_container_outlives_its_agent() {
    killed_in_mid_job(World::in_lab(), &["--image", lab::BUSYBOX]);
}

#[test]
fn a_job_that_ends_while_no_agent_runs_keeps_its_status_and_results() {
    let world = World::new();
    let (host, gate, done) = (one_box(&world, &[]), world.gate("end"), world.path("done"));
    let script = format!(
        "echo begun; {}; echo made > out.bin; touch '{}'; exit 9",
        gate.wait(),
        done.display()
    );
    let mut run = world.shell(&["-q", "--artifact", "out.bin"], &script).spawn();
    run.wait_for_stdout("begun");
    kill_process(host.pid(), Signal::STOP).unwrap();
    gate.open();
    wait_until("the job to end", || done.exists());
    kill(&host.pid_file());
    run.finish().exits(9);
    assert_eq!(world.repo.read("out.bin"), "made\n");
    host.wait_until_clean(false);
}

#[test]
fn a_deadline_passes_while_no_agent_runs() {
    let world = World::new();
    let (host, stopped) = (one_box(&world, &[]), world.path("stopped"));
    let script = format!(
        "trap \"touch '{}'; exit 0\" TERM; echo begun; sleep 600 & wait",
        stopped.display()
    );
    let mut run = world.shell(&["-q", "--timeout", "3s"], &script).spawn();
    run.wait_for_stdout("begun");
    kill_process(host.pid(), Signal::STOP).unwrap();
    wait_until("the deadline", || stopped.exists());
    kill(&host.pid_file());
    run.finish().exits(124);
}

#[test]
fn an_outcome_is_kept_until_the_control_plane_is_back() {
    let world = World::new();
    let (host, gate) = (one_box(&world, &[]), world.gate("end"));
    let mut run = world.shell(&["-q"], &format!("echo begun; {}; exit 5", gate.wait())).spawn();
    run.wait_for_stdout("begun");
    kill(&world.home().join("local/daemon.pid"));
    gate.open();
    run.finish().exits(5);
    kill(&host.pid_file());
    let outcome = wait_for("the report", || {
        let jobs = world.testbed(&["jobs", "--json"]).output().json();
        Some(jobs[0]["outcome"].clone()).filter(|outcome| !outcome.is_null())
    });
    assert_eq!(outcome["code"], 5);
    host.wait_until_clean(false);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn what_has_the_boxs_label_and_no_row_is_removed_and_nothing_else() {
    let world = World::in_lab();
    let host = one_box(&world, &["--image", lab::BUSYBOX]);
    world.sh("true").ok();
    let create = |owner: &str| {
        let labels =
            [format!("--label=testbed.box={owner}"), "--label=testbed.sandbox=stray".into()];
        lab::docker(&["create", &labels[0], &labels[1], "--network=none", lab::BUSYBOX, "true"])
    };
    let (_stray, neighbour) = (create(&host.id()), create(&format!("not-{}", host.id())));
    assert!(host.leftovers(true).contains("stray"));
    kill(&host.pid_file());
    host.wait_until_clean(true);
    assert_eq!(lab::docker(&["rm", neighbour.trim()]), neighbour);
}

#[test]
#[ignore = "needs root: cargo xtask test-full"]
fn a_clean_up_that_keeps_failing_gets_the_box_replaced() {
    let mut world = World::in_lab();
    let plan = Plan::for_world(&mut world);
    let host = one_box(&world, &[]);
    let (first, gate) = (host.id(), world.gate("end"));
    let mut run = world.shell(&["-q"], &format!("echo begun; {}", gate.wait())).spawn();
    run.wait_for_stdout("begun");
    let attempt = fs::read_dir(host.0.join("data/attempts")).unwrap().next().unwrap().unwrap();
    let evidence = attempt.path().join("stuck");
    fs::write(&evidence, "").unwrap();
    let chattr = |flag| world.program("chattr").args([flag]).args([&evidence]).output().ok();
    chattr("+i");
    plan.arm("after journal Quarantined");
    gate.open();
    run.finish().exits(0);
    wait_for("the quarantine", || plan.reached());
    chattr("-i");
    plan.disarm();
    let (ran, report) = world.reported(&["-q"], "echo well");
    assert_eq!(ran.ok(), "well\n");
    assert_ne!(report["box"], first);
}
