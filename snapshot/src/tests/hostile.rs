//! What a box does with a caller that breaks the rules.

use std::collections::HashMap;

use bytes::Bytes;
use proptest::prelude::*;

use super::properties::seeded;
use super::*;
use crate::git::ObjectFormat;
use crate::message::{Commits, History, Need, Offer, Ref, Target};
use crate::{Depth, Hash, RelPath};

/// A node as it is encoded, without the checks.
#[derive(Serialize)]
enum Raw<'a> {
    Leaf(Vec<(&'a [u8], Mode, u64, Hash)>),
    Branch(Vec<Hash>),
}

#[derive(Default)]
struct Caller {
    objects: HashMap<Hash, Vec<u8>>,
    refs: Vec<Ref>,
    pack: Vec<u8>,
}

impl Caller {
    fn put(&mut self, bytes: Vec<u8>) -> Hash {
        let hash = blake3::hash(&bytes);
        self.objects.insert(hash, bytes);
        hash
    }

    fn node(&mut self, node: Raw) -> Hash {
        self.put(postcard::to_stdvec(&node).unwrap())
    }

    /// Links to `..`, which are the worst that could stand in a path.
    fn leaf(&mut self, paths: &[&str]) -> Hash {
        let content = self.put(b"..".to_vec());
        self.node(Raw::Leaf(
            paths.iter().map(|path| (path.as_bytes(), Mode::Symlink, 2, content)).collect(),
        ))
    }

    fn converse(&self, tree: Hash, pipe: UnixStream) -> anyhow::Result<()> {
        let mut wire = Wire::new(pipe);
        wire.send(&Offer {
            tree,
            history: blake3::hash(b""),
            depth: Depth::Full,
            gifts: Vec::new(),
        })?;
        loop {
            wire.flush()?;
            match wire.receive()? {
                Need::Objects { hashes, .. } => {
                    hashes.iter().try_for_each(|hash| wire.send_piece(&self.objects[hash]))?
                }
                Need::History(_) => {
                    let (format, refs) = (ObjectFormat::Sha1, self.refs.clone());
                    wire.send(&History {
                        format,
                        depth: Depth::Full,
                        commit: None,
                        commits: Commits::default(),
                        refs,
                    })?;
                    self.pack
                        .chunks(10)
                        .chain([&[][..]])
                        .try_for_each(|piece| wire.send_piece(piece))?;
                }
            }
        }
    }

    fn offer(&self, world: &World, tree: Hash) -> anyhow::Result<Tree> {
        let (near, far) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || self.converse(tree, near));
            world.store.receive(&"shop".parse().unwrap(), far)
        })
    }
}

#[test]
fn forbidden_paths_are_refused() {
    let (world, mut caller) = (World::unborn(""), Caller::default());
    let long = "a".repeat(testbed_protocol::limits::PATH_BYTES + 1);
    for path in [
        "",
        "/etc/x",
        "../x",
        "a/../../x",
        "./a",
        "a//b",
        "a/",
        "a\0b",
        ".git/config",
        "a/.GiT",
        ".g\u{200c}it/x",
        &long,
    ] {
        let tree = caller.leaf(&[path]);
        assert_fails(caller.offer(&world, tree), "forbidden path");
    }
    let tree = caller.leaf(&["...", ".gitignore", "a.git/é", &long[1..]]);
    assert_eq!(caller.offer(&world, tree).unwrap().entries().count(), 4);
}

#[test]
fn malformed_trees_are_refused() {
    let (world, mut caller) = (World::unborn(""), Caller::default());
    let [link, under, empty] = [&["a"][..], &["a/x"], &[]].map(|paths| caller.leaf(paths));
    // Each is sound alone, and the box knows it from then on.
    let _known = [link, under].map(|tree| caller.offer(&world, tree).unwrap());
    let two = caller.put(b"..".to_vec());
    let tall = (0..20).fold(link, |child, _| caller.node(Raw::Branch(vec![child])));
    let file = |size, hash| Raw::Leaf(vec![(b"a", Mode::File, size, hash)]);
    let unknown = caller.put(b"longer than it says".to_vec());
    let forged = blake3::hash(b"this");
    caller.objects.insert(forged, b"that".to_vec());
    let short = caller.put(b"short".to_vec());
    for (tree, why) in [
        (caller.leaf(&["a", "a/x"]), "a/x cannot follow a"),
        (caller.leaf(&["a", "a.x", "a/x"]), "a/x cannot follow a.x"),
        (caller.leaf(&["a", "a"]), "a cannot follow a"),
        (caller.node(Raw::Branch(vec![link, under])), "a/x cannot follow a"),
        (caller.node(Raw::Branch(vec![link, link])), "same node twice"),
        (caller.node(Raw::Branch(vec![link, empty])), "empty branch"),
        (tall, "too many nodes"),
        (caller.put(vec![0; 100_000]), "more than it announced"),
        (caller.node(file(3, two)), "does not have 3 bytes"),
        (caller.node(file(9, short)), "does not have 9 bytes"),
        (caller.node(file(3, unknown)), "more than it announced"),
        (caller.node(file(4, forged)), "does not have that hash"),
        (caller.node(file(u64::MAX, forged)), "limit of 50 GiB"),
        (caller.node(Raw::Leaf(vec![(b"a", Mode::Symlink, 1 << 30, forged)])), "too long"),
    ] {
        assert_fails(caller.offer(&world, tree), why);
    }
}

