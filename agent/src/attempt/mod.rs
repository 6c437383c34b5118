//! One lease on this box, from its admission to the removal of all that was made for it.
//!
//! One task drives an attempt through [`prepare`], [`run`] and [`finish`]; a restarted agent enters
//! the same path at the journal's state. Others may stop it at any moment, and the journal says who
//! was first. What it has reached is published in cells that are set once, for sessions to wait on.

mod audience;
mod finish;
mod news;
mod prepare;
mod registry;
mod run;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use testbed_protocol::api::{Assignment, Ending, Hold};
use testbed_protocol::channel::ToCaller;
use testbed_protocol::{JobEnv, JobSpec, Outcome, Problem};
use testbed_snapshot::Tree;
use tokio::sync::{SetOnce, watch};
use tokio_util::task::TaskTracker;

use self::audience::Audience;
use self::news::News;
use crate::agent::Agent;
use crate::journal::{Answer, Move, State};
use crate::sandbox::Sandbox;
use crate::services::Services;

pub use self::registry::Attempts;

/// What the owner brings, besides its tree.
pub struct Job {
    pub spec: JobSpec,
    pub env: JobEnv,
}

pub struct Attempt {
    pub assignment: Assignment,
    pub audience: Audience,
    pub news: News,
    pub job: SetOnce<Job>,
    pub tree: SetOnce<Result<Arc<Tree>, Problem>>,
    /// The sandbox, from the moment that it has been told to start.
    pub running: SetOnce<Sandbox>,
    pub ending: SetOnce<Ending>,
    /// The control plane has answered the report, and the lease is over.
    pub reported: SetOnce<()>,
    /// `Ended` or `Released`.
    pub last_word: SetOnce<ToCaller>,
    /// The control plane, the bucket and the caller have all that they are owed.
    pub delivered: SetOnce<()>,
    /// None of its processes is left.
    vacated: SetOnce<()>,
    /// Bytes of the sync, over all connections.
    pub bytes_sent: AtomicU64,
    services: Services,
    /// The signal that someone wants the running command to get.
    signal: watch::Sender<Option<i32>>,
    /// Work that cannot be dropped half way. Clean-up waits for it, or it would miss what that makes.
    chores: TaskTracker,
    folder: PathBuf,
}

impl Attempt {
    fn new(agent: &Agent, assignment: Assignment) -> Arc<Self> {
        Arc::new(Self {
            folder: agent.folders.attempt(&assignment.hold),
            assignment,
            audience: Audience::default(),
            news: News::default(),
            job: SetOnce::new(),
            tree: SetOnce::new(),
            running: SetOnce::new(),
            ending: SetOnce::new(),
            reported: SetOnce::new(),
            last_word: SetOnce::new(),
            delivered: SetOnce::new(),
            vacated: SetOnce::new(),
            bytes_sent: AtomicU64::new(0),
            services: Services::default(),
            signal: watch::Sender::default(),
            chores: TaskTracker::new(),
        })
    }

    pub fn hold(&self) -> &Hold {
        &self.assignment.hold
    }

    pub fn wants_start(&self) -> bool {
        let brought = self.job.initialized() && self.tree.initialized();
        !(brought || self.running.initialized() || self.ending.initialized())
    }

    /// Ends the attempt with `outcome` if its command is not yet running, and else signals that.
    pub fn stop(&self, agent: &Agent, outcome: Outcome, signal: i32) {
        let early = [State::Admitted, State::Preparing, State::Starting];
        self.end(agent, &early, Ending::Verdict(outcome.into()));
        self.signal.send_if_modified(|wanted| wanted.replace(signal) != Some(signal));
    }

    /// Fixes the ending, if the attempt is in one of `states`. They are tried in the order that
    /// attempts pass them, so one that moves on meanwhile is still caught.
    fn end(&self, agent: &Agent, states: &[State], ending: Ending) {
        for state in states {
            match agent.journal.advance(self.hold(), *state, Move::Clean(ending.clone())) {
                Ok(Answer::Applied) => {}
                Ok(Answer::Refused | Answer::Missing) => continue,
                // A full disk must not cost the caller its answer. The table still takes one alone.
                Err(error) => tracing::error!("cannot journal an ending: {error:#}"),
            }
            self.ending.set(ending).ok();
            return;
        }
    }

    /// Makes a move that nobody else makes. If a stop came first, waits to be dropped.
    async fn advance(&self, agent: &Agent, expected: State, step: Move) -> Result<()> {
        match agent.journal.advance(self.hold(), expected, step)? {
            Answer::Applied => Ok(()),
            Answer::Refused => std::future::pending().await,
            Answer::Missing => anyhow::bail!("the journal has lost the attempt"),
        }
    }

    pub fn mark_served(&self) {
        // So that a restarted agent does not wait for this caller again.
        std::fs::write(self.served_mark(), "").ok();
        self.audience.mark_served();
    }

    pub fn results_file(&self) -> PathBuf {
        self.folder.join("results")
    }

    fn tree_file(&self) -> PathBuf {
        self.folder.join("tree")
    }

    fn served_mark(&self) -> PathBuf {
        self.folder.join("served")
    }

    fn stored_mark(&self) -> PathBuf {
        self.folder.join("stored")
    }
}
