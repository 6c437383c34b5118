//! What a job sees of the caller's worktree, and what comes home.
//!
//! The snapshot crate tests each rule. These tests put the real program, mounts and runtimes around them.

mod files;
mod results;
