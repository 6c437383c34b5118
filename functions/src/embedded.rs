//! DynamoDB inside this process, for local mode and the tests.
//!
//! The engine stands where the SDK's HTTP client would, so the store makes the same calls as on
//! AWS and nothing listens on a port. The table is made from its definition in `template.yaml`.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use aws_sdk_dynamodb::config::retry::RetryPartition;
use aws_sdk_dynamodb::config::{Config, IdentityCache, Region, StalledStreamProtectionConfig};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use dynoxide::{Database, DynoxideError};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::table::Table;

const TEMPLATE: &str = include_str!("../../template.yaml");
const NAME: &str = "testbed";

#[derive(Clone)]
pub struct Engine(Database);

impl Engine {
    /// Opens the database at `path`, and makes it on first use.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let database = Database::new(path.to_str().context("the path is not UTF-8")?)?;
            // This sets SQLite's `synchronous = NORMAL`: a commit survives `kill -9` without an
            // fsync on the caller's clock. A power cut, which may undo one, ends every job anyway.
            database.disable_bulk_loading()?;
            Self::with_table(database)
        };
        open().with_context(|| format!("cannot open the table in {}", path.display()))
    }

    pub fn in_memory() -> Result<Self> {
        Self::with_table(Database::memory()?)
    }

    fn with_table(database: Database) -> Result<Self> {
        if database.table_count()? == 0 {
            let template: serde_yaml_ng::Value = serde_yaml_ng::from_str(TEMPLATE)?;
            let property = |name: &str| &template["Resources"]["Table"]["Properties"][name];
            let mut table = json!({ "TableName": NAME });
            for name in
                ["BillingMode", "AttributeDefinitions", "KeySchema", "GlobalSecondaryIndexes"]
            {
                table[name] = serde_json::to_value(property(name))?;
            }
            database.create_table(serde_json::from_value(table)?)?;
            let ttl = property("TimeToLiveSpecification");
            let ttl = json!({ "TableName": NAME, "TimeToLiveSpecification": ttl });
            database.update_time_to_live(serde_json::from_value(ttl)?)?;
        }
        Ok(Self(database))
    }

    pub fn table(&self) -> Table {
        table_over(self.clone())
    }

    /// Deletes the items that have expired, which DynamoDB does by itself.
    pub fn sweep(&self) -> Result<()> {
        self.0.sweep_ttl().map(drop).context("cannot sweep the table")
    }

    pub(crate) fn answer(&self, operation: &str, body: &[u8]) -> HttpResponse {
        let database = &self.0;
        let answer = match operation {
            "GetItem" => serve(body, |request| database.get_item(request)),
            "PutItem" => serve(body, |request| database.put_item(request)),
            "Query" => serve(body, |request| database.query(request)),
            "TransactWriteItems" => serve(body, |request| database.transact_write_items(request)),
            other => Err(DynoxideError::UnsupportedCapability(other.to_owned())),
        };
        match answer {
            Ok(body) => response(200, body),
            Err(error) => response(error.status_code(), error.to_json()),
        }
    }
}

impl HttpConnector for Engine {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let body = request.body().bytes().unwrap_or_default();
        HttpConnectorFuture::ready(Ok(self.answer(operation(&request), body)))
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Engine")
    }
}

/// The table, reached through something that stands before an [`Engine`].
pub(crate) fn table_over(connector: impl HttpConnector + 'static) -> Table {
    let connector = SharedHttpConnector::new(connector);
    let config = Config::builder()
        .behavior_version_latest()
        .region(Region::new("local"))
        .endpoint_url("http://127.0.0.1")
        // Nothing leaves the process, so signing a request or watching its stream only costs time.
        .allow_no_auth()
        .identity_cache(IdentityCache::no_cache())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        // By default all clients of a process would share one allowance of retries.
        .retry_partition(RetryPartition::custom("embedded").build())
        .http_client(http_client_fn(move |_, _| connector.clone()));
    Table::new(config, NAME.to_owned())
}

/// The name of the DynamoDB call that `request` makes.
pub(crate) fn operation(request: &HttpRequest) -> &str {
    let target = request.headers().get("x-amz-target").unwrap_or_default();
    target.rsplit('.').next().unwrap_or_default()
}

pub(crate) fn response(status: u16, body: String) -> HttpResponse {
    HttpResponse::new(status.try_into().expect("a valid status"), body.into())
}

fn serve<Q: DeserializeOwned, A: Serialize>(
    body: &[u8],
    call: impl FnOnce(Q) -> dynoxide::Result<A>,
) -> dynoxide::Result<String> {
    let malformed =
        |error: serde_json::Error| DynoxideError::SerializationException(error.to_string());
    let answer = call(serde_json::from_slice(body).map_err(malformed)?)?;
    serde_json::to_string(&answer).map_err(malformed)
}
