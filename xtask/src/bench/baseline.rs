//! The usual design, tuned: ssh to a box, clone a seed, rsync into it and `docker run`.
//!
//! The ssh connection is open already, a run takes one session, the shell reads no login script, the
//! pnpm store is full, and clean-up happens in the background. The steps are in `baseline.sh`.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use super::IMAGE;
use super::repo::Repo;
use crate::process::{Run, command, wait_until};

pub struct Baseline {
    /// Holds the script, the keys, and the box's seed, store and jobs.
    folder: PathBuf,
    worktree: PathBuf,
    sshd: Child,
}

impl Baseline {
    pub fn start(folder: &Path, repo: &Repo, docker_host: &str) -> Result<Self> {
        let folder = folder.join("baseline");
        fs::create_dir_all(folder.join("box/home"))?;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        for key in ["host_key", "key"] {
            command("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-f"])
                .arg(folder.join(key))
                .run()?;
        }
        let (here, host_key) = (folder.display(), fs::read_to_string(folder.join("host_key.pub"))?);
        let server = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {here}/host_key\nAuthorizedKeysFile {here}/key.pub\n\
             AuthenticationMethods publickey\nStrictModes no\nUsePAM no\nPermitUserRC no\nPidFile none\n\
             SetEnv HOME={here} DOCKER_HOST={docker_host}\n"
        );
        let client = format!(
            "Host box\nHostName 127.0.0.1\nPort {port}\nIdentityFile {here}/key\nIdentitiesOnly yes\n\
             IdentityAgent none\nUserKnownHostsFile {here}/known_hosts\nBatchMode yes\n\
             ControlMaster auto\nControlPath {here}/mux\nControlPersist 1h\n"
        );
        let settings = format!("image={IMAGE} dependencies={}\n", repo.dependencies);
        for (name, text) in [
            ("sshd_config", &server[..]),
            ("ssh_config", &client),
            ("known_hosts", &format!("[127.0.0.1]:{port} {host_key}")),
            ("settings", &settings),
            ("baseline.sh", include_str!("baseline.sh")),
        ] {
            fs::write(folder.join(name), text)?;
        }
        fs::set_permissions(folder.join("baseline.sh"), fs::Permissions::from_mode(0o755))?;

        // sshd will not start without the folder that its service would have made.
        fs::create_dir_all("/run/sshd")?;
        let mut sshd = command("/usr/sbin/sshd", &["-D", "-f"]);
        let sshd = sshd.arg(folder.join("sshd_config")).stdin(Stdio::null()).spawn();
        let sshd = sshd.context("the baseline needs openssh-server and rsync")?;
        let baseline = Self { folder, worktree: repo.root.clone(), sshd };
        wait_until("sshd listens", || TcpStream::connect(("127.0.0.1", port)).is_ok())?;
        baseline.step(&["prepare"]).run()?;
        Ok(baseline)
    }

    /// One of the verbs of `baseline.sh`.
    pub fn step(&self, args: &[&str]) -> Command {
        let mut script = command(self.folder.join("baseline.sh"), args);
        script.current_dir(&self.worktree);
        script
    }
}

impl Drop for Baseline {
    fn drop(&mut self) {
        self.step(&["stop"]).succeeds();
        _ = self.sshd.kill();
        _ = self.sshd.wait();
    }
}
