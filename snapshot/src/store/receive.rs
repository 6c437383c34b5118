//! The box's half of the sync conversation. It takes only what it asked for, in the sizes it expects.

use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use testbed_protocol::limits::MIB;

use super::forest::{Lacking, NODE_BYTES};
use super::histories::{self, Stored};
use super::shelf::Shelf;
use super::tree::Tree;
use crate::message::{Commits, Need, Offer};
use crate::wire::Wire;

const GIFT_BYTES: u64 = MIB;

pub fn receive(shelf: Arc<Shelf>, pipe: impl Read + Write) -> Result<Tree> {
    let mut wire = Wire::new(pipe);
    let offer: Offer = wire.receive_within(GIFT_BYTES)?;
    let gathering = shelf.gather();
    shelf.content.add_small(&offer.gifts)?;

    let history = match shelf.histories.get(&offer.history) {
        Some(history) => history,
        None => fetch_history(&shelf, &mut wire, &offer).context("taking the history")?,
    };

    // Each turn brings a level of nodes, and the search refuses a tree that is too tall.
    let mut caller_listens = true;
    let root = loop {
        match shelf.forest.resolve(&shelf.content, offer.tree)? {
            Ok(root) => break root,
            Err(lacking) => {
                ensure!(caller_listens, "the tree is incomplete after the last turn");
                caller_listens = !lacking.nodes.is_empty();
                fetch(&shelf, &mut wire, &lacking)?;
            }
        }
    };
    if caller_listens {
        fetch(&shelf, &mut wire, &Lacking::default())?;
    }
    shelf.remember(&root)?;
    drop(gathering);
    Ok(Tree::new(shelf, root, history))
}

fn ask(wire: &mut Wire<impl Write>, need: &Need) -> Result<()> {
    wire.send(need)?;
    Ok(wire.flush()?)
}

fn fetch_history(
    shelf: &Shelf,
    wire: &mut Wire<impl Read + Write>,
    offer: &Offer,
) -> Result<Arc<Stored>> {
    let mut beyond = |held| {
        ask(wire, &Need::History(held))?;
        histories::receive(shelf, offer.history, wire)
    };
    let held = shelf.histories.held(offer.depth);
    if held.tips.is_empty() {
        return beyond(held);
    }
    // Commits from a partial clone lack objects that the next pack may build on. A whole one needs none.
    beyond(held).or_else(|first| beyond(Commits::default()).or(Err(first)))
}

fn fetch(shelf: &Shelf, wire: &mut Wire<impl Read + Write>, lacking: &Lacking) -> Result<()> {
    let nodes = lacking.nodes.iter().map(|&hash| (hash, NODE_BYTES));
    let wanted: Vec<_> = nodes.chain(lacking.contents.iter().copied()).collect();
    let hashes = wanted.iter().map(|&(hash, _)| hash).collect();
    ask(wire, &Need::Objects { hashes, last: lacking.nodes.is_empty() })?;
    shelf.content.add(|segment| {
        for (hash, most) in wanted {
            let size = wire.receive_length()?;
            ensure!(
                size <= most,
                "the caller sent {size} bytes for {hash}, more than it announced"
            );
            let found = segment.add(&mut *wire, size)?;
            ensure!(found == hash, "what the caller sent for {hash} does not have that hash");
        }
        Ok(())
    })
}
