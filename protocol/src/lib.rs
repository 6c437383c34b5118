//! What testbed's parts say to each other.
//!
//! Messages are JSON and readers ignore fields that they do not know, so a field with a default can
//! be added freely. Any other change raises [`VERSION`].

pub mod api;
pub mod aws;
pub mod backoff;
pub mod bucket;
pub mod channel;
pub mod client;
pub mod duration;
pub mod fallback;
mod ids;
mod job;
pub mod limits;
mod outcome;
pub mod pipe;
mod problem;
pub mod tls;

pub use ids::*;
pub use job::*;
pub use outcome::*;
pub use problem::*;

/// The version of the API and of the box channel.
pub const VERSION: u32 = 1;

/// Set in every job to the endpoint of its fleet, so that the CLI can refuse to call it from there.
pub const FLEET_VARIABLE: &str = "TESTBED_FLEET";

/// Checks the protocol version of a client against ours, and says which side to upgrade.
pub fn check_version(theirs: u32) -> Result<(), Problem> {
    let hint = match theirs.cmp(&VERSION) {
        std::cmp::Ordering::Equal => return Ok(()),
        std::cmp::Ordering::Less => "upgrade the testbed CLI",
        std::cmp::Ordering::Greater => {
            "upgrade the stack with `cargo xtask deploy`; in local mode, run `testbed local down`"
        }
    };
    let message = format!("the client speaks protocol {theirs} and the fleet speaks {VERSION}");
    Err(Problem::new(message, hint))
}
