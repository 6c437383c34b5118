//! Pauses that start short, for what is about to happen, and grow, for what is not.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_millis(20);
const LONGEST: Duration = Duration::from_secs(2);

pub struct Backoff(Instant);

impl Backoff {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }

    /// The news is never late by more than a quarter of the time that it took to come.
    pub async fn pause(&self) {
        tokio::time::sleep((self.elapsed() / 4).clamp(SHORTEST, LONGEST)).await;
    }
}
