//! Whether the worktree, at the moment of the call, is exactly a commit that a runner can check out.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use testbed_protocol::Problem;

use crate::context::Checkout;

/// A preset on a commit. Only GitHub can say that it really is pushed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pushed {
    pub preset: String,
    pub commit: String,
}

/// The inner error says why the job must wait for a box. `box_only` names something that was asked
/// for and that no runner does. Without a `reference` this costs nothing.
pub fn qualify(
    checkout: &Checkout,
    preset: &str,
    reference: Option<&str>,
    box_only: Option<&str>,
) -> Result<Result<Pushed, String>> {
    let Some(reference) = reference else {
        return Ok(Err("that needs --ref".into()));
    };
    let git = |args: &[&str]| -> Result<String> {
        let mut git = Command::new("git");
        git.arg("--no-optional-locks").args(args).current_dir(checkout.worktree.root());
        let output = git.stdin(Stdio::null()).output()?;
        ensure!(
            output.status.success(),
            "git {} failed: {}",
            args[0],
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
    };
    let commit_of = |name: &str| {
        git(&["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{commit}}")]).ok()
    };
    let commit = commit_of(reference).with_context(|| {
        let message = format!("--ref: `{reference}` names no commit");
        Problem::new(message, "give a branch, a tag or a hash")
    })?;

    let changes = ["status", "--porcelain", "--untracked-files=normal", "--ignore-submodules=none"];
    let globs = testbed_snapshot::pathspecs(&checkout.config.include);
    let mut included = vec!["ls-files", "--others", "--ignored", "--exclude-standard", "--"];
    included.extend(globs.iter().map(String::as_str));
    let why_not = if let Some(feature) = box_only {
        format!("{feature} needs a box")
    } else if commit_of("HEAD").as_ref() != Some(&commit) {
        format!("the worktree is not at {reference}")
    } else if !git(&changes)?.is_empty() {
        "the worktree has uncommitted changes".into()
    } else if git(&["ls-files", "-v"])?.lines().any(|line| !line.starts_with('H')) {
        "git does not watch every file (a sparse checkout, or assume-unchanged)".into()
    } else if !globs.is_empty() && !git(&included)?.is_empty() {
        "`include` adds files that no commit has".into()
    } else {
        return Ok(Ok(Pushed { preset: preset.into(), commit }));
    };
    Ok(Err(why_not))
}
