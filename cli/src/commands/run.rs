//! `testbed run`: turns flags, a preset and the config into a plan, in that order of precedence.

mod typed;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use testbed_protocol::{Kind, Problem, limits};

use self::typed::{from_root, is_script, quote, through_shell, variable};
use crate::config::{Preset, parse_duration, parse_timeout};
use crate::context::{Checkout, Context};
use crate::job::plan::Plan;
use crate::job::{self, env};
use crate::{classify, fallback, ui};

#[derive(clap::Args)]
#[command(override_usage = "testbed run [OPTIONS] -- COMMAND [ARG]...\n       \
                            testbed run [OPTIONS] --preset NAME [--ref REF] [-- MORE ARGS]")]
pub struct Args {
    /// The program and its arguments, passed on as typed; or more arguments for the preset
    #[arg(trailing_var_arg = true, required_unless_present = "preset")]
    command: Vec<OsString>,

    /// Run this preset of testbed.toml, from the worktree's root
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,

    /// If no box comes up, run the preset on GitHub's runners; the worktree must be at this pushed commit
    #[arg(long = "ref", value_name = "REF", requires = "preset")]
    reference: Option<String>,

    /// Stop the command after this long [default: 60m]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    timeout: Option<Duration>,

    /// Set a variable in the job; with no value, pass on yours
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,

    /// Give the job a Postgres of its own, and DATABASE_URL
    #[arg(long)]
    postgres: bool,

    /// Give the job a Docker socket of its own, as Testcontainers needs
    #[arg(long)]
    docker: bool,

    /// Put this grant's secrets in the job's environment
    #[arg(long, value_name = "GRANT")]
    secrets: Vec<String>,

    /// Bring matching files back to the same paths, on failure too
    #[arg(long = "artifact", value_name = "GLOB")]
    artifacts: Vec<PathBuf>,

    /// Apply the job's changes to source files here
    #[arg(long, conflicts_with_all = ["shards", "detach"])]
    pull: bool,

    /// Print the job's id and return; the job runs to its end unwatched
    #[arg(long)]
    detach: bool,

    /// Run on N slots at once; {shard} and {shards} in arguments count from 1
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::SHARDS)))]
    shards: Option<u32>,

    /// Give the job a terminal
    #[arg(short, long, conflicts_with_all = ["shards", "detach"])]
    tty: bool,

    #[command(flatten)]
    common: Common,
}

/// The flags that `run` and `sync` share.
#[derive(clap::Args)]
pub struct Common {
    /// Take a heavy slot, whatever the command
    #[arg(long, conflicts_with = "light")]
    heavy: bool,

    /// Take a light slot, whatever the command
    #[arg(long)]
    light: bool,

    /// Use this container image [default: the box's job image]
    #[arg(long, value_name = "REF")]
    image: Option<String>,

    /// Install no dependencies
    #[arg(long)]
    no_setup: bool,

    /// Give up after waiting this long for a slot [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    queue_timeout: Option<Duration>,

    /// Write the outcome and the timings to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Show only errors and warnings besides the job's output
    #[arg(short, long)]
    quiet: bool,
}

impl Common {
    /// The first step of a run, so that no failure after it leaves an earlier run's report.
    pub fn begin(&self) -> Result<Checkout> {
        ui::set_quiet(self.quiet);
        job::report::clear(self.report.as_deref())?;
        Checkout::here()
    }

    pub fn apply(self, plan: &mut Plan) -> Result<()> {
        plan.kind = match (self.heavy, self.light) {
            (true, _) => Kind::Heavy,
            (_, true) => Kind::Light,
            _ => plan.kind,
        };
        plan.spec.image = self.image.or(plan.spec.image.take());
        plan.spec.setup.enabled &= !self.no_setup;
        plan.queue_timeout = self.queue_timeout.unwrap_or(plan.queue_timeout);
        plan.record.report = self.report.map(std::path::absolute).transpose()?.map(Into::into);
        Ok(())
    }
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let checkout = args.common.begin()?;
    let plan = plan(context, &checkout, args)?;
    job::start(context.home()?, checkout, plan).await
}

