//! Ctrl-C and its kin, for the verbs that have a job to stop before they exit.
//!
//! The first signal is only noted, and whoever runs the job acts on it. The second ends the process.
//! Where nobody [listens](listen), signals keep their default, so killing `wait` cancels nothing.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::{self, SelectAll};
use libc::{SIGHUP, SIGINT, SIGPIPE, SIGTERM};
use tokio::signal::unix::SignalKind;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::ui;

/// `timeout` and package managers deliver one signal twice: let the first one's cancel go out.
const LAST_WORDS: Duration = Duration::from_millis(200);
/// How long a reader that has stalled may delay the exit after a signal.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

static FIRST: LazyLock<watch::Sender<Option<i32>>> = LazyLock::new(|| watch::Sender::new(None));

/// From now on a signal, or an output that cannot be written, is noted instead of being fatal.
pub fn listen() -> Result<()> {
    let mut signals = SelectAll::new();
    for number in [SIGINT, SIGTERM, SIGHUP] {
        // SAFETY: no handler is involved. `nohup` ignores the hangup, and that must stay so.
        if number == SIGHUP && unsafe { libc::signal(SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN {
            continue;
        }
        let mut signal = tokio::signal::unix::signal(SignalKind::from_raw(number))?;
        signals.push(stream::poll_fn(move |cx| signal.poll_recv(cx)).map(move |()| number));
    }
    tokio::spawn(async move {
        let first = tokio::select! {
            Some(number) = signals.next() => number,
            () = ui::closed() => SIGPIPE,
        };
        FIRST.send_replace(Some(first));
        if let Some(second) = signals.next().await {
            sleep(LAST_WORDS).await;
            ui::terminal::restore();
            std::process::exit(exit_code(second).into());
        }
    });
    Ok(())
}

/// The first signal, if there has been one. A closed output counts as `SIGPIPE`.
pub fn signal() -> Option<i32> {
    *FIRST.borrow()
}

/// Waits for the first signal.
pub async fn signalled() -> i32 {
    let mut first = FIRST.subscribe();
    let noted = first.wait_for(Option::is_some).await;
    noted.ok().and_then(|noted| *noted).expect("it was noted")
}

/// Runs `work`, unless a signal comes first.
pub async fn unless_signalled<T>(work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        _ = signalled() => None,
        done = work => Some(done),
    }
}

/// Runs `work`, but not for long after a signal.
pub async fn unless_overdue<T>(work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        done = work => Some(done),
        () = async { signalled().await; sleep(LAST_OUTPUT).await } => None,
    }
}

pub fn exit_code(signal: i32) -> u8 {
    128 + signal as u8
}
