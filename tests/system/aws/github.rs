//! A GitHub for one repository, which holds its callers to the API's contract, and the Infisical that
//! accepts its OIDC tokens.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};

use super::cloud::GITHUB_TOKEN;

pub const WORKFLOW: &str = ".github/workflows/testbed-fallback.yml";
/// What a runner shows to be given an OIDC token.
pub const RUNNER_TOKEN: &str = "runner-token";
pub const SECRET: &str = "it's $(a) secret\nof two lines";

#[derive(Clone)]
pub struct GitHub {
    /// The bare repository.
    pub origin: PathBuf,
    facts: Arc<Mutex<Facts>>,
}

#[derive(Default)]
pub struct Facts {
    /// A run's id is its index.
    pub runs: Vec<Run>,
    /// Answer a dispatch with this and no body, as an older or a failing server does.
    pub dispatch_status: Option<StatusCode>,
    pub infisical_token_lives: bool,
}

#[derive(Clone, Default)]
pub struct Run {
    pub inputs: Value,
    pub conclusion: Option<&'static str>,
}

type Params = Query<BTreeMap<String, String>>;

impl GitHub {
    /// Also returns its URL.
    pub fn start(origin: PathBuf) -> (Self, String) {
        let github = Self { origin, facts: Arc::default() };
        let authorized = async |request: axum::extract::Request| {
            let known = bears(request.headers(), GITHUB_TOKEN)
                && request.headers().contains_key("user-agent");
            known.then_some(request).ok_or(StatusCode::UNAUTHORIZED)
        };
        let repository = Router::new()
            .route("/", get(async || Json(json!({ "default_branch": "main" }))))
            .route("/contents/{file}", get(contents))
            .route("/actions/workflows/{file}", get(workflow))
            .route("/actions/workflows/{file}/dispatches", post(dispatch))
            .route("/actions/runs/{id}", get(run))
            .route("/actions/runs/{id}/cancel", post(cancel))
            .layer(middleware::map_request(authorized));
        let router = Router::new()
            .nest("/repos/acme/shop", repository)
            .route("/oidc", get(oidc))
            .route("/api/v1/auth/oidc-auth/login", post(login))
            .route("/api/v1/auth/token/revoke", post(revoke))
            .route("/api/v4/secrets", get(secrets));
        let address = super::serve(router.with_state(github.clone()));
        (github, format!("http://{address}"))
    }

    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap()
    }

    pub fn file(&self, revision: &str, path: &str) -> Result<String, StatusCode> {
        let mut git = Command::new("git");
        let shown = git
            .arg("--git-dir")
            .arg(&self.origin)
            .args(["show", &format!("{revision}:{path}")])
            .output()
            .unwrap();
        shown
            .status
            .success()
            .then(|| String::from_utf8(shown.stdout).unwrap())
            .ok_or(StatusCode::NOT_FOUND)
    }

    /// A workflow counts only on the default branch.
    pub fn workflow(&self, path: &str) -> Result<Value, StatusCode> {
        Ok(serde_yaml_ng::from_str(&self.file("main", path)?).unwrap())
    }
}

fn bears(headers: &HeaderMap, token: &str) -> bool {
    headers.get("authorization").is_some_and(|value| *value == format!("Bearer {token}"))
}

async fn contents(
    State(github): State<GitHub>,
    Path(file): Path<String>,
    query: Params,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    assert_eq!(headers["accept"], "application/vnd.github.raw+json");
    github.file(&query["ref"], &file)
}

async fn workflow(
    State(github): State<GitHub>,
    Path(file): Path<String>,
) -> Result<Json<Value>, StatusCode> {
    github
        .workflow(&format!(".github/workflows/{file}"))
        .map(|_| Json(json!({ "state": "active" })))
}

async fn dispatch(
    State(github): State<GitHub>,
    Path(file): Path<String>,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Result<Response, StatusCode> {
    let workflow = github.workflow(&format!(".github/workflows/{file}"))?;
    let names = |inputs: &Value| inputs.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    if body["ref"] != "main"
        || names(&body["inputs"]) != names(&workflow["on"]["workflow_dispatch"]["inputs"])
    {
        return Err(StatusCode::UNPROCESSABLE_ENTITY);
    }
    let mut facts = github.facts();
    let status = facts.dispatch_status;
    if let Some(refusal) = status.filter(StatusCode::is_client_error) {
        return Err(refusal);
    }
    facts.runs.push(Run { inputs: body["inputs"].clone(), conclusion: None });
    Ok(match status {
        Some(status) => status.into_response(),
        None if headers["x-github-api-version"] != "2026-03-10" => {
            StatusCode::NO_CONTENT.into_response()
        }
        None => Json(json!({ "workflow_run_id": facts.runs.len() - 1 })).into_response(),
    })
}

async fn run(State(github): State<GitHub>, Path(id): Path<usize>) -> Json<Value> {
    Json(json!({ "conclusion": github.facts().runs[id].conclusion }))
}

async fn cancel(State(github): State<GitHub>, Path(id): Path<usize>) -> StatusCode {
    github.facts().runs[id].conclusion.get_or_insert("cancelled");
    StatusCode::ACCEPTED
}

async fn oidc(query: Params, headers: HeaderMap) -> Json<Value> {
    assert!(bears(&headers, RUNNER_TOKEN));
    Json(json!({ "value": format!("jwt for {}", query["audience"]) }))
}

async fn login(State(github): State<GitHub>, Json(body): Json<Value>) -> Json<Value> {
    assert_eq!(body, json!({ "identityId": "workflow-identity", "jwt": "jwt for testbed" }));
    github.facts().infisical_token_lives = true;
    Json(json!({ "accessToken": "access", "expiresIn": 2_592_000 }))
}

async fn revoke(State(github): State<GitHub>, Json(body): Json<Value>) {
    assert_eq!(body["accessToken"], "access");
    github.facts().infisical_token_lives = false;
}

async fn secrets(State(github): State<GitHub>, query: Params, headers: HeaderMap) -> Json<Value> {
    assert!(bears(&headers, "access") && github.facts().infisical_token_lives);
    assert_eq!([&query["projectId"], &query["environment"]], ["p", "dev"]);
    let hidden = query["secretPath"] != "/c i";
    let list = |pairs: &[(&str, &str)]| -> Value {
        let secret = |(key, value): &(&str, &str)| json!({ "secretKey": key, "secretValue": value, "secretValueHidden": hidden });
        pairs.iter().map(secret).collect()
    };
    Json(json!({
        "secrets": list(&[("TOKEN", SECRET), ("PATH", "/nowhere"), ("DATABASE_URL", "postgres://shared")]),
        "imports": [
            { "secrets": list(&[("TOKEN", "imported"), ("IMPORTED", "first")]) },
            { "secrets": list(&[("IMPORTED", "last")]) },
        ],
    }))
}
