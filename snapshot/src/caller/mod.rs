//! The caller's side: it reads the worktree and its repository, and never writes to either.

mod cache;
mod examine;
mod history;
mod listing;
mod scan;
mod send;
mod snapshot;
mod state;
mod worktree;

pub(crate) use cache::Stamp;
pub use listing::pathspecs;
pub(crate) use listing::{Listing, Origin};
pub use scan::ScanOptions;
pub use send::{Progress, Sent};
pub use snapshot::Snapshot;
pub use worktree::Worktree;
