//! Makes a process the only one of its kind, and lets others find it.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk, getpid};

/// A POSIX lock, which no child inherits and for which the kernel names the holder: so unlike the
/// number in the file, which is for people, it can never point at a stranger.
pub struct PidFile {
    _locked: File,
}

impl PidFile {
    pub fn hold(path: &Path) -> Result<Self> {
        let mut file = File::options().create(true).append(true).open(path)?;
        fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)
            .with_context(|| format!("another process holds {}", path.display()))?;
        file.set_len(0)?;
        std::io::Write::write_all(&mut file, getpid().to_string().as_bytes()).ok();
        Ok(Self { _locked: file })
    }

    /// The process that holds it. The holder itself must not ask: closing the file would unlock it.
    pub fn holder(path: &Path) -> Option<Pid> {
        fcntl_getlk(File::open(path).ok()?, &Flock::from(FlockType::WriteLock)).ok()??.pid
    }
}
