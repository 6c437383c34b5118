//! The agent: takes a box's leases, runs their jobs, and leaves nothing behind.
//!
//! Start reading at `attempt`: it is one job's path through everything else.

mod agent;
mod attempt;
mod channel;
mod check;
mod crash;
mod disk;
mod folders;
mod health;
mod heartbeat;
mod journal;
mod layers;
mod metadata;
mod pid_file;
mod recovery;
mod retry;
mod sandbox;
mod secrets;
mod services;
mod settings;
mod spares;
mod turns;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use testbed_protocol::BoxId;
use tracing_subscriber::EnvFilter;

pub use self::folders::PID_FILE;
pub use self::pid_file::PidFile;
pub use self::sandbox::{helper_main, remove_tree};

/// Runs testbed's jobs on this box
#[derive(Parser)]
#[command(name = "testbed-agent", version, no_binary_name = true)]
enum Verb {
    /// Register with the control plane and serve jobs
    Run(settings::Settings),
    /// Check the disks, memory, Docker and Postgres once
    Check(check::Args),
}

/// The agent's command line, less the program's name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let verb = Verb::parse_from(args);
    log_to_stderr();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = match verb {
            Verb::Run(settings) => runtime.block_on(agent::run(settings)),
            Verb::Check(args) => runtime.block_on(check::check(args)),
        };
        // The journal makes any moment a safe one to stop.
        runtime.shutdown_background();
        result
    });
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Removes every sandbox of a local box whose agent has ended: what the end of an instance does.
pub async fn purge(id: &BoxId, data: &Path, socket: &Path) -> Result<()> {
    let sandboxes =
        sandbox::Sandboxes::open(agent::sandbox_settings(id, data, Some(socket))).await?;
    sandboxes.purge().await
}

/// At the level in `TESTBED_LOG`, or `info`.
pub fn log_to_stderr() {
    let filter = EnvFilter::try_from_env("TESTBED_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.with_ansi(false).log_internal_errors(false).init();
}
