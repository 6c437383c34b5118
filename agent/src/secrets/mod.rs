//! Secrets: read from Infisical, held in memory only, and masked in a job's output.
//!
//! The control plane decides which grants a job gets. The token that reads them has all the rights
//! of the box's identity, so it never leaves this module and is revoked as soon as it has served.

pub mod forms;
mod infisical;
mod mask;
mod variables;

use std::sync::Arc;

use anyhow::{Context, Result};
use secrecy::SecretString;
use testbed_protocol::Problem;
use testbed_protocol::api::{Grant, Infisical};
use testbed_protocol::aws::Identity;

use infisical::Session;
pub use mask::Masker;

#[derive(Clone, Default)]
pub struct Secrets {
    server: Option<Infisical>,
    identity: Arc<Identity>,
}

impl Secrets {
    pub fn new(server: Option<Infisical>) -> Self {
        Self { server, ..Self::default() }
    }

    /// The variables of the grants that `names` picks from `allowed`. A later grant wins.
    pub async fn fetch(
        &self,
        names: &[String],
        allowed: &[Grant],
    ) -> Result<Vec<(String, SecretString)>> {
        let Some(first) = names.first() else {
            return Ok(Vec::new());
        };
        let server = self.server.clone().context(Problem::new(
            format!("cannot serve the grant {first:?}: this fleet has no Infisical"),
            "pass the values with `-e NAME`, or connect Infisical as docs/secrets.md describes",
        ))?;
        let grants = names.iter().map(|name| {
            let grant = allowed.iter().find(|grant| grant.name == *name).cloned();
            grant.with_context(|| format!("the job's claim did not name the grant {name:?}"))
        });
        self.read(server, grants.collect::<Result<_>>()?).await
    }

    pub fn has_infisical(&self) -> bool {
        self.server.is_some()
    }

    /// Logs in and out, if the fleet has an Infisical.
    pub async fn probe(&self) -> Result<()> {
        match self.server.clone() {
            Some(server) => self.read(server, Vec::new()).await.map(drop),
            None => Ok(()),
        }
    }

    async fn read(
        &self,
        server: Infisical,
        grants: Vec<Grant>,
    ) -> Result<Vec<(String, SecretString)>> {
        let identity = self.identity.clone();
        // A task of its own, so that the token is revoked even if the job is cancelled meanwhile.
        let task = tokio::spawn(async move {
            let session = Session::login(&server, &identity).await?;
            let listings =
                futures::future::try_join_all(grants.iter().map(|grant| session.list(grant))).await;
            if let Err(error) = session.revoke().await {
                tracing::warn!("{error:#}");
            }
            variables::merge(listings?)
        });
        task.await?
    }
}
