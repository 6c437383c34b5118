//! Boxes come and go around running jobs.

use super::{boxes, gated, passes, settings};
use crate::lifecycle::probe;
use crate::support::{World, wait_until};

#[test]
fn the_fleet_follows_the_backlog_up_to_its_maximum_and_back_around_a_running_job() {
    let world = World::new();
    settings(&world, "one", "idle_for = '1s'");
    world.up(&["--heavy", "0:3", "--light", "0:0"]);
    let (long, short) = (world.gate("long"), world.gate("short"));
    let mut jobs = [&long, &short, &short].map(|gate| gated(&world, "--heavy", gate));
    for job in &mut jobs {
        job.wait_for_stdout("started");
    }
    let mut fourth = gated(&world, "--heavy", &short);
    fourth.wait_for_stderr("in the queue");
    boxes(&world, 3);

    let [survivor, second, third] = jobs;
    for job in [second, third, fourth] {
        passes(job, &short);
    }
    assert!(boxes(&world, 1)[0]["slots"][0]["job"].is_object());
    passes(survivor, &long);
    boxes(&world, 0);
    wait_until("the last agent to be removed", || probe::boxes(&world).is_empty());
    let shown = world.testbed(&["status"]).output().ok();
    assert!(shown.contains("it has had no job for"), "{shown}");
}

#[test]
fn light_jobs_get_a_spot_box_once_the_light_slot_has_been_busy() {
    let world = World::new();
    settings(&world, "one", "");
    world.up(&["--light", "0:1"]);
    let gate = world.gate("gate");
    let mut jobs = [(); 3].map(|()| gated(&world, "--light", &gate));
    for job in &mut jobs {
        job.wait_for_stdout("started");
    }
    let groups: Vec<_> = boxes(&world, 2).iter().map(|host| host["group"].clone()).collect();
    assert_eq!(groups, ["heavy", "light"]);
    for job in jobs {
        passes(job, &gate);
    }
}

#[test]
fn a_box_on_an_old_image_finishes_its_job_while_its_successor_serves() {
    let world = World::new();
    let flags = ["--heavy", "1:2", "--light", "0:0"];
    settings(&world, "one", "");
    world.up(&flags);
    let gate = world.gate("gate");
    let mut job = gated(&world, "--heavy", &gate);
    job.wait_for_stdout("started");
    let old = boxes(&world, 1)[0]["box_id"].clone();

    settings(&world, "two", "");
    world.up(&flags);
    let draining = |host: &serde_json::Value| {
        host["box_id"] == old && host["draining"] == "the current image is two"
    };
    wait_until("the old box to drain", || boxes(&world, 2).iter().any(draining));
    let (ran, report) = world.reported(&["--light"], "true");
    ran.ok();
    assert_ne!(report["box"], old, "its light slot is free, and still it takes no job");

    passes(job, &gate);
    let left = &boxes(&world, 1)[0];
    assert_eq!((&left["box_id"], left["ami"].as_str()), (&report["box"], Some("two")));
}
