//! Everything around `run`.

mod connections;
mod durable;
mod operators;
mod presets;
mod results;
mod shards;
mod starting;
mod terminal;

use crate::support::World;

/// Detaches a shell script, and returns the job's id.
#[track_caller]
fn detach(world: &World, flags: &[&str], script: &str) -> String {
    let printed = world
        .shell(&[flags, &["--detach"]].concat(), script)
        .output()
        .ok();
    printed.strip_suffix('\n').unwrap().to_owned()
}
