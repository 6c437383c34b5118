//! What a job may ask for beside its command: a Postgres, and a Docker socket of its own.
//!
//! All that they create carries the sandbox's labels, so destroying the sandbox removes it.

mod docker;
mod gate;
pub mod postgres;
mod site;

use std::ffi::OsString;

use anyhow::Result;
use testbed_protocol::JobSpec;

use crate::sandbox::{Sandbox, Sandboxes};
use gate::Gate;
use site::Site;

/// The folder of the sandbox that holds the job's Docker socket.
const SOCKET_FOLDER: &str = "docker";

/// One attempt's services. [`Self::close`] must return before its sandbox is destroyed.
#[derive(Clone, Default)]
pub struct Services {
    gate: Gate,
}

impl Services {
    /// Starts what `spec` asks for, and returns the job's variables once it is ready. May be dropped.
    pub async fn start(
        &self,
        sandboxes: &Sandboxes,
        sandbox: &Sandbox,
        spec: &JobSpec,
        postgres_image: &str,
    ) -> Result<Vec<(String, OsString)>> {
        let mut variables = Vec::new();
        if spec.postgres {
            variables.extend(
                postgres::start(sandboxes, postgres_image, Site::of(sandbox)?, &self.gate).await?,
            );
        }
        if spec.docker {
            let gateway = self.serve_docker(sandboxes, sandbox).await?;
            let socket = sandbox.inside(SOCKET_FOLDER).join(docker::SOCKET);
            variables.extend([
                ("DOCKER_HOST", format!("unix://{}", socket.display())),
                ("TESTBED_DOCKER_ADDRESS", gateway.to_string()),
                ("TESTCONTAINERS_HOST_OVERRIDE", gateway.to_string()),
                // Its reaper wants the real socket, and has nothing to do here.
                ("TESTCONTAINERS_RYUK_DISABLED", "true".into()),
            ]);
        }
        Ok(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Serves a running job's Docker socket again, if it had one from an earlier agent.
    pub async fn resume(&self, sandboxes: &Sandboxes, sandbox: &Sandbox) -> Result<()> {
        if sandbox.outside(SOCKET_FOLDER).exists() {
            self.serve_docker(sandboxes, sandbox).await?;
        }
        Ok(())
    }

    /// Stops serving, and waits for whatever Docker is still creating.
    pub async fn close(&self) {
        self.gate.close().await;
    }

    async fn serve_docker(
        &self,
        sandboxes: &Sandboxes,
        sandbox: &Sandbox,
    ) -> Result<std::net::Ipv4Addr> {
        docker::serve(sandboxes, Site::of(sandbox)?, &self.gate, &sandbox.outside(SOCKET_FOLDER))
            .await
    }
}
