//! `testbed completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use testbed_protocol::Stream;

use crate::args::Cli;
use crate::ui;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: Args) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "testbed", &mut script);
    ui::write(Stream::Stdout, script.into());
    Ok(0)
}
