//! `testbed run`, as the caller sees it.

mod bad_input;
mod basics;
mod signals;
mod streams;

/// Bytes of every value, which do not compress.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
