//! The supervisor's socket. Each request has a connection of its own, so stdin that waits never delays a stop.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use testbed_protocol::TerminalSize;
use tokio::net::UnixListener;
use tokio::sync::{Mutex, mpsc, watch};

use super::pipes::Input;
use crate::sandbox::Launch;
use crate::sandbox::folder::{Phase, Status};
use crate::sandbox::wire::Wire;

/// Answered with `Result<(), String>`, but for `Watch`.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with the status now and after each change. A slow reader skips to the latest.
    Watch,
    /// The bytes follow in a raw frame.
    Stdin {
        offset: u64,
    },
    CloseStdin,
    Command(Command),
}

#[derive(Serialize, Deserialize)]
pub enum Command {
    Start(Launch),
    Stop(i32),
    Resize(TerminalSize),
    Acknowledge(u64),
}

pub struct Control {
    pub status: watch::Sender<Status>,
    /// Open from the launch until the job or the caller closes it.
    pub input: Mutex<Option<Input>>,
    commands: mpsc::Sender<Command>,
}

impl Control {
    pub fn new(commands: mpsc::Sender<Command>) -> Self {
        Self { status: watch::Sender::default(), input: Mutex::default(), commands }
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().answer(Wire::new(stream)))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn answer(self: Arc<Self>, mut agent: Wire) -> Result<()> {
        let done = match agent.receive().await? {
            Request::Watch => return self.report(agent).await,
            Request::Stdin { offset } => {
                let bytes = agent.receive_bytes().await?;
                tokio::select! {
                    fed = self.feed(offset, &bytes) => fed,
                    // The agent has hung up, and will carry on from the offset that it is told.
                    _ = agent.receive_bytes() => return Ok(()),
                }
            }
            Request::CloseStdin => self.close_input().await,
            Request::Command(command) => {
                // Once the job has ended there is nothing left to do.
                self.commands.send(command).await.ok();
                Ok(())
            }
        };
        Ok(agent.send(&done.map_err(|error| format!("{error:#}"))).await?)
    }

    async fn report(&self, mut agent: Wire) -> Result<()> {
        let mut status = self.status.subscribe();
        loop {
            let latest = status.borrow_and_update().clone();
            agent.send(&latest).await?;
            tokio::select! {
                changed = status.changed() => changed?,
                _ = agent.receive_bytes() => return Ok(()),
            }
        }
    }

    async fn launched(&self) -> Result<()> {
        self.status
            .subscribe()
            .wait_for(|status| !matches!(status.phase, Phase::Booting | Phase::Ready))
            .await?;
        Ok(())
    }

    /// Writes the part of `bytes` that the job has not had. What it will never read counts as taken.
    async fn feed(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.launched().await?;
        let mut input = self.input.lock().await;
        let taken = self.status.borrow().stdin;
        ensure!(offset <= taken, "stdin skips from byte {taken} to {offset}");
        let mut rest = bytes.get((taken - offset) as usize..).unwrap_or_default();
        while !rest.is_empty() {
            let written = match &*input {
                Some(open) => open.write(rest).await.ok(),
                None => None,
            };
            if written.is_none() {
                *input = None;
            }
            let count = written.unwrap_or(rest.len());
            self.status.send_modify(|status| status.stdin += count as u64);
            rest = &rest[count..];
        }
        Ok(())
    }

    async fn close_input(&self) -> Result<()> {
        self.launched().await?;
        if let Some(input) = self.input.lock().await.take() {
            tokio::spawn(input.close());
        }
        Ok(())
    }
}
