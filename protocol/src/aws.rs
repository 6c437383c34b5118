//! The standard AWS credential chain, and SigV4.

use std::time::SystemTime;

use anyhow::Context;
use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use tokio::sync::{Mutex, OnceCell};

use crate::Problem;

const RENEW_EARLY: std::time::Duration = std::time::Duration::from_secs(120);

/// The SDK's configuration from the environment, with our TLS provider.
pub async fn config() -> SdkConfig {
    let http = aws_smithy_http_client::Builder::new()
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .build_https();
    aws_config::from_env().http_client(http).load().await
}

/// This process's AWS identity, looked up on first use and again shortly before it expires.
#[derive(Debug, Default)]
pub struct Identity {
    config: OnceCell<SdkConfig>,
    credentials: Mutex<Option<Credentials>>,
}

impl Identity {
    pub async fn region(&self) -> Option<String> {
        self.config.get_or_init(config).await.region().map(ToString::to_string)
    }

    pub async fn credentials(&self) -> anyhow::Result<Credentials> {
        let mut held = self.credentials.lock().await;
        let soon = SystemTime::now() + RENEW_EARLY;
        if let Some(fresh) = held.as_ref().filter(|held| held.expiry().is_none_or(|at| at > soon)) {
            return Ok(fresh.clone());
        }
        let chain = self.config.get_or_init(config).await.credentials_provider();
        let found = chain.context("no credential chain")?.provide_credentials().await;
        let found = found.context(Problem::new(
            "cannot get AWS credentials",
            "run `aws sso login`, or set AWS_PROFILE to a profile with the callers' policy",
        ))?;
        Ok(held.insert(found).clone())
    }

    /// Adds the SigV4 headers to `request`.
    pub async fn sign<Body: AsRef<[u8]>>(
        &self,
        request: &mut http::Request<Body>,
        service: &str,
        region: &str,
    ) -> anyhow::Result<()> {
        let identity = self.credentials().await?.into();
        let parameters = aws_sigv4::sign::v4::SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name(service)
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()?;
        let headers = request.headers().iter();
        let signable = SignableRequest::new(
            request.method().as_str(),
            request.uri().to_string(),
            headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?))),
            SignableBody::Bytes(request.body().as_ref()),
        )?;
        let signed = aws_sigv4::http_request::sign(signable, &parameters.into())?;
        signed.into_parts().0.apply_to_request_http1x(request);
        Ok(())
    }
}
