//! `testbed init`: a first `testbed.toml` and a skill file. It never replaces a file unless told to.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result};
use serde_json::Value;

use crate::config::{self, Config};
use crate::context::{current_worktree, variable};
use crate::{fallback, ui};

const SKILL_PATH: &str = ".claude/skills/testbed/SKILL.md";
const SKILL: &str = include_str!("init/SKILL.md");

/// A lockfile, and the config for projects that have it.
const RECIPES: [(&str, &str); 2] =
    [("Cargo.lock", include_str!("init/rust.toml")), ("uv.lock", include_str!("init/python.toml"))];

/// A lockfile whose set-up the box detects, and its package manager.
const MANAGERS: [(&str, &str); 2] = [("pnpm-lock.yaml", "pnpm"), ("package-lock.json", "npm")];

/// The scripts of `package.json` that become presets.
const SCRIPTS: [(&str, &str); 6] = [
    ("test", "test"),
    ("lint", "lint"),
    ("typecheck", "typecheck"),
    ("build", "build"),
    ("e2e", "e2e"),
    ("test:e2e", "e2e"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The team's stack, as `cargo xtask deploy` printed it [default: TESTBED_ENDPOINT]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,

    /// Also write the workflow that runs presets on GitHub's runners when no box comes up
    #[arg(long)]
    fallback: bool,

    /// Replace the files that exist
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> Result<u8> {
    let worktree = current_worktree()?;
    let root = worktree.root();
    let endpoint = args.endpoint.or_else(|| variable("TESTBED_ENDPOINT"));
    let config = detect(root, endpoint.as_deref())?;
    let workflow_path = fallback::workflow_path();
    let workflow = args.fallback.then_some((&workflow_path[..], fallback::WORKFLOW));
    for (path, contents) in
        [(config::FILE, &config[..]), (SKILL_PATH, SKILL)].into_iter().chain(workflow)
    {
        let file = root.join(path);
        if file.symlink_metadata().is_ok() && !args.force {
            ui::note(format!("kept {path}, which exists (--force replaces it)"));
            continue;
        }
        let folder = fs::create_dir_all(file.parent().unwrap_or(root));
        folder
            .and_then(|()| fs::write(&file, contents))
            .with_context(|| format!("cannot write {path}"))?;
        ui::note(format!("wrote {path}"));
    }
    ui::hint(match Config::load(root)?.endpoint {
        Some(_) => "`testbed doctor` checks the way to a box",
        None => "set `endpoint` in testbed.toml, or try `testbed run --local -- git status`",
    });
    Ok(0)
}

fn detect(root: &Path, endpoint: Option<&str>) -> Result<String> {
    let mut config = match endpoint {
        Some(endpoint) => format!("endpoint = {}\n", toml::Value::from(endpoint)),
        None => "# endpoint = \"https://...\"  # the team's stack\n".to_owned(),
    };
    config += include_str!("init/common.toml");

    let has = |file: &str| root.join(file).exists();
    if let Some((lockfile, manager)) = MANAGERS.into_iter().find(|(file, _)| has(file)) {
        writeln!(
            config,
            "\n# Dependencies are installed from {lockfile}, once for each change to it."
        )?;
        let package = fs::read(root.join("package.json")).unwrap_or_default();
        let package: Value = serde_json::from_slice(&package).unwrap_or_default();
        let mut scripts = Vec::from(SCRIPTS);
        scripts.retain(|(script, _)| package["scripts"][script].is_string());
        scripts.dedup_by_key(|(_, preset)| *preset);
        for (script, preset) in scripts {
            // npm keeps the arguments after a script's name for itself.
            let separator = if manager == "npm" { " --" } else { "" };
            writeln!(config, "\n[presets.{preset}]\nrun = \"{manager} run {script}{separator}\"")?;
            if preset == "e2e" {
                writeln!(config, "artifacts = [\"test-results/**\", \"playwright-report/**\"]")?;
            }
        }
    } else if let Some((_, recipe)) = RECIPES.into_iter().find(|(file, _)| has(file)) {
        config += recipe;
    }
    Ok(config)
}
