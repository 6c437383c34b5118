//! Turns a worktree into a snapshot.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use testbed_protocol::Problem;

use super::cache::{Cache, Scanned};
use super::examine::Examiner;
use super::history::Refs;
use super::listing::Listing;
use super::snapshot::{Contents, Snapshot};
use super::state::State;
use super::worktree::Worktree;
use crate::message::Depth;
use crate::node::Node;

/// The most that an offer carries of new nodes, and of new contents.
const GIFT_NODE_BYTES: usize = 12 << 10;
const GIFT_CONTENT_BYTES: u64 = 32 << 10;

#[derive(Clone, Debug, Default)]
pub struct ScanOptions {
    /// Globs of ignored files to send all the same.
    pub include: Vec<String>,
    pub history: Depth,
}

impl Worktree {
    /// The worktree as it is now. Later edits do not change what the snapshot sends.
    pub fn scan(&self, state_dir: &Path, options: &ScanOptions) -> Result<Snapshot> {
        let started = SystemTime::now();
        let listing = Listing::start(self, self.root(), &options.include)?;
        let (tracked, refs, state) = std::thread::scope(|scope| {
            let refs = scope.spawn(|| Refs::read(self, options.history));
            let state = scope.spawn(|| State::open(self.state_in(state_dir)));
            (listing.tracked(), refs.join(), state.join())
        });
        let state = state.expect("opening the state does not panic");
        let state = state.with_context(|| format!("opening {}", state_dir.display()))?;
        let refs = refs.expect("reading refs does not panic")?;

        let examiner = Examiner { root: self.root(), format: self.format, state: &state, started };
        let mut files = examiner.examine(&tracked?)?;
        let mut untracked = listing.untracked()?;
        // Where the state lies in the worktree, each scan would otherwise freeze the last one's copies.
        if let Ok(inside) = state_dir.canonicalize()?.strip_prefix(self.root()) {
            let hint = "set TESTBED_HOME to a folder of its own";
            ensure!(inside != "", Problem::new("testbed's state folder is the worktree", hint));
            untracked.retain(|listed| !listed.path.is_under(inside.as_os_str().as_bytes()));
        }
        files.extend(examiner.examine(&untracked)?);
        let files = in_tree_order(files);

        let root = Node::build(files.iter().map(|file| file.entry.clone()))?;
        let gifts = gifts(&state, &root, &files)?;
        let cache = Cache { nodes: root.nodes().iter().map(|node| node.id).collect(), files };
        if cache.files != state.cache.files {
            state.save(&cache).context("saving the stat cache")?;
        }
        // The run need not wait while the old cache is freed.
        rayon::spawn(move || drop(state.cache));
        let contents =
            Contents { worktree: self.root().to_owned(), files: cache.files, refs, gifts };
        Ok(Snapshot { root, contents, frozen: state.frozen, _lock: Some(state.lock) })
    }
}

fn in_tree_order(mut files: Vec<Scanned>) -> Vec<Scanned> {
    files.sort_by(|a, b| a.entry.path.cmp(&b.entry.path));
    // A path in conflict is listed once for each side, and a submodule's folder gives way to its files.
    files.dedup_by(|next, kept| {
        let inside = next.entry.path.is_under(kept.entry.path.as_bytes());
        if inside {
            std::mem::swap(next, kept);
        }
        inside || next.entry.path == kept.entry.path
    });
    files
}

/// What is new since the last scan, as far as it is small.
fn gifts(state: &State, root: &Node, files: &[Scanned]) -> Result<Vec<Bytes>> {
    let last = &state.cache;
    if last.nodes.is_empty() {
        return Ok(Vec::new());
    }
    let old: HashSet<_> = last.nodes.iter().collect();
    let (mut gifts, mut bytes) = (Vec::new(), 0);
    for node in root.nodes().into_iter().filter(|node| !old.contains(&node.id)) {
        let encoded = node.body.encode();
        bytes += encoded.len();
        if bytes > GIFT_NODE_BYTES {
            return Ok(gifts);
        }
        gifts.push(encoded.into());
    }
    let fresh = files.iter().filter(|file| file.frozen && !state.held.contains(&file.entry.hash));
    let fresh: Vec<_> = fresh.map(|file| &file.entry).collect();
    if fresh.iter().map(|entry| entry.size).sum::<u64>() <= GIFT_CONTENT_BYTES {
        for entry in fresh {
            let is_copy = last
                .files
                .iter()
                .any(|old| old.entry.size == entry.size && old.entry.hash == entry.hash);
            if !is_copy {
                gifts.push(std::fs::read(state.frozen.path(&entry.hash))?.into());
            }
        }
    }
    Ok(gifts)
}
