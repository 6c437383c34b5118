//! What the disk guard may take from a Docker that is the box's own.

use std::collections::HashMap;

use anyhow::{Context, Result};
use bollard::Docker;
use bollard::query_parameters::{
    InspectImageOptions, ListContainersOptions, ListImagesOptions, PruneContainersOptionsBuilder,
    RemoveImageOptions,
};
use tokio::runtime::Handle;

use super::{Cache, Evictable, EvictableKind};
use crate::sandbox::{BOX_LABEL, Sandboxes, has_status};
use crate::settings::Settings;

pub struct OwnDocker {
    sandboxes: Sandboxes,
    /// The box's job and Postgres images, which stay even if they were pulled.
    kept: Vec<String>,
}

impl OwnDocker {
    /// `None` in local mode, where Docker is the user's even if the volume is not.
    pub fn of(settings: &Settings, sandboxes: &Sandboxes) -> Option<Self> {
        let kept = settings.image.iter().chain([&settings.postgres_image]).cloned().collect();
        settings.local.is_none().then(|| Self { sandboxes: sandboxes.clone(), kept })
    }

    /// Removes stopped containers and dangling images. A sandbox's containers, which its job may
    /// start again, are left for the sandbox's own clean-up.
    pub async fn prune(&self) -> Result<()> {
        let docker = self.sandboxes.docker().await?;
        let unowned = HashMap::from([("label!", vec![BOX_LABEL])]);
        let unowned = PruneContainersOptionsBuilder::new().filters(&unowned).build();
        let containers = docker.prune_containers(Some(unowned)).await;
        let images = remove_nameless(&docker).await;
        containers.context("cannot remove stopped containers")?;
        images.context("cannot remove dangling images")
    }

    /// Says whether the image is gone.
    async fn remove(&self, image: &str) -> Result<bool> {
        let docker = self.sandboxes.docker().await?;
        // Its pull failed.
        let Some(id) = id_of(&docker, image).await? else { return Ok(true) };
        // By id: an image may have several names, and Docker would take one from an image in use.
        let all = ListContainersOptions { all: true, ..Default::default() };
        let containers = docker.list_containers(Some(all)).await?;
        let mut needed: Vec<_> = containers.into_iter().filter_map(|it| it.image_id).collect();
        for kept in &self.kept {
            needed.extend(id_of(&docker, kept).await?);
        }
        if needed.contains(&id) {
            return Ok(false);
        }
        docker.remove_image(image, None::<RemoveImageOptions>, None).await?;
        Ok(true)
    }
}

/// Docker's own prune would also take an image that is named by its digest alone, as a pinned one is.
async fn remove_nameless(docker: &Docker) -> Result<()> {
    for image in docker.list_images(None::<ListImagesOptions>).await? {
        if image.repo_tags.iter().chain(&image.repo_digests).all(|name| name.starts_with("<none>"))
        {
            match docker.remove_image(&image.id, None::<RemoveImageOptions>, None).await {
                // A container has it.
                Err(error) if has_status(&error, 409) => {}
                removed => drop(removed?),
            }
        }
    }
    Ok(())
}

async fn id_of(docker: &Docker, image: &str) -> Result<Option<String>> {
    match docker.inspect_image(image, None::<InspectImageOptions>).await {
        Err(error) if has_status(&error, 404) => Ok(None),
        found => Ok(found?.id),
    }
}

impl Cache for OwnDocker {
    fn evictable(&self) -> Result<Vec<Evictable>> {
        let item = |(path, last_used)| Evictable { path, kind: EvictableKind::Fetched, last_used };
        Ok(self.sandboxes.pulled().idle().map(item).collect())
    }

    fn evict(&self, item: &Evictable) -> Result<bool> {
        let remove = async |image: &str| {
            self.remove(image).await.with_context(|| format!("cannot remove the image {image}"))
        };
        Handle::current().block_on(self.sandboxes.pulled().give_up(&item.path, remove))
    }
}
