//! What local mode is told: the flags of `local up`, and `settings.toml` for all else.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use testbed_functions::{Policy, grants::Secrets};
use testbed_protocol::api::Group;
use testbed_protocol::{Problem, limits};

use super::folder::Folder;

const MOST_BOXES: u32 = 32;

/// They hold until `local down`, so that a fleet that stopped when idle comes back the same.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct UpArgs {
    /// How many boxes with a heavy and a light slot [default: 1:1]
    #[arg(long, value_name = "MIN:MAX")]
    heavy: Option<Bounds>,

    /// How many boxes with two light slots [default: 0:2]
    #[arg(long, value_name = "MIN:MAX")]
    light: Option<Bounds>,

    /// Run jobs that name no image in this one, instead of on the host
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bounds {
    pub min: u32,
    pub max: u32,
}

impl FromStr for Bounds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(min, max): (&str, &str)| {
            Some(Self { min: min.parse().ok()?, max: max.parse().ok()? })
        };
        let bounds = text.split_once(':').and_then(parse);
        let bounds = bounds.filter(|bounds| bounds.min <= bounds.max && bounds.max <= MOST_BOXES);
        bounds.ok_or_else(|| {
            format!("expected MIN:MAX, such as 1:2, with MIN <= MAX <= {MOST_BOXES}")
        })
    }
}

impl UpArgs {
    const FILE: &str = "flags.v1.toml";

    pub(super) fn bounds(&self, group: Group) -> Bounds {
        match group {
            Group::Heavy => self.heavy.unwrap_or(Bounds { min: 1, max: 1 }),
            Group::Light => self.light.unwrap_or(Bounds { min: 0, max: 2 }),
        }
    }

    pub(super) fn save(&self, folder: &Folder) -> Result<()> {
        Ok(fs::write(folder.join(Self::FILE), toml::to_string(self)?)?)
    }

    pub(super) fn read(folder: &Folder) -> Result<Self> {
        Ok(toml::from_str(&read_if_there(&folder.join(Self::FILE))?)?)
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// How often the scaler runs.
    #[serde(with = "testbed_protocol::duration")]
    pub tick: Duration,
    #[serde(with = "testbed_protocol::duration")]
    pub idle_stop: Duration,
    /// How long an attached job waits for its caller to come back.
    #[serde(with = "testbed_protocol::duration")]
    pub reattach: Duration,
    /// Stands for the AMI: boxes that were started under another value are replaced.
    pub ami: String,
    /// What each box's caches may take.
    pub budget_mib: u64,
    /// A volume that is testbed's alone. Boxes keep their data there and guard it as on EC2.
    pub volume: Option<PathBuf>,
    pub postgres_image: Option<String>,
    /// Addresses that no job's container may reach.
    pub blocked: Vec<std::net::Ipv4Addr>,
    pub policy: Policy,
    pub secrets: Option<Secrets>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            tick: Duration::from_secs(2),
            idle_stop: Duration::from_mins(30),
            reattach: limits::REATTACH,
            ami: "local".into(),
            budget_mib: 20 << 10,
            volume: None,
            postgres_image: None,
            blocked: Vec::new(),
            policy: Policy::default(),
            secrets: None,
        }
    }
}

impl Settings {
    pub fn read(folder: &Folder) -> Result<Self> {
        let path = folder.join("settings.toml");
        let text = read_if_there(&path)?;
        let mut settings: Self = toml::from_str(&text).map_err(|error| {
            let message = format!("{} is not valid: {error}", path.display());
            Problem::new(message, "mend it or delete it; docs/local.md lists its keys")
        })?;
        let keys: toml::Table = toml::from_str(&text)?;
        let policy = &mut settings.policy;
        // A local box starts in milliseconds, and neither it nor a poll costs anything.
        for (key, timer, millis) in
            [("busy_for", &mut policy.busy_for, 2000), ("poll", &mut policy.poll, 50)]
        {
            if keys.get("policy").and_then(|policy| policy.get(key)).is_none() {
                *timer = Duration::from_millis(millis);
            }
        }
        Ok(settings)
    }
}

fn read_if_there(path: &Path) -> Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        read => read.with_context(|| format!("cannot read {}", path.display())),
    }
}
