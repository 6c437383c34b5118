//! Artifacts and pulled sources. The snapshot library decides what may be written, and writes it.

use std::fmt::Display;
use std::fs;
use std::io::{BufReader, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use testbed_protocol::{Outcome, Problem, limits};
use testbed_snapshot::{Applied, ApplyOptions, Worktree};

use super::ending::Ended;
use super::record::Record;
use super::stored;
use crate::fleet::Fleet;
use crate::ui::{self, text};

/// In the worktree: each shard's artifacts go to a folder of this name and its number.
const SHARDS: &str = ".testbed";
const NAMES_SHOWN: usize = 5;

/// Bounds what is taken from a box. The limit counts the files themselves, and packing adds to them.
pub fn check_size(received: u64) -> Result<()> {
    let limit = text::bytes(limits::RESULT_BYTES);
    ensure!(
        received <= 2 * limits::RESULT_BYTES,
        Problem::new(
            format!("the results pass the limit of {limit}"),
            "narrow the --artifact globs"
        )
    );
    Ok(())
}

/// Writes the job's results into its worktree, says what came, and returns the artifacts.
pub async fn deliver(
    home: &Path,
    fleet: &Fleet,
    record: &Record,
    job: &mut Ended,
) -> Result<Vec<PathBuf>> {
    let has_exited = matches!(job.verdict.outcome, Outcome::Exited { .. });
    // A command that was stopped may have left a source half written.
    let pull = record.pull && has_exited;
    if record.pull && !pull && job.verdict.results {
        ui::warn("nothing is pulled, since the command did not run to its end");
    }
    let Some(origin) = &record.worktree else {
        if job.verdict.results {
            ui::note("its artifacts only go to the worktree that it was started from");
        }
        return Ok(Vec::new());
    };
    if record.artifacts.is_empty() && !pull {
        return Ok(Vec::new());
    }

    let root = Path::new(&origin.root);
    let packed = match job.results.take() {
        None if job.verdict.results => {
            Some(stored::results(&fleet.bucket(&job.bucket)?, &job.part.job, home).await?)
        }
        packed => packed,
    };
    ensure!(root.join(".git").exists(), "{} is no longer a worktree", root.display());
    let shard = job.part.shard.zip(record.shards);
    let into = shard.map(|(shard, shards)| shard_folder(root, shard, shards)).transpose()?;
    let mut applied = Applied::default();
    if let Some(mut packed) = packed {
        packed.rewind()?;
        let options = ApplyOptions {
            artifacts: record.artifacts.clone(),
            pull,
            into,
            label: job.part.job.to_string(),
            since: record.since,
        };
        let (worktree, state) = (Worktree::discover(root)?, home.to_owned());
        let apply = move || worktree.apply_results(&state, BufReader::new(packed), &options);
        applied = tokio::task::spawn_blocking(apply).await??;
    }
    if record.pull && !pull {
        // These are the sources that were just said to stay behind.
        applied.refused.clear();
    }
    tell(&applied);
    if has_exited && !record.artifacts.is_empty() && applied.artifacts.is_empty() {
        ui::note(format!("no artifact matches {}", record.artifacts.join(" or ")));
    }
    Ok(applied.artifacts.iter().map(|path| root.join(path.as_path())).collect())
}

/// An empty folder for a shard. Nothing of an earlier, larger run may pass for this one's either.
fn shard_folder(root: &Path, shard: u32, shards: u32) -> Result<String> {
    let parent = root.join(SHARDS);
    ensure!(!parent.is_symlink(), "{} is a link", parent.display());
    fs::create_dir_all(&parent)?;
    // The artifacts must not become part of the next snapshot.
    if fs::symlink_metadata(parent.join(".gitignore")).is_err() {
        fs::write(parent.join(".gitignore"), "*\n")?;
    }
    let folder = |shard| format!("{SHARDS}/shard-{shard}");
    for stale in (shards + 1..=limits::SHARDS).chain([shard]).map(folder) {
        if root.join(&stale).exists() {
            fs::remove_dir_all(root.join(&stale))
                .with_context(|| format!("cannot empty {stale}"))?;
        }
    }
    Ok(folder(shard))
}

fn tell(applied: &Applied) {
    for (verb, noun, paths) in [
        ("fetched", "artifact", &applied.artifacts),
        ("pulled", "file", &applied.changed),
        ("deleted", "file", &applied.deleted),
    ] {
        if !paths.is_empty() {
            ui::note(format!("{verb} {}: {}", text::count(paths.len(), noun), first_few(paths)));
        }
    }
    for conflict in &applied.conflicts {
        let theirs = match &conflict.copy {
            Some(copy) => format!("the job's is in {copy}"),
            None => "the job deleted it".to_owned(),
        };
        let path = &conflict.path;
        ui::warn(format!("{path} changed here meanwhile: yours is kept, and {theirs}"));
    }
    let refused = applied.refused.iter();
    let refused: Vec<_> = refused.map(|file| format!("{} ({})", file.path, file.reason)).collect();
    if !refused.is_empty() {
        ui::warn(format!("not written: {}", first_few(&refused)));
    }
}

fn first_few(items: &[impl Display]) -> String {
    let shown = items.iter().take(NAMES_SHOWN).map(ToString::to_string);
    let shown = shown.map(|item| text::printable(&item)).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(NAMES_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_box_cannot_send_results_without_end() {
        check_size(limits::RESULT_BYTES).unwrap();
        let refused = check_size(3 * limits::RESULT_BYTES).unwrap_err();
        assert_eq!(refused.to_string(), "the results pass the limit of 2 GiB");
    }
}
