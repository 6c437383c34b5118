//! Local mode's own life: private, started on first use, stopped when told to or idle.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::probe::{boxes, holder, kill, one_box};
use crate::support::{World, wait_until};

#[test]
fn nobody_else_can_reach_the_control_plane() {
    let world = World::new();
    one_box(world.settings(""), &[]);
    let local = world.home().join("local");
    assert_eq!(fs::metadata(&local).unwrap().permissions().mode() & 0o777, 0o700);

    let daemon = holder(&local.join("daemon.pid")).unwrap();
    let ports = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/{daemon}/net/{table}")).unwrap_or_default());
    let ports: Vec<_> = ports
        .iter()
        .flat_map(|table| table.lines())
        .filter_map(|line| line.split_whitespace().nth(9))
        .collect();
    let open = fs::read_dir(format!("/proc/{daemon}/fd"))
        .unwrap()
        .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    let sockets: Vec<_> = open
        .filter_map(|fd| {
            Some(fd.to_str()?.strip_prefix("socket:[")?.trim_end_matches(']').to_owned())
        })
        .collect();
    assert!(!sockets.is_empty() && sockets.iter().all(|inode| !ports.contains(&inode.as_str())));
}

#[test]
fn down_cancels_jobs_and_keeps_the_caches() {
    let world = World::new();
    world
        .repo
        .write("big", (0..200_000).map(|_| fastrand::u8(..)).collect::<Vec<_>>())
        .commit("Grow");
    let host = one_box(&world, &[]);
    let mut run = world.shell(&["-q"], "echo begun; sleep 600").spawn();
    run.wait_for_stdout("begun");
    world.testbed(&["local", "down"]).output().ok();
    assert_ne!(run.finish().code, 0);
    assert!(boxes(&world).is_empty());
    let mut names =
        fs::read_dir(host.0.join("data/jobs")).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(names.all(|name| name.as_encoded_bytes().starts_with(b".")));

    let (ran, report) = world.reported(&["-q"], "wc -c < big");
    assert_eq!(ran.ok().trim(), "200000");
    assert!(report["bytes_sent"].as_u64().unwrap() < 20_000, "{report}");
}

#[test]
fn down_also_stops_the_boxes_of_a_killed_daemon() {
    let world = World::new();
    let agent = one_box(&world, &[]).pid();
    kill(&world.home().join("local/daemon.pid"));
    world.testbed(&["local", "down"]).output().ok();
    let stat = fs::read_to_string(format!("/proc/{agent}/stat")).unwrap_or_default();
    assert!(stat.is_empty() || stat.contains(") Z "), "{stat}");
    assert_eq!(world.sh("echo again").ok(), "again\n");
}

#[test]
fn an_idle_fleet_stops_and_comes_back() {
    let world = World::new();
    world.settings("idle_stop = '3s'");
    assert_eq!(world.sh("sleep 4; echo outlasted").ok(), "outlasted\n");
    wait_until("the daemon to stop", || holder(&world.home().join("local/daemon.pid")).is_none());
    assert!(boxes(&world).is_empty());
    assert_eq!(world.sh("echo back").ok(), "back\n");
}

#[test]
fn broken_settings_are_named() {
    let world = World::new();
    world.settings("tick = '1s'\nspeed = 3\n");
    world.sh("true").exits(125).says("settings.toml").says("line 2").says("speed");
}
