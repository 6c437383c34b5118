//! `testbed jobs`.

use anyhow::Result;
use jiff::Timestamp;
use testbed_protocol::Outcome;
use testbed_protocol::api::{JobSummary, Jobs};

use crate::context::Context;
use crate::ui::{self, text};

const COMMAND_BYTES: usize = 48;

#[derive(clap::Args)]
pub struct Args {
    /// How many to list, newest first
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let limit = args.limit;
    let jobs = context.fleet().await?.call(&Jobs { limit }).await?;
    if args.json {
        ui::print_json(&jobs)?;
    } else if jobs.is_empty() {
        ui::note("no job has run yet");
    } else {
        let now = Timestamp::now();
        let header = ["JOB", "PROJECT", "CALLER", "KIND", "OUTCOME", "TOOK", "AGE", "COMMAND"];
        ui::print(text::table(header, jobs.iter().map(|job| row(job, now))));
    }
    Ok(0)
}

fn row(job: &JobSummary, now: Timestamp) -> [String; 8] {
    let outcome = match (&job.outcome, job.started_at) {
        (Some(Outcome::Exited { code }), _) => format!("exit {code}"),
        (Some(outcome), _) => outcome.name().to_owned(),
        (None, Some(_)) => "running".to_owned(),
        (None, None) => "queued".to_owned(),
    };
    let took = job.started_at.map(|start| text::between(start, job.ended_at.unwrap_or(now)));
    [
        job.job.to_string(),
        job.project.to_string(),
        caller(job),
        job.kind.to_string(),
        outcome,
        took.unwrap_or("-".into()),
        text::between(job.claimed_at, now),
        command(job),
    ]
}

/// An ARN ends with the name of the user, or of their session.
pub fn caller(job: &JobSummary) -> String {
    job.caller.rsplit('/').next().unwrap_or_default().to_owned()
}

pub fn command(job: &JobSummary) -> String {
    text::shortened(&job.command, COMMAND_BYTES)
}
