//! The one endpoint behind which the tests' AWS lies: API Gateway, Lambda's invoke, and a proxy to
//! the emulators.
//!
//! An access key id is the name of a principal, `ROLE` or `ROLE.SESSION`, and signatures are not
//! checked. A principal may make only the [calls](super::iam::calls) that the simulation covers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::lambda::Function;
use super::stack::{ACCOUNT, text};

pub struct Edge {
    pub http: reqwest::Client,
    pub dynamodb: String,
    pub others: String,
    /// By logical id. They need this edge's address to start.
    pub functions: OnceLock<BTreeMap<&'static str, Function>>,
    pub denied: Mutex<Vec<String>>,
}

impl Edge {
    pub fn function(&self, id: &str) -> &Function {
        &self.functions.get().unwrap()[id]
    }

    fn allows(&self, role: &str, action: &str, resource: &str) -> bool {
        let mut calls = super::iam::calls(role).into_iter();
        let allowed = calls.any(|(known, on)| known == action && on.contains(resource));
        if !allowed {
            self.denied.lock().unwrap().push(format!("{role}: {action} {resource}"));
        }
        allowed
    }
}

pub async fn answer(
    State(edge): State<std::sync::Weak<Edge>>,
    head: Parts,
    body: Bytes,
) -> Response {
    let Some(edge) = edge.upgrade() else {
        return StatusCode::GONE.into_response();
    };
    // Apart from the request, so that a caller who hangs up cannot leave half an invocation behind.
    tokio::spawn(route(edge, head, body)).await.unwrap()
}

async fn route(edge: Arc<Edge>, head: Parts, body: Bytes) -> Response {
    let signature = head.headers["authorization"].to_str().unwrap();
    let scope: Vec<&str> = signature.split(['=', ',']).nth(1).unwrap().split('/').collect();
    let (role, session) = scope[0].split_once('.').unwrap_or((scope[0], "session"));
    let path = head.uri.path().replace("%3A", ":");
    match scope[3] {
        "execute-api" => {
            let prefix = path.split('/').nth(1).unwrap();
            if edge.allows(role, "execute-api:Invoke", &format!("/POST/{prefix}/")) {
                let function =
                    if prefix == "fallback" { "FallbackFunction" } else { "ApiFunction" };
                let event = gateway_event(&format!("{role}/{session}"), &head, &body);
                return gateway_response(edge.function(function).invoke(function, event).await);
            }
        }
        "lambda" => {
            let name = path.split_once(":function:").unwrap().1.trim_end_matches("/invocations");
            if edge.allows(role, "lambda:InvokeFunction", name) {
                let function = edge.function(name.split(':').next().unwrap());
                // A failure comes with a 200 too.
                return match function.invoke(name, serde_json::from_slice(&body).unwrap()).await {
                    Ok(answer) => Json(answer).into_response(),
                    Err(error) => {
                        ([("x-amz-function-error", "Unhandled")], Json(error)).into_response()
                    }
                };
            }
        }
        service => {
            let allowed = |action: &String| edge.allows(role, &format!("{service}:{action}"), "");
            if actions(service, &head, &body).iter().all(allowed) {
                let emulator = if service == "dynamodb" { &edge.dynamodb } else { &edge.others };
                let onward = edge.http.request(head.method, format!("{emulator}{}", head.uri));
                let reply = onward.headers(head.headers).body(body).send().await.unwrap();
                return (reply.status(), reply.headers().clone(), reply.bytes().await.unwrap())
                    .into_response();
            }
        }
    }
    (StatusCode::FORBIDDEN, Json(json!({ "message": "Forbidden" }))).into_response()
}

/// The IAM actions that a request needs.
fn actions(service: &str, head: &Parts, body: &[u8]) -> Vec<String> {
    let target =
        head.headers.get("x-amz-target").and_then(|target| target.to_str().ok()?.split_once('.'));
    match (service, target) {
        (_, Some((_, "TransactWriteItems"))) => {
            let request: Value = serde_json::from_slice(body).unwrap();
            let items = request["TransactItems"].as_array().unwrap().iter();
            items
                .flat_map(|item| item.as_object().unwrap().keys())
                .map(|kind| format!("{kind}Item"))
                .collect()
        }
        (_, Some((_, action))) => vec![action.into()],
        ("s3", _) => match head.method {
            Method::GET | Method::HEAD => vec!["GetObject".into()],
            Method::PUT | Method::POST => vec!["PutObject".into()],
            _ => vec!["DeleteObject".into()],
        },
        _ => String::from_utf8_lossy(body)
            .split('&')
            .filter_map(|pair| Some(pair.strip_prefix("Action=")?.into()))
            .collect(),
    }
}

/// `session` is `ROLE/NAME`.
pub fn gateway_event(session: &str, head: &Parts, body: &[u8]) -> Value {
    let headers = head.headers.iter();
    let headers: Value =
        headers.map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    let path = head.uri.path();
    json!({
        "version": "2.0",
        "rawPath": path,
        "rawQueryString": "",
        "headers": headers,
        "requestContext": {
            "stage": "$default",
            "timeEpoch": 0,
            "http": { "method": head.method.as_str(), "path": path },
            "authorizer": { "iam": { "userArn": format!("arn:aws:sts::{ACCOUNT}:assumed-role/{session}") } },
        },
        "body": String::from_utf8_lossy(body),
        "isBase64Encoded": false,
    })
}

fn gateway_response(answer: Result<Value, Value>) -> Response {
    match answer {
        Ok(reply) => {
            assert_eq!(reply["isBase64Encoded"], false);
            let status = StatusCode::from_u16(reply["statusCode"].as_u64().unwrap() as u16);
            (status.unwrap(), text(&reply["body"])).into_response()
        }
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
