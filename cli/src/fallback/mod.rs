//! The caller's side of the fallback to GitHub's runners.
//!
//! A job is offered only if a runner would run the very tree and command that a box would have.
//! One that does not qualify keeps its place in the queue. One that has left the queue never
//! returns to it: it has a deadline, and is lost if GitHub does not run it.

mod qualify;

use std::time::{Duration, Instant};

use testbed_protocol::api::{JobState, JobView};
use testbed_protocol::client::{CallError, Client};
use testbed_protocol::fallback::{Dispatch, Reconcile, WORKFLOW_FILE};
use testbed_protocol::{JobId, Problem};

pub use self::qualify::{Pushed, qualify};
use crate::ui;

pub const WORKFLOW: &str = include_str!("testbed-fallback.yml");

/// Each question costs calls to GitHub, which allows a token 5,000 an hour.
const ASK_EVERY: Duration = Duration::from_secs(20);

pub fn workflow_path() -> String {
    format!(".github/workflows/{WORKFLOW_FILE}")
}

/// Speaks to the fallback Lambda about one job, not too often, and tells the user each thing once.
#[derive(Default)]
pub struct Liaison {
    asked: Option<Instant>,
    told: Option<String>,
}

impl Liaison {
    /// For a job that waits with no box in sight. The next poll shows whether it went.
    pub async fn offer(&mut self, client: &Client, job: &JobId, pushed: &Result<Pushed, String>) {
        if !self.is_due() {
            return;
        }
        let why_not = match pushed.clone() {
            Err(why_not) => why_not,
            Ok(Pushed { preset, commit }) => match client
                .call(&Dispatch { job: job.clone(), preset, commit })
                .await
            {
                Ok(()) => return,
                // API Gateway's words for a route that it does not have.
                Err(CallError::Refused(problem)) if problem.message == "Not Found" => {
                    "the stack has no GitHubRepository".into()
                }
                Err(CallError::Refused(Problem { message, hint: Some(hint) })) => {
                    format!("{message}; {hint}")
                }
                Err(CallError::Refused(problem) | CallError::Silent(problem)) => problem.message,
            },
        };
        self.tell(format!(
            "no box is coming up, and job {job} cannot go to GitHub's runners: {why_not}"
        ));
    }

    /// For any job that is watched. One that is away is lost as soon as its run ends in silence.
    pub async fn follow(&mut self, client: &Client, view: &JobView) {
        let (JobState::Away { url }, job) = (&view.state, view.job.clone()) else {
            return;
        };
        if let Some(url) = url {
            self.tell(format!("job {job} runs on GitHub, without your variables, and its output stays there: {url}"));
        }
        if self.is_due() {
            client.call_once(&Reconcile { job }).await.ok();
        }
    }

    fn is_due(&mut self) -> bool {
        let due = self.asked.is_none_or(|asked| asked.elapsed() >= ASK_EVERY);
        if due {
            self.asked = Some(Instant::now());
        }
        due
    }

    fn tell(&mut self, words: String) {
        if self.told.as_ref() != Some(&words) {
            ui::note(self.told.insert(words));
        }
    }
}

/// Stops the run of a job that was just cancelled, if it may have been away.
pub async fn stop(client: &Client, cancelled: &JobView) {
    if let JobState::Ended { verdict, .. } = &cancelled.state
        && cancelled.attempts > 0
        && verdict.tree.is_none()
    {
        let job = cancelled.job.clone();
        client.call(&Reconcile { job }).await.ok();
    }
}
