//! The end of a run, for `run` and `wait` alike: results, verdict, report and exit status.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use testbed_protocol::api::{JobState, JobView};
use testbed_protocol::{BoxId, FAILURE, Kind, Outcome, Problem, Verdict};

use super::plan::Part;
use super::record::Record;
use super::{junit, report, results, verdict};
use crate::fleet::Fleet;
use crate::{interrupt, ui};

pub struct Ended {
    pub part: Part,
    pub kind: Kind,
    pub box_id: Option<BoxId>,
    pub attempts: u32,
    pub verdict: Verdict,
    /// The packed results, if they came over the channel.
    pub results: Option<File>,
    pub bucket: String,
    /// The time spent on the caller's side.
    pub phases: Vec<(&'static str, Duration)>,
}

impl Ended {
    /// `None` while the job has not ended.
    pub fn from_view(part: &Part, view: JobView) -> Option<Self> {
        let JobState::Ended { verdict, box_id } = view.state else {
            return None;
        };
        Some(Self {
            part: part.clone(),
            kind: view.kind,
            box_id,
            attempts: view.attempts,
            verdict,
            results: None,
            bucket: view.bucket,
            phases: Vec::new(),
        })
    }

    /// A job that our own signal stopped exits as if that signal had killed it, and never with 0.
    pub(super) fn exit_code(&self) -> u8 {
        match (&self.verdict.outcome, interrupt::signal()) {
            (Outcome::Cancelled | Outcome::Exited { code: 0 }, Some(signal)) => {
                interrupt::exit_code(signal)
            }
            (outcome, _) => outcome.exit_code(),
        }
    }
}

/// The job that speaks for the run: one that testbed failed, else the first that failed.
pub(super) fn worst(jobs: &[Ended]) -> &Ended {
    let rank = |job: &&Ended| match job.verdict.outcome {
        Outcome::Lost { .. } | Outcome::SetupFailed { .. } => 0,
        Outcome::Exited { code: 0 } => 2,
        _ => 1,
    };
    jobs.iter().min_by_key(rank).expect("a run has a job")
}

/// Brings the results home, tells the user, and returns the exit status.
pub async fn conclude(
    home: &Path,
    fleet: &Fleet,
    record: &Record,
    mut jobs: Vec<Ended>,
) -> Result<u8> {
    let (mut failures, mut is_whole) = (Vec::new(), true);
    for job in &mut jobs {
        match results::deliver(home, fleet, record, job).await {
            Ok(artifacts) if job.exit_code() != 0 => failures.extend(junit::failures(&artifacts)),
            Ok(_) => {}
            Err(error) => {
                let context = format!("cannot bring back the results of {}", job.part);
                ui::error(&Problem::of(&error.context(context)));
                is_whole = false;
            }
        }
        if let Some(layer) = &job.verdict.layer {
            record.save_layer(home, layer);
        }
    }
    verdict::tell(record, &jobs, &failures);
    let status = if is_whole { worst(&jobs).exit_code() } else { FAILURE };
    if let Some(file) = record.report() {
        // It may be stdout itself, and must then follow the output.
        interrupt::unless_overdue(ui::drained()).await;
        report::write(file, record, &jobs, status)?;
    }
    Ok(status)
}
