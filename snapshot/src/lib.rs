//! A git worktree as a content-addressed tree: scanned by the caller, verified and laid out by a box.
//!
//! ```text
//! caller   Worktree::scan ─> Snapshot::send ═══> Store::receive ─> Tree::stage   box
//!          Worktree::apply_results <════════════════════════ Tree::pack_results
//! ```
//!
//! Everything here blocks, and talks through plain `Read` and `Write`.

mod caller;
mod cursor;
mod diff;
mod folders;
mod git;
mod message;
mod node;
mod path;
mod record;
mod results;
mod store;
#[cfg(test)]
mod tests;
mod wire;

pub use blake3::Hash;
pub use caller::{Progress, ScanOptions, Sent, Snapshot, Worktree, pathspecs};
pub use message::Depth;
pub use node::{Entry, Mode};
pub use path::RelPath;
pub use results::{Applied, ApplyOptions, Conflict, Refused, check_globs};
pub use store::{Evictable, EvictableKind, Staged, Store, Tree};

/// The version of everything that this crate stores, on either side.
const FORMAT: u32 = 1;
