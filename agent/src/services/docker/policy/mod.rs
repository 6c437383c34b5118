//! What a job's request becomes before Docker sees it. Nothing here calls Docker.

mod container;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::sandbox::{BOX_LABEL, bridge_options, is_image, is_name};
use crate::services::docker::fields::Fields;
use crate::services::docker::refusal::{Refusal, Result};
use crate::services::docker::route::SHARED_IMAGES;
use crate::services::site::Site;

/// Marks what the job made itself. Its own container and its Postgres lack it, so it cannot see them.
const OWNER_LABEL: &str = "testbed.made-by";

#[rustfmt::skip]
const EXEC: &[&str] = &[
    "AttachStderr", "AttachStdin", "AttachStdout", "Cmd", "ConsoleSize", "Detach", "DetachKeys", "Env", "Tty", "User",
    "WorkingDir",
];

pub struct Policy {
    pub site: Site,
    gateway: Ipv4Addr,
    /// Goes before each name that the job chooses, so that two jobs can both have a `db`.
    prefix: String,
    labels: BTreeMap<String, String>,
}

impl Policy {
    pub fn new(site: Site, gateway: Ipv4Addr) -> Self {
        let mut labels = site.labels.clone();
        labels.insert(OWNER_LABEL.into(), site.id.to_string());
        Self { gateway, prefix: format!("job-{}-", site.id), labels, site }
    }

    pub fn owns(&self, labels: &Value) -> bool {
        labels[OWNER_LABEL] == self.site.id.as_str()
    }

    /// The name that Docker knows for one of the job's.
    pub fn name(&self, theirs: &str) -> Result<String> {
        let theirs = theirs.trim_start_matches('/');
        match is_name(theirs) {
            true => Ok(format!("{}{theirs}", self.prefix)),
            false => Err(Refusal::invalid(format_args!("{theirs:?} is not a valid name"))),
        }
    }

    /// Docker's words with the job's own names in them. To the job, its network is the default one.
    pub fn translate(&self, text: &str) -> String {
        text.replace(&self.prefix, "").replace(&format!("\"{}\"", self.site.network), "\"bridge\"")
    }

    /// A listing's filters, narrowed to what the job made.
    pub fn filters(&self, theirs: Option<&str>) -> Result<String> {
        #[derive(serde::Deserialize)]
        #[serde(untagged)]
        enum Terms {
            List(Vec<String>),
            Set(BTreeMap<String, bool>),
        }

        let theirs = theirs.filter(|text| !text.is_empty()).unwrap_or("{}");
        let theirs: BTreeMap<String, Terms> =
            serde_json::from_str(theirs).map_err(Refusal::invalid)?;
        let mut filters: BTreeMap<_, Vec<_>> = (theirs.into_iter())
            .map(|(key, terms)| match terms {
                Terms::List(terms) => (key, terms),
                Terms::Set(terms) => (key, terms.into_keys().collect()),
            })
            .collect();
        for pattern in filters.get_mut("name").into_iter().flatten() {
            if let Some(rest) = pattern.strip_prefix('^') {
                *pattern = format!("{}{}", self.prefix, rest.trim_start_matches(['/', '?']));
            }
        }
        // Docker wants every label term to match.
        filters.entry("label".into()).or_default().push(format!("{OWNER_LABEL}={}", self.site.id));
        Ok(json!(filters).to_string())
    }

    pub fn network(&self, request: Value) -> Result<Value> {
        let mut network = Fields::of(request)?;
        let name = self.name(&network.take::<String>("Name")?)?;
        let labels = network.labels(&self.labels)?;
        let mut addresses = network.nested("IPAM")?;
        addresses.default_is("Driver", "default");
        addresses
            .finish()
            .map_err(|_| Refusal::forbidden("IPAM", "the box chooses each network's addresses"))?;
        network.default_is("Driver", "bridge");
        network.ignore(&["Attachable", "CheckDuplicate", "EnableIPv4", "Internal"]);
        network.finish()?;
        let options = bridge_options(&self.labels[BOX_LABEL], &name);
        // Internal, so that each container's way out, and its ports, stay on the job's network.
        Ok(
            json!({ "Name": name, "Labels": labels, "Internal": true, "CheckDuplicate": true, "Options": options }),
        )
    }

    pub fn volume(&self, request: Value) -> Result<Value> {
        let mut volume = Fields::of(request)?;
        let name = Some(volume.take::<String>("Name")?).filter(|name| !name.is_empty());
        let name = self.name(&name.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..))))?;
        let labels = volume.labels(&self.labels)?;
        volume.default_is("Driver", "local");
        volume.finish()?;
        Ok(json!({ "Name": name, "Labels": labels }))
    }
}

/// A container's place on a network. It answers to the name that the job gave it.
pub fn endpoint(request: Value, name: Option<&str>) -> Result<Value> {
    let mut endpoint = Fields::of(request)?;
    let mut aliases: Vec<String> = endpoint.take("Aliases")?;
    aliases.extend(name.map(|name| name.trim_start_matches('/').to_owned()));
    endpoint.finish()?;
    Ok(json!({ "Aliases": aliases }))
}

/// Serves both to create an exec and to start it.
pub fn exec(request: Value) -> Result<Value> {
    let mut exec = Fields::of(request)?;
    let body = exec.keep(EXEC);
    // dockerode leaves its own options in the body, so others are dropped, not refused.
    Fields::of(exec.keep(&["Privileged"]))?.finish()?;
    Ok(body)
}

/// The repository and the one tag or digest to pull. Without one, Docker would pull every tag.
pub fn pull<'a>(image: &'a str, tag: &'a str) -> Result<(&'a str, &'a str)> {
    if image.is_empty() {
        return Err(Refusal::forbidden("to import an image", SHARED_IMAGES));
    }
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (repository, own_tag) = tagged.unwrap_or((name, "latest"));
    let tag = [tag, digest].into_iter().find(|tag| !tag.is_empty()).unwrap_or(own_tag);
    match is_image(repository) && tag.split(':').all(is_name) {
        true => Ok((repository, tag)),
        false => Err(Refusal::invalid(format_args!("{image:?} is not a valid image"))),
    }
}

#[cfg(test)]
mod tests;
