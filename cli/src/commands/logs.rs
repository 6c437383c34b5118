//! `testbed logs`: from the box while the job runs, and from the bucket after. It only ever reads.

use anyhow::{Result, bail};
use futures::future::try_join_all;
use testbed_protocol::api::{Find, JobState, JobView, Lease};
use testbed_protocol::backoff::Backoff;
use testbed_protocol::channel::{Role, ToCaller};
use testbed_protocol::{Problem, Stream, Ticket};

use crate::context::Context;
use crate::fleet::Fleet;
use crate::job::link::Link;
use crate::job::output::Sink;
use crate::job::plan::Part;
use crate::job::record::{JobArg, Named};
use crate::job::stored;
use crate::ui;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArg,

    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let run = Named::find(context, &args.job).await?;
    // One shard on its own needs no prefix.
    let parts = run
        .parts
        .iter()
        .map(|part| Part { shard: part.shard.filter(|_| run.parts.len() > 1), ..part.clone() });
    let print_all = async {
        let mut printers = parts
            .zip(run.views().await?)
            .map(|(part, view)| print(&run.fleet, part, view, args.follow));
        if args.follow {
            return try_join_all(printers).await.map(drop);
        }
        for printer in &mut printers {
            printer.await?;
        }
        Ok(())
    };
    tokio::select! {
        printed = print_all => printed?,
        () = ui::closed() => {}
    }
    Ok(0)
}

async fn print(fleet: &Fleet, part: Part, mut view: JobView, follow: bool) -> Result<()> {
    let (mut sink, mut backoff) = (Sink::new(&part), Backoff::polling());
    let (mut last_hold, prefix) = (None, part.job.to_string());
    let find = Find { prefix };
    loop {
        match &view.state {
            JobState::Ended { verdict, .. } => {
                let bucket = fleet.bucket(&view.bucket)?;
                if stored::has_log(verdict) || bucket.log(&part.job).await?.is_some() {
                    return stored::replay(&bucket, &part.job, &mut sink).await;
                }
                ui::note(format!("{part} has no log (outcome: {})", verdict.outcome.name()));
                return Ok(());
            }
            JobState::Leased(lease @ Lease { ticket: Some(ticket), .. }) if view.attempts > 0 => {
                let hold = (lease.box_id.clone(), lease.hold.clone());
                if last_hold.replace(hold.clone()).is_some_and(|last| last != hold) {
                    sink = Sink::new(&part);
                }
                match watch(lease, ticket, &mut sink, follow).await {
                    Ok(()) => return Ok(()),
                    // Its box may have just finished with it.
                    Err(error) if !follow && backoff.elapsed().as_secs() > 3 => return Err(error),
                    Err(_) => {}
                }
            }
            JobState::Leased(Lease { ticket: None, .. }) if !follow => bail!(Problem::new(
                format!("{part} still runs, and only its caller can read it live"),
                "with -f, its log is printed when it ends",
            )),
            JobState::Away { url } if !follow => {
                let url = url.as_ref().map(|url| format!(": {url}")).unwrap_or_default();
                ui::note(format!("{part} runs on GitHub, and its output stays there{url}"));
                return Ok(());
            }
            _ if !follow => {
                ui::note(format!("{part} has printed nothing yet"));
                return Ok(());
            }
            _ => {}
        }
        backoff.pause().await;
        view = fleet.ask_again(&find).await?.unwrap_or(view);
    }
}

/// Prints from the box: to the end if `follow`, else to where the output stood on our arrival.
async fn watch(lease: &Lease, ticket: &Ticket, sink: &mut Sink, follow: bool) -> Result<()> {
    let link = Link::open(lease, ticket, Role::Watcher, sink.cursor).await;
    let (mut link, mut end) = (link.map_err(Problem::from)?, u64::MAX);
    while sink.cursor < end {
        Sink::ready().await;
        match link.next().await? {
            ToCaller::Welcome { output, .. } if !follow => end = output,
            ToCaller::Output(piece) => sink.push(piece),
            ToCaller::SetupOutput(data) => sink.write(Stream::Stderr, data),
            ToCaller::Ended(_) => break,
            ToCaller::Rejected(problem) => bail!(problem),
            ToCaller::Released { reason } => bail!("its box gave the job up: {reason}"),
            _ => {}
        }
    }
    Ok(())
}
