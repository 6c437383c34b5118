//! A job's place in the queue: all that choosing the next job needs, and no more.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use testbed_protocol::{JobId, Kind};

use super::Mark;
use crate::table::Record;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub job: JobId,
    pub kind: Kind,
    pub worktree: Mark,
    pub project: Mark,
    pub layer: Option<Mark>,
    /// When the job was claimed. A job that is placed again keeps its age.
    pub since: Timestamp,
    /// When its caller last polled, roughly.
    pub seen: Timestamp,
    pub place: Option<Place>,
}

/// What its caller was last told. Until `stale_at` a poll repeats that, and reads no other waiter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub position: u32,
    pub reason: String,
    pub stranded: bool,
    #[serde(with = "humantime_serde")]
    pub poll_after: Duration,
    pub stale_at: Timestamp,
}

impl Record for Waiter {
    const PARTITION: &'static str = "waiter";

    fn key(&self) -> String {
        self.job.to_string()
    }
}
