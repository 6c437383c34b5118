//! How an agent is configured: flags, or the variables of its systemd unit.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use testbed_protocol::BoxId;

use crate::disk::Scope;

#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    /// The stack's API
    #[arg(long, env = "TESTBED_ENDPOINT")]
    pub endpoint: Option<String>,

    /// Where the box learns its id, address and AMI
    #[arg(long, env = "TESTBED_METADATA_ENDPOINT", default_value = "http://169.254.169.254")]
    pub metadata_endpoint: String,

    /// The address and port that callers connect to; port 0 is any free one
    #[arg(long, env = "TESTBED_LISTEN", default_value = "0.0.0.0:7443")]
    pub listen: SocketAddr,

    /// The folder for workspaces and caches
    #[arg(long, env = "TESTBED_DATA", default_value = "/data")]
    pub data: PathBuf,

    /// The folder for the journal and the box's key
    #[arg(long, env = "TESTBED_STATE", default_value = "/var/lib/testbed")]
    pub state: PathBuf,

    /// The image of jobs that name none
    #[arg(long, env = "TESTBED_IMAGE")]
    pub image: Option<String>,

    /// The image behind `--postgres`
    #[arg(long, env = "TESTBED_POSTGRES_IMAGE", default_value = "postgres:17")]
    pub postgres_image: String,

    /// When the box's image was built
    #[arg(long, env = "TESTBED_IMAGE_BUILT_AT")]
    pub image_built_at: Option<jiff::Timestamp>,

    /// How long an attached job waits for its caller to come back
    #[arg(long, value_parser = humantime::parse_duration)]
    pub reattach: Option<Duration>,

    /// An address that jobs must not reach, besides the metadata service
    #[arg(long, value_name = "ADDRESS")]
    block: Vec<Ipv4Addr>,

    #[command(flatten)]
    pub local: Option<Local>,
}

impl Settings {
    pub fn blocked(&self) -> Vec<Ipv4Addr> {
        let metadata =
            reqwest::Url::parse(&self.metadata_endpoint).ok().filter(|_| self.local.is_none());
        let metadata = metadata.and_then(|url| url.host_str()?.parse::<Ipv4Addr>().ok());
        // A container's loopback is its own.
        let metadata = metadata.filter(|address| !address.is_loopback());
        self.block.iter().copied().chain(metadata).collect()
    }

    pub fn disk_scope(&self) -> Scope {
        match self.local.as_ref().and_then(|local| local.budget) {
            Some(bytes) => Scope::Budget { folder: self.data.clone(), bytes },
            None => Scope::Volumes { data: self.data.clone(), system: self.state.clone() },
        }
    }
}

/// What the local control plane tells the agents that it starts, in place of AWS.
#[derive(Clone, Debug, clap::Args)]
#[group(requires_all = ["socket", "box_id"])]
pub struct Local {
    #[arg(long, hide = true, required = false)]
    pub socket: PathBuf,

    #[arg(long, hide = true, required = false)]
    pub box_id: BoxId,

    #[arg(long, hide = true)]
    pub ami: Option<String>,

    /// Bytes that the data folder may hold. Without it the agent guards the whole volume.
    #[arg(long, hide = true)]
    pub budget: Option<u64>,
}
