//! The first process of a sandbox. It starts steps, reaps orphans and reports statuses to the supervisor.
//!
//! No process of the job outlives it, and it ends when the supervisor says so or dies. It decides nothing:
//! deadlines and outcomes belong to the supervisor, which the job cannot reach.

mod namespaces;
mod spawn;
mod streams;

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

pub use self::namespaces::isolate;
use self::streams::JobEnds;
pub use self::streams::SupervisorEnds;
use super::process::kill_descendants;
use super::wire::Wire;

/// In the sandbox's view, where the init starts. The supervisor removes it after the one connection.
pub const SOCKET: &str = ".init";
/// Not the hard limit, which may be a billion: some programs visit every possible descriptor.
const OPEN_FILES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Run(Program),
    /// To the running step's process group.
    Signal(i32),
    KillAll,
}

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<OsString>,
    pub cwd: OsString,
    /// Added to the init's own environment, which is the image's.
    pub env: Vec<(String, OsString)>,
    pub wiring: Wiring,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Wiring {
    /// No input, and all output on stderr.
    Aside,
    Pipes,
    Terminal,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The status as a shell gives it: 128+N for signal N.
    Exited(u8),
    Unrunnable {
        status: u8,
        message: String,
    },
    AllDead,
}

/// With a `fixed_path`, first moves into namespaces of its own, where the view appears at that path.
pub fn main(fixed_path: Option<PathBuf>) -> Result<()> {
    if let Some(path) = fixed_path {
        isolate(&path)?;
    }
    // Without a PID namespace, these two keep orphans in reach and `kill 0` away from the supervisor.
    process::set_child_subreaper(Some(process::getpid()))?;
    process::setsid().ok();
    // The job has the same user, and must not trace this process or take its descriptors.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    process::umask(Mode::from_raw_mode(0o022));
    allow_open_files();

    let socket = UnixStream::connect(SOCKET).context("cannot reach the supervisor")?;
    let streams = JobEnds::open(&socket)?;
    socket.set_nonblocking(true)?;
    serve(socket, streams)
}

/// From Docker 29 a container starts with a soft limit of 1,024, which large builds and browsers pass.
fn allow_open_files() {
    let limit = process::getrlimit(Resource::Nofile);
    let allowed = limit.maximum.unwrap_or(u64::MAX).min(OPEN_FILES);
    let current = limit.current.map(|current| current.max(allowed));
    process::setrlimit(Resource::Nofile, Rlimit { current, ..limit }).ok();
}

#[tokio::main(flavor = "current_thread")]
async fn serve(socket: UnixStream, streams: JobEnds) -> Result<()> {
    let mut supervisor = Wire::new(socket.try_into()?);
    let obeyed = obey(&mut supervisor, streams).await;
    kill_descendants();
    obeyed?;
    Ok(supervisor.send(&Report::AllDead).await?)
}

async fn obey(supervisor: &mut Wire, mut streams: JobEnds) -> Result<()> {
    let mut child_ended = signal(SignalKind::child())?;
    let mut step = None;
    loop {
        tokio::select! {
            order = supervisor.receive() => match order? {
                Order::Run(program) => match spawn::spawn(&program, &mut streams) {
                    Ok(pid) => step = Some(pid),
                    Err(report) => supervisor.send(&report).await?,
                },
                Order::Signal(number) => {
                    if let Some((group, signal)) = step.zip(Signal::from_named_raw(number)) {
                        process::kill_process_group(group, signal).ok();
                    }
                }
                Order::KillAll => return Ok(()),
            },
            _ = child_ended.recv() => {
                if let Some(status) = reap(step) {
                    step = None;
                    supervisor.send(&Report::Exited(status)).await?;
                }
            }
        }
    }
}

/// Reaps every child that has ended, and returns the step's status if it was among them.
fn reap(step: Option<Pid>) -> Option<u8> {
    let mut found = None;
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        if Some(pid) == step {
            found = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        }
    }
    found.map(|status| status as u8)
}
