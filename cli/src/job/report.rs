//! `--report`: a run's facts as JSON. A report that exists always belongs to the latest run.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use testbed_protocol::{BoxId, JobId, Kind};

use super::ending::{Ended, worst};
use super::record::Record;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    #[serde(flatten)]
    run: Facts<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shards: Vec<Facts<'a>>,
}

#[derive(Serialize)]
struct Facts<'a> {
    job: &'a JobId,
    #[serde(rename = "box")]
    box_id: Option<&'a BoxId>,
    kind: Kind,
    tree: Option<&'a str>,
    outcome: &'static str,
    exit_code: u8,
    attempts: u32,
    bytes_sent: u64,
    phases_ms: BTreeMap<&'a str, u64>,
}

impl<'a> Facts<'a> {
    fn of(job: &'a Ended) -> Self {
        let here = job.phases.iter().map(|(name, took)| (*name, took.as_millis() as u64));
        let there = job.verdict.phases_ms.iter().map(|(name, ms)| (name.as_str(), *ms));
        Self {
            job: &job.part.job,
            box_id: job.box_id.as_ref(),
            kind: job.kind,
            tree: job.verdict.tree.as_deref(),
            outcome: job.verdict.outcome.name(),
            exit_code: job.exit_code(),
            attempts: job.attempts,
            bytes_sent: job.verdict.bytes_sent,
            phases_ms: there.chain(here).collect(),
        }
    }
}

/// Removes an earlier report, and finds out before the job runs whether this one can be written.
pub fn clear(file: Option<&Path>) -> Result<()> {
    let Some(file) = file else { return Ok(()) };
    // A device, a pipe or a link is only ever written to.
    if fs::symlink_metadata(file).is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return Ok(());
    }
    store(file, b"")?;
    Ok(fs::remove_file(file)?)
}

/// With shards, the top level is that of the worst one, under the run's id.
pub fn write(file: &Path, record: &Record, jobs: &[Ended], exit_code: u8) -> Result<()> {
    let shards = jobs.iter().filter(|_| record.shards.is_some());
    let report = Report {
        version: VERSION,
        run: Facts {
            job: &record.id,
            exit_code,
            bytes_sent: jobs.iter().map(|job| job.verdict.bytes_sent).sum(),
            ..Facts::of(worst(jobs))
        },
        shards: shards.map(Facts::of).collect(),
    };
    store(file, format!("{}\n", serde_json::to_string_pretty(&report)?).as_bytes())
}

fn store(file: &Path, contents: &[u8]) -> Result<()> {
    let folder = file.parent().map_or(Ok(()), fs::create_dir_all);
    let written = folder.and_then(|()| fs::write(file, contents));
    written.with_context(|| format!("cannot write the report {}", file.display()))
}
