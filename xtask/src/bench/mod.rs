//! `cargo xtask bench`: testbed and the usual design, timed in turn on the same box, image and edit.
//!
//! Every run must print the edit that was made just before it, so a fast wrong answer fails.

mod baseline;
mod link;
mod measure;
mod repo;
mod rows;
mod subject;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::{lab, release};
use baseline::Baseline;
use repo::Repo;
use rows::{Bench, Row};
use subject::Testbed;

const IMAGE: &str = "testbed-lab/job";

#[derive(clap::Args)]
pub struct Args {
    /// A git repository, whose HEAD is cloned [default: a generated one]
    repo: Option<PathBuf>,
    /// Files in the generated repository
    #[arg(long, default_value_t = 9000, conflicts_with = "repo")]
    files: u32,
    /// Install the repository's pnpm dependencies, on both sides
    #[arg(long, requires = "repo")]
    dependencies: bool,
    /// Timed runs of the first row; the slower rows take a third as many
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Measure only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Row>,
    /// Time this program, and build none
    #[arg(long)]
    binary: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let binary = args.binary.clone().map_or_else(release::cli, Ok)?;
    let source = args.repo.as_ref().map(|repo| repo.canonicalize());
    let source = source.transpose().context("cannot find the repository")?;
    lab::outlive_ctrl_c();
    lab::enter(|xfs, docker_host| {
        let folder = tempfile::TempDir::with_prefix_in("bench", xfs)?;
        let repo = Repo::new(folder.path(), source.as_deref(), args.files, args.dependencies)?;
        let bench = Bench {
            testbed: Testbed::start(folder.path(), &binary, docker_host)?,
            baseline: Baseline::start(folder.path(), &repo, docker_host)?,
            runs: args.runs,
            repo,
        };
        bench.warm_up()?;
        let rows = Row::value_variants().iter();
        rows.filter(|row| args.only.is_empty() || args.only.contains(row))
            .try_for_each(|row| bench.measure(*row))
    })
}
