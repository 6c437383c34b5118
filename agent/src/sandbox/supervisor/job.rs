//! Runs a launch's steps through the init, and moves their output to the spool meanwhile.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use secrecy::ExposeSecret;
use testbed_protocol::{Outcome, Problem, Stream};
use tokio::time::{Instant, sleep_until, timeout};

use super::outcome::{StepEnd, judge};
use super::pipes::{Input, Source};
use super::{Command, Supervisor};
use crate::sandbox::cgroup::{Cgroup, Shortages};
use crate::sandbox::init::{Order, Program, Report, SupervisorEnds, Wiring};
use crate::sandbox::spool::{Bounds, Writer};
use crate::sandbox::wire::Wire;
use crate::sandbox::{Ended, Launch, Role, Step};
use crate::secrets::Masker;

/// For killed processes to go. One that is stuck in the kernel is left to the clean-up.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const INIT_DIED: &str =
    "the job's sandbox was stopped from outside, so its command was not seen to end";

pub struct Job {
    supervisor: Supervisor,
    init: Wire,
    cgroup: Option<Cgroup>,
    stdout: Source,
    stderr: Source,
    spool: Writer,
}

impl Job {
    pub fn new(
        supervisor: Supervisor,
        init: Wire,
        ends: SupervisorEnds,
        cgroup: Option<Cgroup>,
        launch: &Launch,
    ) -> Result<Self> {
        let (stdin, stdout) = match launch.tty {
            None => (ends.stdin, ends.stdout),
            Some(_) => {
                let terminal = ends.terminal.context("the sandbox cannot make a terminal")?;
                (terminal.try_clone()?, terminal)
            }
        };
        // Nobody will ever feed a detached job, so its input ends at once.
        let input = Input::new(stdin, launch.tty.is_some())?;
        *supervisor.control.input.try_lock()? = launch.attached.then_some(input);
        let masker = Masker::new(launch.secrets.iter().map(|(_, value)| value.expose_secret()));
        let stdout = Source::new(Stream::Stdout, stdout, masker.clone())?;
        if let Some(size) = launch.tty {
            stdout.resize(size);
        }
        let stderr = Source::new(Stream::Stderr, ends.stderr, masker)?;
        let spool = Writer::new(supervisor.folder.spool(), Bounds::default(), launch.attached);
        Ok(Self { supervisor, init, cgroup, stdout, stderr, spool })
    }

    pub async fn run(mut self, launch: &Launch) -> Ended {
        let mut ended = Ended::from(Outcome::Exited { code: 0 });
        let ran = self.run_steps(launch, &mut ended).await;
        timeout(KILL_TIMEOUT, self.kill_all()).await.ok();
        // A status without all of the output is no result.
        if let Err(error) = ran.and_then(|()| {
            self.spooling(|job| {
                job.stderr.finish(&mut job.spool).and_then(|()| job.stdout.finish(&mut job.spool))
            })
        }) {
            ended.outcome = Outcome::lost(&error);
        }
        ended
    }

    async fn run_steps(&mut self, launch: &Launch, ended: &mut Ended) -> Result<()> {
        for step in &launch.steps {
            let began = Instant::now();
            let end = self.run_step(step, launch).await;
            match step.role {
                Role::Prepare => ended.prepare += began.elapsed(),
                Role::Command => ended.command += began.elapsed(),
            }
            if let Some(outcome) = judge(step, end?, self.supervisor.manifest.spec.memory) {
                ended.outcome = outcome;
                break;
            }
            // So that this step's output comes before the next one's.
            self.spooling(|job| job.stderr.drain(&mut job.spool))?;
        }
        Ok(())
    }

