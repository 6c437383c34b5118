//! What a job's request becomes before Docker sees it. Nothing here calls Docker.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::{Map, Value, json};
use testbed_protocol::SandboxId;

use crate::services::docker::fields::{Fields, HOST_PATHS};
use crate::services::docker::refusal::{Refusal, Result};
use crate::services::docker::route::{SHARED_IMAGES, is_image, is_name};
use crate::services::site::Site;

/// Marks what the job made itself. Its own container and its Postgres lack it, so it cannot see them.
const OWNER_LABEL: &str = "testbed.made-by";

#[rustfmt::skip]
const CONTAINER: &[&str] = &[
    "ArgsEscaped", "AttachStderr", "AttachStdin", "AttachStdout", "Cmd", "Domainname", "Entrypoint", "Env",
    "ExposedPorts", "Healthcheck", "Hostname", "Image", "OpenStdin", "Shell", "StdinOnce", "StopSignal",
    "StopTimeout", "Tty", "User", "Volumes", "WorkingDir",
];
#[rustfmt::skip]
const HOST: &[&str] = &[
    "AutoRemove", "CapDrop", "ConsoleSize", "CpuPeriod", "CpuQuota", "CpuShares", "Dns", "DnsOptions", "DnsSearch",
    "ExtraHosts", "GroupAdd", "Init", "NanoCpus", "PidsLimit", "ReadonlyRootfs", "RestartPolicy", "ShmSize", "Tmpfs",
    "Ulimits",
];
#[rustfmt::skip]
const EXEC: &[&str] = &[
    "AttachStderr", "AttachStdin", "AttachStdout", "Cmd", "ConsoleSize", "Detach", "DetachKeys", "Env", "Tty", "User",
    "WorkingDir",
];

pub struct Policy {
    pub site: Site,
    gateway: Ipv4Addr,
    owner: SandboxId,
    /// Goes before each name that the job chooses, so that two jobs can both have a `db`.
    prefix: String,
    labels: BTreeMap<String, String>,
}

/// A container to create, and what must be done around that.
#[derive(Debug)]
pub struct NewContainer {
    pub body: Value,
    /// Named volumes, which Docker would otherwise create without our labels.
    pub volumes: Vec<String>,
    /// The job's own networks to join, each with its endpoint's settings.
    pub networks: BTreeMap<String, Value>,
}

impl Policy {
    pub fn new(site: Site, gateway: Ipv4Addr) -> Self {
        let mut labels = site.labels.clone();
        labels.insert(OWNER_LABEL.into(), site.id.to_string());
        Self {
            gateway,
            owner: site.id.clone(),
            prefix: format!("job-{}-", site.id),
            labels,
            site,
        }
    }

    pub fn owns(&self, labels: &Value) -> bool {
        labels[OWNER_LABEL] == self.owner.as_str()
    }

    /// The name that Docker knows for one of the job's.
    pub fn name(&self, theirs: &str) -> Result<String> {
        let theirs = theirs.trim_start_matches('/');
        match is_name(theirs) {
            true => Ok(format!("{}{theirs}", self.prefix)),
            false => Err(Refusal::invalid(format_args!(
                "{theirs:?} is not a valid name"
            ))),
        }
    }

    /// Docker's words with the job's own names in them. To the job, its network is the default one.
    pub fn translate(&self, text: &str) -> String {
        text.replace(&self.prefix, "")
            .replace(&format!("\"{}\"", self.site.network), "\"bridge\"")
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
        filters
            .entry("label".into())
            .or_default()
            .push(format!("{OWNER_LABEL}={}", self.owner));
        Ok(json!(filters).to_string())
    }

    pub fn container(&self, name: Option<&str>, request: Value) -> Result<NewContainer> {
        let mut config = Fields::of(request)?;
        let mut host = config.nested("HostConfig")?;
        let mut body = config.keep(CONTAINER);
        body["Labels"] = config.labels(&self.labels)?;

        let mut networking = config.nested("NetworkingConfig")?;
        let mut wanted: BTreeMap<String, Value> = networking.take("EndpointsConfig")?;
        let mode: String = host.take("NetworkMode")?;
        wanted.entry(mode.clone()).or_default();
        let mut networks = BTreeMap::new();
        for (network, settings) in wanted {
            if network == "host" || network.contains(':') {
                return Err(Refusal::forbidden(
                    format_args!("the network mode {network}"),
                    "a job's containers share no namespace; publish a port instead",
                ));
            }
            let settings = endpoint(settings, name)?;
            if !matches!(network.as_str(), "" | "default" | "bridge" | "none") {
                networks.insert(network, settings);
            }
        }

        let mut volumes = Vec::new();
        let mut ours = host.keep(HOST);
        ours["Mounts"] = self.mounts(&mut host, &mut volumes)?;
        ours["PortBindings"] = self.ports(&mut host, &body["ExposedPorts"])?;
        self.limits(&mut host, &mut ours)?;
        if mode == "none" {
            ours["NetworkMode"] = mode.into();
        } else {
            // Always on the job's network as well: that is where its ports are published.
            ours["NetworkMode"] = self.site.network.as_str().into();
            body["NetworkingConfig"] =
                json!({ "EndpointsConfig": { &self.site.network: endpoint(Value::Null, name)? } });
        }
        body["HostConfig"] = ours;

        // dockerode repeats the query in the body.
        config.keep(&["name", "platform"]);
        [config, host, networking]
            .into_iter()
            .try_for_each(Fields::finish)?;
        Ok(NewContainer {
            body,
            volumes,
            networks,
        })
    }

