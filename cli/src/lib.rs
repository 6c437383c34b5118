//! The `testbed` program.
//!
//! Each verb is a file under `commands`. A verb returns its exit status or an error, and an error
//! is printed here and nowhere else, with status 125.

mod args;
mod background;
mod classify;
mod commands;
mod config;
mod context;
mod fallback;
mod fleet;
mod interrupt;
mod job;
#[cfg_attr(not(target_os = "linux"), path = "local/elsewhere.rs")]
mod local;
mod ui;

use std::process::ExitCode;

use clap::Parser;
use testbed_protocol::{FAILURE, Problem};

use crate::args::Cli;

pub fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(status) = local::other_program() {
        return status;
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // A closed pipe is no reason to fail `--help`.
            error.print().ok();
            return ExitCode::from(if error.use_stderr() { FAILURE } else { 0 });
        }
    };
    // One thread starts soonest, and all that blocks or computes has a thread of its own.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("the system allows an event loop");
    let status = runtime.block_on(async {
        let status = cli.run().await.unwrap_or_else(|error| {
            ui::error(&Problem::of(&error));
            FAILURE
        });
        finish(status).await
    });
    // A scan or a read of stdin may still be under way, and nobody needs its end.
    runtime.shutdown_background();
    ExitCode::from(status)
}

/// Writes out what is left. Success needs all of it to have been written.
async fn finish(status: u8) -> u8 {
    let complete = interrupt::unless_overdue(ui::drained()).await.is_some();
    if let Some(problem) = ui::write_failure() {
        ui::error(&problem);
        interrupt::unless_overdue(ui::drained()).await;
        return FAILURE;
    }
    match interrupt::signal() {
        Some(signal) if status == 0 && !complete => interrupt::exit_code(signal),
        _ => status,
    }
}
