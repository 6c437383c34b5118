//! The process that watches one sandbox from outside it. It masks and spools the output, enforces the deadlines
//! and records the outcome, whether or not an agent is alive.
//!
//! A sandbox has one supervisor in its life, which takes one launch: so a command never starts twice. If the
//! supervisor dies, the init kills the job and no outcome is recorded.

mod control;
mod job;
mod outcome;
mod pipes;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{DumpableBehavior, getpid};
use testbed_protocol::Outcome;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use self::control::Control;
pub use self::control::{Command, Request};
use self::job::Job;
use super::cgroup::Cgroup;
use super::folder::{Folder, Manifest, Phase, Runtime, Status};
use super::init::{self, SupervisorEnds};
use super::wire::Wire;
use super::{Ended, process};

/// For the init to connect, which includes the start of its container.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const FAREWELL: Duration = Duration::from_secs(1);
const FOLDER_CHECK: Duration = Duration::from_secs(2);

/// Runs in the sandbox's folder, and closes its stderr once it listens.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> Result<()> {
    rustix::process::setsid()?;
    // A core file would hold the job's secrets.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Should a host job kill its init, its processes come here.
    rustix::process::set_child_subreaper(Some(getpid()))?;

    let folder = Folder(".".into());
    let manifest = folder.manifest().context("the sandbox has no manifest")?;
    folder.write_status(&Status::default())?;
    let (sender, commands) = mpsc::channel(1);
    let control = Arc::new(Control::new(sender));
    let agents = UnixListener::bind(folder.control())?;
    let init_socket = folder.view().join(init::SOCKET);
    let inits = UnixListener::bind(&init_socket)?;
    // The sandbox's folder is private, but the init may be another user.
    fs::set_permissions(&init_socket, Permissions::from_mode(0o666))?;
    rustix::stdio::dup2_stderr(fs::File::options().write(true).open("/dev/null")?)?;
    let listening = tokio::spawn(control.clone().serve(agents));

    let supervisor =
        Supervisor { folder: folder.clone(), manifest, control: control.clone(), commands };
    let ended = tokio::select! {
        ended = supervisor.run(inits) => ended.unwrap_or_else(|error| Outcome::lost(&error).into()),
        () = removal(&folder) => Outcome::Cancelled.into(),
    };
    if matches!(ended.outcome, Outcome::Lost { .. }) {
        process::kill_descendants();
    }
    let started = control.status.borrow().phase.started();
    let recorded = enter(&folder, &control.status, Phase::Ended { started, ended });
    // Latecomers read the record. Those who watch hear the outcome before the wait for the init to be gone.
    listening.abort();
    timeout(FAREWELL, control.status.closed()).await.ok();
    process::kill_descendants();
    recorded
}

/// Ends when someone has deleted the sandbox's folder: then no agent can ever come for it.
async fn removal(folder: &Folder) {
    while folder.control().try_exists().unwrap_or(true) {
        sleep(FOLDER_CHECK).await;
    }
}

/// Announces a phase and records it, for an agent that asks after this process has gone.
fn enter(folder: &Folder, status: &watch::Sender<Status>, phase: Phase) -> Result<()> {
    status.send_modify(|status| status.phase = phase);
    folder.write_status(&status.borrow()).context("cannot record the job's status")
}

struct Supervisor {
    folder: Folder,
    manifest: Manifest,
    control: Arc<Control>,
    commands: mpsc::Receiver<Command>,
}

impl Supervisor {
    async fn run(mut self, inits: UnixListener) -> Result<Ended> {
        let (init, ends) = tokio::select! {
            booted = timeout(BOOT_TIMEOUT, boot(&self.folder, &self.manifest, inits)) => booted.context("the sandbox did not start")??,
            _ = self.commands.recv() => return Ok(Outcome::Cancelled.into()),
        };
        let cgroup = match &self.manifest.runtime {
            Runtime::Host { .. } => None,
            Runtime::Docker(container) => match &container.cgroup_parent {
                Some(parent) => Some(Cgroup::at(parent)),
                None => init.peer_cred()?.pid().and_then(Cgroup::of),
            },
        };
        enter(&self.folder, &self.control.status, Phase::Ready)?;

        let mut init = Wire::new(init);
        let launch = loop {
            tokio::select! {
                command = self.commands.recv() => match command {
                    Some(Command::Start(launch)) => break launch,
                    Some(Command::Stop(_)) | None => return Ok(Outcome::Cancelled.into()),
                    Some(Command::Acknowledge(_) | Command::Resize(_)) => {}
                },
                _ = init.receive_bytes() => bail!("the sandbox stopped before its job arrived"),
            }
        };
        enter(&self.folder, &self.control.status, Phase::Running)?;
        Ok(Job::new(self, init, ends, cgroup, &launch)?.run(&launch).await)
    }
}

/// Takes the one connection that the init's socket will ever get. Docker starts a container's init.
async fn boot(
    folder: &Folder,
    manifest: &Manifest,
    inits: UnixListener,
) -> Result<(UnixStream, SupervisorEnds)> {
    let failure = async {
        let Runtime::Host { fixed_path } = &manifest.runtime else {
            return std::future::pending().await;
        };
        let mut init = process::helper(process::INIT);
        init.args(fixed_path).current_dir(folder.view()).stderr(Stdio::piped());
        process::run(&mut init.into()).await.err().unwrap_or_else(|| anyhow!("it exited"))
    };
    let (init, _) = tokio::select! {
        accepted = inits.accept() => accepted?,
        error = failure => return Err(error.context("the sandbox's init did not start")),
    };
    fs::remove_file(folder.view().join(init::SOCKET))?;
    let ends = SupervisorEnds::receive(&init).await.context("the sandbox's init sent no pipes")?;
    Ok((init, ends))
}
