//! Local mode where there is none: the agent needs Linux.

use std::path::{Path, PathBuf};

use anyhow::Result;
use testbed_protocol::Problem;

#[derive(clap::Args)]
pub struct UpArgs {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _ignored: Vec<String>,
}

fn refuse<T>() -> Result<T> {
    let hint = "use your team's stack: set `endpoint` in testbed.toml, and leave out --local";
    Err(Problem::new("local mode needs Linux", hint).into())
}

pub async fn socket(_home: &Path) -> Result<PathBuf> {
    refuse()
}

pub async fn up(_home: &Path, _args: UpArgs) -> Result<()> {
    refuse()
}

pub async fn down(_home: &Path) -> Result<()> {
    refuse()
}

pub async fn serve(_home: &Path) -> Result<()> {
    refuse()
}
