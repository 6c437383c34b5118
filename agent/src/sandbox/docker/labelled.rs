//! Finds and removes what Docker holds for a sandbox. Labels are all that it needs, so it works after any crash.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use bollard::Docker;
use bollard::errors::Error;
use bollard::query_parameters::{
    ListContainersOptions, ListNetworksOptions, ListVolumesOptions, RemoveContainerOptions,
    RemoveVolumeOptions,
};
use futures::future::join_all;
use testbed_protocol::{BoxId, SandboxId};

use super::{Engine, change, has_status};
use crate::sandbox::cgroup::Cgroup;

pub const BOX_LABEL: &str = "testbed.box";
const SANDBOX_LABEL: &str = "testbed.sandbox";

type Labels = HashMap<String, String>;

pub fn labels(box_id: &BoxId, id: &SandboxId) -> Labels {
    [(BOX_LABEL.into(), box_id.to_string()), (SANDBOX_LABEL.into(), id.to_string())].into()
}

pub fn cgroup(id: &SandboxId) -> String {
    format!("/testbed-{id}")
}

/// In the order of removal: a container holds on to the other two.
#[derive(Clone, Copy)]
enum Kind {
    Container,
    Network,
    Volume,
}

const KINDS: [Kind; 3] = [Kind::Container, Kind::Network, Kind::Volume];

impl Kind {
    /// The id and labels of each that has all of `labels`.
    async fn find(self, docker: &Docker, labels: &Labels) -> Result<Vec<(String, Labels)>, Error> {
        let terms = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let filters = Some(HashMap::from([("label".into(), terms)]));
        Ok(match self {
            Self::Container => {
                let options = ListContainersOptions { all: true, filters, ..Default::default() };
                let found = docker.list_containers(Some(options)).await?;
                found.into_iter().filter_map(|found| found.id.zip(found.labels)).collect()
            }
            Self::Network => {
                let found = docker.list_networks(Some(ListNetworksOptions { filters })).await?;
                found.into_iter().filter_map(|network| network.id.zip(network.labels)).collect()
            }
            Self::Volume => {
                let found =
                    docker.list_volumes(Some(ListVolumesOptions { filters })).await?.volumes;
                found.into_iter().flatten().map(|volume| (volume.name, volume.labels)).collect()
            }
        })
    }

    async fn remove(self, docker: &Docker, id: &str) -> Result<(), Error> {
        let removed = match self {
            Self::Container => {
                let options = RemoveContainerOptions { force: true, v: true, link: false };
                change("remove container", docker.remove_container(id, Some(options))).await
            }
            Self::Network => change("remove network", docker.remove_network(id)).await,
            Self::Volume => {
                change("remove volume", docker.remove_volume(id, None::<RemoveVolumeOptions>)).await
            }
        };
        removed.or_else(|error| if has_status(&error, 404) { Ok(()) } else { Err(error) })
    }

    async fn remove_all(self, docker: &Docker, labels: &Labels) -> Result<(), Error> {
        let found = self.find(docker, labels).await?;
        join_all(found.iter().map(|(id, _)| self.remove(docker, id))).await.into_iter().collect()
    }
}

impl Engine {
    pub async fn list(&self) -> Result<BTreeSet<SandboxId>> {
        let mut ids = BTreeSet::new();
        if let Some(docker) = self.client_if_relevant().await? {
            let of_this_box = self.box_labels();
            for kind in KINDS {
                let found =
                    kind.find(docker, &of_this_box).await.context("Docker does not answer")?;
                ids.extend(
                    found.iter().filter_map(|(_, labels)| labels.get(SANDBOX_LABEL)?.parse().ok()),
                );
            }
        }
        Ok(ids)
    }

    pub async fn remove(&self, id: &SandboxId) -> Result<()> {
        self.remove_labelled(labels(&self.settings.box_id, id)).await?;
        Cgroup::at(&cgroup(id)).remove().context("cannot remove its cgroup")
    }

    /// Removes what the box has besides sandboxes too, such as a health probe's container.
    pub async fn purge(&self) -> Result<()> {
        self.remove_labelled(self.box_labels()).await
    }

    fn box_labels(&self) -> Labels {
        [(BOX_LABEL.into(), self.settings.box_id.to_string())].into()
    }

    async fn remove_labelled(&self, labels: Labels) -> Result<()> {
        let Some(docker) = self.client_if_relevant().await? else {
            return Ok(());
        };
        let mut removed = Ok(());
        for kind in KINDS {
            removed = removed.and(kind.remove_all(docker, &labels).await);
        }
        Ok(removed?)
    }

    /// A box that has never made a container needs no Docker, and asks only one that it was pointed at.
    async fn client_if_relevant(&self) -> Result<Option<&Docker>> {
        if self.boot_folder().exists() {
            self.client().await.map(Some)
        } else if self.settings.docker_host.is_some() {
            Ok(self.client().await.ok())
        } else {
            Ok(None)
        }
    }
}
