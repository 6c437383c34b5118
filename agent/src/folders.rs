//! Where things lie on a box.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use testbed_protocol::api::{Hold, Registered};
use testbed_protocol::tls::BoxKey;

use crate::sandbox::remove_tree;

/// In the state folder.
pub const PID_FILE: &str = "agent.pid";

pub struct Folders {
    pub data: PathBuf,
    pub state: PathBuf,
}

/// What callers know the box by, which must not change when its agent restarts.
#[derive(Serialize, Deserialize)]
pub struct Face {
    pub key: BoxKey,
    pub address: Option<SocketAddr>,
    pub registered: Option<Registered>,
}

impl Folders {
    pub fn open(data: &Path, state: &Path) -> Result<Self> {
        let make = |path: &Path| {
            let made = fs::create_dir_all(path).and_then(|()| path.canonicalize());
            made.with_context(|| format!("cannot make {}", path.display()))
        };
        let folders = Self { data: make(data)?, state: make(state)? };
        make(&folders.attempts())?;
        Ok(folders)
    }

    pub fn sandboxes(data: &Path) -> PathBuf {
        data.join("jobs")
    }

    pub fn attempts(&self) -> PathBuf {
        self.data.join("attempts")
    }

    pub fn attempt(&self, hold: &Hold) -> PathBuf {
        self.attempts().join(format!("{}-{}-{}", hold.job, hold.slot, hold.generation.0))
    }

    pub fn content(&self) -> PathBuf {
        self.data.join("seed")
    }

    /// Caches are written with no `fsync`, so a power cut can leave files that have the right name
    /// and the wrong content. They are trusted only within the boot that wrote them.
    pub async fn drop_caches_of_earlier_boots(&self) -> Result<()> {
        let (boot, mark) = (fs::read("/proc/sys/kernel/random/boot_id")?, self.data.join("boot"));
        match fs::read(&mark) {
            Ok(earlier) if earlier == boot => return Ok(()),
            Ok(_) => {
                for cache in ["seed", "layers", "pnpm-store", "turbo"] {
                    remove_tree(&self.data.join(cache)).await?;
                }
            }
            // A new box: what it has came with its image.
            Err(_) => {}
        }
        write_durably(&mark, &boot)
    }

    pub fn face(&self) -> Result<Face> {
        match fs::read(self.face_file()) {
            Ok(saved) => serde_json::from_slice(&saved)
                .with_context(|| format!("cannot read {}", self.face_file().display())),
            Err(_) => Ok(Face { key: BoxKey::generate()?, address: None, registered: None }),
        }
    }

    pub fn save_face(&self, face: &Face) -> Result<()> {
        write_durably(&self.face_file(), &serde_json::to_vec(face)?)
    }

    fn face_file(&self) -> PathBuf {
        self.state.join("key.v1.json")
    }
}

/// Whole or not at all, and readable by its owner alone.
fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().context("no folder")?)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}
