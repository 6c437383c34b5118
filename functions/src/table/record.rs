//! Records as they are stored, and the conditional writes that change them.
//!
//! Every write draws a fresh revision, and names the revision that it was decided on.

use std::collections::HashMap;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use aws_sdk_dynamodb::types::{AttributeValue, Delete, Put, TransactWriteItem};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

pub(super) type Item = HashMap<String, AttributeValue>;

/// A kind of item, with a partition of its own.
pub trait Record: Serialize + DeserializeOwned {
    const PARTITION: &'static str;

    fn key(&self) -> String;

    /// When DynamoDB may tidy the item away. It can show for days after that.
    fn expires(&self) -> Option<Timestamp> {
        None
    }

    /// Its place in [`Table::recent`](super::Table::recent), which lists only records that have one.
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

    /// For tests of the planners, which read records and have no table.
    #[cfg(test)]
    pub fn unwritten(record: T) -> Self {
        Self { record, revision: 0 }
    }

    fn written(record: T, expect: Expect) -> (Write, Self) {
        let row = Row::new(&record);
        let stored = Self { record, revision: row.rev };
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
        Self { change: Change::Put(row), expect }
    }

    fn delete<T: Record>(key: String, expect: Expect) -> Self {
        Self { change: Change::Delete(key_of::<T>(key)), expect }
    }

    /// The item that it stores, unless it is a deletion.
    pub(super) fn item(&self) -> Result<Option<Item>> {
        match &self.change {
            Change::Put(row) => Ok(Some(serde_dynamo::to_item(row)?)),
            Change::Delete(_) => Ok(None),
        }
    }

    /// A put also accepts its own revision: the SDK repeats a request whose reply was lost.
    pub(super) fn condition(&self) -> (Option<String>, Option<Item>) {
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

    pub(super) fn in_transaction(&self, table: &str) -> Result<TransactWriteItem> {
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

pub(super) fn decode<T: Record>(item: Item) -> Result<Stored<T>> {
    let Row { pk, sk, format, rev, data, .. } = serde_dynamo::from_item(item)?;
    ensure!(format == FORMAT, "{pk} {sk} has format {format}, and this version reads {FORMAT}");
    let record = serde_json::from_str(&data).with_context(|| format!("cannot read {pk} {sk}"))?;
    Ok(Stored { record, revision: rev })
}

pub(super) fn key_of<T: Record>(key: String) -> Item {
    let partition = AttributeValue::S(T::PARTITION.to_owned());
    [("pk".to_owned(), partition), ("sk".to_owned(), AttributeValue::S(key))].into()
}
