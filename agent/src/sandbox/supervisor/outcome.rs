//! What the end of a step means for the job.

use testbed_protocol::{Outcome, Problem, limits};

use crate::sandbox::cgroup::Exhausted;
use crate::sandbox::{Role, Step};

#[derive(Clone, Copy, Debug)]
pub enum StepEnd {
    Exited(u8),
    /// It failed, and the kernel killed a process for memory while it ran.
    OutOfMemory(Exhausted),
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
        (StepEnd::OutOfMemory(Exhausted::Machine), _) => Outcome::Lost {
            problem: Problem::new(
                format!(
                    "the box ran out of memory and killed a process of the job, which was within its own {} MiB",
                    memory / limits::MIB
                ),
                "run it again; if this repeats, the slots' limits add up to more than the box can give",
            ),
        },
        (StepEnd::Exited(code), Role::Command) => Outcome::Exited { code },
        (StepEnd::TimedOut, Role::Command) => Outcome::TimedOut { limit: step.timeout },
        (StepEnd::OutOfMemory(Exhausted::Job), Role::Command) => {
            Outcome::OutOfMemory { limit: memory }
        }
        (StepEnd::Exited(code), Role::Prepare) => failed(format!("exited with status {code}")),
        (StepEnd::TimedOut, Role::Prepare) => {
            failed(format!("did not finish in {}", humantime::format_duration(step.timeout)))
        }
        (StepEnd::OutOfMemory(Exhausted::Job), Role::Prepare) => {
            failed(format!("ran out of memory (the limit is {} MiB)", memory / limits::MIB))
        }
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_box_without_memory_is_not_the_jobs_fault() {
        for (role, at_own_limit) in
            [(Role::Command, "out_of_memory"), (Role::Prepare, "setup_failed")]
        {
            let step = Step::shell("true", Duration::ZERO, role);
            let outcome =
                |whose| judge(&step, StepEnd::OutOfMemory(whose), limits::GIB).unwrap().name();
            assert_eq!([Exhausted::Job, Exhausted::Machine].map(outcome), [at_own_limit, "lost"]);
        }
    }
}
