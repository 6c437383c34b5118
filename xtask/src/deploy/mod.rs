//! `cargo xtask deploy`. The stack does not change before its change set and cost were agreed to.

mod config;
mod cost;
mod image;
mod stack;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use config::Config;
use serde_json::Value;
use stack::Stack;

use crate::process::{Run, command, root};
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
    let mut template = template()?;
    let mut parameters = config.parameters(&template)?;
    let cost = cost::table(&parameters)?;
    require("aws", &["--version"], "the AWS CLI")?;
    let stack = Stack::sign_in(&config)?;
    let programs = args.prebuilt.map_or_else(build, Ok)?;

    let scratch = tempfile::tempdir()?;
    let (inputs, packaged) =
        (scratch.path().join("inputs.tar"), scratch.path().join("template.json"));
    let packed =
        image::pack(&programs.join("testbed-agent/bootstrap"), config.warm_store.as_deref())?;
    parameters.insert("ImageBucket".into(), stack.bucket());
    let version = image::version(&packed, &template, &parameters);
    fs::write(&inputs, packed)?;
    stack.ensure_bucket()?;
    stack.upload(&format!("images/{version}.tar"), &inputs)?;
    parameters.insert("ImageVersion".into(), version);
    upload_functions(&stack, &programs, &mut template)?;
    fs::write(&packaged, template.to_string())?;

    let place = format!("{} in account {}, {}", config.name, stack.account, config.region);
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

    let (endpoint, others): (Vec<_>, Vec<_>) =
        stack.outputs()?.into_iter().partition(|(name, _)| name == "Endpoint");
    for (name, value) in others {
        eprintln!("{name:<18}{value}");
    }
    eprintln!("\nput this line in testbed.toml:");
    println!("endpoint = \"{}\"", endpoint.first().context("the stack has no endpoint")?.1);
    Ok(())
}

fn template() -> Result<Value> {
    let text = fs::read_to_string(root().join("template.yaml"))?;
    serde_yaml_ng::from_str(&text).context("cannot read template.yaml")
}

fn require(program: &str, args: &[&str], what: &str) -> Result<()> {
    ensure!(command(program, args).succeeds(), "cannot run `{program}`: install {what}");
    Ok(())
}

fn build() -> Result<PathBuf> {
    require("cargo-lambda", &["lambda", "--version"], "it, as with `pip install cargo-lambda`")?;
    release::for_aws(&std::env::var("PATH")?)
}

/// Points each function at its uploaded code, in place of the source that `sam build` would use.
fn upload_functions(stack: &Stack, programs: &Path, template: &mut Value) -> Result<()> {
    let resources =
        template["Resources"].as_object_mut().context("the template has no resources")?;
    for resource in resources.values_mut() {
        let Some(name) = resource["Metadata"]["BuildProperties"]["Binary"].as_str() else {
            continue;
        };
        // The program and not its zip, which holds a time.
        let program = programs.join(name).join("bootstrap");
        let bytes =
            fs::read(&program).with_context(|| format!("cannot read {}", program.display()))?;
        let key = format!("functions/{name}-{}.zip", blake3::hash(&bytes));
        resource["Properties"]["CodeUri"] =
            stack.upload(&key, &program.with_extension("zip"))?.into();
    }
    Ok(())
}

fn agreed() -> Result<bool> {
    eprint!("deploy? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim(), "y" | "yes"))
}
