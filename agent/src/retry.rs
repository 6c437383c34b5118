//! Repeats what may fail for a while, with growing pauses.

use std::time::Duration;

use anyhow::Result;
use testbed_protocol::backoff::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// About 25 s in all: enough for Docker to restart.
const BRIEF_TRIES: u32 = 9;

/// For what the box cannot go on without.
pub async fn forever<T, F>(what: &str, mut action: impl FnMut() -> F) -> T
where
    F: Future<Output = Result<T>>,
{
    let mut backoff = Backoff::doubling(FIRST_PAUSE);
    loop {
        match action().await {
            Ok(done) => return done,
            Err(error) => tracing::warn!("cannot {what} yet: {error:#}"),
        }
        backoff.pause().await;
    }
}

pub async fn briefly<T, F>(what: &str, action: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let again = |error: &anyhow::Error| {
        tracing::warn!("cannot {what} yet: {error:#}");
        true
    };
    let done = Backoff::doubling(FIRST_PAUSE).retry(BRIEF_TRIES, action, again).await;
    done.inspect_err(|error| tracing::error!("cannot {what}: {error:#}"))
}
