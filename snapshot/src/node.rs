//! The listing of a tree, as a Merkle tree of small nodes.
//!
//! The sorted entries are cut where their paths' hashes say, not at folders. So the same files always
//! give the same nodes, and an edit changes a few kilobytes of them whatever the repository's shape.
//! A `Node` is always well formed: its paths rise strictly, and none lies under another.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Result, ensure};
use blake3::Hash;
use serde::{Deserialize, Serialize};
use testbed_protocol::Problem;
use testbed_protocol::limits::{FILES, GIB, TREE_BYTES};

use crate::path::{RelPath, order};

/// The mean weight of a node. A node is cut at `HEAVIEST` whatever the hashes say.
const MEAN_WEIGHT: usize = 1280;
const HEAVIEST: usize = 4 * MEAN_WEIGHT;
/// About the bytes of a hash with a mode and a size.
const ITEM_WEIGHT: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    File,
    Executable,
    /// The content is the link's target.
    Symlink,
    /// The empty folder of a submodule that is not checked out.
    Folder,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub path: RelPath,
    pub mode: Mode,
    pub size: u64,
    /// The BLAKE3 hash of the content.
    pub hash: Hash,
}

impl Entry {
    pub(crate) fn folder(path: RelPath) -> Self {
        Self { path, mode: Mode::Folder, size: 0, hash: blake3::hash(b"") }
    }
}

/// How much a tree holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub files: u64,
    pub bytes: u64,
}

impl Tally {
    pub fn file(bytes: u64) -> Self {
        Self { files: 1, bytes }
    }

    /// Fails once the sum passes a limit.
    pub fn add(&mut self, more: Self) -> Result<(), Problem> {
        self.files = self.files.saturating_add(more.files);
        self.bytes = self.bytes.saturating_add(more.bytes);
        let limit = if self.files > FILES {
            format!("{FILES} files")
        } else if self.bytes > TREE_BYTES {
            format!("{} GiB", TREE_BYTES / GIB)
        } else {
            return Ok(());
        };
        Err(Problem::new(
            format!("the worktree holds more than the limit of {limit}"),
            "add what the job does not need to .gitignore",
        ))
    }
}

/// A node as it is hashed, stored and sent.
#[derive(Serialize, Deserialize)]
pub enum Encoded<'a> {
    Leaf(Cow<'a, [Entry]>),
    Branch(Vec<Hash>),
}

pub enum Body {
    Leaf(Vec<Entry>),
    Branch(Vec<Arc<Node>>),
}

impl Body {
    pub fn encode(&self) -> Vec<u8> {
        let encoded = match self {
            Self::Leaf(entries) => Encoded::Leaf(entries.into()),
            Self::Branch(children) => {
                Encoded::Branch(children.iter().map(|node| node.id).collect())
            }
        };
        postcard::to_extend(&encoded, Vec::with_capacity(HEAVIEST)).expect("a node can be encoded")
    }
}

pub struct Node {
    pub id: Hash,
    pub tally: Tally,
    pub body: Body,
}

impl Node {
    pub fn new(id: Hash, body: Body) -> Result<Arc<Self>> {
        let mut tally = Tally::default();
        let mut previous: Option<&Entry> = None;
        let mut follow = |first: &Entry, last, more| {
            if let Some(Entry { path, .. }) = previous {
                let apart = *path < first.path && !first.path.is_under(path.as_bytes());
                ensure!(apart, "{} cannot follow {path} in a tree", first.path);
            }
            previous = Some(last);
            Ok(tally.add(more)?)
        };
        match &body {
            Body::Leaf(entries) => {
                for entry in entries {
                    follow(entry, entry, Tally::file(entry.size))?;
                }
            }
            Body::Branch(children) => {
                for child in children {
                    ensure!(child.tally.files > 0, "a tree has an empty branch");
                    follow(child.first(), child.last(), child.tally)?;
                }
            }
        }
        Ok(Arc::new(Self { id, tally, body }))
    }

    /// The tree of `entries`, which are sorted by path.
    pub fn build(entries: impl IntoIterator<Item = Entry>) -> Result<Arc<Self>> {
        let seal = |body: Body| Self::new(blake3::hash(&body.encode()), body);
        let leaves =
            cut(entries, |entry| (dice(&entry.path, 0), entry.path.as_bytes().len() + ITEM_WEIGHT));
        let mut nodes = leaves.into_iter().map(Body::Leaf).map(seal).collect::<Result<Vec<_>>>()?;
        let mut level = 0;
        while nodes.len() > 1 {
            level += 1;
            let branches = cut(nodes, |node| (dice(&node.last().path, level), ITEM_WEIGHT));
            nodes = branches.into_iter().map(Body::Branch).map(seal).collect::<Result<_>>()?;
        }
        nodes.pop().map_or_else(|| seal(Body::Leaf(Vec::new())), Ok)
    }

    pub fn children(&self) -> &[Arc<Node>] {
        match &self.body {
            Body::Leaf(_) => &[],
            Body::Branch(children) => children,
        }
    }

    pub fn own_entries(&self) -> &[Entry] {
        match &self.body {
            Body::Leaf(entries) => entries,
            Body::Branch(_) => &[],
        }
    }

