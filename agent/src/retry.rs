//! Repeats what may fail for a while, with growing pauses.

use std::time::Duration;

use anyhow::Result;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// About 25 s in all: enough for Docker to restart.
const BRIEF_TRIES: u32 = 9;

/// For what the box cannot go on without.
pub async fn forever<T, F>(what: &str, mut action: impl FnMut() -> F) -> T
where
    F: Future<Output = Result<T>>,
{
    loop {
        if let Ok(done) = briefly(what, &mut action).await {
            return done;
        }
    }
}

pub async fn briefly<T, F>(what: &str, mut action: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut pause = FIRST_PAUSE;
    for _ in 1..BRIEF_TRIES {
        match action().await {
            Err(error) => tracing::warn!("cannot {what} yet: {error:#}"),
            done => return done,
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    action().await.inspect_err(|error| tracing::error!("cannot {what}: {error:#}"))
}
