//! The Docker runtime: a container and a network for each sandbox, labelled with the box and the sandbox.
//!
//! Docker only makes and removes them. The command, its variables, its output and its status never pass through it.

mod boot;
mod container;
mod image;
mod labelled;
mod network;
mod pulled;

use std::path::PathBuf;

use anyhow::{Context, Result};
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::SystemInfoCgroupDriverEnum;
use testbed_protocol::Problem;
use tokio::sync::OnceCell;

pub use self::container::{Container, Start};
use self::image::Image;
pub use self::image::{is_image, is_name};
pub use self::labelled::BOX_LABEL;
pub use self::network::bridge_options;
pub use self::pulled::Pulled;
use super::Settings;
use crate::crash;

/// Where a container sees its sandbox's view.
pub const VIEW: &str = "/testbed";
/// The name that a job's user has in a container.
pub const USER: &str = "testbed";

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";

/// Every Docker call that changes something goes through here, so that tests can stop the agent on both sides of it.
pub async fn change<T>(name: &str, call: impl Future<Output = T>) -> T {
    crash::point(&format!("before docker {name}"));
    let answer = call.await;
    crash::point(&format!("after docker {name}"));
    answer
}

pub struct Engine {
    pub pulled: Pulled,
    settings: Settings,
    client: OnceCell<Docker>,
    prepared: OnceCell<Prepared>,
}

/// What is done and found out once, before the first container.
struct Prepared {
    /// The arguments that start the init in any image.
    init: Vec<String>,
    /// Whether the agent can put a limit on a parent cgroup. Those of Docker's systemd driver are systemd's.
    owns_cgroups: bool,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        let pulled = Pulled::new(settings.dir.join(".pulled"));
        Self { pulled, settings, client: OnceCell::new(), prepared: OnceCell::new() }
    }

    /// The engine must be on this machine, since it mounts the sandboxes' folders.
    pub fn socket(&self) -> Result<PathBuf> {
        let host = self.settings.docker_host.as_deref().unwrap_or(DEFAULT_HOST);
        let remote = || {
            Problem::new(
                format!("Docker at {host} is not on a Unix socket"),
                "set DOCKER_HOST to unix:///PATH, for an engine on this machine",
            )
        };
        Ok(host.strip_prefix("unix://").ok_or_else(remote)?.into())
    }

    pub async fn client(&self) -> Result<&Docker> {
        let socket = self.socket()?;
        let connect = || async {
            Docker::connect_with_host(&format!("unix://{}", socket.display()))?
                .negotiate_version()
                .await
        };
        self.client.get_or_try_init(connect).await.map_err(|error| {
            let message = format!("Docker does not answer at {}: {error}", socket.display());
            Problem::new(
                message,
                "a job with an image needs Docker: start it, or in local mode name no image",
            )
            .into()
        })
    }

    async fn prepared(&self) -> Result<&Prepared> {
        let prepare = || async {
            let driver = self.client().await?.info().await?.cgroup_driver;
            network::raise_firewall(&self.settings).await?;
            let folder = self.boot_folder();
            let init = tokio::task::spawn_blocking(move || boot::install(&folder))
                .await?
                .context("cannot install the init")?;
            let owns_cgroups = rustix::process::geteuid().is_root()
                && driver == Some(SystemInfoCgroupDriverEnum::CGROUPFS);
            Ok(Prepared { init, owns_cgroups })
        };
        self.prepared.get_or_try_init(prepare).await
    }

    /// Made before the first container, so it also tells that this box has used Docker.
    fn boot_folder(&self) -> PathBuf {
        self.settings.dir.join(".boot")
    }
}

pub fn has_status(error: &Error, status: u16) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code, .. } if *status_code == status)
}
