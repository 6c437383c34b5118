use std::fs;
use std::os::unix::fs::symlink;

use crate::lifecycle::probe::{LocalBox, boxes, one_box};
use crate::support::{World, lab, wait_until};

/// A world whose boxes look after themselves as they do on EC2.
fn dedicated(world: &World, postgres_image: &str) -> LocalBox {
    let volume = world.path("volume");
    world.settings(&format!(
        "volume = '{}'\npostgres_image = '{postgres_image}'\ntick = '200ms'",
        volume.display()
    ));
    one_box(world, &["--image", lab::BUSYBOX])
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_postgres_image_that_never_worked_fails_its_jobs_and_replaces_no_box() {
    let world = World::in_lab();
    let id = dedicated(&world, lab::BUSYBOX).id();
    let (ran, failed) = world.reported(&["--postgres"], "true");
    ran.exits(125).says("Postgres");
    assert_eq!(failed["outcome"], "setup_failed");

    let (ran, passed) = world.reported(&[], "true");
    ran.ok();
    assert_eq!([&failed["box"], &passed["box"]], [id.as_str(); 2]);
    assert_eq!(Vec::from_iter(boxes(&world).iter().map(LocalBox::id)), [id]);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_box_whose_docker_is_gone_refuses_and_the_job_runs_later() {
    let mut world = World::in_lab();
    let (link, engine) =
        (world.path("docker.sock"), lab::var("DOCKER_HOST").replace("unix://", ""));
    symlink(&engine, &link).unwrap();
    world.set_env("DOCKER_HOST", format!("unix://{}", link.display()));
    dedicated(&world, lab::POSTGRES);
    world.sh("true").ok();

    fs::remove_file(&link).unwrap();
    let mut job = world.shell(&["-q"], "echo ran").spawn();
    wait_until("the box to be sick", || {
        world.status().to_string().contains("Docker does not answer")
    });
    symlink(&engine, &link).unwrap();
    assert_eq!(job.finish().ok(), "ran\n");
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn check_fails_on_any_fault_and_names_it() {
    let world = World::in_lab();
    let check = |postgres| {
        let folders = [("TESTBED_DATA", world.path("")), ("TESTBED_STATE", world.path(""))];
        let check = world.testbed(&[
            "agent",
            "check",
            "--image",
            lab::BUSYBOX,
            "--postgres-image",
            postgres,
        ]);
        folders.iter().fold(check, |check, (name, path)| check.env(name, path)).output()
    };
    let passed = check(lab::POSTGRES).ok();
    assert_eq!(passed, "ok      disk\nok      memory\nok      docker\nok      postgres\n");
    assert!(check(lab::BUSYBOX).exits(1).stdout.contains("FAILED  postgres: "));
}
