//! The real Docker socket, as raw HTTP: a typed client would drop what it does not know from answers.

use std::path::Path;

use http::Method;
use reqwest::{RequestBuilder, Response};
use serde_json::Value;

use super::refusal::{Refusal, Result};

#[derive(Clone)]
pub struct Engine(reqwest::Client);

impl Engine {
    /// Calls have no deadline of their own: logs and waits last as long as the job wants.
    pub fn at(socket: &Path) -> anyhow::Result<Self> {
        testbed_protocol::tls::install_provider();
        let client = reqwest::Client::builder()
            .unix_socket(socket)
            .tls_certs_only([])
            .redirect(reqwest::redirect::Policy::none())
            .pool_max_idle_per_host(0);
        Ok(Self(client.build()?))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.0.request(method, format!("http://docker{path}"))
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        json(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<()> {
        send(self.request(Method::POST, path).json(body)).await.map(drop)
    }
}

/// Sends a request, and turns Docker's own refusal into ours.
pub async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await?;
    let status = response.status();
    if !status.is_client_error() && !status.is_server_error() {
        return Ok(response);
    }
    let said: Value = response.json().await.unwrap_or_default();
    Err(Refusal { status, message: said["message"].as_str().unwrap_or(status.as_str()).to_owned() })
}

pub async fn json(request: RequestBuilder) -> Result<Value> {
    Ok(send(request).await?.json().await?)
}
