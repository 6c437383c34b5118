//! The daemon and the agents as processes. Each holds a [`PidFile`] for as long as it lives.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Signal, kill_process};
use testbed_agent::PidFile;
use tokio::time::{Instant, sleep};

use super::folder::Folder;
use crate::background;

const LOG_BYTES: u64 = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(40);

/// This program in the background, with its stderr in `log`.
pub fn command(folder: &Folder, log: &Path) -> Result<Command> {
    if fs::metadata(log).is_ok_and(|log| log.len() > LOG_BYTES) {
        fs::remove_file(log)?;
    }
    let mut command = background::command(folder.home())?;
    command.current_dir("/").env("AWS_EC2_METADATA_DISABLED", "true");
    command.stderr(File::options().create(true).append(true).open(log)?);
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
