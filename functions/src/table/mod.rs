//! Typed records in DynamoDB, changed only by compare-and-set.
//!
//! A commit applies whole or not at all, so a decision never lands on anything but what it read.
//! Reads are strongly consistent, but for [`Table::recent`].

mod record;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use aws_sdk_dynamodb::config::retry::RetryConfig;
use aws_sdk_dynamodb::config::timeout::TimeoutConfig;
use aws_sdk_dynamodb::operation::put_item::PutItemError;
use aws_sdk_dynamodb::operation::query::builders::QueryFluentBuilder;
use aws_sdk_dynamodb::operation::transact_write_items::TransactWriteItemsError;
use aws_sdk_dynamodb::types::AttributeValue;
use aws_sdk_dynamodb::{Client, config};
use record::{Item, decode, key_of};
pub use record::{Record, Stored, Write};

const RECENT_INDEX: &str = "recent";
const CONFLICT_TRIES: u32 = 8;

#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Commit {
    Applied,
    /// Something changed since it was read, and nothing was written: read and decide again.
    Refused,
}

impl Commit {
    pub fn applied(self) -> bool {
        self == Self::Applied
    }
}

#[derive(Clone, Debug)]
pub struct Table {
    client: Client,
    name: String,
}

impl Table {
    pub fn new(config: config::Builder, name: String) -> Self {
        // The SDK's own pauses start at a second, and a caller is waiting.
        let retries = RetryConfig::standard()
            .with_max_attempts(4)
            .with_initial_backoff(Duration::from_millis(25));
        let timeouts = TimeoutConfig::builder().operation_attempt_timeout(Duration::from_secs(3));
        let config = config.retry_config(retries).timeout_config(timeouts.build());
        Self { client: Client::from_conf(config.build()), name }
    }

    pub async fn get<T: Record>(&self, key: impl ToString) -> Result<Option<Stored<T>>> {
        let request = self.client.get_item().table_name(&self.name).consistent_read(true);
        let reply = request.set_key(Some(key_of::<T>(key.to_string()))).send().await;
        let reply = reply.with_context(|| format!("cannot read a {} item", T::PARTITION))?;
        reply.item.map(decode).transpose()
    }

    /// The first `count` records whose key starts with `prefix`. They must fit in a page.
    pub async fn find<T: Record>(&self, prefix: &str, count: i32) -> Result<Vec<Stored<T>>> {
        let query = self.query::<T>().consistent_read(true).limit(count);
        let query = query
            .key_condition_expression("pk = :pk AND begins_with(sk, :prefix)")
            .expression_attribute_values(":prefix", AttributeValue::S(prefix.to_owned()));
        let page = query.send().await.with_context(|| format!("cannot find {prefix}"))?;
        page.items.into_iter().flatten().map(decode).collect()
    }

    /// Every record of a kind, in key order. It may show half of a commit.
    pub async fn list<T: Record>(&self) -> Result<Vec<Stored<T>>> {
        let query = self.query::<T>().consistent_read(true);
        let items = query.into_paginator().items().send().try_collect().await;
        let items = items.with_context(|| format!("cannot list the {} items", T::PARTITION))?;
        items.into_iter().map(decode).collect()
    }

    /// The newest `count` records. The index lags: show the result, and decide nothing by it.
    pub async fn recent<T: Record>(&self, count: u16) -> Result<Vec<T>> {
        let query = self.query::<T>().index_name(RECENT_INDEX).scan_index_forward(false);
        let mut items = query.into_paginator().page_size(count.into()).items().send();
        let mut found = Vec::new();
        while found.len() < count.into()
            && let Some(item) = items.try_next().await.context("cannot list recent items")?
        {
            found.push(decode::<T>(item)?.into_inner());
        }
        Ok(found)
    }

    fn query<T: Record>(&self) -> QueryFluentBuilder {
        let query = self.client.query().table_name(&self.name);
        query
            .key_condition_expression("pk = :pk")
            .expression_attribute_values(":pk", AttributeValue::S(T::PARTITION.to_owned()))
    }

    /// Applies all of `writes` or none. After an error, either may have happened.
    pub async fn commit(&self, writes: &[Write]) -> Result<Commit> {
        for tries in 0..CONFLICT_TRIES {
            // A transaction costs twice as much as a plain write.
            let answer = match writes {
                [write] if let Some(item) = write.item()? => self.put(write, item).await,
                _ => self.transact(writes).await,
            };
            match answer.context("cannot write to the table")? {
                Some(commit) => return Ok(commit),
                None => pause(tries).await,
            }
        }
        bail!("cannot write to the table: {CONFLICT_TRIES} conflicts in a row")
    }

    /// `None` if it met a transaction in flight, which the SDK does not retry.
    async fn put(&self, write: &Write, item: Item) -> Result<Option<Commit>> {
        let (condition, values) = write.condition();
        let request = self.client.put_item().table_name(&self.name);
        let request = request
            .set_item(Some(item))
            .set_condition_expression(condition)
            .set_expression_attribute_values(values);
        match request.send().await.map_err(|error| error.into_service_error()) {
            Ok(_) => Ok(Some(Commit::Applied)),
            Err(PutItemError::ConditionalCheckFailedException(_)) => Ok(Some(Commit::Refused)),
            Err(PutItemError::TransactionConflictException(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// `None` if it was cancelled by a conflict or a throttle, which the SDK does not retry.
    async fn transact(&self, writes: &[Write]) -> Result<Option<Commit>> {
        let items = writes.iter().map(|write| write.in_transaction(&self.name));
        let request = self.client.transact_write_items();
        let request = request.set_transact_items(Some(items.collect::<Result<_>>()?));
        let cancelled = match request.send().await.map_err(|error| error.into_service_error()) {
            Ok(_) => return Ok(Some(Commit::Applied)),
            Err(TransactWriteItemsError::TransactionCanceledException(cancelled)) => cancelled,
            Err(error) => return Err(error.into()),
        };
        let reasons = cancelled.cancellation_reasons();
        let any =
            |codes: &[&str]| reasons.iter().filter_map(|r| r.code()).any(|c| codes.contains(&c));
        if any(&["ConditionalCheckFailed"]) {
            Ok(Some(Commit::Refused))
        } else if any(&["TransactionConflict", "ThrottlingError", "ProvisionedThroughputExceeded"])
        {
            Ok(None)
        } else {
            Err(cancelled.into())
        }
    }
}

/// Waits a random time that doubles with `tries`, so that rivals fall out of step.
pub async fn pause(tries: u32) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..=4 << tries.min(6)))).await;
}
