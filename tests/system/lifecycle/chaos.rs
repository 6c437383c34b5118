//! Many callers on several boxes, while agents, callers and the control plane are killed.
//!
//! Each job writes its own history to a file, which is checked against what its caller was told,
//! against the table and against the boxes' journals. Killing an agent cuts all its connections.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use super::probe::{LocalBox, boxes, kill, memory_kib};
use crate::support::{Ran, World, wait_until};

const SETTINGS: &str = "reattach = '15s'\n[policy]\nconnect_within = '15s'\nwaiter_gone_after = '25s'\nheartbeat = '1s'";

/// What a caller saw, unless it was killed.
fn call(world: &World, number: usize, doomed: bool) -> Option<Ran> {
    let history = world.path("history");
    let note = |what| format!("echo {what} {number} $TESTBED_JOB >> '{}'", history.display());
    let script = format!(
        "{}; seq {number} {}; sleep 0.0{}; {}; exit {}",
        note("start"),
        number + 2000,
        number % 10,
        note("end"),
        number % 5
    );
    let kind = if number.is_multiple_of(6) { "--heavy" } else { "--light" };
    let mut run = world.shell(&["-q", kind], &script).spawn();
    if doomed {
        sleep(Duration::from_millis(fastrand::u64(..3000)));
        if run.is_running() {
            run.signal(Signal::KILL).finish();
            return None;
        }
    }
    Some(run.finish())
}

/// Runs the jobs `numbers` from `callers` threads, and with `chaos` kills things meanwhile.
fn run_all(
    world: &World,
    numbers: std::ops::Range<usize>,
    callers: usize,
    chaos: bool,
) -> BTreeMap<usize, Ran> {
    let (next, end) = (AtomicUsize::new(numbers.start), numbers.end);
    scope(|threads| {
        let caller = || {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                .take_while(|number| *number < end);
            numbers
                .filter_map(|number| {
                    Some((number, call(world, number, chaos && number % 50 == 7)?))
                })
                .collect::<Vec<_>>()
        };
        let callers: Vec<_> = (0..callers).map(|_| threads.spawn(caller)).collect();
        for round in (0..).take_while(|_| chaos && next.load(Relaxed) < end) {
            // By jobs and not by time, so that a slow machine gets no more of it.
            let due = end.min(next.load(Relaxed) + fastrand::usize(3..10));
            wait_until("more jobs to start", || next.load(Relaxed) >= due);
            if round % 5 == 4 {
                kill(&world.home().join("local/daemon.pid"));
                world.testbed(&["status"]).output();
            } else {
                kill(&fastrand::choice(boxes(world)).unwrap().pid_file());
            }
        }
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    })
}

fn listed(world: &World) -> Vec<Value> {
    serde_json::from_value(world.testbed(&["jobs", "--json", "--limit", "1000"]).output().json())
        .unwrap()
}

fn settle(world: &World) {
    wait_until("every job to end", || listed(world).iter().all(|job| !job["outcome"].is_null()));
    boxes(world).iter().for_each(|host| host.wait_until_clean(false));
}

fn check(world: &World, seen: &BTreeMap<usize, Ran>, jobs: usize) {
    let history = fs::read_to_string(world.path("history")).unwrap();
    let history: Vec<Vec<&str>> = history.lines().map(|line| line.split(' ').collect()).collect();
    let listed = listed(world);
    let outcomes: BTreeMap<_, _> =
        listed.iter().map(|job| (job["job"].as_str().unwrap(), &job["outcome"])).collect();

    let mut verdicts = 0;
    for number in 0..jobs {
        let lines: Vec<_> = history.iter().filter(|line| line[1] == number.to_string()).collect();
        assert!(
            lines.iter().filter(|line| line[0] == "start").count() <= 1,
            "job {number} started twice"
        );
        // Losing or cancelling a job is allowed, so long as it does not look like a result.
        let Some(ran) = seen.get(&number).filter(|ran| ![125, 130].contains(&ran.code)) else {
            continue;
        };
        assert_eq!((ran.code, lines.len()), (number as i32 % 5, 2), "job {number}: {}", ran.stderr);
        assert!(
            ran.stdout
                == (number..=number + 2000).map(|line| format!("{line}\n")).collect::<String>()
        );
        assert_eq!(outcomes[lines[0][2]]["code"], ran.code);
        verdicts += 1;
    }
    eprintln!("{verdicts} verdicts for {} surviving callers of {jobs} jobs", seen.len());
    assert!(
        verdicts * 100 >= seen.len() * 80,
        "{:?}",
        seen.values().find(|ran| ran.code == 125).map(|ran| &ran.stderr)
    );

    let slots_of = |host: &LocalBox| {
        let rows = host.journal(&format!(
            "SELECT job || ' {}/' || slot FROM attempts WHERE ending LIKE '%verdict%'",
            host.id()
        ));
        rows.into_iter().map(|row| {
            row.split_once(' ').map(|(job, slot)| (job.to_owned(), slot.to_owned())).unwrap()
        })
    };
    let slots: BTreeMap<_, _> = boxes(world).iter().flat_map(slots_of).collect();
    let mut last_started = BTreeMap::new();
    for line in &history {
        let slot = &slots[line[2]];
        match line[0] {
            "start" => drop(last_started.insert(slot, line[2])),
            _ => assert_eq!(last_started[slot], line[2], "two jobs shared slot {slot}"),
        }
    }
}

/// `TESTBED_CHAOS_JOBS=1000` is the full size.
fn job_count() -> usize {
    std::env::var("TESTBED_CHAOS_JOBS").map_or(300, |jobs| jobs.parse().unwrap())
}

fn fleet() -> World {
    let world = World::in_lab();
    world.settings(SETTINGS).up(&["--heavy", "2:2", "--light", "2:2"]);
    world
}

#[test]
#[ignore = "takes minutes: cargo xtask test-full"]
fn no_verdict_is_wrong_while_things_are_killed() {
    let (world, jobs) = (fleet(), job_count());
    let seen = run_all(&world, 0..jobs, 30, true);
    settle(&world);
    check(&world, &seen, jobs);
}

#[test]
#[ignore = "takes minutes: cargo xtask test-full"]
fn memory_and_open_files_stay_flat() {
    let (world, jobs) = (fleet(), job_count());
    let usage = |numbers| {
        let seen = run_all(&world, numbers, 30, false);
        assert!(seen.iter().all(|(number, ran)| ran.code == *number as i32 % 5));
        settle(&world);
        let agents: Vec<_> = boxes(&world).iter().map(LocalBox::pid).collect();
        let files =
            agents.iter().map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count());
        (agents.iter().map(|pid| memory_kib(*pid, "RssAnon")).max().unwrap(), files.max().unwrap())
    };
    let (early, late) = (usage(0..100), usage(100..jobs));
    eprintln!("largest agent (KiB, files): {early:?} after 100 jobs, {late:?} after {jobs}");
    assert!(late.0 < early.0 + (8 << 10) && late.1 < early.1 + 8, "{early:?} {late:?}");
}
