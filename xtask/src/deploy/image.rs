//! The boxes' image: its packed inputs, the version that follows from them, and the AMIs that this
//! version leaves behind.
//!
//! Image Builder never changes a component or recipe, so the version must change exactly when
//! something that goes into them does.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::account::Account;
use super::config::{Parameters, text};
use crate::process::root;

/// The same files give the same bytes, whatever their times and owners.
pub fn pack(agent: &Path, warm_store: Option<&Path>) -> Result<Vec<u8>> {
    let images = root().join("images");
    let mut files = vec![("testbed-agent".into(), agent.to_owned())];
    files.extend(warm_store.map(|lockfile| ("warm/pnpm-lock.yaml".into(), lockfile.to_owned())));
    for entry in walkdir::WalkDir::new(&images).sort_by_file_name() {
        let path = entry?.into_path();
        if path.is_file() {
            files.push((path.strip_prefix(&images)?.to_owned(), path));
        }
    }

    let mut archive = tar::Builder::new(Vec::new());
    for (name, path) in files {
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, bytes.as_slice())?;
    }
    Ok(archive.into_inner()?)
}

pub fn version(packed: &[u8], template: &Value, parameters: &Parameters) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(packed);
    for resource in ["ImageComponent", "ImageRecipe"] {
        let definition = template["Resources"][resource].to_string();
        hasher.update(definition.as_bytes());
        for (_, value) in parameters.iter().filter(|(name, _)| definition.contains(*name)) {
            hasher.update(value.as_bytes()).update(b"\0");
        }
    }
    // Each part must be below 2^30.
    let hash = hasher.finalize();
    let words = hash.as_bytes().as_chunks().0.iter().take(3);
    let parts: Vec<String> =
        words.map(|word| (u32::from_le_bytes(*word) >> 2).to_string()).collect();
    parts.join(".")
}

/// Removes the AMIs of other versions, with their snapshots. A box that runs needs neither.
pub fn remove_outdated(account: &Account, version: &str) -> Result<()> {
    let stack = &account.config.name;
    let parameter = format!("/imagebuilder/{stack}/box");
    let found = account.aws(&["ssm", "get-parameter", "--name", &parameter])?;
    let published = found["Parameter"]["Value"].as_str().context("no image is published")?;
    let filter = format!("Name=tag:testbed:stack,Values={stack}");
    let images = account.aws(&["ec2", "describe-images", "--owners=self", "--filters", &filter])?;
    for id in outdated(&images, version, published) {
        eprintln!("removing the outdated image {id}");
        let image = format!("--image-id={id}");
        account.aws(&["ec2", "deregister-image", "--delete-associated-snapshots", &image])?;
    }
    Ok(())
}

/// After a rollback, the published image can be of another version.
fn outdated(images: &Value, version: &str, published: &str) -> Vec<String> {
    let is_other = |tag: &Value| tag["Key"] == "testbed:recipe" && tag["Value"] != version;
    let images = images["Images"].as_array().into_iter().flatten();
    images
        .filter(|image| image["Tags"].as_array().is_some_and(|tags| tags.iter().any(is_other)))
        .map(|image| text(&image["ImageId"]))
        .filter(|id| id != published)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::deploy::config::tests::example;

    #[test]
    fn only_images_of_other_versions_are_outdated_and_never_the_published_one() {
        let image = |id: &str, key: &str, value: &str| {
            let tag = json!({ "Key": key, "Value": value });
            json!({ "ImageId": id, "Tags": [tag] })
        };
        let images = json!({ "Images": [
            image("old", "testbed:recipe", "1.0.0"),
            image("published", "testbed:recipe", "3.0.0"),
            image("current", "testbed:recipe", "2.0.0"),
            image("somebody's copy", "testbed:stack", "testbed"),
        ]});
        assert_eq!(outdated(&images, "2.0.0", "published"), ["old"]);
    }

    #[test]
    fn the_version_follows_what_goes_into_the_image_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let agent = folder.path().join("agent");
        let template = crate::deploy::template::load().unwrap();
        let of = |content: &str, template: &Value, name: &str, value: &str| {
            fs::write(&agent, content).unwrap();
            version(&pack(&agent, None).unwrap(), template, &example(name, value))
        };
        let mut other_parent = template.clone();
        other_parent["Resources"]["ImageRecipe"]["Properties"]["ParentImage"] = "other".into();

        let first = of("agent", &template, "HeavyMax", "8");
        assert_eq!(first, of("agent", &template, "HeavyMax", "9"));
        assert_eq!(first, of("agent", &template, "DataDiskGB", "500"));
        for changed in [
            of("newer", &template, "HeavyMax", "8"),
            of("agent", &template, "PostgresImage", "postgres:18"),
            of("agent", &template, "EncoreVersion", "1.58.8"),
            of("agent", &other_parent, "HeavyMax", "8"),
        ] {
            assert_ne!(first, changed);
            assert!(changed.split('.').all(|part| part.parse::<u32>().unwrap() < 1 << 30));
        }
    }
}
