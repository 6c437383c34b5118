//! The API's client: signs each call, and repeats it through throttling and lost replies.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use http::StatusCode;
use reqwest::Url;

use crate::api::{Call, LOCAL_BOX_HEADER, VERSION_HEADER};
use crate::aws::Identity;
use crate::backoff::Backoff;
use crate::{BoxId, Problem, VERSION};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Just above the 30 s at which API Gateway cuts a request.
const CALL_TIMEOUT: Duration = Duration::from_secs(32);
const TRIES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub enum CallError {
    /// The control plane, or IAM before it, answered no.
    Refused(Problem),
    /// There was no answer. The call may or may not have taken effect.
    Silent(Problem),
}

impl From<CallError> for anyhow::Error {
    fn from(error: CallError) -> Self {
        let (CallError::Refused(problem) | CallError::Silent(problem)) = error;
        problem.into()
    }
}

#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    /// With no trailing slash.
    base: String,
    /// How users name this fleet.
    endpoint: String,
    proof: Proof,
}

/// How the control plane learns who calls.
#[derive(Clone, Debug)]
enum Proof {
    Signature { identity: Arc<Identity>, region: Option<String> },
    Socket { as_box: Option<BoxId> },
}

impl Client {
    /// A client of the stack at `endpoint`.
    pub fn remote(endpoint: &str, identity: Arc<Identity>) -> anyhow::Result<Self> {
        let bad = |why: String| {
            let hint = "use the `endpoint` line that `cargo xtask deploy` printed";
            Problem::new(format!("the endpoint {endpoint:?} {why}"), hint)
        };
        let url = Url::parse(endpoint).map_err(|error| bad(format!("is not a URL: {error}")))?;
        let host = url.host_str().unwrap_or_default();
        let loopback = matches!(host, "127.0.0.1" | "localhost" | "[::1]");
        if !(url.scheme() == "https" || url.scheme() == "http" && loopback) {
            return Err(bad("is not https".into()).into());
        }
        let region = host.split_once(".execute-api.").and_then(|(_, rest)| rest.split('.').next());
        let base = url.as_str().trim_end_matches('/').to_owned();
        Ok(Self {
            http: http_client().build()?,
            endpoint: base.clone(),
            base,
            proof: Proof::Signature { identity, region: region.map(str::to_owned) },
        })
    }

    /// A client of the local control plane: its user, or one of its boxes.
    pub fn local(socket: &Path, as_box: Option<BoxId>) -> anyhow::Result<Self> {
        // With no roots to load, the client is ready at once.
        let http = http_client().unix_socket(socket).tls_certs_only([]).no_proxy().build()?;
        let endpoint = format!("unix:{}", socket.display());
        Ok(Self { http, base: "http://local".into(), endpoint, proof: Proof::Socket { as_box } })
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// The stack's AWS region.
    pub async fn region(&self) -> anyhow::Result<String> {
        let Proof::Signature { identity, region } = &self.proof else {
            anyhow::bail!("a local fleet is in no AWS region");
        };
        match region {
            Some(region) => Ok(region.clone()),
            None => identity.region().await.context(Problem::new(
                "the endpoint names no AWS region",
                "set AWS_REGION to the stack's region",
            )),
        }
    }

    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, CallError> {
        let is_silent = |error: &CallError| matches!(error, CallError::Silent(_));
        Backoff::doubling(FIRST_PAUSE).retry(TRIES, || self.call_once(call), is_silent).await
    }

    pub async fn call_once<C: Call>(&self, call: &C) -> Result<C::Reply, CallError> {
        let request = self.request(call).await;
        let request = request.map_err(|error| CallError::Refused(Problem::of(&error)))?;
        let silent = |error: anyhow::Error| {
            CallError::Silent(Problem::new(
                format!("no answer from {}: {error:#}", self.endpoint),
                "check the network and the endpoint; `testbed doctor` tests both",
            ))
        };
        let unsent = |error: reqwest::Error| silent(error.without_url().into());
        let response = self.http.execute(request).await.map_err(unsent)?;
        let status = response.status();
        let body = response.bytes().await.map_err(unsent)?;
        if status.is_success() {
            serde_json::from_slice(&body).map_err(|error| silent(error.into()))
        } else if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            Err(silent(anyhow!("{status}")))
        } else {
            Err(CallError::Refused(refusal(status, &body)))
        }
    }

