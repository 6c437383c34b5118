//! The difference of two trees, at a cost that follows the difference and not the trees.

use std::cmp::Ordering;
use std::collections::HashSet;

use crate::node::{Entry, Node};

/// What turns one tree into another.
#[derive(Default)]
pub struct Diff<'a> {
    /// Entries of the new tree that the old one lacks or has otherwise.
    pub written: Vec<&'a Entry>,
    /// Entries of the old tree at whose paths the new one has none.
    pub removed: Vec<&'a Entry>,
}

impl<'a> Diff<'a> {
    pub fn between(old: &'a Node, new: &'a Node) -> Self {
        let [old, new] = unshared_leaves(old, new)
            .map(|leaves| leaves.into_iter().flat_map(Node::own_entries).peekable());
        let (mut old, mut new, mut diff) = (old, new, Self::default());
        while let (Some(&was), Some(&is)) = (old.peek(), new.peek()) {
            match was.path.cmp(&is.path) {
                Ordering::Less => diff.removed.extend(old.next()),
                Ordering::Greater => diff.written.extend(new.next()),
                Ordering::Equal => {
                    old.next();
                    diff.written.extend(new.next().filter(|_| was != is));
                }
            }
        }
        diff.removed.extend(old);
        diff.written.extend(new);
        diff
    }

    /// What it costs to lay out, counted in small files.
    pub fn cost(&self) -> u64 {
        const BYTES_PER_FILE: u64 = 64 << 10;
        let bytes: u64 = self.written.iter().map(|entry| entry.size).sum();
        (self.written.len() + self.removed.len()) as u64 + bytes / BYTES_PER_FILE
    }
}

/// The leaves of each tree that the other lacks, in order.
pub fn unshared_leaves<'a>(a: &'a Node, b: &'a Node) -> [Vec<&'a Node>; 2] {
    fn height(node: &Node) -> usize {
        node.children().iter().take(1).map(|child| 1 + height(child)).sum()
    }
    let mut sides = [vec![a], vec![b]];
    loop {
        let [in_a, in_b] =
            sides.each_ref().map(|side| side.iter().map(|node| node.id).collect::<HashSet<_>>());
        sides[0].retain(|node| !in_b.contains(&node.id));
        sides[1].retain(|node| !in_a.contains(&node.id));
        let Some(tallest @ 1..) = sides.iter().flatten().map(|node| height(node)).max() else {
            return sides;
        };
        for side in &mut sides {
            for node in std::mem::take(side) {
                if height(node) == tallest {
                    side.extend(node.children().iter().map(AsRef::as_ref));
                } else {
                    side.push(node);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RelPath;

    #[test]
    fn the_cost_counts_each_file_and_each_64_kib_written() {
        let entry = &Entry { size: 100 << 10, ..Entry::folder(RelPath::new("a").unwrap()) };
        assert_eq!(Diff { written: vec![entry; 2], removed: vec![entry; 4] }.cost(), 2 + 4 + 3);
    }
}
