//! Local mode: the real handlers, scaler and agent on this machine, behind a private socket.
//!
//! A daemon stands in for API Gateway and EventBridge. Like them it holds no state of its own, so
//! it may be killed and started again while its boxes run jobs. Its socket stays in place meanwhile,
//! and is removed only when the fleet stops: so callers know whether to wait.

mod boxes;
mod daemon;
mod folder;
mod process;
mod settings;

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use testbed_protocol::Problem;

pub use self::daemon::serve;
use self::folder::Folder;
use self::settings::Settings;
pub use self::settings::UpArgs;

/// Local mode runs this binary as its agents and their helpers too. `None` if it is the CLI now.
pub fn other_program() -> Option<ExitCode> {
    let mut args = std::env::args_os().skip(1);
    let is_agent = args.next().is_some_and(|verb| verb == "agent");
    testbed_agent::helper_main().or_else(|| is_agent.then(|| testbed_agent::main(args)))
}

/// The socket of the local fleet, which is started if it is not running.
pub async fn socket(home: &Path) -> Result<PathBuf> {
    let folder = Folder::open(home)?;
    let answers = || UnixStream::connect(folder.socket()).is_ok();
    if !answers() {
        let _turn = folder.take_turn().await?;
        if !answers() {
            start(&folder).await?;
        }
    }
    Ok(folder.socket())
}

/// Starts the fleet, or gives the running one new flags and settings. No job is disturbed.
pub async fn up(home: &Path, args: UpArgs) -> Result<()> {
    let folder = Folder::open(home)?;
    let _turn = folder.take_turn().await?;
    Settings::read(&folder)?;
    args.save(&folder)?;
    process::stop(&folder.daemon_lock(), Signal::TERM).await?;
    start(&folder).await
}

/// Cancels every job and stops every process. The caches stay.
pub async fn down(home: &Path) -> Result<()> {
    let folder = Folder::open(home)?;
    let _turn = folder.take_turn().await?;
    process::stop(&folder.daemon_lock(), Signal::INT).await?;
    // Whatever a daemon that was killed has left.
    fs::remove_file(folder.socket()).ok();
    for place in boxes::places(&folder)? {
        place.retire(&folder).await?;
    }
    UpArgs::default().save(&folder)
}

/// Returns when the daemon's boxes can take jobs.
async fn start(folder: &Folder) -> Result<()> {
    Settings::read(folder)?;
    let mut command = process::command(folder, &folder.daemon_log())?;
    command.args(["local", "serve"]);
    let mut daemon = command.stdout(Stdio::piped()).spawn().context("cannot start local mode")?;
    let mut ready = daemon.stdout.take().context("no pipe")?;
    let said = tokio::task::spawn_blocking(move || ready.read(&mut [0])).await??;
    ensure!(said == 1, {
        daemon.wait()?;
        let log = fs::read_to_string(folder.daemon_log()).unwrap_or_default();
        let why = log.lines().rfind(|line| line.starts_with("error: ")).unwrap_or_default();
        Problem::new(
            format!("local mode did not start: {}", why.trim_start_matches("error: ")),
            format!("see {}", folder.daemon_log().display()),
        )
    });
    Ok(())
}
