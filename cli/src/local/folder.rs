//! `$TESTBED_HOME/local`. Only its owner can enter it, and that is all of local mode's access control.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use testbed_protocol::Problem;

/// What fits in a `sockaddr_un`.
const SOCKET_PATH_BYTES: usize = 107;

#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn open(home: &Path) -> Result<Self> {
        let path = home.join("local");
        let made = fs::create_dir_all(&path).and_then(|()| path.canonicalize());
        let folder = Self(made.with_context(|| format!("cannot make {}", path.display()))?);
        let unfit = |why: &str| {
            Problem::new(format!("{} {why}", path.display()), "set TESTBED_HOME to another folder")
        };
        let found = fs::metadata(&folder.0)?;
        ensure!(found.uid() == rustix::process::geteuid().as_raw(), unfit("is another user's"));
        if found.mode() & 0o077 != 0 {
            fs::set_permissions(&folder.0, Permissions::from_mode(0o700))?;
        }
        let fits = folder.socket().as_os_str().len() <= SOCKET_PATH_BYTES;
        ensure!(fits, unfit("is too long a path to hold a socket"));
        Ok(folder)
    }

    /// Held while the daemon is started or stopped.
    pub async fn take_turn(&self) -> Result<File> {
        let turn = File::create(self.0.join("turn.lock"))?;
        Ok(tokio::task::spawn_blocking(move || turn.lock().map(|()| turn)).await??)
    }

    pub fn home(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn socket(&self) -> PathBuf {
        self.join("api.sock")
    }

    pub fn daemon_lock(&self) -> PathBuf {
        self.join("daemon.pid")
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.join("daemon.log")
    }
}
