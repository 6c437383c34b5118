//! Decides whether a connection may talk about the job that it names.
//!
//! A ticket that the box has not seen makes it ask the control plane. Strangers get only a few such
//! questions between heartbeats; after that, a real caller is let in by the next heartbeat's answer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{SinkExt, StreamExt};
use testbed_protocol::api::{Assignment, Pull};
use testbed_protocol::channel::{Codec, Hello, Role, ToBox, ToCaller};
use testbed_protocol::client::CallError;
use testbed_protocol::tls::{BoxStream, TlsAcceptor};
use testbed_protocol::{Problem, check_version, limits};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::timeout;
use tokio_util::codec::Framed;

use crate::agent::Agent;
use crate::attempt::Attempt;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const WRONG_GUESSES: usize = 8;

pub struct Door {
    acceptor: TlsAcceptor,
    guesses: Semaphore,
    expected: watch::Sender<Vec<Assignment>>,
}

pub struct Guest {
    pub frames: Framed<BoxStream, Codec<ToBox>>,
    pub hello: Hello,
    pub attempt: Arc<Attempt>,
}

impl Door {
    pub fn new(acceptor: TlsAcceptor) -> Self {
        Self {
            acceptor,
            guesses: Semaphore::new(WRONG_GUESSES),
            expected: watch::Sender::default(),
        }
    }

    /// Takes the leases that a heartbeat brought.
    pub fn expect(&self, assignments: Vec<Assignment>) {
        self.guesses.add_permits(WRONG_GUESSES.saturating_sub(self.guesses.available_permits()));
        self.expected.send_replace(assignments);
    }
}

pub async fn greet(agent: &Arc<Agent>, tcp: TcpStream) -> Result<Guest> {
    tcp.set_nodelay(true)?;
    let (mut frames, hello) = timeout(HELLO_TIMEOUT, read_hello(&agent.door, tcp)).await??;
    match timeout(limits::CHANNEL_SILENCE, find_attempt(agent, &hello)).await? {
        Ok(attempt) => {
            frames.codec_mut().limit = limits::FRAME_BYTES;
            Ok(Guest { frames, hello, attempt })
        }
        Err(CallError::Refused(problem)) => {
            frames.send(ToCaller::Rejected(problem.clone())).await?;
            // Closing with its frames unread would reset the connection and lose the answer.
            let unread = async { tokio::io::copy(frames.get_mut(), &mut tokio::io::sink()).await };
            timeout(HELLO_TIMEOUT, unread).await.ok();
            Err(problem.into())
        }
        // The caller takes a closed connection as a reason to try again.
        Err(silent) => Err(silent.into()),
    }
}

async fn read_hello(
    door: &Door,
    tcp: TcpStream,
) -> Result<(Framed<BoxStream, Codec<ToBox>>, Hello)> {
    let mut frames = Framed::new(door.acceptor.accept(tcp).await?, Codec::default());
    frames.codec_mut().limit = limits::HELLO_BYTES;
    match frames.next().await.context("it closed")?? {
        ToBox::Hello(hello) => Ok((frames, hello)),
        _ => bail!("it did not say hello"),
    }
}

async fn find_attempt(agent: &Arc<Agent>, hello: &Hello) -> Result<Arc<Attempt>, CallError> {
    check_version(hello.version).map_err(CallError::Refused)?;
    let ticket = hello.ticket.digest();
    let unknown = || {
        let message = format!("the box has no job {} with this ticket", hello.hold.job);
        CallError::Refused(Problem::new(message, "see what became of it with `testbed jobs`"))
    };
    if let Some(attempt) = agent.attempts.get(&hello.hold) {
        return if attempt.assignment.ticket == ticket { Ok(attempt) } else { Err(unknown()) };
    }
    if hello.role == Role::Watcher {
        return Err(unknown());
    }
    let is_guess = agent.door.guesses.try_acquire().map(SemaphorePermit::forget).is_ok();
    if !is_guess {
        let is_this = |lease: &Assignment| lease.hold == hello.hold && lease.ticket == ticket;
        let mut expected = agent.door.expected.subscribe();
        expected.wait_for(|leases| leases.iter().any(is_this)).await.ok();
    }
    let assignment = agent.client.call(&Pull { hold: hello.hold.clone(), ticket }).await?;
    if is_guess {
        // Only a wrong one counts.
        agent.door.guesses.add_permits(1);
    }
    let admitted = agent.attempts.admit(agent, assignment);
    admitted.map_err(|error| CallError::Refused(Problem::of(&error)))?.ok_or_else(unknown)
}
