//! Pauses that start short, for what is about to happen, and grow, for what is not.

use std::time::Duration;

use tokio::time::{Instant, sleep};

pub struct Backoff {
    began: Instant,
    next: Duration,
    growth: f64,
    longest: Duration,
}

impl Backoff {
    /// For what has failed: each pause is twice the last, up to 10 s.
    pub fn doubling(first: Duration) -> Self {
        Self { began: Instant::now(), next: first, growth: 2.0, longest: Duration::from_secs(10) }
    }

    /// For news that somebody waits for: it is late by about a quarter of the time that it took to
    /// come, and by about 2 s at most.
    pub fn polling() -> Self {
        let first = Duration::from_millis(20);
        Self { began: Instant::now(), next: first, growth: 1.25, longest: Duration::from_secs(2) }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Off by up to a quarter at random, so that those who failed together fall out of step.
    pub async fn pause(&mut self) {
        let pause = self.next.mul_f64(0.75 + fastrand::f64() / 2.0);
        self.next = self.next.mul_f64(self.growth).min(self.longest);
        sleep(pause).await;
    }

    /// Runs `action` up to `tries` times, for as long as it fails with an error that `may_pass`.
    /// The last try's error is returned without that question.
    pub async fn retry<T, E, F>(
        mut self,
        tries: u32,
        mut action: impl FnMut() -> F,
        mut may_pass: impl FnMut(&E) -> bool,
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        for _ in 1..tries {
            match action().await {
                Err(error) if may_pass(&error) => {}
                done => return done,
            }
            self.pause().await;
        }
        action().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_to_their_longest() {
        let mut backoff = Backoff::doubling(Duration::from_secs(1));
        for seconds in [1.0, 2.0, 4.0, 8.0, 10.0, 10.0] {
            let before = backoff.elapsed();
            backoff.pause().await;
            let share = (backoff.elapsed() - before).as_secs_f64() / seconds;
            assert!((0.75..1.26).contains(&share), "{share} of {seconds} s");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_ends_at_a_success_a_final_error_or_the_last_try() {
        for (answers, result, left) in [
            ([Err("busy"), Ok(()), Ok(()), Ok(())], Ok(()), 2),
            ([Err("no"), Ok(()), Ok(()), Ok(())], Err("no"), 3),
            ([Err("busy"), Err("busy"), Err("busy"), Ok(())], Err("busy"), 1),
        ] {
            let mut answers = answers.into_iter();
            let action = || std::future::ready(answers.next().unwrap());
            let retried = Backoff::polling().retry(3, action, |error| *error == "busy").await;
            assert_eq!((retried, answers.len()), (result, left));
        }
    }
}
