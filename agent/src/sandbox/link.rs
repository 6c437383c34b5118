//! The agent's side of a supervisor's socket. A supervisor that is gone is never an error here: its status
//! is then what it recorded, or `lost`.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use rustix::process::{Pid, Signal, kill_process};
use testbed_protocol::{Outcome, Problem, SandboxId};
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::timeout;

use super::folder::{Folder, Phase, Status, is_absent};
use super::supervisor::{Command, Request};
use super::wire::Wire;
use super::{Ended, process, spool};

/// For a supervisor to do what needs no more than the CPU.
const PATIENCE: Duration = Duration::from_secs(45);

#[derive(Clone)]
pub struct Link {
    folder: Folder,
    status: watch::Receiver<Status>,
}

impl Link {
    /// Starts the supervisor of a new sandbox. The id is there only for `ps` to show.
    pub async fn spawn(folder: &Folder, id: &SandboxId) -> Result<Self> {
        let mut command = tokio::process::Command::from(process::helper(process::SUPERVISOR));
        let mut child =
            command.arg(id.as_str()).current_dir(&folder.0).stderr(Stdio::piped()).spawn()?;
        let (mut stderr, mut complaint) =
            (child.stderr.take().context("no stderr")?, String::new());
        tokio::spawn(async move { child.wait().await });
        timeout(PATIENCE, stderr.read_to_string(&mut complaint)).await??;
        ensure!(complaint.is_empty(), "{}", complaint.trim());
        Self::open(folder).await
    }

    pub async fn open(folder: &Folder) -> Result<Self> {
        let link = |status| Self { folder: folder.clone(), status };
        let stream = match folder.connect().await {
            Err(error) if is_absent(&error) => {
                return Ok(link(watch::channel(last_word(folder)).1));
            }
            connected => connected?,
        };
        let mut supervisor = Wire::new(stream);
        let first = async {
            supervisor.send(&Request::Watch).await?;
            supervisor.receive().await
        };
        let first =
            timeout(PATIENCE, first).await.context("the job's supervisor does not answer")?;
        let (sender, status) =
            watch::channel(first.unwrap_or_else(|_: io::Error| last_word(folder)));
        tokio::spawn(follow(supervisor, sender, folder.clone()));
        Ok(link(status))
    }

    pub fn status(&self) -> &watch::Receiver<Status> {
        &self.status
    }

    /// Waits until the phase is one that `reached` accepts, or the last.
    pub async fn until(&self, reached: impl Fn(&Phase) -> bool) -> Phase {
        let mut status = self.status.clone();
        status
            .wait_for(|status| reached(&status.phase) || status.phase.ended().is_some())
            .await
            .ok();
        status.borrow().phase.clone()
    }

    pub async fn ended(&self) -> Ended {
        self.until(|_| false).await.ended().cloned().unwrap_or_else(supervisor_died)
    }

    pub async fn command(&self, command: Command) -> Result<()> {
        timeout(PATIENCE, self.ask(&Request::Command(command), None))
            .await
            .context("the job's supervisor does not answer")?
    }

    /// Does nothing if the job has ended.
    pub async fn ask(&self, request: &Request, bytes: Option<Bytes>) -> Result<()> {
        let exchange = async {
            let mut supervisor = Wire::new(self.folder.connect().await?);
            supervisor.send(request).await?;
            if let Some(bytes) = bytes {
                supervisor.send_bytes(bytes).await?;
            }
            supervisor.receive::<Result<(), String>>().await
        };
        match exchange.await {
            Ok(answer) => answer.map_err(|refusal| anyhow!(refusal)),
            Err(error) => timeout(PATIENCE, self.ended())
                .await
                .map(drop)
                .or(Err(error))
                .context("cannot reach the job's supervisor"),
        }
    }
}

/// Keeps `status` current until the job has ended or nobody looks.
async fn follow(mut supervisor: Wire, status: watch::Sender<Status>, folder: Folder) {
    while status.borrow().phase.ended().is_none() {
        tokio::select! {
            received = supervisor.receive() => status.send_replace(received.unwrap_or_else(|_| last_word(&folder))),
            () = status.closed() => return,
        };
    }
}

/// The status of a sandbox whose supervisor is gone.
fn last_word(folder: &Folder) -> Status {
    let recorded = folder.status();
    // With no record to say otherwise, the command may have started.
    let started = recorded.as_ref().is_none_or(|status| status.phase.started());
    recorded.filter(|status| status.phase.ended().is_some()).unwrap_or_else(|| Status {
        phase: Phase::Ended { started, ended: supervisor_died() },
        written: spool::end_of(&folder.spool()),
        stdin: 0,
    })
}

fn supervisor_died() -> Ended {
    let problem = Problem::new(
        "the job's supervisor died, so its command was not seen to end",
        "run it again",
    );
    Outcome::Lost { problem }.into()
}

/// Kills the job in `folder`, if there is one. The supervisor records that, unless it has to be killed too.
pub async fn kill(folder: &Folder) -> Result<()> {
    // While this stays open, the process id behind it is the supervisor's.
    let witness = match folder.connect().await {
        Err(error) if is_absent(&error) => return Ok(()),
        connected => connected?,
    };
    let ask = async {
        let link = Link::open(folder).await?;
        link.command(Command::Stop(libc::SIGKILL)).await?;
        anyhow::Ok(link.ended().await)
    };
    if timeout(PATIENCE, ask).await.is_ok_and(|asked| asked.is_ok()) {
        return Ok(());
    }
    if witness.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        let pid = witness
            .peer_cred()?
            .pid()
            .and_then(Pid::from_raw)
            .context("the supervisor has no process id")?;
        // It fails only if the supervisor has just left.
        kill_process(pid, Signal::KILL).ok();
    }
    Ok(())
}
