//! The way to a fleet's API and bucket. Only an explicit [`Target::Local`] leads to this machine.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::{BoxStatus, Call, Find, JobState, JobView, Status};
use testbed_protocol::aws::Identity;
use testbed_protocol::backoff::Backoff;
use testbed_protocol::bucket::Bucket;
use testbed_protocol::client::{CallError, Client};
use testbed_protocol::{BoxId, FLEET_VARIABLE, Problem, limits, tls};

use crate::context::variable;
use crate::fallback::Liaison;

/// A local control plane that is silent this long has died, and nobody has started another.
const LOCAL_SILENCE: Duration = Duration::from_secs(60);
/// How long, and on how many other boxes, a caller tests its own path to the fleet.
const PROBE: Duration = Duration::from_secs(4);
const BOXES_PROBED: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Local,
    /// A team's stack, by its endpoint.
    Stack(String),
}

pub struct Fleet {
    pub client: Client,
    pub identity: Arc<Identity>,
    pub target: Target,
    /// In local mode.
    socket: Option<PathBuf>,
    silent_since: Cell<Option<Instant>>,
}

/// What becomes of those who still wait for a local fleet when it stops.
pub fn stopped() -> Problem {
    Problem::new("the local fleet was stopped", "run it again: the fleet starts on first use")
}

impl Fleet {
    pub async fn connect(home: &Path, target: &Target) -> Result<Self> {
        let identity = Arc::<Identity>::default();
        let (client, socket) = match target {
            Target::Local => {
                let socket = crate::local::socket(home).await?;
                (Client::local(&socket, None)?, Some(socket))
            }
            Target::Stack(endpoint) => (Client::remote(endpoint, identity.clone())?, None),
        };
        ensure!(
            variable(FLEET_VARIABLE).as_deref() != Some(client.endpoint()),
            Problem::new(
                "a job cannot call its own fleet: it could wait for the slot that it holds",
                "this is already running on a box, so run the command directly",
            )
        );
        Ok(Self { client, identity, target: target.clone(), socket, silent_since: Cell::new(None) })
    }

    /// Whether this is a local fleet that has been stopped since we connected.
    pub fn is_stopped(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| !socket.exists())
    }

    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply> {
        Ok(self.client.call(call).await?)
    }

    /// For a call that is repeated while a job runs: `None` during an outage that may yet pass.
    pub async fn ask_again<C: Call>(&self, call: &C) -> Result<Option<C::Reply>> {
        let patience = match self.target {
            Target::Local => LOCAL_SILENCE,
            Target::Stack(_) => limits::REATTACH,
        };
        let silent_since = self.silent_since.get().unwrap_or_else(Instant::now);
        match self.client.call_once(call).await {
            Err(CallError::Silent(_)) if self.is_stopped() => bail!(stopped()),
            Err(CallError::Silent(_)) if silent_since.elapsed() < patience => {
                self.silent_since.set(Some(silent_since));
                Ok(None)
            }
            answer => {
                self.silent_since.set(None);
                Ok(Some(answer?))
            }
        }
    }

    /// Where a job stands, by its id or a prefix of it.
    pub async fn find(&self, job: impl ToString) -> Result<JobView> {
        let prefix = job.to_string();
        self.call(&Find { prefix }).await
    }

    /// Watches a job, and returns once it has ended.
    pub async fn until_ended(&self, view: &mut JobView) -> Result<()> {
        let (mut backoff, prefix) = (Backoff::polling(), view.job.to_string());
        let (find, mut liaison) = (Find { prefix }, Liaison::default());
        while !matches!(view.state, JobState::Ended { .. }) {
            liaison.follow(&self.client, view).await;
            backoff.pause().await;
            if let Some(now) = self.ask_again(&find).await? {
                *view = now;
            }
        }
        Ok(())
    }

    /// Whether a box other than `except` answers, which shows that our address is let in.
    pub async fn reaches_another_box(&self, except: &BoxId) -> bool {
        let probe = async {
            let mut boxes = self.client.call_once(&Status {}).await.ok()?.boxes;
            boxes.retain(|other| other.box_id != *except);
            boxes.sort_by_key(|other| other.seen_at);
            let latest = boxes.iter().rev().take(BOXES_PROBED);
            let tries = latest.map(|other| tls::connect(other.address, other.certificate));
            Some(FuturesUnordered::from_iter(tries).any(async |tried| tried.is_ok()).await)
        };
        tokio::time::timeout(PROBE, probe).await == Ok(Some(true))
    }

    pub fn bucket(&self, location: &str) -> Result<Bucket> {
        Bucket::open(location, self.identity.clone())
    }

    /// The box whose id is `name`, or the only one whose id starts with it.
    pub async fn find_box(&self, name: &str) -> Result<BoxStatus> {
        let mut boxes = self.call(&Status {}).await?.boxes;
        boxes.retain(|found| !name.is_empty() && found.box_id.as_str().starts_with(name));
        let exact = boxes.iter().position(|found| found.box_id.as_str() == name);
        let message = match (exact, boxes.len()) {
            (Some(_), _) | (None, 1) => return Ok(boxes.swap_remove(exact.unwrap_or(0))),
            (None, 0) => format!("there is no box `{name}`"),
            (None, count) => format!("the ids of {count} boxes start with `{name}`"),
        };
        Err(Problem::new(message, "`testbed status` lists the boxes").into())
    }
}
