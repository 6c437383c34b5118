//! The three calls to Infisical. Each has a deadline, and no error carries a token or a value.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::{RequestBuilder, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;
use testbed_protocol::api::{Grant, Infisical};
use testbed_protocol::aws::Identity;
use testbed_protocol::backoff::Backoff;
use testbed_protocol::client::http_client;
use testbed_protocol::{Problem, limits};

use super::variables::Listing;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(600);
/// Each secret comes with its comment, tags and ids.
const REPLY_BYTES: usize = 32 * limits::SECRET_BYTES;
const WHO_AM_I: &str = "Action=GetCallerIdentity&Version=2011-06-15";

#[derive(Debug, thiserror::Error)]
#[error("{status}{said}")]
struct Refused {
    status: StatusCode,
    said: String,
}

impl Refused {
    fn may_pass(&self) -> bool {
        self.status.is_server_error() || self.status == StatusCode::TOO_MANY_REQUESTS
    }
}

pub struct Session {
    http: reqwest::Client,
    url: String,
    token: SecretString,
}

impl Session {
    pub async fn login(server: &Infisical, identity: &Identity) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Reply {
            access_token: SecretString,
        }

        let http = http_client().timeout(CALL_TIMEOUT).build()?;
        let url = server.url.trim_end_matches('/').to_owned();
        let request = http.post(format!("{url}/api/v1/auth/aws-auth/login")).json(&json!({
            "identityId": server.identity_id,
            "iamHttpRequestMethod": "POST",
            "iamRequestBody": STANDARD.encode(WHO_AM_I),
            "iamRequestHeaders": STANDARD.encode(signed_headers(identity).await?),
        }));
        let reply: Reply = call(request).await.context(Problem::new(
            format!("cannot log in to Infisical at {url}"),
            "check that Infisical is up and that its identity allows the boxes' role; \
             jobs without secrets still run",
        ))?;
        Ok(Self { http, url, token: reply.access_token })
    }

    pub async fn list(&self, grant: &Grant) -> Result<Listing> {
        let place = [
            ("projectId", &grant.project_id),
            ("environment", &grant.environment),
            ("secretPath", &grant.path),
        ];
        let request = self.http.get(format!("{}/api/v4/secrets", self.url)).query(&place);
        call(request.bearer_auth(self.token.expose_secret())).await.context(Problem::new(
            format!("cannot read the grant {:?} from Infisical", grant.name),
            format!(
                "check that the boxes' identity may read {} in {}",
                grant.path, grant.environment
            ),
        ))
    }

    pub async fn revoke(self) -> Result<()> {
        let request = self.http.post(format!("{}/api/v1/auth/token/revoke", self.url));
        let request = request.json(&json!({ "accessToken": self.token.expose_secret() }));
        let revoked = call::<IgnoredAny>(request).await;
        revoked.map(drop).context("cannot revoke an Infisical token")
    }
}

/// The headers, as JSON, of a request that Infisical sends to STS to learn who we are.
async fn signed_headers(identity: &Identity) -> Result<String> {
    // Infisical takes the region from the signature, so any will do.
    let region = identity.region().await.unwrap_or("us-east-1".into());
    let host = format!("sts.{region}.amazonaws.com");
    let mut request = http::Request::post(format!("https://{host}/"))
        .header("host", host)
        .header("content-type", "application/x-www-form-urlencoded; charset=utf-8")
        .body(WHO_AM_I)?;
    identity.sign(&mut request, "sts", &region).await?;
    let headers =
        request.headers().iter().map(|(name, value)| Ok((name.as_str(), value.to_str()?)));
    Ok(serde_json::to_string(&headers.collect::<Result<BTreeMap<_, _>>>()?)?)
}

async fn call<Reply: DeserializeOwned>(request: RequestBuilder) -> Result<Reply> {
    let once = || async { send(request.try_clone().context("the request is not valid")?).await };
    let may_pass = |error: &anyhow::Error| error.downcast_ref().is_none_or(Refused::may_pass);
    let body = Backoff::doubling(FIRST_PAUSE).retry(TRIES, once, may_pass).await?;
    // The parser's own message may quote the body.
    serde_json::from_slice(&body).map_err(|_| anyhow!("the answer is not Infisical's"))
}

async fn send(request: RequestBuilder) -> Result<Vec<u8>> {
    let mut response = request.send().await.map_err(reqwest::Error::without_url)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(&chunk);
        ensure!(body.len() <= REPLY_BYTES, "the answer is over {REPLY_BYTES} bytes");
    }
    let status = response.status();
    if status.is_success() {
        return Ok(body);
    }
    let said = serde_json::from_slice::<Problem>(&body).map(|said| format!(": {said}"));
    Err(Refused { status, said: said.unwrap_or_default() }.into())
}
