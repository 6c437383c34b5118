//! The real handlers, store and scaler over the embedded engine, on a simulated clock.

mod claims;
#[cfg(feature = "aws")]
mod edges;
#[cfg(feature = "aws")]
mod lambdas;
mod load;
mod losses;
mod placement;
mod planning;
mod queueing;
mod records;
mod refusals;
mod replacing;
mod scaling;
mod simulation;
mod table;
mod workday;
pub(crate) mod world;
