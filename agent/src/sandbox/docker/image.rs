//! Finds an image by its name, and pulls it if the box lacks it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bollard::query_parameters::{CreateImageOptions, InspectImageOptions};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use testbed_protocol::Problem;
use tokio::time::timeout;

use super::{Engine, change, has_status};

pub const PULL_TIMEOUT: Duration = Duration::from_mins(20);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub digest: String,
    /// Its own variables, as `NAME=VALUE`.
    pub env: Vec<String>,
}

impl Engine {
    pub async fn image(&self, name: &str) -> Result<Image> {
        let docker = self.client().await?;
        let unusable = |cause: &str| {
            Problem::new(
                format!("cannot get the image {name:?}: {cause}"),
                "check its name, and that the box may pull it",
            )
        };
        ensure!(is_image(name), unusable("that is not an image's name"));
        self.pulled.note_use(name).await;
        let inspect = || docker.inspect_image(name, None::<InspectImageOptions>);
        let found = match inspect().await {
            Err(error) if has_status(&error, 404) => {
                self.pulled.note_pull(name);
                let options =
                    CreateImageOptions { from_image: Some(with_tag(name)), ..Default::default() };
                let pull = docker
                    .create_image(Some(options), None, None)
                    .try_for_each(|_| async { Ok(()) });
                change("pull", timeout(PULL_TIMEOUT, pull))
                    .await
                    .map_err(|_| unusable("the pull took too long"))?
                    .map_err(|error| unusable(&error.to_string()))?;
                self.pulled.note_use(name).await;
                inspect().await
            }
            found => found,
        };
        let found = found.map_err(|error| unusable(&error.to_string()))?;
        Ok(Image {
            digest: found.id.context("Docker gave an image no id")?,
            env: found.config.and_then(|config| config.env).unwrap_or_default(),
        })
    }
}

/// Docker's rule for names. It leaves nothing that could change the meaning of a path.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

pub fn is_image(text: &str) -> bool {
    // A tag may also start with underscores.
    text.split(['/', ':', '@']).all(|part| is_name(part.trim_start_matches('_')))
}

/// Asked for a bare name, Docker pulls every tag.
pub fn with_tag(image: &str) -> String {
    let name = image.rsplit('/').next().unwrap_or(image);
    if name.contains(':') { image.into() } else { format!("{image}:latest") }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pull_names_one_tag() {
        assert_eq!(super::with_tag("host:5000/job"), "host:5000/job:latest");
        for whole in ["job:1", "acme/job@sha256:00"] {
            assert_eq!(super::with_tag(whole), whole);
        }
    }
}
