//! What the end of a step means for the job.

use testbed_protocol::{Outcome, Problem, limits};

use crate::sandbox::{Role, Step};

const SHOWN_CHARACTERS: usize = 120;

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
            format!("`{}` {how}", shown(step)),
            "it runs before the command; see its output above",
        ),
    };
    Some(match (end, step.role) {
        (StepEnd::Exited(0), _) => return None,
        (StepEnd::Cancelled, _) => Outcome::Cancelled,
        (StepEnd::Exited(code), Role::Command) => Outcome::Exited { code },
        (StepEnd::TimedOut, Role::Command) => Outcome::TimedOut {
            limit: step.timeout,
        },
        (StepEnd::OutOfMemory, Role::Command) => Outcome::OutOfMemory { limit: memory },
        (StepEnd::Exited(code), Role::Prepare) => failed(format!("exited with status {code}")),
        (StepEnd::TimedOut, Role::Prepare) => failed(format!(
            "did not finish in {}",
            humantime::format_duration(step.timeout)
        )),
        (StepEnd::OutOfMemory, Role::Prepare) => failed(format!(
            "ran out of memory (the limit is {} MiB)",
            memory / limits::MIB
        )),
    })
}

/// The step on one short line, and a shell's script without the shell.
fn shown(step: &Step) -> String {
    let words: Vec<_> = step
        .argv
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    let text = match &words[..] {
        [_, flag, script] if flag == "-c" => script.to_string(),
        _ => words.join(" "),
    };
    let line: String = text
        .chars()
        .take_while(|character| !character.is_control())
        .take(SHOWN_CHARACTERS)
        .collect();
    if line.len() < text.len() {
        line + "..."
    } else {
        line
    }
}
