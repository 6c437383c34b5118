//! What every whole-system test stands on.
//!
//! A [`World`] is one user's machine: a state folder, a git repository and the real `testbed`
//! program, with an emptied environment. Nothing in it is shared with another test.

mod call;
pub mod gateway;
pub mod lab;
mod pty;
mod repo;
mod world;

use std::time::{Duration, Instant};

pub use call::{Call, Ran, Running};
pub use pty::Terminal;
pub use repo::Repo;
pub use world::{Gate, World};

/// How long any one thing may take. Only a failing test waits this long, so it is generous.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `probe` gives a value. `what` finishes the sentence "gave up waiting for".
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    poll(probe).unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

/// Waits until `holds` is true.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(2);
    while Instant::now() < deadline {
        if let Some(value) = probe() {
            return Some(value);
        }
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
    None
}
