//! Events on the account's default EventBridge bus.

use anyhow::{Result, ensure};
use aws_config::SdkConfig;
use aws_sdk_eventbridge::types::PutEventsRequestEntry;
use aws_sdk_eventbridge::{Client, config};
use futures::future::BoxFuture;

use crate::events::{Event, Events};

pub struct Bus {
    client: Client,
    stack: String,
}

impl Bus {
    pub fn new(config: &SdkConfig, stack: String) -> Self {
        let config = config::Builder::from(config).timeout_config(super::timeouts(2));
        Self { client: Client::from_conf(config.build()), stack }
    }
}

impl Events for Bus {
    fn publish(&self, event: Event) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut detail = serde_json::to_value(&event)?;
            detail["stack"] = self.stack.as_str().into();
            let entry = PutEventsRequestEntry::builder()
                .source("testbed")
                .detail_type(event.detail_type())
                .detail(detail.to_string());
            let reply = self.client.put_events().entries(entry.build()).send().await?;
            // A failed entry comes inside a 200.
            let code = reply.entries().iter().find_map(|entry| entry.error_code());
            ensure!(
                reply.failed_entry_count() == 0,
                "EventBridge refused it: {}",
                code.unwrap_or("no reason")
            );
            Ok(())
        })
    }
}
