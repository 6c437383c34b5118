//! The few lines that end a failed run: what failed, whose fault it was, and what to type next.
//!
//! A command's own failure is a note. What testbed did to the job, or failed to do, is an error.

use std::time::Duration;

use testbed_protocol::{Kind, Outcome, Problem};

use super::ending::Ended;
use super::record::Record;
use super::stored;
use crate::interrupt;
use crate::ui::{self, text};

const TESTS_SHOWN: usize = 10;

pub fn tell(record: &Record, jobs: &[Ended], failing_tests: &[String]) {
    if interrupt::signal() == Some(libc::SIGPIPE) {
        return;
    }
    let mut next = None;
    for job in jobs {
        let shard = job.part.shard.map(|shard| format!("shard {shard}: "));
        let shard = shard.unwrap_or_default();
        match judge(job) {
            Judgement::Passed => {}
            Judgement::Stopped => ui::note(format!("{} is cancelled", job.part)),
            Judgement::Failed(words) => {
                ui::note(format!("{shard}{words}"));
                // The fallback's runners store no log.
                next = next.or(job.box_id.as_ref().map(|_| &job.part.job));
            }
            Judgement::Error(Problem { message, hint }) => {
                let message = format!("{shard}{message}");
                ui::error(&Problem { message, hint });
            }
        }
    }
    if !failing_tests.is_empty() {
        let mut words = format!("{} failed:", text::count(failing_tests.len(), "test"));
        for test in failing_tests.iter().take(TESTS_SHOWN) {
            words += &format!("\n  {test}");
        }
        if failing_tests.len() > TESTS_SHOWN {
            words += &format!("\n  and {} more", failing_tests.len() - TESTS_SHOWN);
        }
        ui::note(words);
    }
    if record.shards.is_some() {
        let passed = jobs.iter().filter(|job| job.exit_code() == 0).count();
        ui::note(format!("{passed} of {} passed", text::count(jobs.len(), "shard")));
    }
    if let Some(job) = next {
        ui::hint(format!("`testbed logs {job}` prints its output"));
    }
}

#[derive(Debug, PartialEq)]
enum Judgement {
    Passed,
    /// By this caller's own signal.
    Stopped,
    Failed(String),
    Error(Problem),
}

fn judge(job: &Ended) -> Judgement {
    let logs = format!("`testbed logs {}` prints its output", job.part.job);
    let error = |message: String, hint: &str| Judgement::Error(Problem::new(message, hint));
    match &job.verdict.outcome {
        Outcome::Exited { code: 0 } | Outcome::Cancelled if interrupt::signal().is_some() => {
            Judgement::Stopped
        }
        Outcome::Exited { code: 0 } => Judgement::Passed,
        Outcome::Exited { code } => Judgement::Failed(failure(job, *code)),
        Outcome::Cancelled if !stored::has_log(&job.verdict) => Judgement::Error(Problem::plain(
            format!("{} was cancelled before it started", job.part),
        )),
        Outcome::Cancelled => error(format!("{} was cancelled", job.part), &logs),
        Outcome::TimedOut { limit } => error(
            format!("the command was stopped at its time limit of {}", text::duration(*limit)),
            "raise the limit with --timeout",
        ),
        Outcome::OutOfMemory { limit } => error(
            format!(
                "the command ran out of memory: a {} slot has {}",
                job.kind,
                text::bytes(*limit)
            ),
            match job.kind {
                Kind::Light => "run it with --heavy",
                Kind::Heavy => "split it with --shards, or use fewer workers",
            },
        ),
        Outcome::SetupFailed { problem } => error(
            format!("the command never started: {problem}"),
            problem.hint.as_ref().unwrap_or(&logs),
        ),
        Outcome::Lost { problem } => error(
            problem.message.clone(),
            problem.hint.as_deref().unwrap_or("testbed failed, not the command: run it again"),
        ),
    }
}

fn failure(job: &Ended, code: u8) -> String {
    let phase = job.verdict.phases_ms.iter().find(|(name, _)| name == "command");
    let took =
        phase.map(|(_, ms)| format!(" after {}", text::duration(Duration::from_millis(*ms))));
    format!("the command failed with exit {code}{}", took.unwrap_or_default())
}