#[test]
fn a_bad_history_is_refused() {
    let (world, mut caller) = (World::unborn(""), Caller::default());
    let tree = caller.leaf(&[]);
    caller.pack = b"not a pack, however long it goes on".to_vec();
    assert_fails(caller.offer(&world, tree), "taking the history: git:");
    let name = RelPath::new("hooks/pre-commit").unwrap();
    caller.refs.push(Ref { target: Target::Ref(name.clone()), name });
    assert_fails(caller.offer(&world, tree), "hooks/pre-commit is not the name of a ref");
}

#[test]
fn oversized_input_is_refused_unread() {
    let world = World::unborn("");
    let hear = |bytes: &[u8]| world.hear(bytes);
    assert_fails(hear(&block(&vec![0; 64 << 20])), "malformed or too large");
    assert_fails(hear(&block(b"")), "malformed or too large");
    assert_fails(hear(&[0xff; 4]), "malformed or too large");
    assert_fails(hear(&block(&[0xff; 8])), "passes the limit");
}

#[test]
fn mangled_conversations_give_the_offered_tree_or_an_error() {
    let (world, mut caller) = (World::unborn(""), Caller::default());
    let leaves = vec![caller.leaf(&["a", "b/c"]), caller.leaf(&["d"])];
    let tree = caller.node(Raw::Branch(leaves));
    let empty = caller.leaf(&[]);
    caller.offer(&world, empty).unwrap();
    let mut gifts: Vec<_> = caller.objects.into_values().map(Bytes::from).collect();
    gifts.sort();
    let offer =
        postcard::to_stdvec(&Offer { tree, history: blake3::hash(b""), depth: Depth::Full, gifts })
            .unwrap();
    let plain = [&(offer.len() as u64).to_le_bytes(), &offer[..]].concat();
    proptest!(seeded(300), |(flips in prop::collection::vec((0..plain.len(), any::<u8>()), 0..3), compressed: bool)| {
        match world.hear(&mangled(&plain, &flips, compressed)) {
            Ok(got) => prop_assert!(got.id() == tree && got.entries().count() == 3),
            Err(_) => prop_assert!(!flips.is_empty()),
        }
    });
}

#[test]
fn no_tree_with_a_wrong_hash_or_an_escaping_path_is_taken() {
    let world = World::unborn("");
    let name = prop::sample::select(&["a", "b", "é", "a", "", ".", "..", ".git", ".GIT"][..]);
    let content = || prop::collection::vec(0..2_u8, 2);
    let cases =
        (prop::collection::vec(name, 1..3), content(), prop::option::of(content()), any::<u64>());
    proptest!(seeded(100), |((names, meant, swapped, salt) in cases)| {
        let salted = |bytes: &[u8]| [bytes, &salt.to_le_bytes()].concat();
        let (path, meant, sent) = (names.join("/"), salted(&meant), salted(swapped.as_ref().unwrap_or(&meant)));
        let (mut caller, hash) = (Caller::default(), blake3::hash(&meant));
        caller.objects.insert(hash, sent.clone());
        let tree = caller.node(Raw::Leaf(vec![(path.as_bytes(), Mode::File, 10, hash)]));
        let sound = sent == meant && names.iter().all(|name| name.starts_with(char::is_alphabetic));
        let taken = caller.offer(&world, tree).ok().map(|tree| tree.read(&path).unwrap().unwrap());
        prop_assert_eq!(taken, sound.then_some(meant));
    });
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn an_accepted_path_stays_inside_and_out_of_git(text in "(/|\\.|\\.\\.|\\.[gG][iI][tT]|a|\0|\u{feff}){0,6}") {
        if let Ok(path) = RelPath::new(&text) {
            let names: Vec<_> = path.as_path().components().collect();
            prop_assert_eq!(names.len(), text.split('/').count());
            for name in names {
                prop_assert!(matches!(name, std::path::Component::Normal(_)));
                prop_assert_ne!(name.as_os_str().to_str().unwrap().replace('\u{feff}', "").to_lowercase(), ".git");
            }
            prop_assert!(!path.to_string().contains(char::is_control));
        }
    }
}

#[test]
fn no_reader_takes_a_block_that_unpacks_past_its_limit() {
    let world = World::new("true");
    let (snapshot, options) = (world.scan(), super::results::options(&["**"], true));
    proptest!(seeded(12), |(start in prop::collection::vec(any::<u8>(), 0..64), excess in 1..4_usize << 20)| {
        let mut plain = start;
        plain.resize((1 << 20) + excess, 0);
        let bomb = block(&plain);
        assert_fails(world.hear(&bomb), "malformed or too large");
        assert_fails(snapshot.send(Script::new(&bomb), |_| {}), "malformed or too large");
        assert_fails(world.try_apply(&bomb, &options), "malformed or too large");
    });
}
