//! The owner's side of one connection: bring the job, feed it, and take what comes back.
//!
//! All that must outlive the connection is in [`Attempt`], so the next one resumes exactly.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::{Fuse, LocalBoxFuture};
use libc::{SIGINT, SIGTERM};
use testbed_protocol::api::Lease;
use testbed_protocol::channel::{Role, ToBox, ToCaller};
use testbed_protocol::tls::ConnectError;
use testbed_protocol::{Outcome, Problem, Stream, Verdict, limits};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use super::input::Input;
use super::link::Link;
use super::output::Sink;
use super::plan::Part;
use super::{Run, tree};
use crate::interrupt;
use crate::ui::{self, terminal};

const ACKNOWLEDGE_EVERY: u64 = limits::MIB;
/// If the box has not ended a cancelled job by now, the connection may be dead: tell the API too.
const SLOW_CANCEL: Duration = Duration::from_secs(1);

/// What the caller knows about the job under one lease.
pub struct Attempt {
    pub lease: Lease,
    pub stage: Stage,
    pub sink: Sink,
    /// The packed results, once they are whole.
    pub results: Option<File>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Unmet,
    Welcomed,
    Started,
}

/// How a connection ended.
pub enum Parting {
    Ended(Verdict),
    /// A detached job has started, and needs its caller no more.
    Left,
    /// The caller stopped before the box had answered.
    Interrupted,
    /// The box no longer holds the lease.
    Released(String),
    /// Trying this lease again will not help.
    Rejected(Problem),
    /// The box could not be reached.
    Unreachable(Problem),
    /// The box took the connection, which broke before it had answered.
    Unanswered(Problem),
    /// The box had answered, and then the connection broke.
    Broken(Problem),
}

struct Session<'a> {
    run: &'a Run,
    part: &'a Part,
    attempt: &'a mut Attempt,
    input: &'a mut Input,
    link: Link,
    welcomed: bool,
    sync: Fuse<LocalBoxFuture<'static, Result<()>>>,
    acknowledged: u64,
    results: Option<File>,
    /// Stdin flows: the job has started.
    feeding: bool,
    resizes: Option<Signal>,
    raw: Option<terminal::Raw>,
}

/// Talks to the attempt's box until the connection ends. An error is a failure on our own side.
pub async fn attend(
    run: &Run,
    part: &Part,
    attempt: &mut Attempt,
    input: &mut Input,
) -> Result<Parting> {
    let ticket = attempt.lease.ticket.as_ref();
    let ticket = ticket.context("the lease came without a ticket: the job is another caller's")?;
    let opening = Link::open(&attempt.lease, ticket, Role::Owner, attempt.sink.cursor);
    let link = match interrupt::unless_signalled(opening).await {
        None => return Ok(Parting::Interrupted),
        Some(Err(error)) => return Ok(unconnected(error)),
        Some(Ok(link)) => link,
    };
    let mut session = Session {
        acknowledged: attempt.sink.cursor,
        run,
        part,
        attempt,
        input,
        link,
        welcomed: false,
        sync: Fuse::terminated(),
        results: None,
        feeding: false,
        resizes: None,
        raw: None,
    };
    let parting = session.converse().await;
    match &parting {
        Ok(Parting::Ended(_)) => session.link.close_with(ToBox::Bye).await,
        Ok(Parting::Interrupted) => session.link.close_with(cancel(SIGTERM)).await,
        // The API hears first, so that it keeps the cause. The box then frees the slot at once.
        Err(error) => {
            run.withdraw(&part.job, Some(Problem::of(error))).await;
            session.link.close_with(cancel(SIGTERM)).await;
        }
        Ok(_) => {}
    }
    parting
}

fn unconnected(error: ConnectError) -> Parting {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match &error {
        ConnectError::WrongCertificate(_) => Parting::Rejected(error.into()),
        ConnectError::Unreachable(_, cause) => match cause.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Parting::Unanswered(error.into()),
            _ => Parting::Unreachable(error.into()),
        },
    }
}

/// Ctrl-C stays Ctrl-C. Many programs ignore a hangup or a broken pipe, so all else is `SIGTERM`.
fn cancel(signal: i32) -> ToBox {
    let signal = if signal == SIGINT { SIGINT } else { SIGTERM };
    ToBox::Cancel { signal }
}

