//! What comes home from a job: its artifacts, and with `--pull` its changes to source files.
//!
//! The archive is the format's version, then records, each followed by its content and that content's
//! hash if it has one, then `None`. It is made from a tree that a job controls and is read as untrusted.

mod apply;
mod home;
mod pack;

use std::path::Path;

use anyhow::Result;
use blake3::Hash;
use bytes::Bytes;
use globset::{GlobBuilder, GlobSet};
use serde::{Deserialize, Serialize};
use testbed_protocol::Problem;
use testbed_protocol::limits::{FILES, GIB, RESULT_BYTES};

use crate::node::{Mode, Tally};
pub use apply::{Applied, ApplyOptions, Conflict, Refused};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Not yet checked, so that one bad path is refused and the rest still arrives.
    pub path: Bytes,
    pub purpose: Purpose,
    /// What the snapshot had there.
    pub sent: Option<(Mode, Hash)>,
    /// The mode and size of what the job left there.
    pub left: Option<(Mode, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Artifact,
    Source,
}

/// Fails once the results pass a limit.
fn count(tally: &mut Tally, size: u64) -> Result<(), Problem> {
    tally.files += 1;
    tally.bytes = tally.bytes.saturating_add(size);
    if tally.files <= FILES && tally.bytes <= RESULT_BYTES {
        return Ok(());
    }
    Err(Problem::new(
        format!("the job's results pass the limit of {} GiB or {FILES} files", RESULT_BYTES / GIB),
        "ask for less with --artifact, or add what the job generates to .gitignore",
    ))
}

/// Artifact globs, from the worktree's root. One that matches a folder matches all under it.
struct Globs {
    set: GlobSet,
    /// For each, the part before its first wildcard: nothing outside it can match.
    starts: Vec<String>,
    /// Unless one names it, `node_modules` is not searched: `**/dist` does not mean the dependencies'.
    in_node_modules: bool,
}

impl Globs {
    fn new(globs: &[String]) -> Result<Self, Problem> {
        let (mut set, mut starts) = (GlobSet::builder(), Vec::new());
        let hint = "give it from the worktree's root, as in `test-results/**` or `**/junit.xml`";
        for given in globs {
            let bad = |why: &str| {
                Problem::new(format!("{given:?} is not a glob of artifacts: {why}"), hint)
            };
            let names: Vec<_> =
                given.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
            if given.starts_with('/') || names.is_empty() || names.contains(&"..") {
                return Err(bad("it names nothing inside the worktree"));
            }
            let glob = names.join("/");
            let inside = if glob.ends_with("**") { None } else { Some(format!("{glob}/**")) };
            for glob in inside.iter().chain([&glob]) {
                let built = GlobBuilder::new(glob).literal_separator(true).build();
                set.add(built.map_err(|error| bad(&error.kind().to_string()))?);
            }
            let plain = names.iter().take_while(|name| !name.contains(['*', '?', '[', '{', '\\']));
            starts.push(plain.copied().collect::<Vec<_>>().join("/"));
        }
        let set = set.build().map_err(|error| Problem::new(error.to_string(), hint))?;
        let in_node_modules = globs.iter().any(|glob| glob.contains("node_modules"));
        Ok(Self { set, starts, in_node_modules })
    }

    fn may_match_in(&self, folder: &Path) -> bool {
        if folder.ends_with("node_modules") && !self.in_node_modules {
            return false;
        }
        self.starts
            .iter()
            .any(|start| folder.starts_with(start) || Path::new(start).starts_with(folder))
    }
}

/// Refuses globs of artifacts that could never match, before a job is run for them.
pub fn check_globs(globs: &[String]) -> Result<()> {
    Globs::new(globs)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_may_reach_their_limits_but_not_pass_them() {
        let mut tally = Tally { files: FILES - 1, bytes: 1 };
        assert!(count(&mut tally.clone(), RESULT_BYTES).is_err());
        count(&mut tally, RESULT_BYTES - 1).unwrap();
        assert!(count(&mut tally, 0).is_err());
    }
}
