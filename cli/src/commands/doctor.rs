//! `testbed doctor`: tries each step of a run's way, in order, and says how to mend the one that fails.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use serde::Serialize;
use testbed_protocol::api::{BoxStatus, Status};
use testbed_protocol::tls::{self, ConnectError};
use testbed_protocol::{FAILURE, Problem};

use crate::config::{self, Config};
use crate::context::{Context, current_worktree};
use crate::fleet::{Fleet, Target};
use crate::ui::{self, text};

/// AWS refuses a signature that is five minutes off: speak up well before that.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    ok: bool,
    #[serde(flatten)]
    words: Problem,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    /// Notes how a check went, and passes its value on to the checks that need it.
    fn note<T>(
        &mut self,
        check: &str,
        result: Result<T>,
        describe: impl Fn(&T) -> String,
    ) -> Option<T> {
        self.0.push(Finding {
            check: check.to_owned(),
            ok: result.is_ok(),
            words: result
                .as_ref()
                .map_or_else(Problem::of, |value| Problem::plain(describe(value))),
        });
        result.ok()
    }
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let mut findings = Findings::default();
    examine(context, &mut findings).await;
    let Findings(findings) = findings;
    if args.json {
        ui::print_json(&findings)?;
    } else {
        for Finding { check, ok, words } in &findings {
            let mark = if *ok { "ok  " } else { "FAIL" };
            ui::print(format!("{mark}  {check}: {}", text::printable(&words.message)));
            if let Some(hint) = &words.hint {
                ui::print(format!("      hint: {}", text::printable(hint)));
            }
        }
    }
    Ok(if findings.iter().all(|finding| finding.ok) { 0 } else { FAILURE })
}

/// Stops at the first failure that the later checks depend on.
async fn examine(context: &Context, findings: &mut Findings) -> Option<()> {
    let worktree =
        findings.note("worktree", current_worktree(), |found| found.root().display().to_string());
    let config = match worktree {
        Some(worktree) => findings.note("config", Config::load(worktree.root()), |_| {
            let exists = worktree.root().join(config::FILE).exists();
            if exists { "testbed.toml is valid" } else { "none, so the defaults apply" }.to_owned()
        })?,
        None => Config::default(),
    };

    let fleet = async { Fleet::connect(context.home()?, &context.target(&config)?).await };
    let fleet =
        findings.note("endpoint", fleet.await, |fleet| fleet.client.endpoint().to_owned())?;
    if fleet.target != Target::Local {
        findings.note("credentials", fleet.identity.credentials().await, |found| {
            match found.expiry().and_then(|at| at.try_into().ok()) {
                Some(at) => format!("valid for {}", text::between(Timestamp::now(), at)),
                None => "found".to_owned(),
            }
        })?;
    }

    let status = findings.note("API", fleet.call(&Status {}).await, |status| {
        format!("answers, with {} in the queue", text::count(status.queue.len(), "job"))
    })?;
    findings.note("clock", check_clock(status.now), |()| "agrees with the fleet's".to_owned());

    if status.boxes.is_empty() {
        findings
            .note("boxes", Ok(()), |()| "none is up, so the path to one is untested".to_owned());
    }
    let reached = join_all(status.boxes.iter().map(reach)).await;
    for (found, reached) in status.boxes.iter().zip(reached) {
        findings.note(&format!("box {}", found.box_id), reached, |()| {
            format!("answers at {}", found.address)
        });
    }
    Some(())
}

fn check_clock(theirs: Timestamp) -> Result<()> {
    let skew = Timestamp::now().duration_since(theirs).unsigned_abs();
    ensure!(
        skew <= CLOCK_TOLERANCE,
        Problem::new(
            format!("it is {} off, and AWS refuses calls at 5m", text::duration(skew)),
            "let this machine set its time from the network",
        )
    );
    Ok(())
}

async fn reach(found: &BoxStatus) -> Result<()> {
    match tls::connect(found.address, found.certificate).await {
        Ok(_) => Ok(()),
        // The usual hint would send the user here.
        Err(error @ ConnectError::Unreachable(..)) => bail!(Problem::new(
            error.to_string(),
            "your address may be outside the stack's allowed CIDRs; add it and deploy again",
        )),
        Err(error) => bail!(Problem::from(error)),
    }
}
