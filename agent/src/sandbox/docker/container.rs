//! A sandbox's container: no root, no capabilities, no log, and limits on memory and processes.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bollard::errors::Error;
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountBindOptions,
    MountBindOptionsPropagationEnum, MountType, NetworkCreateRequest, ResourcesUlimits,
};
use bollard::query_parameters::{CreateContainerOptions, RenameContainerOptions};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use testbed_protocol::{JobId, SandboxId, limits};

use super::boot::{self, BOOT};
use super::{Engine, Image, VIEW, bridge_options, change, labelled};
use crate::sandbox::cgroup::Cgroup;
use crate::sandbox::{HOME, WORKSPACE};

/// How long an init may take to connect before Docker is asked whether it has died.
const USUAL_BOOT: Duration = Duration::from_millis(500);

/// All is decided before anything is made, so that it can be written down first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Container {
    pub image: Image,
    /// The name of its network, and its own name until it is adopted.
    pub network: String,
    /// Whatever carries these is removed with the sandbox.
    pub labels: HashMap<String, String>,
    /// Containers under this cgroup share the job's limits. `None` where the agent cannot set them.
    pub cgroup_parent: Option<String>,
}

pub struct Start<'a> {
    pub view: &'a Path,
    /// Whether the view is a shared mount, whose later mounts the container is to follow.
    pub slave: bool,
    pub memory: u64,
}

impl Engine {
    pub async fn plan(&self, id: &SandboxId, image: &str) -> Result<Container> {
        Ok(Container {
            image: self.image(image).await?,
            network: format!("testbed-{id}"),
            labels: labelled::labels(&self.settings.box_id, id),
            cgroup_parent: self.prepared().await?.owns_cgroups.then(|| labelled::cgroup(id)),
        })
    }

    /// Makes and starts the container, and waits for its init to have `booted`.
    pub async fn start<T>(
        &self,
        container: &Container,
        start: Start<'_>,
        booted: impl Future<Output = T>,
    ) -> Result<T> {
        let (docker, name) = (self.client().await?, &container.network);
        let network = NetworkCreateRequest {
            name: name.clone(),
            labels: Some(container.labels.clone()),
            options: Some(bridge_options(self.settings.box_id.as_str(), name)),
            enable_ipv6: Some(false),
            ..Default::default()
        };

        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let body =
            describe(container, &start, &self.boot_folder(), self.prepared().await?.init.clone());
        // Docker looks for a container's network only at the start.
        let (network, created) = tokio::join!(
            change("create network", docker.create_network(network)),
            change("create container", docker.create_container(Some(options), body)),
        );
        network.context("cannot create its network")?;
        created.context("cannot create its container")?;
        change("start container", docker.start_container(name, None))
            .await
            .context("cannot start its container")?;
        if let Some(parent) = &container.cgroup_parent {
            Cgroup::at(parent).limit(start.memory)?;
        }
        let stopped = async {
            tokio::time::sleep(USUAL_BOOT).await;
            docker.wait_container(name, None).next().await
        };
        tokio::select! {
            booted = booted => Ok(booted),
            stopped = stopped => match stopped {
                Some(Err(Error::DockerContainerWaitError { code, .. })) => bail!("its container stopped at once, with status {code}"),
                Some(Err(error)) => Err(error.into()),
                _ => bail!("its container stopped at once"),
            },
        }
    }

    pub async fn rename(&self, container: &Container, job: &JobId) -> Result<()> {
        let options = RenameContainerOptions { name: format!("{}-job-{job}", container.network) };
        Ok(change(
            "rename container",
            self.client().await?.rename_container(&container.network, options),
        )
        .await?)
    }
}

fn describe(
    container: &Container,
    start: &Start,
    boot_folder: &Path,
    init: Vec<String>,
) -> ContainerCreateBody {
    let bind = |source: &Path, target: &str| Mount {
        typ: Some(MountType::BIND),
        source: Some(source.display().to_string()),
        target: Some(target.into()),
        read_only: Some(true),
        ..Default::default()
    };
    let propagation = start.slave.then_some(MountBindOptionsPropagationEnum::RSLAVE);
    let view = Mount {
        read_only: None,
        bind_options: Some(MountBindOptions { propagation, ..Default::default() }),
        ..bind(start.view, VIEW)
    };
    // Without the agent's mounts the job owns its view. As mount points, these cannot be swapped for links.
    let pinned = [WORKSPACE, HOME].into_iter().filter(|_| !start.slave).map(|name| Mount {
        read_only: None,
        ..bind(&start.view.join(name), &format!("{VIEW}/{name}"))
    });
    let (memory, (uid, gid)) = (Some(start.memory as i64), boot::user());
    let host_config = HostConfig {
        mounts: Some(
            [
                view,
                bind(boot_folder, BOOT),
                bind(&boot_folder.join("passwd"), "/etc/passwd"),
                bind(&boot_folder.join("group"), "/etc/group"),
            ]
            .into_iter()
            .chain(pinned)
            .collect(),
        ),
        network_mode: Some(container.network.clone()),
        cgroup_parent: container.cgroup_parent.clone(),
        memory,
        memory_swap: memory,
        // Browsers need far more than Docker's 64 MB. What they use counts as the job's memory.
        shm_size: memory,
        pids_limit: Some(limits::PROCESSES as i64),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        // A core file would hold the job's secrets.
        ulimits: Some(vec![ResourcesUlimits {
            name: Some("core".into()),
            soft: Some(0),
            hard: Some(0),
        }]),
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        init: Some(false),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(container.image.digest.clone()),
        entrypoint: Some(init),
        working_dir: Some(VIEW.into()),
        user: Some(format!("{uid}:{gid}")),
        labels: Some(container.labels.clone()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        host_config: Some(host_config),
        ..Default::default()
    }
}
