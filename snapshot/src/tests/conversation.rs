//! What a caller says to a box, word for word.

use super::*;
use crate::message::{Need, Offer};
use crate::node::Encoded;
use crate::{Hash, Progress};

fn objects(hashes: &[Hash], last: bool) -> Need {
    Need::Objects { hashes: hashes.to_vec(), last }
}

/// The nodes that an offer carries, and its contents.
fn gifts(world: &World) -> (usize, Vec<Vec<u8>>) {
    let answer = said([objects(&[], true)]);
    let mut far = Script::new(&answer);
    assert_eq!(world.scan().send(&mut far, |_| {}).unwrap().turns, 1);
    let offer: Offer = Wire::new(&far.heard[..]).receive().unwrap();
    let is_node = |gift: &Vec<u8>| postcard::from_bytes::<Encoded>(gift).is_ok();
    let (nodes, contents): (Vec<_>, _) = offer.gifts.into_iter().map(Vec::from).partition(is_node);
    (nodes.len(), contents)
}

#[test]
fn an_offer_carries_what_is_new_since_the_last_scan_if_that_is_small() {
    let world = World::new("echo old | tee a b");
    world.repo.write("early", "x".repeat(40_000));
    assert_eq!(gifts(&world), (0, vec![]), "nothing is known of a first scan");
    assert_eq!(gifts(&world), (0, vec![]));
    world.repo.sh("echo new > a; cp b copy; echo staged > c; git add c");
    assert_eq!(gifts(&world), (1, vec![b"new\n".to_vec()]));
    for (size, carried) in [(32 << 10, 1), ((32 << 10) + 1, 0)] {
        world.repo.write("a", "y".repeat(size));
        assert_eq!(gifts(&world).1.len(), carried);
    }
    world.repo.sh("echo many > a; touch $(seq 400)");
    let (nodes, contents) = gifts(&world);
    assert!(nodes > 1 && contents.is_empty(), "{nodes} nodes");
}

#[test]
fn each_object_is_answered_in_the_order_asked() {
    let world = World::new(": > empty; echo committed > a; echo too > b");
    world.repo.write("new", "frozen\n");
    let snapshot = world.scan();
    let contents = ["", "too\n", "frozen\n", "committed\n"];
    let hashes = contents.map(|content| blake3::hash(content.as_bytes()));
    let questions = said([objects(&[snapshot.id()], false), objects(&hashes, true)]);
    let (mut far, mut seen) = (Script::new(&questions), Vec::new());
    let sent = snapshot.send(&mut far, |progress| seen.push(progress)).unwrap();
    assert_eq!(sent, Sent { bytes: far.heard.len() as u64, turns: 3 });
    assert_eq!(seen, [4, 11, 21].map(|sent| Progress { sent, total: Some(21) }));

    let mut heard = Wire::new(&far.heard[..]);
    assert_eq!(heard.receive::<Offer>().unwrap().tree, snapshot.id());
    for hash in [snapshot.id()].into_iter().chain(hashes) {
        assert_eq!(blake3::hash(&heard.receive_piece(1000).unwrap()), hash);
    }
}

#[test]
fn a_box_gets_nothing_outside_the_snapshot_and_cannot_ask_for_ever() {
    let world = World::new("echo .env > .gitignore; echo secret > .env");
    let snapshot = world.scan();
    let send = |questions: Vec<u8>| snapshot.send(Script::new(&questions), |_| {});
    let ignored = objects(&[blake3::hash(b"secret\n")], true);
    assert_fails(send(said([ignored])), "which is not in the snapshot");
    assert_fails(send(said((0..40).map(|_| objects(&[], false)))), "after 32 turns");
}

#[test]
fn content_that_was_lost_or_altered_since_the_scan_fails_the_sync() {
    for damage in [
        "for copy in ../state/scans/*/frozen/*; do echo NEW > $copy; done",
        "rm ../state/scans/*/frozen/*",
        "rm -rf .git/objects/??",
    ] {
        let world = World::unborn("");
        world.repo.sh("echo staged > a; git add a; echo new > b");
        let snapshot = world.scan();
        world.repo.sh(damage);
        let hashes: Vec<_> = snapshot.entries().map(|entry| entry.hash).collect();
        let sent = snapshot.send(Script::new(&said([objects(&hashes, true)])), |_| {});
        assert_fails(sent, "its content at the time of the call is no longer there");
    }
}
