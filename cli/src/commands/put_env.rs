//! `testbed put-env`: for those who used to copy an env file to a box. It stores nothing, and fails
//! so that no script takes the secrets for delivered.

use std::ffi::OsString;

use anyhow::{Result, bail};
use testbed_protocol::Problem;

#[derive(clap::Args)]
pub struct Args {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _ignored: Vec<OsString>,
}

pub fn run() -> Result<u8> {
    bail!(Problem::new(
        "nothing was sent: boxes keep no env files, and secrets live in Infisical",
        "add them there and run with `--secrets GRANT`; pass any other variable with `-e NAME`",
    ))
}
