//! All that a run asks for, and the share of it that each shard gets.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use bytes::BytesMut;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::Claim;
use testbed_protocol::channel::{Codec, ToBox, ToCaller};
use testbed_protocol::{JobEnv, JobId, JobSpec, Kind, Problem, Project, limits};
use tokio_util::codec::Encoder;

use super::env;
use super::record::{self, Record};
use crate::context::{Checkout, Context};
use crate::fallback::Pushed;
use crate::fleet::Target;
use crate::ui::{terminal, text};

/// It holds the values of variables, so it is never written to a file.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// The part that is remembered.
    pub record: Record,
    pub project: Project,
    pub kind: Kind,
    /// The command as listings show it.
    pub command: String,
    pub spec: JobSpec,
    pub env: JobEnv,
    pub detached: bool,
    pub queue_timeout: Duration,
    /// What GitHub's runners can run in its place, or why they cannot.
    pub fallback: Result<Pushed, String>,
}

/// One job of a run: the only one, or a shard.
#[derive(Clone)]
pub struct Part {
    pub job: JobId,
    /// Counting from 1.
    pub shard: Option<u32>,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {}", self.job)
    }
}

impl Plan {
    /// A light job with no command, as `testbed.toml` describes it.
    pub fn new(context: &Context, checkout: &Checkout) -> Result<Self> {
        let Checkout { worktree, config } = checkout;
        let target = context.target(config)?;
        let project = config.project.as_ref().unwrap_or(worktree.default_project());
        Ok(Self {
            project: project.clone(),
            kind: Kind::Light,
            command: String::new(),
            spec: JobSpec {
                timeout: limits::DEFAULT_TIMEOUT,
                image: config.image.clone(),
                setup: config.setup(),
                ..JobSpec::default()
            },
            env: JobEnv {
                named: env::values(&config.env),
                setup: env::values(&config.setup.env),
                inherited: match target {
                    Target::Local => env::inherited(worktree),
                    Target::Stack(_) => Default::default(),
                },
            },
            detached: false,
            queue_timeout: limits::DEFAULT_QUEUE_TIMEOUT,
            fallback: Err("only a preset can".into()),
            record: Record {
                version: record::VERSION,
                id: JobId::random(),
                shards: None,
                target,
                worktree: Some(record::Origin {
                    id: worktree.id().clone(),
                    root: worktree.root().into(),
                }),
                since: SystemTime::now(),
                artifacts: Vec::new(),
                pull: false,
                report: None,
            },
        })
    }

    /// Refuses a job that could not be sent to its box.
    pub(super) fn check_size(&self) -> Result<()> {
        let env = [&self.env.named, &self.env.setup, &self.env.inherited];
        let variables = env.into_iter().flatten();
        let size = variables.map(|(name, value)| name.len() + value.len());
        let size: usize = size.chain(self.spec.argv.iter().map(|arg| arg.len())).sum();
        let [taken, limit] = [size, limits::ARGV_BYTES].map(|size| text::bytes(size as u64));
        ensure!(
            size <= limits::ARGV_BYTES,
            Problem::new(
                format!("the arguments and variables take {taken}, and the limit is {limit}"),
                "put the data in a file of the worktree, or pipe it in",
            )
        );
        let start = self.start(&Part { job: self.record.id.clone(), shard: None });
        Codec::<ToCaller>::default().encode(start, &mut BytesMut::new()).context(Problem::new(
            "the job's settings are too large",
            "move long scripts out of testbed.toml, into files of the worktree",
        ))
    }

    pub(super) fn claim(&self, part: &Part, layer: &Option<String>) -> Claim {
        let mut grants = [&self.spec.secrets[..], &self.spec.setup.secrets].concat();
        grants.sort();
        grants.dedup();
        let origin = self.record.worktree.as_ref().expect("a plan has one");
        Claim {
            job: part.job.clone(),
            kind: self.kind,
            project: self.project.clone(),
            worktree: origin.id.clone(),
            command: text::shortened(&self.command, limits::COMMAND_SHOWN_BYTES),
            detached: self.detached,
            grants,
            layer: layer.clone(),
        }
    }

    /// What the box is to run for this part.
    pub(super) fn start(&self, part: &Part) -> ToBox {
        let (mut spec, mut env) = (Box::new(self.spec.clone()), self.env.clone());
        // The window may have been resized while the job waited.
        spec.terminal = spec.terminal.map(|_| terminal::size());
        if let Some((shard, shards)) = part.shard.zip(self.record.shards) {
            for (mark, name, value) in [
                ("{shard}", "TESTBED_SHARD", shard.to_string()),
                ("{shards}", "TESTBED_SHARDS", shards.to_string()),
            ] {
                for arg in &mut spec.argv {
                    *arg = replace(arg, mark, &value);
                }
                env.named.insert(name.into(), value.into());
            }
        }
        ToBox::Start { spec, env }
    }
}

/// Like `str::replace`, and keeps the bytes that are not UTF-8.
fn replace(arg: &OsString, mark: &str, value: &str) -> OsString {
    let mut replaced = Vec::new();
    for chunk in arg.as_bytes().utf8_chunks() {
        replaced.extend(chunk.valid().replace(mark, value).bytes());
        replaced.extend(chunk.invalid());
    }
    OsString::from_vec(replaced)
}
