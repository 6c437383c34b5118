//! The records of the table, and their moves as pure functions.
//!
//! A lease is written in two records, its job and its box, always in one commit. So is a place in
//! the queue: its job and its waiter.

mod boxes;
mod job;
mod waiter;

use std::time::Duration;

pub use boxes::{Agent, Beat, BoxRecord, BoxState, Holder, Slot};
use jiff::Timestamp;
pub use job::{Job, Release, Stage};
use serde::{Deserialize, Serialize};
pub use waiter::{Place, Waiter};

/// A short hash of a layer's key, a project or a worktree. It keeps small the records that every
/// claim reads, and a collision only misleads a preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Mark(u32);

impl Mark {
    pub fn of(text: &str) -> Self {
        let [a, b, c, d, ..] = *blake3::hash(text.as_bytes()).as_bytes();
        Self(u32::from_le_bytes([a, b, c, d]))
    }
}

/// The time since `then`. Two Lambdas' clocks may differ, so it is never negative.
pub(crate) fn age(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}

/// Bounds a text from outside, since an item over 400 kB could never be written.
pub(crate) fn clip(text: &mut String, bytes: usize) {
    text.truncate(text.floor_char_boundary(bytes));
}
