//! Everything around `run`.

mod bucket;
mod connections;
mod durable;
mod operators;
mod presets;
mod results;
mod shards;
mod starting;
mod terminal;

use crate::support::{World, wait_until};

/// Detaches a shell script, and returns the job's id.
#[track_caller]
fn detach(world: &World, flags: &[&str], script: &str) -> String {
    let printed = world.shell(&[flags, &["--detach"]].concat(), script).output().ok();
    printed.strip_suffix('\n').unwrap().to_owned()
}

/// Waits until each detached job's background process has removed its snapshot, as it does last.
#[track_caller]
fn wait_for_carriers(world: &World) {
    let carried = world.home().join("carried");
    wait_until("the carriers to leave", || carried.read_dir().unwrap().next().is_none());
}
