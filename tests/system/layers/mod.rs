//! Set-up and its layers, as a user meets them.

mod explicit;
mod failures;
mod npm;
mod pnpm;
mod recipes;
mod registry;
mod tools;

use std::path::PathBuf;

use crate::support::{Ran, World, lab};

/// Shell code that prints a text of its own each time, by which a test tells layers apart.
const STAMP: &str = "cat /proc/sys/kernel/random/uuid";

/// Writes `testbed.toml` with an explicit set-up. `more` goes into the same table.
fn set_up(world: &World, image: Option<&str>, run: &str, more: &str) {
    let image = image.map_or(String::new(), |image| format!("image = {image:?}"));
    let config = format!("{image}\n[setup]\nrun = {run:?}\n{more}\n");
    world.repo.write("testbed.toml", config);
}

/// Layers are a box's own, so a test that counts them needs all its jobs on one. This one has two slots.
fn one_light_box(world: &World) {
    world.up(&["--heavy", "0:0", "--light", "1:1"]);
}

/// Both runtimes, each in a world of its own.
fn runtimes() -> impl Iterator<Item = (World, Option<&'static str>)> {
    let images = [None, Some(lab::BUSYBOX)].into_iter();
    images.map(|image| (World::in_lab(), image)).inspect(|(world, _)| one_light_box(world))
}

/// A world whose tools can reach the machine's package registries, as the tests' own can.
fn world_with_registries() -> World {
    let mut world = World::in_lab();
    for (name, value) in std::env::vars() {
        if name.contains("CERT") || name.eq_ignore_ascii_case("npm_config_registry") {
            world.set_env(&name, value);
        }
    }
    world
}

/// Runs a job whose set-up must fail, and checks that its command did not run.
#[track_caller]
fn setup_fails(world: &World) -> Ran {
    let (ran, report) = world.reported(&[], "echo the command ran");
    ran.exits(125);
    assert_eq!((report["outcome"].as_str(), &*ran.stdout), (Some("setup_failed"), ""), "{ran}");
    ran
}

/// Every file or link on the boxes' disks whose path holds `part`.
fn stored(world: &World, part: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(world.home()).same_file_system(true).sort_by_file_name();
    let files = entries.into_iter().flatten().filter(|entry| !entry.file_type().is_dir());
    let paths = files.map(walkdir::DirEntry::into_path);
    paths.filter(|path| path.to_string_lossy().contains(part)).collect()
}
