//! What the end of a step means for the job.

use testbed_protocol::{Outcome, Problem, limits};

use crate::sandbox::{Role, Step};

#[derive(Clone, Copy, Debug)]
pub enum StepEnd {
    Exited(u8),
    /// It failed, and the kernel killed a process for memory while it ran.
    OutOfMemory,
    TimedOut,
    Cancelled,
}

/// The job's outcome, or `None` if it goes on. A step that was stopped is never judged by its status.
pub fn judge(step: &Step, end: StepEnd, memory: u64) -> Option<Outcome> {
    let failed = |how: String| Outcome::SetupFailed {
        problem: Problem::new(
            format!("{} {how}", step.name),
            "it runs before the command; see its output above",
        ),
    };
    Some(match (end, step.role) {
        (StepEnd::Exited(0), _) => return None,
        (StepEnd::Cancelled, _) => Outcome::Cancelled,
        (StepEnd::Exited(code), Role::Command) => Outcome::Exited { code },
        (StepEnd::TimedOut, Role::Command) => Outcome::TimedOut { limit: step.timeout },
        (StepEnd::OutOfMemory, Role::Command) => Outcome::OutOfMemory { limit: memory },
        (StepEnd::Exited(code), Role::Prepare) => failed(format!("exited with status {code}")),
        (StepEnd::TimedOut, Role::Prepare) => {
            failed(format!("did not finish in {}", humantime::format_duration(step.timeout)))
        }
        (StepEnd::OutOfMemory, Role::Prepare) => {
            failed(format!("ran out of memory (the limit is {} MiB)", memory / limits::MIB))
        }
    })
}
