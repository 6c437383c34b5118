//! `testbed wait`: only ever reads, so ending it changes nothing.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use testbed_protocol::api::{JobState, JobView};

use crate::config::parse_duration;
use crate::context::Context;
use crate::job::ending::{self, Ended};
use crate::job::record::{JobArg, Named};
use crate::job::report;
use crate::ui;

/// `EX_TEMPFAIL`: ask again.
const STILL_RUNNING: u8 = 75;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArg,

    /// Exit 75 if the job still runs after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    patience: Option<Duration>,

    /// Write the report here [default: where `run --report` said]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Show only errors and warnings
    #[arg(short, long)]
    quiet: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    ui::set_quiet(args.quiet);
    report::clear(args.report.as_deref())?;
    let mut run = Named::find(context, &args.job).await?;
    let mut views = run.views().await?;
    let all_ended = try_join_all(views.iter_mut().map(|view| run.fleet.until_ended(view)));
    match tokio::time::timeout(args.patience.unwrap_or(Duration::MAX), all_ended).await {
        Ok(ended) => drop(ended?),
        Err(_) => {
            views.iter().for_each(tell_where);
            ui::hint(format!(
                "run this again; `testbed logs {}` prints the output so far",
                run.record.id
            ));
            return Ok(STILL_RUNNING);
        }
    }
    run.record.report = args.report.map(Into::into).or(run.record.report);
    let jobs = run.parts.iter().zip(views);
    let jobs = jobs.map(|(part, view)| Ended::from_view(part, view).expect("it has ended"));
    let status = ending::conclude(context.home()?, &run.fleet, &run.record, jobs.collect()).await?;
    if status == 0 && run.record.shards.is_none() {
        ui::note(format!("job {} passed", run.record.id));
    }
    Ok(status)
}

fn tell_where(view: &JobView) {
    let place = match &view.state {
        JobState::Queued { position, reason, .. } => {
            format!("is number {position} in the queue ({reason})")
        }
        JobState::Leased(lease) => format!("still runs on {}", lease.box_id),
        JobState::Away { .. } => "still runs on the fallback's runners".to_owned(),
        JobState::Ended { .. } => return,
    };
    ui::note(format!("job {} {place}", view.job));
}