    fn first(&self) -> &Entry {
        self.children().first().map_or_else(|| &self.own_entries()[0], |child| child.first())
    }

    fn last(&self) -> &Entry {
        match self.children().last() {
            Some(child) => child.last(),
            None => self.own_entries().last().expect("only a root is empty"),
        }
    }

    /// This node and all beneath it, level by level.
    pub fn nodes(&self) -> Vec<&Node> {
        let mut nodes = vec![self];
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            nodes.extend(node.children().iter().map(Arc::as_ref));
            next += 1;
        }
        nodes
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> + use<'_> {
        self.entries_from(b"")
    }

    /// The entries at or after `path`, in order.
    fn entries_from<'a>(&'a self, path: &[u8]) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let before = |entry: &Entry| order(entry.path.as_bytes(), path).is_lt();
        let mut above = Vec::new();
        let mut node = self;
        loop {
            let children = node.children();
            let skipped = children.partition_point(|child| before(child.last()));
            let Some((child, later)) = children[skipped..].split_first() else {
                break;
            };
            above.push(later.iter());
            node = child;
        }
        let leaf = node.own_entries();
        let later_leaves = std::iter::from_fn(move || {
            let Some(node) = above.last_mut()?.next() else {
                above.pop();
                return Some(&[][..]);
            };
            above.push(node.children().iter());
            Some(node.own_entries())
        });
        leaf[leaf.partition_point(before)..].iter().chain(later_leaves.flatten())
    }

    pub fn get(&self, path: &[u8]) -> Option<&Entry> {
        self.entries_from(path).next().filter(|entry| entry.path.as_bytes() == path)
    }

    pub fn under<'a>(&'a self, folder: &[u8]) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let start = crate::path::join(folder, b"");
        self.entries_from(&start).take_while(move |entry| entry.path.as_bytes().starts_with(&start))
    }

    pub fn has_folder(&self, path: &[u8]) -> bool {
        let first = self.entries_from(path).next();
        first.is_some_and(|entry| {
            entry.path.is_under(path)
                || (entry.path.as_bytes() == path && entry.mode == Mode::Folder)
        })
    }
}

/// A number below `MEAN_WEIGHT` that depends only on the path and the level.
fn dice(path: &RelPath, level: usize) -> usize {
    let hash = blake3::hash(path.as_bytes());
    let (pairs, _) = hash.as_bytes().as_chunks();
    usize::from(u16::from_le_bytes(pairs[level % pairs.len()])) % MEAN_WEIGHT
}

/// Groups `items`. Each ends its group with a chance in proportion to its weight.
fn cut<T>(
    items: impl IntoIterator<Item = T>,
    dice_and_weight: impl Fn(&T) -> (usize, usize),
) -> Vec<Vec<T>> {
    let mut groups = Vec::new();
    let (mut group, mut total) = (Vec::new(), 0);
    for item in items {
        let (dice, weight) = dice_and_weight(&item);
        group.push(item);
        total += weight;
        // Two at least, so that every level is smaller than the one below.
        if group.len() > 1 && (dice < weight || total >= HEAVIEST) {
            groups.push(std::mem::take(&mut group));
            total = 0;
        }
    }
    groups.extend((!group.is_empty()).then_some(group));
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(path: &str) -> Entry {
        Entry { mode: Mode::File, ..Entry::folder(RelPath::new(path).unwrap()) }
    }

    #[test]
    fn a_tree_may_reach_its_limits_but_not_pass_them() {
        let full = Tally { files: FILES, bytes: TREE_BYTES };
        Tally::default().add(full).unwrap();
        for (files, bytes, limit) in [(1, 0, "1000000 files"), (0, 1, "50 GiB")] {
            let problem = Tally { files, bytes }.add(full).unwrap_err();
            assert!(problem.message.ends_with(limit), "{problem}");
        }
    }

    /// A box builds HEAD's tree itself. It shares no node with a caller that cuts elsewhere.
    #[test]
    fn the_same_files_have_the_same_id_in_every_release() {
        let tree = Node::build((0..3000).map(|n| file(&format!("src/{n:04}")))).unwrap();
        assert_eq!(
            tree.id.to_string(),
            "bc7be828339429a10acc5a9142d3734b8fd67c86d12f032b08e8a84d7a3e536c"
        );
    }

    #[test]
    fn a_group_ends_by_the_dice_or_by_its_weight_and_holds_two_at_least() {
        let sizes = |items: &[(usize, usize)]| {
            cut(items, |item| **item).iter().map(Vec::len).collect::<Vec<_>>()
        };
        let (lucky, plain, heavy) = ((9, 10), (10, 10), (HEAVIEST, HEAVIEST / 4));
        assert_eq!(sizes(&[lucky, lucky, plain, plain, lucky, plain]), [2, 3, 1]);
        assert_eq!(sizes(&[heavy; 8]), [4, 4]);
    }

    #[test]
    fn a_folder_is_what_has_entries_under_it_or_stands_empty() {
        let empty = Entry::folder(RelPath::new("c").unwrap());
        let tree = Node::build([file("a/x"), file("ab"), empty]).unwrap();
        let found = ["a", "a/x", "ab", "b", "c", "d"].map(|path| tree.has_folder(path.as_bytes()));
        assert_eq!(found, [true, false, false, false, true, false]);
    }
}
