//! Where a job's services run: beside its container, on its network, under its limits.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use testbed_protocol::{Problem, SandboxId};

use crate::sandbox::Sandbox;

#[derive(Clone)]
pub struct Site {
    pub id: SandboxId,
    pub network: String,
    /// Whatever carries these is removed with the sandbox.
    pub labels: BTreeMap<String, String>,
    /// Without one, each container has the job's memory limit to itself.
    pub cgroup_parent: Option<String>,
    pub memory: u64,
}

impl Site {
    pub fn of(sandbox: &Sandbox) -> Result<Self> {
        let container = sandbox.container().context(Problem::new(
            "--postgres and --docker need a job that runs in a container",
            "name an image with --image, or with `image` in testbed.toml",
        ))?;
        Ok(Self {
            id: sandbox.id().clone(),
            network: container.network.clone(),
            labels: container.labels.clone().into_iter().collect(),
            cgroup_parent: container.cgroup_parent.clone(),
            memory: sandbox.spec().memory,
        })
    }
}
