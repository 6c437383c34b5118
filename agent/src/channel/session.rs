//! One caller's connection to one attempt.
//!
//! Hearing, telling and feeding stdin run side by side, so that none holds up another: a caller
//! who does not read can still cancel. A session only passes things on; ending it changes nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::{Sink, SinkExt, Stream, StreamExt};
use testbed_protocol::channel::{Hello, Role, ToBox, ToCaller};
use testbed_protocol::{Outcome, Problem, TerminalSize, limits, pipe};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, broadcast, mpsc, watch};
use tokio::time::{interval, timeout};
use tokio_util::io::ReaderStream;

use super::door::Guest;
use crate::agent::Agent;
use crate::attempt::{Attempt, Job};

struct Session {
    agent: Arc<Agent>,
    attempt: Arc<Attempt>,
    hello: Hello,
    out: mpsc::Sender<ToCaller>,
    size: watch::Sender<Option<TerminalSize>>,
}

/// What the owner sends that has to wait for the command.
enum Input {
    /// With its share of the window, which is free again once the job has read it.
    Stdin(Bytes, OwnedSemaphorePermit),
    Close,
}

pub async fn serve(agent: Arc<Agent>, Guest { frames, hello, attempt }: Guest) {
    let seat = attempt.audience.join(hello.role);
    let (sink, stream) = frames.split();
    let (out, outgoing) = mpsc::channel(2);
    let session =
        Session { agent, attempt: attempt.clone(), hello, out, size: watch::Sender::default() };
    let ended = tokio::select! {
        ended = session.converse(stream) => ended,
        ended = send_all(outgoing, sink) => ended,
        () = seat.replaced() => Ok(()),
    };
    if let Err(error) = ended {
        tracing::debug!(job = %session.hello.hold.job, "a connection ended: {error:#}");
    }
}

async fn send_all(
    mut frames: mpsc::Receiver<ToCaller>,
    mut sink: impl Sink<ToCaller, Error = std::io::Error> + Unpin,
) -> Result<()> {
    // `Welcome` must be first, so the first ping comes a period later.
    let mut pings = interval(limits::CHANNEL_PING);
    pings.reset();
    pings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let frame = tokio::select! {
            biased;
            frame = frames.recv() => frame.context("the session is over")?,
            _ = pings.tick() => ToCaller::Ping,
        };
        if sink.send(frame).await.is_err() {
            // The caller's last frames, such as `Bye` or `Cancel`, may still wait to be read.
            return std::future::pending().await;
        }
    }
}

impl Session {
    async fn converse(
        &self,
        frames: impl Stream<Item = std::io::Result<ToBox>> + Unpin,
    ) -> Result<()> {
        let attempt = &self.attempt;
        let news = attempt.news.subscribe();
        let running = attempt.running.get();
        let wants_start = self.hello.role == Role::Owner && attempt.wants_start();
        let stdin = running.map_or(0, |sandbox| sandbox.stdin_offset());
        let output = running.map_or(0, |sandbox| sandbox.output_end());
        self.out.send(ToCaller::Welcome { wants_start, stdin, output }).await?;

        let (pipe, pipe::Frames { to_pipe, from_pipe }) = pipe::pipe();
        if wants_start {
            self.receive_tree(pipe);
        } else {
            drop(pipe);
        }
        let (input, inputs) = mpsc::unbounded_channel();
        tokio::select! {
            heard = self.hear(frames, to_pipe, input) => heard,
            Err(error) = self.tell(from_pipe, news) => Err(error),
            Err(error) = self.feed(inputs, stdin) => Err(error),
            Err(error) = self.resize() => Err(error),
        }
    }

    fn receive_tree(&self, mut pipe: pipe::Pipe) {
        let (agent, attempt) = (self.agent.clone(), self.attempt.clone());
        tokio::task::spawn_blocking(move || {
            match agent.store.receive(&attempt.assignment.project, &mut pipe) {
                Ok(tree) => drop(attempt.tree.set(Ok(Arc::new(tree)))),
                // The caller comes back and syncs again, or the attempt is found abandoned.
                Err(_) if pipe.is_broken() => {}
                Err(error) => drop(attempt.tree.set(Err(Problem::of(&error)))),
            }
        });
    }

