//! The command line. Each verb's flags stand in its own file.

use anyhow::Result;
use clap::builder::FalseyValueParser;
use clap::{Parser, Subcommand};

use crate::commands::*;
use crate::context::Context;

/// Runs a command on a disposable box against your worktree, unpushed edits included
#[derive(Parser)]
#[command(name = "testbed", bin_name = "testbed", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    verb: Verb,

    /// Use a fleet on this Linux machine instead of the team's stack
    #[arg(long, global = true, env = "TESTBED_LOCAL", hide_env_values = true)]
    #[arg(value_parser = FalseyValueParser::new(), display_order = 100)]
    local: bool,
}

#[derive(Subcommand)]
enum Verb {
    /// Run a command on a box
    Run(Box<run::Args>),
    /// Wait for a job to end, fetch its artifacts and exit with its status
    Wait(wait::Args),
    /// Print a job's output
    Logs(logs::Args),
    /// Stop a job
    Cancel(cancel::Args),
    /// List the latest jobs
    Jobs(jobs::Args),
    /// Show the boxes, the queue and the latest scaling decisions
    Status(status::Args),
    /// Send the worktree to a box and install its dependencies, without running anything
    Sync(sync::Args),
    /// Free a stuck slot, stopping its job first
    Unlock(unlock::Args),
    /// Print a box's address
    Ip(ip::Args),
    /// Open a shell on a box's host, through SSM
    Ssh(ssh::Args),
    /// Write testbed.toml, and a skill file for coding agents
    Init(init::Args),
    /// Check the config, the credentials, the API, the clock and the path to each box
    Doctor(doctor::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Start or stop the fleet on this machine
    Local(local::Args),
    /// Explain how secrets reach a job
    PutEnv(put_env::Args),
    #[command(hide = true)]
    Carry,
}

impl Cli {
    pub async fn run(self) -> Result<u8> {
        let context = &Context::new(self.local)?;
        match self.verb {
            Verb::Run(args) => run::run(context, *args).await,
            Verb::Wait(args) => wait::run(context, args).await,
            Verb::Logs(args) => logs::run(context, args).await,
            Verb::Cancel(args) => cancel::run(context, args).await,
            Verb::Jobs(args) => jobs::run(context, args).await,
            Verb::Status(args) => status::run(context, args).await,
            Verb::Sync(args) => sync::run(context, args).await,
            Verb::Unlock(args) => unlock::run(context, args).await,
            Verb::Ip(args) => ip::run(context, args).await,
            Verb::Ssh(args) => ssh::run(context, args).await,
            Verb::Init(args) => init::run(args),
            Verb::Doctor(args) => doctor::run(context, args).await,
            Verb::Completions(args) => completions::run(args),
            Verb::Local(args) => local::run(context, args).await,
            Verb::PutEnv(_) => put_env::run(),
            Verb::Carry => crate::job::carrier::carry(context).await,
        }
    }
}

// Elsewhere `local up` has no flags to describe.
#[cfg(all(test, target_os = "linux"))]
mod tests {
    use clap::{Command, CommandFactory};

    use super::*;

    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cli.md");
    const MARK: &str =
        "<!-- Generated from here on: UPDATE_DOCS=1 cargo test -p testbed reference -->\n";

    fn describe(command: &Command, page: &mut String) {
        let name = command.get_bin_name().unwrap();
        // Without this, the text would follow the terminal that runs the test.
        let help = command.clone().term_width(100).render_help().to_string();
        let lines: Vec<&str> = help.lines().map(str::trim_end).collect();
        *page += &format!("\n## {name}\n\n```text\n{}\n```\n", lines.join("\n"));
        for verb in command.get_subcommands() {
            if !verb.is_hide_set() && verb.get_name() != "help" {
                describe(verb, page);
            }
        }
    }

    #[test]
    fn the_reference_is_current() {
        let written = std::fs::read_to_string(PAGE).unwrap();
        let mut page = format!("{}{MARK}", written.split(MARK).next().unwrap());
        let mut command = Cli::command();
        command.build();
        describe(&command, &mut page);
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return std::fs::write(PAGE, page).unwrap();
        }
        assert!(written == page, "docs/cli.md is stale. {MARK}");
    }
}
