//! A job's container: on the job's network, under its limits, with no way to the box.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{Policy, endpoint};
use crate::sandbox::is_name;
use crate::services::docker::fields::Fields;
use crate::services::docker::refusal::{Refusal, Result};

const HOST_PATHS: &str =
    "a job cannot mount the box's paths; copy the files in, or use a named volume";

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
        config.ignore(&["name", "platform"]);
        [config, host, networking].into_iter().try_for_each(Fields::finish)?;
        Ok(NewContainer { body, volumes, networks })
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
        host.ignore(&[
            "LogConfig",
            "MemoryReservation",
            "MemorySwap",
            "MemorySwappiness",
            "ContainerIDFile",
        ]);
        host.default_is("IpcMode", "private");
        host.default_is("CgroupnsMode", "private");

        let options: Vec<String> = host.take("SecurityOpt")?;
        if let Some(option) = options.iter().find(|option| !option.starts_with("no-new-privileges"))
        {
            let what = format!(
                "the security option {}",
                option.split(['=', ':']).next().unwrap_or_default()
            );
            return Err(Refusal::forbidden(what, "a job's containers get no extra privileges"));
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
        let requested =
            binds.iter().map(|bind| mount_of(bind)).chain(host.take::<Vec<Value>>("Mounts")?);
        let checked = requested.map(|mount| {
            let mut mount = Fields::of(mount)?;
            let (kind, source): (String, String) = (mount.take("Type")?, mount.take("Source")?);
            if !matches!(kind.as_str(), "volume" | "tmpfs") {
                return Err(Refusal::forbidden(format_args!("to mount {source}"), HOST_PATHS));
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