    async fn hear(
        &self,
        mut frames: impl Stream<Item = std::io::Result<ToBox>> + Unpin,
        to_pipe: mpsc::Sender<Bytes>,
        input: mpsc::UnboundedSender<Input>,
    ) -> Result<()> {
        let attempt = &self.attempt;
        let window = Arc::new(Semaphore::new(2 * limits::STDIN_WINDOW as usize));
        let mut stdin_open = true;
        while let Some(frame) = timeout(limits::CHANNEL_SILENCE, frames.next()).await? {
            match (frame?, self.hello.role) {
                (ToBox::Ping, _) => {}
                (ToBox::Cancel { signal }, _) => {
                    attempt.stop(&self.agent, Outcome::Cancelled, signal)
                }
                (ToBox::Bye, Role::Watcher) => break,
                (ToBox::Hello(_), _) | (_, Role::Watcher) => bail!("it sent a frame out of place"),
                (ToBox::Bye, Role::Owner) => {
                    ensure!(attempt.last_word.initialized(), "it left before the end");
                    attempt.mark_served();
                    break;
                }
                (ToBox::Start { spec, env }, _) => drop(attempt.job.set(Job { spec: *spec, env })),
                (ToBox::Sync(bytes), _) => {
                    attempt.bytes_sent.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                    // The pipe is closed if the box has a tree already, and wants no other.
                    to_pipe.send(bytes).await.ok();
                }
                (ToBox::Stdin(bytes), _) => {
                    let share = window.clone().try_acquire_many_owned(bytes.len().max(1) as u32);
                    input
                        .send(Input::Stdin(bytes, share.context("it overran stdin's window")?))
                        .ok();
                }
                (ToBox::CloseStdin, _) => {
                    if std::mem::take(&mut stdin_open) {
                        input.send(Input::Close).ok();
                    }
                }
                (ToBox::Resize(size), _) => drop(self.size.send_replace(Some(size))),
                (ToBox::Acknowledge(cursor), _) => {
                    if let Some(sandbox) = attempt.running.get() {
                        sandbox.acknowledge(cursor).await.ok();
                    }
                }
            }
        }
        Ok(())
    }

    async fn feed(
        &self,
        mut inputs: mpsc::UnboundedReceiver<Input>,
        mut offset: u64,
    ) -> Result<()> {
        let sandbox = self.attempt.running.wait().await;
        // A write fails only when the command is over, and then `tell` has the news.
        while let Some(Input::Stdin(bytes, _share)) = inputs.recv().await {
            if sandbox.stdin(offset, &bytes).await.is_err() {
                return Ok(());
            }
            offset += bytes.len() as u64;
            self.out.send(ToCaller::StdinRead(offset)).await?;
        }
        sandbox.close_stdin().await.ok();
        Ok(())
    }

    async fn resize(&self) -> Result<()> {
        let (mut sizes, sandbox) = (self.size.subscribe(), self.attempt.running.wait().await);
        loop {
            let size = *sizes.borrow_and_update();
            if let Some(size) = size {
                sandbox.resize(size).await.ok();
            }
            sizes.changed().await?;
        }
    }

    /// Tells the attempt's story in order: preparation, output, results, the last word.
    async fn tell(
        &self,
        mut from_pipe: mpsc::Receiver<Bytes>,
        mut news: broadcast::Receiver<ToCaller>,
    ) -> Result<()> {
        let attempt = &self.attempt;
        let mut synced = self.hello.role == Role::Watcher;
        loop {
            let frame = tokio::select! {
                biased;
                Some(bytes) = from_pipe.recv() => ToCaller::Sync(bytes),
                Ok(_) = attempt.tree.wait(), if !synced => {
                    synced = true;
                    ToCaller::Synced
                }
                frame = next_news(&mut news) => frame,
                _ = attempt.running.wait() => break,
                _ = attempt.last_word.wait() => break,
            };
            self.out.send(frame).await?;
        }
        if let Some(sandbox) = attempt.running.get() {
            self.out.send(ToCaller::Started).await?;
            let mut output = sandbox.output(self.hello.cursor);
            while let Some(piece) = output.next().await? {
                self.out.send(ToCaller::Output(piece)).await?;
            }
        }
        let last_word = attempt.last_word.wait().await;
        if self.hello.role == Role::Owner
            && matches!(last_word, ToCaller::Ended(verdict) if verdict.results)
        {
            let packed = tokio::fs::File::open(attempt.results_file()).await?;
            let mut packed = ReaderStream::with_capacity(packed, limits::CHUNK_BYTES);
            while let Some(bytes) = packed.next().await {
                self.out.send(ToCaller::Results(bytes?)).await?;
            }
        }
        Ok(self.out.send(last_word.clone()).await?)
    }
}

async fn next_news(news: &mut broadcast::Receiver<ToCaller>) -> ToCaller {
    let missed = |_| ToCaller::Notice("some of set-up's output is left out".into());
    news.recv().await.unwrap_or_else(missed)
}
