//! Background copies of this program. Each holds a [`PidFile`] for as long as it lives.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Signal, kill_process};
use testbed_agent::PidFile;
use tokio::time::{Instant, sleep};

const LOG_BYTES: u64 = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(40);

/// This program, in a session of its own, holding nothing of its starter's open.
pub fn detached(log: &Path) -> Result<Command> {
    if fs::metadata(log).is_ok_and(|log| log.len() > LOG_BYTES) {
        fs::remove_file(log)?;
    }
    // This path stays good when the binary is replaced by an upgrade.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("testbed").current_dir("/").stdin(Stdio::null()).stdout(Stdio::null());
    command.stderr(File::options().create(true).append(true).open(log)?);
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(rustix::process::setsid().map(drop)?)
        });
    }
    Ok(command)
}

/// Signals the holder of `pid_file`, if there is one, and waits until it has gone.
pub async fn stop(pid_file: &Path, signal: Signal) -> Result<()> {
    for signal in [signal, Signal::KILL] {
        let Some(pid) = PidFile::holder(pid_file) else {
            return Ok(());
        };
        kill_process(pid, signal).ok();
        let deadline = Instant::now() + PATIENCE;
        while PidFile::holder(pid_file) == Some(pid) && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
    }
    match PidFile::holder(pid_file) {
        Some(pid) => bail!("process {pid} does not end"),
        None => Ok(()),
    }
}
