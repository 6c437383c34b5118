//! Waking the scaler for a job that should not wait for the tick. Wakes are spaced out, since a burst
//! of them would take the few concurrent Lambdas of a new account from the API.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Control;
use crate::fleet::Fleet;
use crate::model::{Waiter, age};
use crate::table::{Record, Write};

/// In multiples of the fastest poll.
const SPACING: u32 = 8;

#[derive(Serialize, Deserialize)]
struct LastWake {
    at: Timestamp,
}

impl LastWake {
    const KEY: &str = "wake";
}

impl Record for LastWake {
    const PARTITION: &'static str = "scaler";

    fn key(&self) -> String {
        Self::KEY.to_owned()
    }
}

impl Control {
    /// Wakes the scaler if `waiter` has earned a new box since the last wake. If that was a moment
    /// ago, the waiter's next look at the queue does it.
    pub(crate) async fn wake_for(&self, waiter: &Waiter, fleet: &Fleet<'_>) -> Result<()> {
        let Some(starved) = fleet.starved_since(waiter.kind) else {
            return Ok(());
        };
        let wake = LastWake { at: self.now() };
        let write = match self.table.get::<LastWake>(LastWake::KEY).await? {
            None => Write::create(&wake),
            Some(last) if last.at >= starved.max(waiter.since) => return Ok(()),
            Some(last) if age(last.at, wake.at) < self.policy.poll * SPACING => return Ok(()),
            Some(last) => last.replace(&wake),
        };
        if self.table.commit(&[write]).await?.applied() {
            self.wake_scaler(format!("job {} finds no {} slot", waiter.job, waiter.kind)).await;
        }
        Ok(())
    }
}