    async fn run_step(&mut self, step: &Step, launch: &Launch) -> Result<StepEnd> {
        let shortages = self.shortages();
        self.order(Order::Run(program(step, launch))).await?;
        let mut deadline = Instant::now() + step.timeout;
        // Why the step is being stopped. The first reason stands, and the deadline is then the grace period's.
        let mut stopping = None;
        let status = loop {
            let (reason, signal) = tokio::select! {
                length = self.stdout.read(), if !self.spool.is_full() => {
                    self.spooling(|job| job.stdout.store(length, &mut job.spool))?;
                    continue;
                }
                length = self.stderr.read(), if !self.spool.is_full() => {
                    self.spooling(|job| job.stderr.store(length, &mut job.spool))?;
                    continue;
                }
                report = self.init.receive() => break self.status_in(report)?,
                Some(command) = self.supervisor.commands.recv() => match self.obey(command)? {
                    Some(signal) => (StepEnd::Cancelled, signal),
                    None => continue,
                },
                () = sleep_until(deadline) => (StepEnd::TimedOut, if stopping.is_some() { libc::SIGKILL } else { libc::SIGTERM }),
            };
            if signal == libc::SIGKILL {
                return Ok(stopping.unwrap_or(reason));
            }
            if stopping.is_none() {
                (stopping, deadline) =
                    (Some(reason), Instant::now() + self.supervisor.manifest.grace);
            }
            self.order(Order::Signal(signal)).await?;
        };
        Ok(match status {
            _ if let Some(reason) = stopping => reason,
            Some(0) => StepEnd::Exited(0),
            _ if let Some(whose) = self.shortages().since(shortages) => StepEnd::OutOfMemory(whose),
            Some(code) => StepEnd::Exited(code),
            None => bail!(INIT_DIED),
        })
    }

    /// The step's status, or `None` if the init has died.
    fn status_in(&mut self, report: io::Result<Report>) -> Result<Option<u8>> {
        Ok(match report {
            Ok(Report::Exited(status)) => Some(status),
            Ok(Report::Unrunnable { status, message }) => {
                self.spooling(|job| {
                    job.spool.append(Stream::Stderr, format!("testbed: {message}\n").as_bytes())
                })?;
                Some(status)
            }
            Ok(Report::AllDead) | Err(_) => None,
        })
    }

    /// Returns the signal, if the command is to stop.
    fn obey(&mut self, command: Command) -> Result<Option<i32>> {
        match command {
            Command::Stop(signal) => return Ok(Some(signal)),
            Command::Resize(size) => self.stdout.resize(size),
            Command::Acknowledge(cursor) => self.spooling(|job| job.spool.acknowledge(cursor))?,
            // Repeated by an agent that crashed.
            Command::Start(_) => {}
        }
        Ok(None)
    }

    async fn order(&mut self, order: Order) -> Result<()> {
        timeout(KILL_TIMEOUT, self.init.send(&order))
            .await
            .context("the sandbox's init does not answer")?
            .context(INIT_DIED)
    }

    async fn kill_all(&mut self) -> Result<()> {
        self.order(Order::KillAll).await?;
        while !matches!(self.init.receive().await?, Report::AllDead) {}
        Ok(())
    }

    /// Changes the spool and announces its new end.
    fn spooling(&mut self, change: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<()> {
        let changed = change(self);
        let written = self.spool.written();
        self.supervisor
            .control
            .status
            .send_if_modified(|status| std::mem::replace(&mut status.written, written) != written);
        changed.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Problem::new(
                "the box's disk is full, so the job's output could not be kept",
                "see whether the job writes more than it should, then run it again",
            )
            .into(),
            _ => anyhow::Error::new(error).context("cannot keep the job's output"),
        })
    }

    fn shortages(&self) -> Shortages {
        self.cgroup.as_ref().map(Cgroup::shortages).unwrap_or_default()
    }
}

fn program(step: &Step, launch: &Launch) -> Program {
    let secrets = launch
        .secrets
        .iter()
        .map(|(name, value)| (name.clone(), OsString::from(value.expose_secret())));
    Program {
        argv: step.argv.clone(),
        cwd: step.cwd.clone(),
        env: launch.env.iter().cloned().chain(secrets).collect(),
        wiring: match (step.role, launch.tty) {
            (Role::Prepare, _) => Wiring::Aside,
            (Role::Command, None) => Wiring::Pipes,
            (Role::Command, Some(_)) => Wiring::Terminal,
        },
    }
}