impl Session<'_> {
    async fn converse(&mut self) -> Result<Parting> {
        // A new box is sure to want the job, and not waiting to be asked saves a round trip.
        if self.attempt.stage == Stage::Unmet {
            self.bring();
        }
        let (run, part) = (self.run, self.part);
        let mut cancelled = false;
        let mut tell_the_api = std::pin::pin!(
            async {
                sleep(SLOW_CANCEL).await;
                if interrupt::signal() != Some(libc::SIGPIPE) {
                    ui::note(format!("stopping {part}; press Ctrl-C again to leave at once"));
                }
                run.withdraw(&part.job, None).await;
            }
            .fuse()
        );
        loop {
            tokio::select! {
                biased;
                signal = interrupt::signalled(), if !cancelled => {
                    if !self.welcomed {
                        return Ok(Parting::Interrupted);
                    }
                    self.link.send(cancel(signal));
                    (cancelled, self.raw, self.sync) = (true, None, Fuse::terminated());
                }
                () = &mut tell_the_api, if cancelled => {}
                synced = &mut self.sync => synced?,
                Some(()) = async { self.resizes.as_mut()?.recv().await } => {
                    self.link.send(ToBox::Resize(terminal::size()));
                }
                frame = self.input.next(), if self.feeding => self.link.send(frame),
                frame = async { Sink::ready().await; self.link.next().await } => match frame {
                    Ok(frame) => {
                        if let Some(parting) = self.handle(frame).await? {
                            return Ok(parting);
                        }
                    }
                    Err(error) => return Ok(self.broken(&error)),
                },
            }
        }
    }

    async fn handle(&mut self, frame: ToCaller) -> Result<Option<Parting>> {
        match frame {
            ToCaller::Welcome { wants_start, stdin, .. } => self.welcome(wants_start, stdin)?,
            ToCaller::Rejected(problem) => return Ok(Some(Parting::Rejected(problem))),
            ToCaller::Released { reason } => return Ok(Some(Parting::Released(reason))),
            ToCaller::Sync(data) => self.link.feed_pipe(data).await,
            ToCaller::Notice(words) => match self.part.shard {
                Some(shard) => ui::note(format!("shard {shard}: {words}")),
                None => ui::note(words),
            },
            ToCaller::SetupOutput(data) => self.attempt.sink.write(Stream::Stderr, data),
            ToCaller::Started if self.run.plan.detached => return Ok(Some(Parting::Left)),
            ToCaller::Started => self.feed()?,
            ToCaller::StdinRead(total) => self.input.taken(total),
            ToCaller::Output(piece) => {
                self.attempt.stage = Stage::Started;
                self.attempt.sink.push(piece);
                if self.attempt.sink.cursor - self.acknowledged >= ACKNOWLEDGE_EVERY {
                    self.acknowledged = self.attempt.sink.cursor;
                    self.link.send(ToBox::Acknowledge(self.acknowledged));
                }
            }
            ToCaller::Results(data) => {
                let file = match &mut self.results {
                    Some(file) => file,
                    none => none.insert(tempfile::tempfile_in(&self.run.home)?),
                };
                super::results::check_size(file.metadata()?.len())?;
                file.write_all(&data).context("cannot keep the job's results")?;
            }
            ToCaller::Ended(verdict) => {
                self.check_tree(&verdict)?;
                self.attempt.results = self.results.take();
                return Ok(Some(Parting::Ended(verdict)));
            }
            ToCaller::Synced | ToCaller::Ping => {}
        }
        Ok(None)
    }

    fn welcome(&mut self, wants_start: bool, stdin: u64) -> Result<()> {
        self.welcomed = true;
        self.attempt.stage = self.attempt.stage.max(Stage::Welcomed);
        self.input.taken(stdin);
        match (wants_start, self.attempt.stage) {
            (true, Stage::Started) => anyhow::bail!("the box forgot the job after starting it"),
            (true, _) => self.bring(),
            (false, _) => self.sync = Fuse::terminated(),
        }
        Ok(())
    }

    /// Sends the job and starts the sync, unless this connection has done so.
    fn bring(&mut self) {
        if let Some(pipe) = self.link.take_pipe() {
            self.link.send(self.run.plan.start(self.part));
            self.sync = tree::sync(self.run.scan.clone(), pipe).boxed_local().fuse();
        }
    }

    fn feed(&mut self) -> Result<()> {
        self.attempt.stage = Stage::Started;
        if std::mem::replace(&mut self.feeding, true) {
            return Ok(());
        }
        if self.run.plan.spec.terminal.is_some() {
            self.resizes = Some(signal(SignalKind::window_change())?);
            self.raw = terminal::Raw::enter();
            self.link.send(ToBox::Resize(terminal::size()));
        }
        self.input.resume().for_each(|frame| self.link.send(frame));
        Ok(())
    }

    /// A command's status counts only for the tree that was scanned here.
    fn check_tree(&self, verdict: &Verdict) -> Result<()> {
        if let Outcome::Exited { .. } = verdict.outcome {
            let ours = tree::scanned(&self.run.scan).map(|ours| ours.snapshot.id().to_string());
            anyhow::ensure!(verdict.tree == ours, "the box ran another tree than the worktree's");
        }
        Ok(())
    }

    fn broken(&self, error: &io::Error) -> Parting {
        let problem = Problem::new(
            format!("lost the connection to {}: {error}", self.attempt.lease.box_id),
            "`testbed status` shows the box, and `testbed doctor` tests the path to it",
        );
        match error.kind() {
            io::ErrorKind::InvalidData if !self.welcomed => Parting::Rejected(problem),
            _ if !self.welcomed => Parting::Unanswered(problem),
            _ => Parting::Broken(problem),
        }
    }
}
