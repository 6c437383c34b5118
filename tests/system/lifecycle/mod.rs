//! A box through crashes, races and strangers: one outcome for each job, and nothing left.

mod chaos;
mod crashes;
mod local;
pub mod probe;
mod races;
mod strangers;
