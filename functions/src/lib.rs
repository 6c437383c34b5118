//! testbed's control plane: the API, the scaler, and the table that they share.
//!
//! The same code runs in the Lambdas, in local mode and in the simulation. Only the edges of
//! [`Control`] differ.

pub mod api;
#[cfg(feature = "aws")]
pub mod aws;
mod dispatch;
#[cfg(any(test, feature = "embedded"))]
pub mod embedded;
mod errands;
pub mod events;
#[cfg(feature = "aws")]
pub mod fallback;
mod fleet;
pub mod grants;
pub mod groups;
mod leases;
pub mod model;
mod policy;
mod queue;
pub mod scaler;
pub mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::Timestamp;
pub use policy::Policy;

/// What every handler works with.
pub struct Control {
    pub table: table::Table,
    pub groups: Arc<dyn groups::Groups>,
    pub events: Arc<dyn events::Events>,
    pub clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    pub policy: Policy,
    /// `None` in a fleet without Infisical.
    pub secrets: Option<grants::Secrets>,
    /// Where logs and results are stored: see [`testbed_protocol::bucket`].
    pub bucket: String,
}

impl Control {
    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