    fn limits(&self, host: &mut Fields, ours: &mut Value) -> Result<()> {
        let memory = match host.take::<u64>("Memory")? {
            0 => self.site.memory,
            asked => asked.min(self.site.memory),
        };
        (ours["Memory"], ours["MemorySwap"]) = (memory.into(), memory.into());
        ours["CgroupParent"] = json!(self.site.cgroup_parent);
        ours["LogConfig"] =
            json!({ "Type": "json-file", "Config": { "max-size": "16m", "max-file": "2" } });
        host.keep(&[
            "LogConfig",
            "MemoryReservation",
            "MemorySwap",
            "MemorySwappiness",
            "ContainerIDFile",
        ]);
        host.default_is("IpcMode", "private");
        host.default_is("CgroupnsMode", "private");

        let options: Vec<String> = host.take("SecurityOpt")?;
        if let Some(option) = options
            .iter()
            .find(|option| !option.starts_with("no-new-privileges"))
        {
            let what = format!(
                "the security option {}",
                option.split(['=', ':']).next().unwrap_or_default()
            );
            return Err(Refusal::forbidden(
                what,
                "a job's containers get no extra privileges",
            ));
        }
        ours["SecurityOpt"] = options.into();
        Ok(())
    }

    /// Whatever address was asked for, a port is published on the gateway of the job's network.
    fn ports(&self, host: &mut Fields, exposed: &Value) -> Result<Value> {
        let mut ports: BTreeMap<String, Option<Vec<Value>>> = host.take("PortBindings")?;
        if host.take("PublishAllPorts")? {
            for port in exposed.as_object().into_iter().flat_map(Map::keys) {
                ports.entry(port.clone()).or_default();
            }
        }
        let published = ports.into_iter().map(|(port, bindings)| {
            // Docker gives a port with no binding a free one on every address.
            let bindings = bindings.filter(|bindings| !bindings.is_empty()).unwrap_or(vec![Value::Null]);
            let bind = |binding: &Value| json!({ "HostIp": self.gateway, "HostPort": binding["HostPort"] });
            (port, bindings.iter().map(bind).collect::<Value>())
        });
        Ok(published.collect())
    }

    fn mounts(&self, host: &mut Fields, volumes: &mut Vec<String>) -> Result<Value> {
        let binds: Vec<String> = host.take("Binds")?;
        let requested = binds
            .iter()
            .map(|bind| mount_of(bind))
            .chain(host.take::<Vec<Value>>("Mounts")?);
        let checked = requested.map(|mount| {
            let mut mount = Fields::of(mount)?;
            let (kind, source): (String, String) = (mount.take("Type")?, mount.take("Source")?);
            if !matches!(kind.as_str(), "volume" | "tmpfs") {
                return Err(Refusal::forbidden(
                    format_args!("to mount {source}"),
                    HOST_PATHS,
                ));
            }
            let mut ours = mount.keep(&["Target", "ReadOnly", "Consistency", "TmpfsOptions"]);
            if kind == "volume" {
                let mut options = mount.nested("VolumeOptions")?;
                ours["VolumeOptions"] = options.keep(&["NoCopy"]);
                ours["VolumeOptions"]["Labels"] = options.labels(&self.labels)?;
                options.finish()?;
            }
            if !source.is_empty() {
                ours["Source"] = self.name(&source)?.into();
                volumes.push(source);
            }
            ours["Type"] = kind.into();
            mount.finish().map(|()| ours)
        });
        checked.collect()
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
        network.keep(&["Attachable", "CheckDuplicate", "EnableIPv4", "Internal"]);
        network.finish()?;
        // Internal, so that each container's way out, and its ports, stay on the job's network.
        let box_id = self.labels.get(crate::sandbox::BOX_LABEL);
        let options = crate::sandbox::bridge_options(box_id.map_or("", String::as_str), &name);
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

/// `SOURCE:TARGET:OPTIONS` in the long form.
fn mount_of(bind: &str) -> Value {
    let (source, rest) = bind.split_once(':').unwrap_or(("", bind));
    let (target, options) = rest.split_once(':').unwrap_or((rest, ""));
    let has = |option| options.split(',').any(|given| given == option);
    json!({
        "Type": if source.is_empty() || is_name(source) { "volume" } else { "bind" },
        "Source": source,
        "Target": target,
        "ReadOnly": has("ro"),
        "VolumeOptions": { "NoCopy": has("nocopy") },
    })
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
    let tag = [tag, digest]
        .into_iter()
        .find(|tag| !tag.is_empty())
        .unwrap_or(own_tag);
    match is_image(repository) && tag.split(':').all(is_name) {
        true => Ok((repository, tag)),
        false => Err(Refusal::invalid(format_args!(
            "{image:?} is not a valid image"
        ))),
    }
}

#[cfg(test)]
mod tests;