fn plan(context: &Context, checkout: &Checkout, args: Args) -> Result<Plan> {
    let Checkout { worktree, config } = checkout;
    let preset = args.preset.as_ref().map(|name| config.preset(name));
    let preset = preset.transpose()?.cloned();
    let mut plan = Plan::new(context, checkout)?;
    if let Some((name, preset)) = args.preset.as_ref().zip(preset.as_ref()) {
        check_combination(&args, preset)?;
        plan.fallback =
            fallback::qualify(checkout, name, args.reference.as_deref(), box_only(&args, preset))?;
    }
    let spec = &mut plan.spec;

    let quoted = args.command.iter().map(|arg| quote(&arg.to_string_lossy()));
    let script = preset.iter().map(|preset| preset.run.clone());
    plan.command = script.chain(quoted).collect::<Vec<_>>().join(" ");
    let words = shlex::split(&plan.command).unwrap_or_default();
    ensure!(
        !classify::is_testbed(&words),
        Problem::new("a job cannot be testbed itself", "leave out the second `testbed run --`")
    );
    if preset.is_none() && is_script(&args.command) {
        ui::warn("the whole command is one argument, and no shell reads it: try `-- sh -c '...'`");
    }
    match &preset {
        Some(preset) => spec.argv = through_shell(&preset.run, args.command),
        None => (spec.argv, spec.folder) = (args.command, worktree.subfolder().into()),
    }

    let preset = preset.unwrap_or_default();
    plan.kind = preset.kind.unwrap_or_else(|| {
        let argv = spec.argv.iter().map(|arg| arg.to_string_lossy().into_owned());
        classify::kind(&argv.collect::<Vec<_>>(), &config.heavy, &config.light)
    });
    spec.before = config.before.clone();
    spec.timeout = args.timeout.or(preset.timeout).unwrap_or(spec.timeout);
    spec.image = preset.image.or(spec.image.take());
    spec.postgres = args.postgres || preset.postgres;
    spec.docker = args.docker || preset.docker;
    spec.pull = args.pull || preset.pull;
    spec.secrets = [preset.secrets, args.secrets].concat();
    spec.terminal = args.tty.then(ui::terminal::size);
    spec.artifacts = preset.artifacts;
    for glob in &args.artifacts {
        spec.artifacts.push(from_root(worktree, glob)?);
    }
    testbed_snapshot::check_globs(&spec.artifacts)?;

    plan.detached = args.detach;
    plan.record.shards = args.shards.or(preset.shards);
    (plan.record.artifacts, plan.record.pull) = (spec.artifacts.clone(), spec.pull);
    args.common.apply(&mut plan)?;

    let named = &mut plan.env.named;
    named.extend(env::values(&preset.env));
    if args.tty {
        named.insert("TERM".into(), std::env::var_os("TERM").unwrap_or("xterm".into()));
    }
    for setting in &args.env {
        match variable(setting)? {
            (name, Some(value)) => drop(named.insert(name, value)),
            (name, None) => ui::warn(format!("{name} is not set here, so the job does not get it")),
        }
    }
    Ok(plan)
}

/// The first thing asked for that GitHub's runners cannot do: they know only the commit's preset.
fn box_only(args: &Args, preset: &Preset) -> Option<&'static str> {
    let asked = [
        ("a further argument", !args.command.is_empty()),
        ("-e", !args.env.is_empty()),
        ("-t", args.tty),
        ("--artifact", !args.artifacts.is_empty()),
        ("--image", args.common.image.is_some()),
        ("--no-setup", args.common.no_setup),
        ("--postgres", args.postgres && !preset.postgres),
        ("--secrets", !args.secrets.is_empty()),
        ("--timeout", args.timeout.is_some()),
        ("Docker", args.docker || preset.docker),
        ("pulling", args.pull || preset.pull),
        ("sharding", args.shards.or(preset.shards).is_some()),
    ];
    asked.into_iter().find_map(|(what, is_asked)| is_asked.then_some(what))
}

/// The flags exclude each other on their own. This is for the pairs that a preset has a part in.
fn check_combination(args: &Args, preset: &Preset) -> Result<()> {
    let is_sharded = args.shards.or(preset.shards).is_some();
    let (one, other) = match (args.pull || preset.pull, is_sharded) {
        (true, true) => ("pull", "shards"),
        (true, false) if args.detach => ("pull", "--detach"),
        (false, true) if args.tty => ("-t", "shards"),
        _ => return Ok(()),
    };
    bail!(Problem::new(
        format!("{one} cannot be used with {other}"),
        "leave one of them out of the flags or the preset",
    ))
}
