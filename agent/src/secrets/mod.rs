//! Secrets: read from Infisical, held in memory only, and masked in a job's output.

mod forms;
mod mask;

pub use mask::Masker;
