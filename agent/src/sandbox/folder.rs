//! A sandbox's folder: where each thing lies, and the two records that let a later agent take it over.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use super::{Container, Ended, SandboxSpec};

const FORMAT: u32 = 1;
/// Records have one size and are overwritten in place, so that a full disk cannot lose an outcome.
const RECORD_BYTES: usize = 4096;

/// What a sandbox is. Written once, before anything else is made.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub spec: SandboxSpec,
    pub runtime: Runtime,
    pub grace: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Runtime {
    Docker(Container),
    /// Without a fixed path there are no namespaces.
    Host {
        fixed_path: Option<PathBuf>,
    },
}

/// What the supervisor knows. Sent to the agent at every change, and stored at each change of phase.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub phase: Phase,
    /// The cursor at the end of the spool.
    pub written: u64,
    /// Bytes of stdin that the job has taken.
    pub stdin: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Booting,
    Ready,
    Running,
    /// No process is left, and the spool is whole.
    Ended {
        started: bool,
        ended: Ended,
    },
}

impl Phase {
    pub fn started(&self) -> bool {
        matches!(self, Self::Running | Self::Ended { started: true, .. })
    }

    pub fn ended(&self) -> Option<&Ended> {
        match self {
            Self::Ended { ended, .. } => Some(ended),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn view(&self) -> PathBuf {
        self.0.join("view")
    }

    /// Holds the upper and work folders of the view's mounts.
    pub fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    pub fn spool(&self) -> PathBuf {
        self.0.join("spool")
    }

    pub fn control(&self) -> PathBuf {
        self.0.join("control")
    }

    /// Connects to the supervisor by way of a descriptor, since a socket's path holds only 108 bytes.
    pub async fn connect(&self) -> io::Result<UnixStream> {
        let folder = File::open(&self.0)?;
        UnixStream::connect(Self(format!("/proc/self/fd/{}", folder.as_raw_fd()).into()).control())
            .await
    }

    pub fn manifest(&self) -> Option<Manifest> {
        self.read("manifest")
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> io::Result<()> {
        self.write("manifest", manifest)
    }

    pub fn status(&self) -> Option<Status> {
        self.read("status")
    }

    pub fn write_status(&self, status: &Status) -> io::Result<()> {
        self.write("status", status)
    }

    /// A torn record, or one of another version, is as good as none.
    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let stored: Versioned<T> =
            serde_json::from_slice(&fs::read(self.0.join(name)).ok()?).ok()?;
        (stored.version == FORMAT).then_some(stored.record)
    }

    fn write(&self, name: &str, record: &impl Serialize) -> io::Result<()> {
        let mut json = serde_json::to_vec(&Versioned { version: FORMAT, record })?;
        json.resize(json.len().max(RECORD_BYTES), b' ');
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.0.join(name))?
            .write_all_at(&json, 0)
    }
}

/// Whether an error of [`Folder::connect`] proves that no supervisor listens. A reset is from one that has just left.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset
    )
}
