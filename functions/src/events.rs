//! What the control plane announces. Events are best effort: nothing depends on one arriving.

use anyhow::Result;
use futures::future::BoxFuture;
use serde::Serialize;
use testbed_protocol::BoxId;
use testbed_protocol::api::JobSummary;
use tokio::sync::Notify;

use crate::Control;

/// It serialises as the event's `detail`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Event {
    JobQueued(JobSummary),
    JobEnded(JobSummary),
    BoxChanged {
        box_id: BoxId,
        change: Change,
        reason: String,
    },
    /// Something cannot wait for the scaler's next tick.
    ScalerWake {
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Registered,
    Draining,
    Lost,
    Terminated,
}

impl Event {
    pub fn detail_type(&self) -> &'static str {
        match self {
            Self::JobQueued(_) => "Job Queued",
            Self::JobEnded(_) => "Job Ended",
            Self::BoxChanged { .. } => "Box Changed",
            Self::ScalerWake { .. } => "Scaler Wake",
        }
    }
}

pub trait Events: Send + Sync {
    fn publish(&self, event: Event) -> BoxFuture<'_, Result<()>>;
}

/// Local mode's bus, where only the scaler listens.
impl Events for Notify {
    fn publish(&self, event: Event) -> BoxFuture<'_, Result<()>> {
        if let Event::ScalerWake { .. } = event {
            self.notify_one();
        }
        Box::pin(async { Ok(()) })
    }
}

impl Control {
    pub(crate) async fn publish(&self, event: Event) {
        let detail = serde_json::to_string(&event).unwrap_or_default();
        tracing::info!(detail, "{}", event.detail_type());
        if let Err(error) = self.events.publish(event).await {
            tracing::warn!("cannot publish an event: {error:#}");
        }
    }

    pub(crate) async fn box_changed(&self, id: &BoxId, change: Change, reason: &str) {
        self.publish(Event::BoxChanged { box_id: id.clone(), change, reason: reason.to_owned() })
            .await;
    }

    pub(crate) async fn wake_scaler(&self, reason: String) {
        self.publish(Event::ScalerWake { reason }).await;
    }
}
