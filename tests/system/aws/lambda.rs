//! A built `bootstrap` behind the Lambda runtime API, one invocation at a time.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::Value;
use tokio::sync::{Mutex, mpsc};

use super::stack::arn;
use crate::support::{Call, PATIENCE, Running};

/// The ARN that was invoked, and the event.
type Invocation = (String, Value);
/// An error is the JSON that the function failed with.
type Answer = Result<Value, Value>;

pub struct Function {
    /// Locked for a whole invocation.
    line: Mutex<(mpsc::Sender<Invocation>, mpsc::Receiver<Answer>)>,
    pub process: Running,
}

struct Runtime {
    events: Mutex<mpsc::Receiver<Invocation>>,
    answers: mpsc::Sender<Answer>,
}

impl Function {
    pub fn start(binary: &str, environment: &BTreeMap<String, String>) -> Self {
        let ((send_event, events), (answers, receive_answer)) =
            (mpsc::channel(1), mpsc::channel(1));
        let next = async |State(runtime): State<Arc<Runtime>>| {
            let Some((arn, event)) = runtime.events.lock().await.recv().await else {
                return std::future::pending().await;
            };
            let deadline = (jiff::Timestamp::now() + PATIENCE).as_millisecond().to_string();
            let headers = [
                ("lambda-runtime-aws-request-id", "request".to_owned()),
                ("lambda-runtime-deadline-ms", deadline),
                ("lambda-runtime-invoked-function-arn", arn),
            ];
            (headers, Json(event))
        };
        let done = async |State(runtime): State<Arc<Runtime>>,
                          Path(how): Path<String>,
                          body: String| {
            let body = serde_json::from_str(&body).unwrap();
            let _ =
                runtime.answers.send(if how == "response" { Ok(body) } else { Err(body) }).await;
            axum::http::StatusCode::ACCEPTED
        };
        let router = Router::new()
            .route("/2018-06-01/runtime/invocation/next", get(next))
            .route("/2018-06-01/runtime/invocation/request/{how}", post(done))
            .with_state(Arc::new(Runtime { events: events.into(), answers }));

        let mut bootstrap = Command::new(super::built(binary));
        bootstrap.env_clear().envs(environment).envs([
            ("AWS_LAMBDA_RUNTIME_API", super::serve(router).as_str()),
            ("AWS_LAMBDA_FUNCTION_NAME", binary),
            ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST"),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "512"),
        ]);
        Self { line: (send_event, receive_answer).into(), process: Call::new(bootstrap).spawn() }
    }

    /// `name` is the function's, perhaps with `:ALIAS`.
    pub async fn invoke(&self, name: &str, event: Value) -> Answer {
        let (events, answers) = &mut *self.line.lock().await;
        events.send((arn("lambda", &format!("function:{name}")), event)).await.unwrap();
        let answer = tokio::time::timeout(PATIENCE, answers.recv()).await;
        answer.unwrap_or_else(|_| panic!("{name} did not answer:\n{}", self.process)).unwrap()
    }
}
