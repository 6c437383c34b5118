//! A stand-in for Infisical, and for the STS behind it, that holds a client to their contract.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub const IDENTITY: &str = "box-identity";
pub const ACCESS_KEY: &str = "AKIDBOX";
pub const SECRET_KEY: &str = "not-a-real-key";
pub const SESSION_TOKEN: &str = "not-a-real-session";

#[derive(Default)]
pub struct Vault {
    /// The answer for each path of project `p1` in environment `ci`.
    pub folders: BTreeMap<String, Value>,
    /// Statuses for the next logins.
    pub login_failures: VecDeque<u16>,
    /// While set, reads wait.
    pub stalled: bool,
    pub live_tokens: BTreeSet<String>,
    pub reads: Vec<String>,
}

type Shared = Arc<Mutex<Vault>>;
type Answer = Result<Json<Value>, (StatusCode, Json<Value>)>;

/// Stops when dropped.
pub struct Infisical {
    pub url: String,
    vault: Shared,
    _runtime: tokio::runtime::Runtime,
}

impl Infisical {
    pub fn start() -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (url, vault) =
            (format!("http://{}", listener.local_addr().unwrap()), Shared::default());
        let routes = Router::new()
            .route("/api/v1/auth/aws-auth/login", post(login))
            .route("/api/v1/auth/token/revoke", post(revoke))
            .route("/api/v4/secrets", get(list));
        runtime.spawn(axum::serve(listener, routes.with_state(vault.clone())).into_future());
        Self { url, vault, _runtime: runtime }
    }

    pub fn vault(&self) -> MutexGuard<'_, Vault> {
        self.vault.lock().unwrap()
    }

    pub fn put(&self, path: &str, secrets: &[(&str, &str)], imported: &[(&str, &str)]) {
        let list = |secrets: &[(&str, &str)]| -> Value {
            let one = |(key, value): &(&str, &str)| json!({ "secretKey": key, "secretValue": value, "secretValueHidden": false });
            secrets.iter().map(one).collect()
        };
        let imports =
            json!([{ "secretPath": "/common", "environment": "ci", "secrets": list(imported) }]);
        self.vault()
            .folders
            .insert(path.into(), json!({ "secrets": list(secrets), "imports": imports }));
    }
}

fn failure(status: u16, message: &str) -> (StatusCode, Json<Value>) {
    (status.try_into().unwrap(), Json(json!({ "statusCode": status, "message": message })))
}

async fn login(State(vault): State<Shared>, Json(request): Json<Value>) -> Answer {
    let mut vault = vault.lock().unwrap();
    if let Some(status) = vault.login_failures.pop_front() {
        return Err(failure(status, "Not now"));
    }
    if request["identityId"] != IDENTITY || sts_accepts(&request) != Some(true) {
        return Err(failure(401, "Access denied"));
    }
    let token = format!("token-{:x}", fastrand::u64(..));
    vault.live_tokens.insert(token.clone());
    Ok(Json(
        json!({ "accessToken": token, "expiresIn": 2592000, "accessTokenMaxTTL": 2592000, "tokenType": "Bearer" }),
    ))
}

async fn revoke(State(vault): State<Shared>, Json(request): Json<Value>) -> Answer {
    match vault
        .lock()
        .unwrap()
        .live_tokens
        .remove(request["accessToken"].as_str().unwrap_or_default())
    {
        true => Ok(Json(json!({ "message": "Revoked" }))),
        false => Err(failure(401, "No such token")),
    }
}

async fn list(
    State(vault): State<Shared>,
    headers: HeaderMap,
    Query(query): Query<BTreeMap<String, String>>,
) -> Answer {
    vault.lock().unwrap().reads.push(query["secretPath"].clone());
    while vault.lock().unwrap().stalled {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    let vault = vault.lock().unwrap();
    if !vault.live_tokens.iter().any(|token| headers["authorization"] == format!("Bearer {token}"))
    {
        return Err(failure(401, "No such token"));
    }
    let here = query["projectId"] == "p1"
        && query["environment"] == "ci"
        && !query.contains_key("recursive");
    let folder = vault.folders.get(&query["secretPath"]).filter(|_| here);
    folder.cloned().map(Json).ok_or_else(|| failure(404, "Folder not found"))
}

/// Checks Signature Version 4 from its definition, without the library that the agent signs with.
fn sts_accepts(request: &Value) -> Option<bool> {
    let decoded = |field: &str| STANDARD.decode(request[field].as_str()?).ok();
    let body = decoded("iamRequestBody")?;
    let mut headers: BTreeMap<String, String> =
        serde_json::from_slice(&decoded("iamRequestHeaders")?).ok()?;
    // Infisical adds this when it sends the request on, and the makers' SDKs sign it.
    headers.insert("content-length".into(), body.len().to_string());
    let header = |name: &str| {
        headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    };
    let part =
        |name| header("authorization")?.split([' ', ',']).find_map(|part| part.strip_prefix(name));
    let (key, scope) = part("Credential=")?.split_once('/')?;
    let [_, region, "sts", "aws4_request"] = scope.split('/').collect::<Vec<_>>()[..] else {
        return None;
    };

    let names = part("SignedHeaders=")?;
    let signed: String = names
        .split(';')
        .map(|name| Some(format!("{name}:{}\n", header(name)?)))
        .collect::<Option<_>>()?;
    let method = request["iamHttpRequestMethod"].as_str()?;
    let canonical =
        format!("{method}\n/\n\n{signed}\n{names}\n{}", hex::encode(Sha256::digest(&body)));
    let text = format!(
        "AWS4-HMAC-SHA256\n{}\n{scope}\n{}",
        header("x-amz-date")?,
        hex::encode(Sha256::digest(canonical))
    );
    let signature = scope
        .split('/')
        .chain([text.as_str()])
        .fold(format!("AWS4{SECRET_KEY}").into_bytes(), hmac);
    Some(
        key == ACCESS_KEY
            && header("x-amz-security-token")? == SESSION_TOKEN
            && *header("host")? == format!("sts.{region}.amazonaws.com")
            && body == b"Action=GetCallerIdentity&Version=2011-06-15"
            && part("Signature=")? == hex::encode(signature),
    )
}

fn hmac(mut key: Vec<u8>, text: &str) -> Vec<u8> {
    key.resize(64, 0);
    let padded =
        |pad: u8| Sha256::new_with_prefix(key.iter().map(|byte| byte ^ pad).collect::<Vec<_>>());
    padded(0x5c).chain_update(padded(0x36).chain_update(text).finalize()).finalize().to_vec()
}