    async fn request<C: Call>(&self, call: &C) -> anyhow::Result<reqwest::Request> {
        let mut request = http::Request::post(format!("{}{}", self.base, C::PATH))
            .header(http::header::CONTENT_TYPE, "application/json")
            .header(VERSION_HEADER, VERSION)
            .body(serde_json::to_vec(call)?)?;
        match &self.proof {
            Proof::Signature { identity, .. } => {
                let region = self.region().await?;
                identity.sign(&mut request, "execute-api", &region).await?;
            }
            Proof::Socket { as_box: Some(id) } => {
                request.headers_mut().insert(LOCAL_BOX_HEADER, id.as_str().parse()?);
            }
            Proof::Socket { as_box: None } => {}
        }
        Ok(request.try_into()?)
    }
}

/// The start of every HTTP client that testbed makes: our TLS provider, and bounded waits.
pub fn http_client() -> reqwest::ClientBuilder {
    crate::tls::install_provider();
    reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(CALL_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
}

/// API Gateway's own refusals have a `message` too, but never a hint.
fn refusal(status: StatusCode, body: &[u8]) -> Problem {
    let said = serde_json::from_slice(body).unwrap_or_else(|_| Problem::plain(status.to_string()));
    if said.hint.is_some() || !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        return said;
    }
    let untimely = ["Signature expired", "Signature not yet current"];
    let hint = if untimely.iter().any(|text| said.message.contains(text)) {
        "this machine's clock is wrong: set it, then run `testbed doctor`"
    } else {
        "if your credentials have expired, run `aws sso login`; else ask for the callers' policy"
    };
    Problem::new(format!("AWS refused the call: {said}"), hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes one call to a server that gives these statuses in turn, and counts the requests.
    async fn call_through(statuses: &'static [u16]) -> (Result<(), CallError>, usize) {
        use std::io::{BufRead, BufReader, Read, Write};

        let socket = std::env::temp_dir().join(format!("testbed-{}.sock", crate::JobId::random()));
        let listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
        let (count, counted) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            for (status, stream) in statuses.iter().zip(listener.incoming()) {
                let mut request = BufReader::new(stream.unwrap());
                request.skip_until(b'{').unwrap();
                request.read_exact(&mut [0; br#""limit":1}"#.len()]).unwrap();
                count.send(()).unwrap();
                let reply = format!(
                    "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 2\r\n\r\n[]"
                );
                request.get_mut().write_all(reply.as_bytes()).unwrap();
            }
        });
        let answer =
            Client::local(&socket, None).unwrap().call(&crate::api::Jobs { limit: 1 }).await;
        std::fs::remove_file(socket).unwrap();
        (answer.map(drop), counted.try_iter().count())
    }

    #[tokio::test]
    async fn a_throttled_call_is_repeated_and_a_refused_one_is_not() {
        assert!(matches!(call_through(&[429, 503, 200]).await, (Ok(()), 3)));
        assert!(matches!(call_through(&[400, 200]).await, (Err(CallError::Refused(_)), 1)));
        assert!(matches!(call_through(&[500; 9]).await, (Err(CallError::Silent(_)), 6)));
    }

    #[test]
    fn a_refusal_gets_the_hint_that_fits() {
        for (status, body, hint) in [
            (403, r#"{"message":"Signature expired: 20270104T090000Z"}"#, Some("clock")),
            (403, r#"{"message":"Forbidden"}"#, Some("aws sso login")),
            (403, "<html>", Some("aws sso login")),
            (403, r#"{"message":"no","hint":"our own"}"#, Some("our own")),
            (400, r#"{"message":"no"}"#, None),
        ] {
            let given = refusal(status.try_into().unwrap(), body.as_bytes()).hint;
            assert_eq!(given.is_some(), hint.is_some(), "{body}");
            assert!(given.unwrap_or_default().contains(hint.unwrap_or_default()), "{body}");
        }
    }
}
