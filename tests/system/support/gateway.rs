//! Makes a local fleet look like a stack, over a network that a test can spoil.
//!
//! It serves the API on loopback, and puts a relay between the caller and the box.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::{Json, Router};
use serde_json::{Value, json};
use testbed_protocol::api::VERSION_HEADER;
use tokio::io::{AsyncReadExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::{Call, World};

/// What happens to one connection to the box.
#[derive(Clone, Copy)]
pub enum Fault {
    /// It is cut after so many bytes from the box.
    CutDown(u64),
    /// It is cut after so many bytes from the caller.
    CutUp(u64),
    /// It stays open, and passes nothing on after so many bytes from the caller.
    StallUp(u64),
}

type Edit = Box<dyn Fn(&mut StatusCode, &mut Value) + Send>;

#[derive(Default)]
pub struct Conditions {
    /// One for each of the next connections.
    pub faults: VecDeque<Fault>,
    /// Neither the API nor the box can be reached, as from a laptop that sleeps.
    pub offline: bool,
    /// The protocol version that the API sees.
    pub version: Option<u32>,
    /// Changes each of the API's answers.
    pub edit: Option<Edit>,
    /// How many faults have struck.
    pub struck: usize,
    /// The `Authorization` header of the latest call.
    pub authorization: String,
    box_address: Option<SocketAddr>,
    connections: Vec<tokio::task::AbortHandle>,
}

#[derive(Clone)]
struct Shared {
    conditions: Arc<Mutex<Conditions>>,
    api: reqwest::Client,
    relay: SocketAddr,
}

pub struct Gateway {
    shared: Shared,
    endpoint: String,
    _runtime: Runtime,
}

impl Gateway {
    pub fn before(world: &World) -> Self {
        let checks = world.testbed(&["doctor", "--json"]).output().json();
        let is_endpoint = |check: &&Value| check["check"] == "endpoint";
        let found = checks.as_array().unwrap().iter().find(is_endpoint).unwrap();
        let socket = found["message"].as_str().unwrap().trim_start_matches("unix:");
        let api = testbed_protocol::client::http_client().unix_socket(socket);

        let runtime = Runtime::new().unwrap();
        let bind = || runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (front, relay) = (bind(), bind());
        let endpoint = format!("http://{}", front.local_addr().unwrap());
        let shared = Shared {
            conditions: Arc::default(),
            api: api.tls_certs_only([]).no_proxy().build().unwrap(),
            relay: relay.local_addr().unwrap(),
        };
        let routes = Router::new().fallback(forward).with_state(shared.clone());
        runtime.spawn(axum::serve(front, routes).into_future());
        runtime.spawn(accept(relay, shared.clone()));
        Self { shared, endpoint, _runtime: runtime }
    }

    pub fn conditions(&self) -> std::sync::MutexGuard<'_, Conditions> {
        self.shared.conditions.lock().unwrap()
    }

    /// Cuts every connection, and refuses new ones until `offline` is cleared.
    pub fn go_offline(&self) {
        let mut conditions = self.conditions();
        conditions.offline = true;
        conditions.connections.drain(..).for_each(|task| task.abort());
    }

    /// Sends a call through this gateway instead of to the local socket.
    pub fn route(&self, call: Call) -> Call {
        call.env_remove("TESTBED_LOCAL")
            .env("TESTBED_ENDPOINT", &self.endpoint)
            .env("AWS_REGION", "eu-west-1")
            .env("AWS_ACCESS_KEY_ID", "test")
            .env("AWS_SECRET_ACCESS_KEY", "test")
    }
}

async fn forward(
    State(shared): State<Shared>,
    uri: Uri,
    headers: HeaderMap,
    Json(call): Json<Value>,
) -> (StatusCode, Json<Value>) {
    let version = {
        let mut conditions = shared.conditions.lock().unwrap();
        if conditions.offline {
            return (StatusCode::BAD_GATEWAY, Json(Value::Null));
        }
        conditions.authorization = headers["authorization"].to_str().unwrap().to_owned();
        conditions.version.map_or_else(|| headers[VERSION_HEADER].clone(), Into::into)
    };
    let request = shared.api.post(format!("http://local{uri}"));
    let answer = request.header(VERSION_HEADER, version).json(&call).send().await.unwrap();
    let (mut status, mut body) = (answer.status(), answer.json::<Value>().await.unwrap());

    let mut conditions = shared.conditions.lock().unwrap();
    if let Some(address) = body.pointer_mut("/state/address") {
        conditions.box_address = address.as_str().unwrap().parse().ok();
        *address = json!(shared.relay);
    }
    if let Some(edit) = &conditions.edit {
        edit(&mut status, &mut body);
    }
    (status, Json(body))
}

async fn accept(listener: TcpListener, shared: Shared) {
    while let Ok((caller, _)) = listener.accept().await {
        let mut conditions = shared.conditions.lock().unwrap();
        if let Some(address) = conditions.box_address.filter(|_| !conditions.offline) {
            let relaying = relay(caller, address, conditions.faults.pop_front(), shared.clone());
            conditions.connections.push(tokio::spawn(relaying).abort_handle());
        }
    }
}

async fn relay(mut caller: TcpStream, address: SocketAddr, fault: Option<Fault>, shared: Shared) {
    let Ok(mut the_box) = TcpStream::connect(address).await else {
        return;
    };
    let (up, down) = match fault {
        Some(Fault::CutUp(bytes) | Fault::StallUp(bytes)) => (bytes, u64::MAX),
        Some(Fault::CutDown(bytes)) => (u64::MAX, bytes),
        None => (u64::MAX, u64::MAX),
    };
    let ((from_caller, mut to_caller), (from_box, mut to_box)) = (caller.split(), the_box.split());
    let (mut from_caller, mut from_box) = (from_caller.take(up), from_box.take(down));
    let upwards = async {
        copy(&mut from_caller, &mut to_box).await.ok();
        if from_caller.limit() == 0 {
            shared.conditions.lock().unwrap().struck += 1;
            if let Some(Fault::StallUp(_)) = fault {
                std::future::pending::<()>().await;
            }
        }
    };
    let downwards = async {
        copy(&mut from_box, &mut to_caller).await.ok();
        shared.conditions.lock().unwrap().struck += usize::from(from_box.limit() == 0);
    };
    tokio::select! {
        () = upwards => {}
        () = downwards => {}
    }
}
