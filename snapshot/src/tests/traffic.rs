//! How much a sync sends, and in how many turns.

use std::collections::HashSet;

use super::*;
use crate::node::Node;
use crate::{Entry, Progress, RelPath};

const BOUND: u64 = 20_000;

/// One flat folder, whose listing alone is far over the bound.
fn large() -> World {
    let world = World::unborn("");
    for seed in 0..1200 {
        world
            .repo
            .write(&format!("flat/{}", hex::encode(noise(seed, 30))), format!("{}\n", seed % 7));
    }
    world.repo.write("big", noise(0, 300_000));
    world.repo.commit("echo x > a");
    world
}

#[test]
fn only_what_the_box_lacks_is_sent() {
    let mut world = large();
    world.repo.sh("git worktree add -qb side ../second");
    let pack = world.repo.sh("echo HEAD | git pack-objects --revs --stdout -q | wc -c");
    let cold = world.sync().1;
    assert!(
        cold.bytes < pack.trim().parse::<u64>().unwrap() + 5000,
        "content went twice: {cold:?}"
    );
    assert_eq!(cold.turns, 2);

    let cheap = |world: &World, script: &str, turns: u32| {
        world.repo.sh(script);
        let sent = world.sync().1;
        assert!(sent.bytes < BOUND && sent.turns <= turns, "{script}: {sent:?}");
    };
    cheap(&world, "true", 1);
    cheap(&world, "echo y > a", 1);
    cheap(&world, "echo new > flat/7", 1);
    cheap(&world, "rm flat/7", 1);
    cheap(&world, "mv big moved", 1);
    cheap(&world, "echo new > flat/8; git add -A; git commit -qm more", 2);
    world.restart();
    cheap(&world, "echo z > a", 1);

    world.repo.write("a", noise(1, 100_000));
    let sent = world.sync().1;
    assert!(sent.bytes < 100_000 + BOUND && sent.turns == 2, "{sent:?}");

    // From a machine that has never scanned it.
    fs::remove_dir_all(world.path("state")).unwrap();
    let sent = world.send(&world.try_scan(&Repo(world.path("second"))).unwrap()).1;
    assert!(sent.bytes < 1000, "{sent:?}");
}

#[test]
fn a_worktree_far_from_its_commit_is_as_cheap() {
    let world = large();
    world.repo.sh("git config core.autocrlf true; rm -r flat; git checkout -q .; git worktree add -q ../second");
    world.sync();
    let second = Repo(world.path("second"));
    second.write("a", "edit");
    let sent = world.send(&world.try_scan(&second).unwrap()).1;
    assert!(sent.bytes < BOUND, "{sent:?}");
}

#[test]
fn an_edit_changes_few_nodes_whatever_the_shape() {
    type Name = fn(u64) -> String;
    let shapes: [(u64, Name); 3] = [
        (20_000, |n| format!("flat/{n:06}")),
        (3000, |n| format!("{}{n:04}", "deep/".repeat(n as usize % 40))),
        (2000, |n| hex::encode(noise(n, 120))),
    ];
    for (count, name) in shapes {
        let mut entries: Vec<_> =
            (0..count).map(|n| Entry::folder(RelPath::new(name(n)).unwrap())).collect();
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        let tree = Node::build(entries.clone()).unwrap();
        let known: HashSet<_> = tree.nodes().iter().map(|node| node.id).collect();
        for gone in [0, entries.len() / 3, entries.len() - 1] {
            let rest = [&entries[..gone], &entries[gone + 1..]].concat();
            let edited = Node::build(rest).unwrap();
            let new = edited.nodes().into_iter().filter(|node| !known.contains(&node.id));
            let bytes: usize = new.map(|node| node.body.encode().len()).sum();
            assert!(bytes < 12_000, "{bytes} bytes without {}", entries[gone].path);
        }
    }
}

#[test]
fn progress_ends_at_its_total() {
    let world = World::new("echo x > a");
    world.repo.write("big", noise(0, 3_000_000));
    let (snapshot, mut seen) = (world.scan(), Vec::new());
    let (near, far) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| world.store.receive(&"shop".parse().unwrap(), far).unwrap());
        snapshot.send(near, |progress| seen.push(progress)).unwrap();
    });
    let Progress { sent, total } = *seen.last().unwrap();
    assert!(seen.len() > 10 && seen[0].total.is_none() && sent > 3_000_000);
    assert_eq!(total, Some(sent));
}

#[test]
fn a_commit_brings_files_of_every_kind_and_equal_files_go_once() {
    let world = World::unborn("");
    world.repo.sh("mkdir sub; git update-index --add --cacheinfo 160000,$(printf %040d 1),sub");
    world.repo.commit("echo x | tee file tool; chmod +x tool; ln -s file link");
    assert_eq!(world.sync().1.turns, 2);
    // They lie further apart than zstd looks back.
    let content = noise(0, 1_100_000);
    ["one", "two"].into_iter().for_each(|name| world.repo.write(name, &content));
    assert!(world.sync().1.bytes < 1_100_000 + BOUND);
}

#[test]
fn a_new_commit_costs_what_it_changed() {
    let world = World::unborn("");
    let mut content = noise(0, 100_000);
    for most in [100_000 + BOUND, BOUND] {
        content.push(b'x');
        world.repo.write("big", &content);
        world.repo.commit("true");
        assert!(world.sync().1.bytes < most);
    }
}
