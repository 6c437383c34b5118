//! The network and the service between the SDK and the engine. It adds what the engine lacks:
//! latency, conflicts, throttling, lost replies, short pages and an index that lags.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::ledger::Ledger;
use super::{Tally, chance};
use crate::embedded::{Engine, operation, response};

/// Each way, when no fault is on.
pub const LATENCY: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub struct Wire {
    engine: Engine,
    tally: Tally,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// The chance of each fault on each call.
    pub faults: f64,
    /// The fault that the next write meets.
    pub next_write: Option<Fault>,
    pub down: bool,
    /// The most items in a page.
    pub page: Option<u32>,
    pub calls: u64,
    pub transactions: u64,
    pub items_read: u64,
    pub ledger: Ledger,
    gate: Option<Gate>,
    index: HashMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Conflict,
    Throttle,
    LostRequest,
    LostReply,
}

impl Fault {
    pub const ALL: [Self; 4] = [Self::Conflict, Self::Throttle, Self::LostRequest, Self::LostReply];
}

struct Gate {
    partition: &'static str,
    reached: oneshot::Sender<()>,
    opened: oneshot::Receiver<()>,
}

impl Wire {
    pub fn new(tally: Tally) -> Self {
        Self { engine: Engine::in_memory().unwrap(), tally, state: Arc::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Runs `rival` from start to end after `first` has decided on its first write to `partition`,
    /// and before that write arrives.
    pub async fn race<A, B>(
        &self,
        partition: &'static str,
        first: impl Future<Output = A>,
        rival: impl Future<Output = B>,
    ) -> (A, B) {
        let ((reached, on_reached), (open, opened)) = (oneshot::channel(), oneshot::channel());
        self.state().gate = Some(Gate { partition, reached, opened });
        tokio::join!(first, async {
            let reached = tokio::time::timeout(Duration::from_secs(60), on_reached).await;
            reached.expect("the first never wrote").unwrap();
            let answer = rival.await;
            open.send(()).unwrap();
            answer
        })
    }

    async fn carry(self, request: HttpRequest) -> Result<HttpResponse, ConnectorError> {
        let operation = operation(&request);
        let mut body = String::from_utf8(request.body().bytes().unwrap().to_vec()).unwrap();
        let write = matches!(operation, "PutItem" | "TransactWriteItems");
        // The engine is always consistent, so it would hide a read that forgot to ask.
        let consistent = body.contains("\"ConsistentRead\":true");
        assert!(write || consistent || body.contains("\"IndexName\""), "{body} may read stale");
        let held = |gate: &mut Gate| {
            write && body.contains(&format!(r#""pk":{{"S":"{}"}}"#, gate.partition))
        };
        let gate = self.state().gate.take_if(held);
        if let Some(gate) = gate {
            gate.reached.send(()).unwrap();
            gate.opened.await.unwrap();
        }
        sleep(self.latency()).await;
        self.state().transactions += u64::from(operation == "TransactWriteItems");
        let lost = || ConnectorError::io("the connection was reset".into());
        let fault = self.fault(write);
        match fault {
            Some(Fault::LostRequest) => return Err(lost()),
            Some(Fault::Conflict) => {
                return Ok(refusal(
                    operation,
                    "TransactionConflict",
                    "TransactionConflictException",
                ));
            }
            Some(Fault::Throttle) => {
                return Ok(refusal(operation, "ThrottlingError", "ThrottlingException"));
            }
            Some(Fault::LostReply) => {}
            // The engine scans all its tokens on each call, so give it only those that may come again.
            None if request
                .headers()
                .get("amz-sdk-request")
                .is_some_and(|sent| sent.contains("attempt=1")) =>
            {
                body = body.replacen("\"ClientRequestToken\"", "\"Unused\"", 1);
            }
            None => {}
        }
        let reply = match operation {
            "Query" => self.query(body.clone()),
            _ => self.engine.answer(operation, body.as_bytes()),
        };
        match operation {
            "Query" => {}
            "GetItem" => self.state().items_read += 1,
            _ if reply.status().is_success() => self.state().ledger.apply(&body),
            _ => self.tally.add("commit refused"),
        }
        sleep(self.latency()).await;
        if fault.is_some() { Err(lost()) } else { Ok(reply) }
    }

    fn latency(&self) -> Duration {
        match self.state().faults {
            0.0 => LATENCY,
            faults if chance(faults) => Duration::from_millis(fastrand::u64(..1000)),
            _ => Duration::from_millis(fastrand::u64(1..10)),
        }
    }

    fn fault(&self, write: bool) -> Option<Fault> {
        let mut state = self.state();
        state.calls += 1;
        if state.down {
            return Some(Fault::LostRequest);
        }
        let drawn = Fault::ALL.into_iter().find(|_| chance(state.faults));
        let fault = state.next_write.take_if(|_| write).or(drawn);
        let fault = fault.filter(|fault| write || *fault != Fault::Conflict)?;
        self.tally.add(format!("table {fault:?}"));
        Some(fault)
    }

    fn query(&self, mut body: String) -> HttpResponse {
        let mut state = self.state();
        if let Some(page) = state.page.filter(|_| !body.contains("\"Limit\"")) {
            body.insert_str(1, &format!("\"Limit\":{page},"));
        }
        let reply = self.engine.answer("Query", body.as_bytes());
        let text = str::from_utf8(reply.body().bytes().unwrap()).unwrap();
        state.items_read += text.matches("\"rev\":").count() as u64;
        if body.contains("\"IndexName\"") && state.faults > 0.0 {
            let key = serde_json::from_str::<Value>(&body).unwrap().to_string();
            if let Some(stale) = state.index.insert(key, text.to_owned()) {
                self.tally.add("stale index");
                return response(200, stale);
            }
        }
        reply
    }
}

/// How DynamoDB turns a call away: a transaction by its reasons, anything else by its error's type.
fn refusal(operation: &str, reason: &str, error: &str) -> HttpResponse {
    let body = match operation {
        "TransactWriteItems" => json!({
            "__type": "com.amazonaws.dynamodb.v20120810#TransactionCanceledException",
            "CancellationReasons": [{ "Code": "None" }, { "Code": reason }],
        }),
        _ => json!({ "__type": format!("com.amazonaws.dynamodb.v20120810#{error}") }),
    };
    response(400, body.to_string())
}

impl HttpConnector for Wire {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::new(self.clone().carry(request))
    }
}

impl fmt::Debug for Wire {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Wire")
    }
}
