//! Keeps a job's services from outliving it.
//!
//! Docker goes on with a creation whose caller has hung up. If clean-up ran meanwhile, the
//! container would appear after it. So creations are never abandoned, and closing waits for them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

const CREATION_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Default)]
pub struct Gate {
    closed: CancellationToken,
    turn: Arc<Mutex<()>>,
}

impl Gate {
    /// Runs one creation at a time, to its end even if this future is dropped.
    pub async fn pass<T: Send + 'static>(
        &self,
        creation: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turn.clone().lock_owned().await;
        ensure!(!self.closed.is_cancelled(), "the job has ended");
        let task = tokio::spawn(async move {
            let _turn = turn;
            tokio::time::timeout(CREATION_TIMEOUT, creation).await
        });
        task.await?.context("Docker did not answer")
    }

    /// Runs `task` until the gate closes.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task));
    }

    /// Once this returns, nothing more is created.
    pub async fn close(&self) {
        self.closed.cancel();
        drop(self.turn.lock().await);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn closing_waits_for_an_abandoned_creation_and_refuses_the_next() {
        let gate = Gate::default();
        let (finish, creation) = oneshot::channel::<()>();
        assert!(gate.pass(creation).now_or_never().is_none());

        assert!(gate.close().now_or_never().is_none());
        finish.send(()).expect("the creation still runs");
        gate.close().await;
        assert!(gate.pass(async {}).await.is_err());
    }
}
