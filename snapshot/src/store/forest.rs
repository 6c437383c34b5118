//! The nodes in memory, shared between all the trees of a project.
//!
//! A node is made only once it is checked and all beneath it is stored, and its content is kept for as
//! long as it lives. So a search for what a new tree lacks stops at every node that is already here.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, ensure};
use blake3::Hash;
use testbed_protocol::limits::{FILES, PATH_BYTES};

use super::content::{Content, Reader};
use super::lock;
use crate::node::{Body, Encoded, Entry, Mode, Node, Tally};

/// Far above any node and any height that a scan makes.
pub const NODE_BYTES: u64 = 16 * PATH_BYTES as u64;
const HEIGHT: usize = 16;
const LINK_BYTES: u64 = 4095;

#[derive(Default)]
pub struct Forest(Mutex<HashMap<Hash, Weak<Node>>>);

/// What a tree lacks. Beneath a lacking node more may turn up.
#[derive(Default)]
pub struct Lacking {
    pub nodes: Vec<Hash>,
    /// With their sizes.
    pub contents: Vec<(Hash, u64)>,
}

impl Forest {
    /// The tree with this root, or what it lacks. It is an error if it is malformed or too large.
    pub fn resolve(&self, content: &Content, root: Hash) -> Result<Result<Arc<Node>, Lacking>> {
        let mut search = Search {
            forest: self,
            content,
            reader: content.reader(),
            visited: HashSet::new(),
            asked: HashSet::new(),
            tally: Tally::default(),
            lacking: Lacking::default(),
        };
        Ok(search.node(root, 0)?.ok_or(search.lacking))
    }

    pub fn complete(&self, content: &Content, root: Hash) -> Option<Arc<Node>> {
        self.resolve(content, root).ok()?.ok()
    }

    pub fn living(&self) -> Vec<Arc<Node>> {
        let mut nodes = lock(&self.0);
        nodes.retain(|_, node| node.strong_count() > 0);
        nodes.values().filter_map(Weak::upgrade).collect()
    }

    /// Returns the node's twin if another sync has just made one: an entry here must outlive its users.
    fn intern(&self, node: Arc<Node>) -> Arc<Node> {
        let mut nodes = lock(&self.0);
        let slot = nodes.entry(node.id).or_default();
        slot.upgrade().unwrap_or_else(|| {
            *slot = Arc::downgrade(&node);
            node
        })
    }
}

struct Search<'a> {
    forest: &'a Forest,
    content: &'a Content,
    reader: Reader<'a>,
    visited: HashSet<Hash>,
    asked: HashSet<Hash>,
    tally: Tally,
    lacking: Lacking,
}

impl Search<'_> {
    fn node(&mut self, id: Hash, depth: usize) -> Result<Option<Arc<Node>>> {
        // A few nodes that each name the next many times would take for ever to walk.
        ensure!(self.visited.insert(id), "a tree holds the same node twice");
        ensure!(depth < HEIGHT && self.visited.len() as u64 <= FILES, "a tree has too many nodes");
        let known = lock(&self.forest.0).get(&id).and_then(Weak::upgrade);
        if let Some(node) = known {
            self.tally.add(node.tally)?;
            return Ok(Some(node));
        }
        let Some(size) = self.content.size(&id) else {
            self.lacking.nodes.push(id);
            return Ok(None);
        };
        ensure!(size <= NODE_BYTES, "a tree has a node of {size} bytes");
        let encoded = postcard::from_bytes(&self.reader.read(&id)?);
        let body = match encoded.context("a tree has a malformed node or a forbidden path")? {
            Encoded::Leaf(entries) => {
                let mut complete = true;
                for entry in entries.iter() {
                    complete &= self.has_content(entry)?;
                }
                complete.then(|| Body::Leaf(entries.into_owned()))
            }
            Encoded::Branch(ids) => {
                let children = ids.into_iter().map(|id| self.node(id, depth + 1));
                let children = children.collect::<Result<Vec<_>>>()?;
                children.into_iter().collect::<Option<_>>().map(Body::Branch)
            }
        };
        body.map(|body| Ok(self.forest.intern(Node::new(id, body)?))).transpose()
    }

    fn has_content(&mut self, entry: &Entry) -> Result<bool> {
        self.tally.add(Tally::file(entry.size))?;
        let Entry { path, size, .. } = entry;
        ensure!(entry.mode != Mode::Symlink || *size <= LINK_BYTES, "the link {path} is too long");
        let stored = self.content.size(&entry.hash);
        ensure!(stored.is_none_or(|stored| stored == *size), "{path} does not have {size} bytes");
        if stored.is_none() && self.asked.insert(entry.hash) {
            self.lacking.contents.push((entry.hash, *size));
        }
        Ok(stored.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twins_are_one_node_and_the_dead_are_forgotten() {
        let forest = Forest::default();
        let twins = [(); 2].map(|()| forest.intern(Node::build([]).unwrap()));
        assert!(Arc::ptr_eq(&twins[0], &twins[1]));
        assert_eq!(forest.living().len(), 1);
        drop(twins);
        assert!(forest.living().is_empty() && lock(&forest.0).is_empty());
    }
}
