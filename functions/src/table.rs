//! Typed records in DynamoDB, changed only by compare-and-set.
//!
//! Every write draws a fresh revision, and names the revision that it was decided on. A commit
//! applies whole or not at all, so a decision never lands on anything but what it read.
//! Reads are strongly consistent, but for [`Table::recent`].

use std::collections::HashMap;
use std::ops::Deref;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_sdk_dynamodb::config::retry::RetryConfig;
use aws_sdk_dynamodb::config::timeout::TimeoutConfig;
use aws_sdk_dynamodb::operation::put_item::PutItemError;
use aws_sdk_dynamodb::operation::query::builders::QueryFluentBuilder;
use aws_sdk_dynamodb::operation::transact_write_items::TransactWriteItemsError;
use aws_sdk_dynamodb::types::{AttributeValue, Delete, Put, TransactWriteItem};
use aws_sdk_dynamodb::{Client, config};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const RECENT_INDEX: &str = "recent";
const CONFLICT_TRIES: u32 = 8;

type Item = HashMap<String, AttributeValue>;

/// A kind of item, with a partition of its own.
pub trait Record: Serialize + DeserializeOwned {
    const PARTITION: &'static str;

    fn key(&self) -> String;

    /// When DynamoDB may tidy the item away. It can show for days after that.
    fn expires(&self) -> Option<Timestamp> {
        None
    }

    /// Its place in [`Table::recent`], which lists only records that have one.
    fn created(&self) -> Option<Timestamp> {
        None
    }
}

/// A record as it was read.
#[derive(Clone, Debug)]
pub struct Stored<T> {
    record: T,
    revision: u64,
}

impl<T> Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.record
    }
}

impl<T: Record> Stored<T> {
    /// Like [`Write::create`], and also what will be stored if the write is applied.
    pub fn create(record: T) -> (Write, Self) {
        Self::written(record, Expect::Absent)
    }

    fn written(record: T, expect: Expect) -> (Write, Self) {
        let row = Row::new(&record);
        let stored = Self {
            record,
            revision: row.rev,
        };
        (Write::put(row, expect), stored)
    }

    pub fn into_inner(self) -> T {
        self.record
    }

    /// A write that is refused if anything else was written since this was read.
    pub fn replace(&self, record: &T) -> Write {
        Write::put(Row::new(record), Expect::Revision(self.revision))
    }

    /// Like [`Self::replace`], and also what will be stored if the write is applied.
    pub fn succeed(&self, record: T) -> (Write, Self) {
        Self::written(record, Expect::Revision(self.revision))
    }

    pub fn delete(&self) -> Write {
        Write::delete::<T>(self.key(), Expect::Revision(self.revision))
    }
}

/// One conditional change to one item.
#[derive(Clone, Debug)]
pub struct Write {
    change: Change,
    expect: Expect,
}

#[derive(Clone, Debug)]
enum Change {
    Put(Row),
    Delete(Item),
}

#[derive(Clone, Copy, Debug)]
enum Expect {
    Anything,
    Absent,
    Revision(u64),
}

impl Write {
    /// Refused if the record exists.
    pub fn create<T: Record>(record: &T) -> Self {
        Self::put(Row::new(record), Expect::Absent)
    }

    /// For a record with a single writer, or one that another write of the commit guards.
    pub fn overwrite<T: Record>(record: &T) -> Self {
        Self::put(Row::new(record), Expect::Anything)
    }

    /// For a record that another write of the commit guards.
    pub fn remove<T: Record>(key: String) -> Self {
        Self::delete::<T>(key, Expect::Anything)
    }

    fn put(row: Row, expect: Expect) -> Self {
        Self {
            change: Change::Put(row),
            expect,
        }
    }

    fn delete<T: Record>(key: String, expect: Expect) -> Self {
        Self {
            change: Change::Delete(key_of::<T>(key)),
            expect,
        }
    }

    /// A put also accepts its own revision: the SDK repeats a request whose reply was lost.
    fn condition(&self) -> (Option<String>, Option<Item>) {
        let number = |name: &str, n: u64| (name.to_owned(), AttributeValue::N(n.to_string()));
        let (mut text, mut values) = match self.expect {
            Expect::Anything => return (None, None),
            Expect::Absent => ("attribute_not_exists(pk)".to_owned(), Item::new()),
            Expect::Revision(read) => ("rev = :read".to_owned(), [number(":read", read)].into()),
        };
        if let Change::Put(row) = &self.change {
            text.push_str(" OR rev = :own");
            values.extend([number(":own", row.rev)]);
        }
        (Some(text), Some(values))
    }

