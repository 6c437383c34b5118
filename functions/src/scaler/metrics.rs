//! What each tick tells CloudWatch, as a log line in the embedded metric format.

use jiff::Timestamp;
use serde_json::{Value, json};
use testbed_protocol::Kind;
use testbed_protocol::api::DiskUse;

use crate::fleet::Fleet;
use crate::model::{BoxState, age};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metrics {
    pub at: Timestamp,
    /// Of the job that has waited longest.
    pub queue_wait_seconds: u64,
    pub waiting_jobs: u64,
    pub running_jobs: u64,
    pub boxes: u64,
    pub healthy_boxes: u64,
    /// Of the fullest disk, in bytes or in inodes.
    pub disk_percent: u64,
}

impl Metrics {
    pub(super) fn of(fleet: &Fleet) -> Self {
        let waiting = || fleet.waiting(Kind::Heavy).chain(fleet.waiting(Kind::Light));
        let boxes = || {
            fleet.boxes.iter().filter(|host| !matches!(host.state, BoxState::Terminating { .. }))
        };
        let disks = boxes()
            .filter_map(|host| fleet.beats.get(&host.id))
            .flat_map(|beat| &beat.vitals.disks);
        let percent = |used: u64, total| used.saturating_mul(100).checked_div(total).unwrap_or(0);
        let fullness = |disk: &DiskUse| {
            percent(disk.bytes_used, disk.bytes_total)
                .max(percent(disk.inodes_used, disk.inodes_total))
        };
        Self {
            at: fleet.now,
            queue_wait_seconds: waiting()
                .map(|waiter| age(waiter.since, fleet.now).as_secs())
                .max()
                .unwrap_or(0),
            waiting_jobs: waiting().count() as u64,
            running_jobs: boxes().flat_map(|host| host.holders()).count() as u64,
            boxes: boxes().count() as u64,
            healthy_boxes: boxes().filter(|host| fleet.usable(host)).count() as u64,
            disk_percent: disks.map(fullness).max().unwrap_or(0),
        }
    }

    pub fn embedded(&self, stack: &str) -> Value {
        // A fleet that has scaled to nothing is not ill.
        let no_healthy_box = self.healthy_boxes == 0 && self.boxes + self.waiting_jobs > 0;
        let metrics = [
            ("QueueWaitSeconds", "Seconds", self.queue_wait_seconds),
            ("WaitingJobs", "Count", self.waiting_jobs),
            ("RunningJobs", "Count", self.running_jobs),
            ("Boxes", "Count", self.boxes),
            ("HealthyBoxes", "Count", self.healthy_boxes),
            ("DiskPercent", "Percent", self.disk_percent),
            ("NoHealthyBox", "Count", no_healthy_box.into()),
        ];
        let declared = metrics.map(|(name, unit, _)| json!({ "Name": name, "Unit": unit }));
        let directive =
            json!({ "Namespace": "Testbed", "Dimensions": [["Stack"]], "Metrics": declared });
        let mut line = json!({
            "_aws": { "Timestamp": self.at.as_millisecond(), "CloudWatchMetrics": [directive] },
            "Stack": stack,
        });
        for (name, _, value) in metrics {
            line[name] = value.into();
        }
        line
    }
}
