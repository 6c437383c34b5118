//! The edge to whatever starts and ends boxes: Auto Scaling, or local agent processes.

use anyhow::Result;
use futures::future::BoxFuture;
use testbed_protocol::BoxId;
use testbed_protocol::api::Group;

/// Each group keeps starting boxes until it has `desired` live ones, and ends none by itself.
/// A box's id is never used again once it has been terminated.
pub trait Groups: Send + Sync {
    fn describe(&self) -> BoxFuture<'_, Result<Vec<GroupView>>>;

    /// Keeps the groups from ending boxes by themselves, if they would.
    fn prepare(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// The image that new boxes get, as their agents report it. `None` replaces no box.
    fn image(&self) -> BoxFuture<'_, Result<Option<String>>>;

    /// Raises the group's count to `desired`.
    fn grow(&self, group: Group, desired: u32) -> BoxFuture<'_, Result<()>>;

    /// Ends a box. With `shrink` the count goes down by one, and without it the box is replaced.
    fn terminate<'a>(&'a self, id: &'a BoxId, shrink: bool) -> BoxFuture<'a, Result<Terminated>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupView {
    pub group: Group,
    pub min: u32,
    pub max: u32,
    pub desired: u32,
    /// Starting or running.
    pub live: Vec<BoxId>,
    /// On their way out. A group need not list them at all.
    pub leaving: Vec<BoxId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terminated {
    Yes,
    /// Nothing was done, because the group cannot shrink.
    AtMinimum,
}
