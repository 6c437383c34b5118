//! `cargo xtask deploy`. The stack does not change before its change set and cost were agreed to.

mod account;
mod config;
mod cost;
mod image;
mod stack;
mod template;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use self::account::Account;
use self::config::Config;
use self::stack::Stack;
use crate::process::{Run, command};
use crate::release;

#[derive(clap::Args)]
pub struct Args {
    /// The stack's name, region, parameters and grants
    #[arg(long, default_value = "stack.toml")]
    config: PathBuf,
    /// Deploy the programs in this folder, as `cargo xtask lambdas` left them, and build nothing
    #[arg(long, value_name = "FOLDER")]
    prebuilt: Option<PathBuf>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.config)?;
    let mut template = template::load()?;
    let mut parameters = config.parameters(&template)?;
    let cost = cost::table(&parameters)?;
    require("aws", &["--version"], "the AWS CLI")?;
    let account = Account::sign_in(&config)?;
    let programs = args.prebuilt.map_or_else(build, Ok)?;

    let scratch = tempfile::tempdir()?;
    let inputs = scratch.path().join("inputs.tar");
    let packed =
        image::pack(&programs.join("testbed-agent/bootstrap"), config.warm_store.as_deref())?;
    parameters.insert("ImageBucket".into(), account.bucket());
    let version = image::version(&packed, &template, &parameters);
    parameters.insert("ImageVersion".into(), version.clone());
    fs::write(&inputs, packed)?;
    account.ensure_bucket()?;
    account.upload(&format!("images/{version}.tar"), &inputs)?;

    let packaged = scratch.path().join("template.json");
    template::upload_functions(&mut template, &account, &programs)?;
    template::admit_callers(&mut template, &parameters);
    fs::write(&packaged, template.to_string())?;

    let stack = Stack(&account);
    let place = format!("{} in account {}, {}", config.name, account.id, config.region);
    if let Some(change_set) = stack.plan(&packaged, &parameters)? {
        eprintln!("\nchanges to {place}:\n  {}\n\n{cost}", change_set.changes.join("\n  "));
        if !(args.yes || agreed()?) {
            stack.discard(&change_set)?;
            bail!("not deployed");
        }
        eprintln!("deploying; a new image takes the most time");
        stack.apply(&change_set)?;
    } else {
        eprintln!("{place} is up to date");
    }
    if let Err(error) = image::remove_outdated(&account, &version) {
        eprintln!("warning: cannot remove outdated images; the next deploy tries again: {error:#}");
    }

    let (endpoint, others): (Vec<_>, Vec<_>) =
        stack.outputs()?.into_iter().partition(|(name, _)| name == "Endpoint");
    for (name, value) in others {
        eprintln!("{name:<18}{value}");
    }
    eprintln!("\nput this line in testbed.toml:");
    println!("endpoint = \"{}\"", endpoint.first().context("the stack has no endpoint")?.1);
    Ok(())
}

fn require(program: &str, args: &[&str], what: &str) -> Result<()> {
    ensure!(command(program, args).succeeds(), "cannot run `{program}`: install {what}");
    Ok(())
}

fn build() -> Result<PathBuf> {
    require("cargo-lambda", &["lambda", "--version"], "it, as with `pip install cargo-lambda`")?;
    release::for_aws(&std::env::var("PATH")?)
}

fn agreed() -> Result<bool> {
    eprint!("deploy? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim(), "y" | "yes"))
}