    fn in_transaction(&self, table: &str) -> Result<TransactWriteItem> {
        let (condition, values) = self.condition();
        let item = TransactWriteItem::builder();
        let item = match &self.change {
            Change::Put(row) => item.put(
                Put::builder()
                    .table_name(table)
                    .set_item(Some(serde_dynamo::to_item(row)?))
                    .set_condition_expression(condition)
                    .set_expression_attribute_values(values)
                    .build()?,
            ),
            Change::Delete(key) => item.delete(
                Delete::builder()
                    .table_name(table)
                    .set_key(Some(key.clone()))
                    .set_condition_expression(condition)
                    .set_expression_attribute_values(values)
                    .build()?,
            ),
        };
        Ok(item.build())
    }
}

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

/// The stored form of every record.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Row {
    pk: String,
    sk: String,
    format: u32,
    rev: u64,
    data: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    created: Option<i64>,
}

impl Row {
    fn new<T: Record>(record: &T) -> Self {
        Self {
            pk: T::PARTITION.to_owned(),
            sk: record.key(),
            format: FORMAT,
            // Not a counter, which would start again when a record is deleted and made anew.
            rev: fastrand::u64(..),
            data: serde_json::to_string(record).expect("records are plain data"),
            expires: record.expires().map(Timestamp::as_second),
            created: record.created().map(Timestamp::as_millisecond),
        }
    }
}

fn decode<T: Record>(item: Item) -> Result<Stored<T>> {
    let Row {
        pk,
        sk,
        format,
        rev,
        data,
        ..
    } = serde_dynamo::from_item(item)?;
    ensure!(
        format == FORMAT,
        "{pk} {sk} has format {format}, and this version reads {FORMAT}"
    );
    let record = serde_json::from_str(&data).with_context(|| format!("cannot read {pk} {sk}"))?;
    Ok(Stored {
        record,
        revision: rev,
    })
}

fn key_of<T: Record>(key: String) -> Item {
    let partition = AttributeValue::S(T::PARTITION.to_owned());
    [
        ("pk".to_owned(), partition),
        ("sk".to_owned(), AttributeValue::S(key)),
    ]
    .into()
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
        let config = config
            .retry_config(retries)
            .timeout_config(timeouts.build());
        Self {
            client: Client::from_conf(config.build()),
            name,
        }
    }

    pub async fn get<T: Record>(&self, key: impl ToString) -> Result<Option<Stored<T>>> {
        let request = self
            .client
            .get_item()
            .table_name(&self.name)
            .consistent_read(true);
        let reply = request
            .set_key(Some(key_of::<T>(key.to_string())))
            .send()
            .await;
        let reply = reply.with_context(|| format!("cannot read a {} item", T::PARTITION))?;
        reply.item.map(decode).transpose()
    }

    /// The first `count` records whose key starts with `prefix`. They must fit in a page.
    pub async fn find<T: Record>(&self, prefix: &str, count: i32) -> Result<Vec<Stored<T>>> {
        let query = self.query::<T>().consistent_read(true).limit(count);
        let query = query
            .key_condition_expression("pk = :pk AND begins_with(sk, :prefix)")
            .expression_attribute_values(":prefix", AttributeValue::S(prefix.to_owned()));
        let page = query
            .send()
            .await
            .with_context(|| format!("cannot find {prefix}"))?;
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
        let query = self
            .query::<T>()
            .index_name(RECENT_INDEX)
            .scan_index_forward(false);
        let mut items = query
            .into_paginator()
            .page_size(count.into())
            .items()
            .send();
        let mut found = Vec::new();
        while found.len() < count.into()
            && let Some(item) = items.try_next().await.context("cannot list recent items")?
        {
            found.push(decode(item)?.record);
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
            let answer = match writes {
                [
                    write @ Write {
                        change: Change::Put(row),
                        ..
                    },
                ] => self.put(write, row).await,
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
    async fn put(&self, write: &Write, row: &Row) -> Result<Option<Commit>> {
        let (condition, values) = write.condition();
        let request = self.client.put_item().table_name(&self.name);
        let request = request
            .set_item(Some(serde_dynamo::to_item(row)?))
            .set_condition_expression(condition)
            .set_expression_attribute_values(values);
        match request
            .send()
            .await
            .map_err(|error| error.into_service_error())
        {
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
        let cancelled = match request
            .send()
            .await
            .map_err(|error| error.into_service_error())
        {
            Ok(_) => return Ok(Some(Commit::Applied)),
            Err(TransactWriteItemsError::TransactionCanceledException(cancelled)) => cancelled,
            Err(error) => return Err(error.into()),
        };
        let reasons = cancelled.cancellation_reasons();
        let any = |codes: &[&str]| {
            reasons
                .iter()
                .filter_map(|r| r.code())
                .any(|c| codes.contains(&c))
        };
        if any(&["ConditionalCheckFailed"]) {
            Ok(Some(Commit::Refused))
        } else if any(&[
            "TransactionConflict",
            "ThrottlingError",
            "ProvisionedThroughputExceeded",
        ]) {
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
