//! The project's chores, run as `cargo xtask VERB`.

mod bench;
mod deploy;
mod lab;
mod lint;
mod process;
mod release;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the tests that need Docker, XFS or emulators, in a lab of their own (needs root)
    TestFull {
        /// Passed to the test harness, such as a filter on names
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        harness: Vec<String>,
    },
    /// Keep a lab up between test runs (needs root)
    #[command(subcommand)]
    Lab(LabTask),
    /// Time testbed against ssh, rsync and Docker, in a lab (needs root, sshd and rsync)
    Bench(bench::Args),
    /// Check the template, scripts and workflows (needs root to install the linters)
    Lint,
    /// Build, upload and deploy the stack, after showing its changes and its cost
    Deploy(deploy::Args),
    /// Build the functions and the agent for AWS, and print their folder
    Lambdas,
    /// Pack the CLI for this machine, and print the archive's path
    Dist,
}

#[derive(Subcommand)]
enum LabTask {
    /// Start it afresh and print its variables: eval "$(cargo xtask lab up)"
    Up,
    /// Remove it, with every process that runs in it
    Down,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::TestFull { harness } => lab::test_full(&harness),
        Task::Lab(LabTask::Up) => lab::up(),
        Task::Lab(LabTask::Down) => lab::down(),
        Task::Bench(args) => bench::run(args),
        Task::Lint => lint::run(),
        Task::Deploy(args) => deploy::run(args),
        Task::Lambdas => {
            release::for_aws(&lab::tools::path()).map(|folder| println!("{}", folder.display()))
        }
        Task::Dist => release::dist(),
    }
}
