//! The sync conversation.
//!
//! The caller sends an [`Offer`]. The box then sends one [`Need`] after another and the caller answers
//! each, until one is marked as the last. After a small edit the offer holds all that is new, so the
//! box says that it needs nothing and goes on without waiting.

use blake3::Hash;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::git::{ObjectFormat, Oid};
use crate::path::RelPath;

/// How much history the job's `.git` holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Depth {
    /// Back to where HEAD left the default branch.
    #[default]
    MergeBase,
    Full,
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// The root node.
    pub tree: Hash,
    /// Stands for all that the caller's [`History`] is made from.
    pub history: Hash,
    pub depth: Depth,
    /// Nodes and contents that are new since the caller's last scan, so the box is unlikely to have them.
    pub gifts: Vec<Bytes>,
}

#[derive(Serialize, Deserialize)]
pub enum Need {
    /// Answered by a [`History`], then a git pack in pieces, then an empty piece. The box takes HEAD's
    /// files out of the pack, so they are not sent again.
    History(Commits),
    /// Nodes and contents, each answered by its length and its bytes.
    Objects { hashes: Vec<Hash>, last: bool },
}

/// The commits that `tips` reach without passing beyond those in `shallow`, with their trees.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Commits {
    pub tips: Vec<Oid>,
    pub shallow: Vec<Oid>,
}

/// The job's repository, less its objects.
#[derive(Clone, Serialize, Deserialize)]
pub struct History {
    pub format: ObjectFormat,
    pub depth: Depth,
    /// `None` before the first commit.
    pub commit: Option<Oid>,
    pub commits: Commits,
    /// Names as under `refs/`, and `HEAD`.
    pub refs: Vec<Ref>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ref {
    pub name: RelPath,
    pub target: Target,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Target {
    Object(Oid),
    Ref(RelPath),
}
