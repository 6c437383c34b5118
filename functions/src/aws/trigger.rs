//! The events that invoke the scaler. Each ends in a tick, and a few say something first.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use crate::Control;
use crate::scaler::{self, Metrics, Notice};

/// The tick that is at work may have read the table before the cause of this event, so wait for it.
const TRIES: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);

/// `None` if another tick kept the lease all along.
pub async fn on_trigger(control: &Control, event: &Value) -> Result<Option<Metrics>> {
    let notice = match event["detail-type"].as_str() {
        Some("EC2 Spot Instance Interruption Warning") => Some(Notice::SpotInterruption),
        Some("EC2 Instance Rebalance Recommendation") => Some(Notice::Rebalance),
        _ => None,
    };
    let id = event["detail"]["instance-id"].as_str().and_then(|id| id.parse().ok());
    if let Some((notice, id)) = notice.zip(id) {
        scaler::notice(control, &id, notice).await?;
    }
    if event["detail-type"] == "Scheduled Event"
        && let Err(error) = control.groups.prepare().await
    {
        tracing::error!("{error:#}");
    }
    for _ in 1..TRIES {
        if let Some(metrics) = scaler::tick(control).await? {
            return Ok(Some(metrics));
        }
        tokio::time::sleep(PAUSE).await;
    }
    scaler::tick(control).await
}
