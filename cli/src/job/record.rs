//! What this machine remembers of its runs, so that `wait`, `logs` and `cancel` need no arguments.
//!
//! `jobs/<id>.json` is a [`Record`]. `worktrees/<id>/last` names a worktree's latest run, and
//! `layer` beside it the layer that it last used. No command and no variable is ever in them.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::JobView;
use testbed_protocol::{JobId, Problem, WorktreeId};

use super::plan::Part;
use crate::context::{Context, current_worktree};
use crate::fleet::{Fleet, Target};

pub const VERSION: u32 = 1;
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// The job's id, or what the ids of the shards start with.
    pub id: JobId,
    pub shards: Option<u32>,
    pub target: Target,
    /// `None` for a job that was started somewhere else.
    pub worktree: Option<Origin>,
    /// A file that changed after this is the user's own edit.
    pub since: SystemTime,
    pub artifacts: Vec<String>,
    /// Not remembered: sources are only ever changed by the run that the user is watching.
    #[serde(skip)]
    pub pull: bool,
    pub report: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub id: WorktreeId,
    pub root: OsString,
}

/// A run that the user named, and its fleet.
pub struct Named {
    pub fleet: Fleet,
    pub record: Record,
    pub parts: Vec<Part>,
}

impl Record {
    pub fn parts(&self) -> Vec<Part> {
        let Some(shards) = self.shards else {
            let job = self.id.clone();
            return vec![Part { job, shard: None }];
        };
        // Equal widths keep one shard's id from being the start of another's.
        let width = shards.to_string().len();
        let part = |shard| Part {
            job: (format!("{}-{shard:0width$}", self.id).parse()).expect("an id can grow"),
            shard: Some(shard),
        };
        (1..=shards).map(part).collect()
    }

    pub fn report(&self) -> Option<&Path> {
        self.report.as_ref().map(Path::new)
    }

    /// Remembers the run, as its worktree's latest.
    pub(super) fn save(&self, home: &Path) -> Result<()> {
        let file = home.join(format!("jobs/{}.json", self.id));
        replace(&file, &serde_json::to_vec(self)?)?;
        if let Some(last) = self.worktree_file(home, "last") {
            replace(&last, self.id.as_str().as_bytes())?;
        }
        // Ids are random, so one run in 256 pays for the tidying.
        if self.id.as_str().starts_with("00") {
            forget_old(home);
        }
        Ok(())
    }

    pub(super) fn layer(&self, home: &Path) -> Option<String> {
        fs::read_to_string(self.worktree_file(home, "layer")?).ok()
    }

    /// The layer is only a hint for placement, so a failure to keep it is none of the run's.
    pub(super) fn save_layer(&self, home: &Path, layer: &str) {
        if self.layer(home).as_deref() != Some(layer)
            && let Some(file) = self.worktree_file(home, "layer")
        {
            replace(&file, layer.as_bytes()).ok();
        }
    }

    fn worktree_file(&self, home: &Path, name: &str) -> Option<PathBuf> {
        let id = &self.worktree.as_ref()?.id;
        Some(home.join(format!("worktrees/{id}/{name}")))
    }

    fn load(home: &Path, id: &str) -> Option<Self> {
        let json = fs::read(home.join(format!("jobs/{}.json", id.parse::<JobId>().ok()?)));
        let record: Self = serde_json::from_slice(&json.ok()?).ok()?;
        (record.version == VERSION).then_some(record)
    }

    /// The only remembered run that `name` can mean: it starts the run's id, or names a shard.
    fn only_match(home: &Path, name: &str) -> Option<Self> {
        let prefix = name.split('-').next()?;
        let files = fs::read_dir(home.join("jobs")).ok()?.flatten();
        let mut ids = files
            .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".json")?.to_owned()))
            .filter(|id| id.starts_with(prefix));
        let id = ids.next().filter(|_| ids.next().is_none())?;
        Self::load(home, &id)
    }

    fn latest(home: &Path) -> Result<Self> {
        let last = home.join(format!("worktrees/{}/last", current_worktree()?.id()));
        let record = fs::read_to_string(last).ok();
        record.and_then(|id| Self::load(home, &id)).context(Problem::new(
            "no job has been started from this worktree",
            "name one: `testbed jobs` lists them",
        ))
    }

    fn of_a_stranger(id: JobId, target: Target) -> Self {
        Self {
            version: VERSION,
            id,
            shards: None,
            target,
            worktree: None,
            since: SystemTime::now(),
            artifacts: Vec::new(),
            pull: false,
            report: None,
        }
    }
}

impl Named {
    /// The run with this id or prefix, or else the worktree's latest.
    ///
    /// A run from this machine is looked for in the fleet that it went to, whatever the flags say.
    pub async fn find(context: &Context, arg: &JobArg) -> Result<Self> {
        let name = arg.job.as_deref();
        let home = context.home()?;
        let record = match name {
            Some(name) => Record::only_match(home, name),
            None => Some(Record::latest(home)?),
        };
        let fleet = match &record {
            Some(record) => Fleet::connect(home, &record.target).await?,
            None => context.fleet().await?,
        };
        let all_shards =
            |record: &Record| record.shards.is_some() && !name.unwrap_or_default().contains('-');
        let (record, parts) = match (record, name) {
            (Some(record), _) if name.is_none() || all_shards(&record) => {
                let parts = record.parts();
                (record, parts)
            }
            // Only the fleet knows whether a prefix is unique among everybody's jobs.
            (record, name) => {
                let job = fleet.find(name.unwrap_or_default()).await?.job;
                let own = record.and_then(|record| {
                    let part = record.parts().into_iter().find(|part| part.job == job)?;
                    Some((record, vec![part]))
                });
                own.unwrap_or_else(|| {
                    let record = Record::of_a_stranger(job, fleet.target.clone());
                    let parts = record.parts();
                    (record, parts)
                })
            }
        };
        Ok(Self { fleet, record, parts })
    }

    /// Where each of its jobs stands.
    pub async fn views(&self) -> Result<Vec<JobView>> {
        try_join_all(self.parts.iter().map(|part| self.fleet.find(&part.job))).await
    }
}

/// The argument of the verbs that act on a job.
#[derive(clap::Args)]
pub struct JobArg {
    /// A job's id, or a prefix that only one job has [default: this worktree's last job]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    job: Option<String>,
}

/// Many runs may write at once, and a reader sees one of their files whole.
fn replace(file: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let folder = file.parent().expect("it is under the state folder");
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(contents)?;
        anyhow::Ok(draft.persist(file)?)
    };
    write().with_context(|| format!("cannot write {}", file.display()))?;
    Ok(())
}

/// Removes old records, what deleted worktrees left, and the snapshots of carriers that were killed.
fn forget_old(home: &Path) {
    let folders = ["jobs", "worktrees", super::carrier::FOLDER].map(|name| home.join(name));
    for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
        let changed = entry.metadata().and_then(|metadata| metadata.modified());
        if changed.is_ok_and(|changed| changed.elapsed().is_ok_and(|age| age > KEPT_FOR)) {
            let path = entry.path();
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).ok();
        }
    }
}
