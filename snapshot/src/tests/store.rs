//! Seeds, layers beneath them, eviction and restarts.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::git::ObjectFormat;
use crate::message::{Commits, History, Offer};
use crate::node::Node;
use crate::{Depth, Entry, EvictableKind, RelPath};

fn evict_all(world: &World) {
    for item in world.store.evictable().unwrap() {
        world.store.evict(&item).unwrap();
    }
}

fn stored_bytes(world: &World) -> u64 {
    let files = walkdir::WalkDir::new(world.path("store"))
        .into_iter()
        .map(|file| file.unwrap().metadata().unwrap());
    files.filter(|file| file.is_file()).map(|file| file.len()).sum()
}

fn layer(world: &World, script: &str) -> [PathBuf; 1] {
    let layer = Repo(world.empty_folder());
    layer.sh(script);
    [layer.0]
}

#[test]
fn a_warm_stage_writes_only_the_edit() {
    let world = World::new("mkdir -p src gone/deep; echo x | tee src/a src/b gone/c gone/deep/d");
    let first = world.stage(&world.sync().0, &[]);
    world.repo.sh("echo y > src/a; rm -r gone");
    let second = world.stage(&world.sync().0, &[]);
    assert_eq!(second[1..], first[1..]);
    assert_eq!(Repo(second[0].clone()).sh("find . | sort"), ".\n./gone\n./src\n./src/a");
}

#[test]
fn a_large_difference_gets_a_seed_of_its_own_afterwards() {
    let world = World::new("echo x > a");
    world.stage(&world.sync().0, &[]);
    let upper_after_maintenance = |script| {
        world.repo.sh(script);
        world.sync().0.maintain().unwrap();
        let staged = world.stage(&world.sync().0, &[]);
        assert_eq!(overlay(&staged), world.repo.files());
        overlay(&staged[..1]).len()
    };
    assert_eq!(upper_after_maintenance("touch $(seq 200)"), 200);
    assert_eq!(upper_after_maintenance("echo y > a"), 0);
    assert_eq!(upper_after_maintenance("head -c 14000000 /dev/zero > big"), 0);
    assert_eq!(world.job().sh("git status --short -uno"), " M a");
}

#[test]
fn seeds_and_what_was_made_for_them_stay_few() {
    let world = World::new("echo x > a");
    world.stage(&world.sync().0, &[]);
    for round in 0..8 {
        world.repo.sh(&format!(
            "mkdir -p many; cd many; for i in $(seq 201); do echo {round} > $i; done"
        ));
        world.sync().0.maintain().unwrap();
    }
    let count =
        |folders| world.repo.sh(&format!("ls ../store/projects/*/{folders}")).lines().count();
    assert_eq!([count("seeds"), count("histories/*/over")], [6, 6]);
    assert_eq!(
        world.repo.sh("cat ../store/projects/*/seeds/*/many/1 | sort | tail -5 | xargs"),
        "3 4 5 6 7"
    );
}

#[test]
fn what_left_the_tree_does_not_hide_the_layer() {
    for (before, after) in [
        ("mkdir gen; echo x > gen/old", "rm -r gen"),
        ("echo x > gen", "rm gen; mkdir gen; echo x > gen/new"),
    ] {
        let world = World::new(before);
        world.stage(&world.sync().0, &[]);
        world.repo.sh(after);
        let layers = layer(&world, "mkdir gen; echo x > gen/made");
        let staged = world.stage(&world.sync().0, &layers);
        world.repo.write("gen/made", "x\n");
        assert_eq!(overlay(&staged), world.repo.files());
    }
}

#[test]
fn a_copy_wins_over_a_layer_and_follows_none_of_its_links() {
    let world = World::new("mkdir a b; echo source | tee a/x b/x c d e");
    let [workspace] = layer(
        &world,
        "mkdir -p ../outside c/deep; echo safe > ../outside/x
         ln -s ../outside a; ln -s ../outside .git; ln -s ../outside/x d; ln ../outside/x e; echo x | tee b kept",
    );
    world.sync().0.copy_to(&workspace).unwrap();
    assert_eq!(
        Repo(workspace).sh("git status --short; ls ../outside; cat ../outside/x"),
        "?? kept\nx\nsafe"
    );
}

#[test]
fn set_up_gets_only_the_chosen_files() {
    let world = World::new("mkdir a ab; echo x | tee a/in a/out ab/in");
    let (tree, _) = world.sync();
    let folder = Repo(world.empty_folder());
    tree.copy_only(&folder.0, |entry| entry.path.as_path().ends_with("in")).unwrap();
    assert_eq!(folder.sh("find . -type f | sort"), "./a/in\n./ab/in");
    assert_eq!([tree.under("a/").count(), tree.under("").count()], [2, 3]);
    assert_eq!(tree.read("a").unwrap(), None);
}

#[test]
fn permissions_are_the_same_whatever_the_folder_had() {
    let world =
        World::new("mkdir a; echo x | tee a/file a/tool; chmod 600 a/file; chmod 700 a/tool");
    let [workspace] = layer(&world, "chmod 700 .");
    world.sync().0.copy_to(&workspace).unwrap();
    let permissions = |path| workspace.join(path).metadata().unwrap().mode() & 0o7777;
    assert_eq!(["", "a", "a/file", "a/tool"].map(permissions), [0o755, 0o755, 0o644, 0o755]);
}

#[test]
fn a_workspace_belongs_to_the_job() {
    let mut world = World::new("mkdir a; echo x > a/b; ln -s b a/c");
    let me = world.folder.path().metadata().unwrap();
    let owner = if me.uid() == 0 { (1234, 4321) } else { (me.uid(), me.gid()) };
    world.store = Store::open(&world.path("store"), Some(owner)).unwrap();
    for entry in walkdir::WalkDir::new(world.job().0).into_iter().map(Result::unwrap) {
        let found = entry.metadata().unwrap();
        let is_pack = entry.path().parent().unwrap().ends_with("objects/pack");
        assert!(is_pack || (found.uid(), found.gid()) == owner, "{entry:?}");
    }
}

#[test]
fn a_workspace_is_given_to_another_user_or_not_made() {
    let mut world = World::new("echo x > a");
    world.store = Store::open(&world.path("store"), Some((1234, 4321))).unwrap();
    let workspace = world.empty_folder();
    let made = world.sync().0.copy_to(&workspace);
    assert_eq!(made.is_ok(), rustix::process::geteuid().is_root());
    assert_eq!(made.is_ok(), workspace.metadata().unwrap().uid() == 1234);
}

#[test]
fn an_idle_project_goes_whole() {
    let world = World::new("echo x > a");
    world.sync();
    evict_all(&world);
    assert_eq!(world.store.evictable().unwrap(), []);
}

#[test]
fn eviction_spares_what_a_job_uses_also_after_a_restart() {
    let mut world = World::new("echo x > a");
    world.repo.write("big", noise(1, 1_000_000));
    world.sync();
    world.repo.write("big", "small");
    let (tree, _) = world.sync();
    let staged = world.stage(&tree, &[]);
    tree.save(&world.path("saved")).unwrap();
    evict_all(&world);
    assert!(stored_bytes(&world) < 100_000, "content that nothing uses is gone");

    drop(tree);
    world.restart();
    let tree = world.store.load(&world.path("saved")).unwrap();
    evict_all(&world);
    assert_eq!(overlay(&staged), world.repo.files());
    assert_eq!(world.copy(&tree).files(), world.repo.files());

    drop(tree);
    let items = world.store.evictable().unwrap();
    assert_eq!(
        items.iter().map(|item| item.kind).collect::<Vec<_>>(),
        [EvictableKind::Built, EvictableKind::Fetched]
    );
    for item in &items {
        assert!(world.store.evict(item).unwrap() && !world.store.evict(item).unwrap());
    }
    assert!(stored_bytes(&world) < 100);
    assert_fails(world.store.load(&world.path("saved")), "no longer holds");
    assert_eq!(world.job().files(), world.repo.files());
}

#[test]
fn an_idle_seed_goes_while_another_is_in_use() {
    let world = World::new("echo x > a");
    let (busy, _) = world.sync();
    let seed = world.stage(&busy, &[])[2].clone();
    let as_listed_earlier = crate::Evictable {
        path: seed.clone(),
        kind: EvictableKind::Built,
        last_used: std::time::UNIX_EPOCH,
    };
    world.repo.sh("touch $(seq 201)");
    world.sync().0.maintain().unwrap();
    assert!(!world.store.evict(&as_listed_earlier).unwrap());

    let [idle, project] = &world.store.evictable().unwrap()[..] else {
        panic!("one seed is idle");
    };
    assert!(world.store.evict(idle).unwrap() && !idle.path.exists() && seed.exists());
    assert_eq!([(); 2].map(|()| world.store.evict(project).unwrap()), [true, false]);
    assert_eq!(world.copy(&busy).names(), "a");
}

#[test]
fn a_restart_keeps_the_seeds_and_the_time_of_the_last_sync_and_drops_what_was_half_made() {
    let mut world = World::new("echo x > a");
    let seed = world.stage(&world.sync().0, &[])[2].clone();
    world.repo.sh("cd ../store; touch scratch/half; cd projects/*; mkdir seeds/junk histories/junk; touch -t 200101010000 .");
    let before = std::time::SystemTime::now();
    world.sync();
    world.restart();
    assert!(world.store.evictable().unwrap().iter().all(|item| item.last_used >= before));
    assert_eq!(world.stage(&world.sync().0, &[])[2], seed);
    assert_eq!(world.repo.sh("find ../store -name half -o -name junk"), "");
}

/// Gives the box a tree of one file in one turn, with the empty history that `key` stands for.
fn offer(world: &World, key: u8, content: &str) -> Tree {
    let (hash, size) = (blake3::hash(content.as_bytes()), content.len() as u64);
    let tree =
        Node::build([Entry { path: RelPath::new("a").unwrap(), mode: Mode::File, size, hash }])
            .unwrap();
    let (gifts, depth) = (vec![tree.body.encode().into(), content.to_owned().into()], Depth::Full);
    let offer = Offer { tree: tree.id, history: blake3::hash(&[key]), depth, gifts };
    let history = History {
        format: ObjectFormat::Sha1,
        depth,
        commit: None,
        commits: Commits::default(),
        refs: Vec::new(),
    };
    let no_pack = ();
    world.hear(&[said([offer]), said([history]), said([no_pack])].concat()).unwrap()
}

#[test]
fn the_content_of_all_but_the_last_trees_is_swept_now_and_then() {
    let world = World::unborn("");
    let segments_after = |rounds: std::ops::Range<u32>| {
        let trees = rounds.map(|round| offer(&world, 0, &round.to_string()));
        trees.last().unwrap().maintain().unwrap();
        world.repo.sh("ls ../store/projects/*/content").lines().count()
    };
    // The history has a segment too.
    assert_eq!(segments_after(0..254), 255);
    assert_eq!(segments_after(254..255), 65);
    assert_eq!(segments_after(255..300), 110);
}

#[test]
fn histories_stay_few_but_one_in_use_stays() {
    let world = World::unborn("");
    let oldest = offer(&world, 0, "x");
    (1..67).for_each(|key| drop(offer(&world, key, "x")));
    oldest.maintain().unwrap();
    let kept = world.repo.sh("ls ../store/projects/*/histories");
    let gone = (0..67).filter(|&key| !kept.contains(&blake3::hash(&[key]).to_string()));
    assert_eq!(gone.collect::<Vec<u8>>(), [1, 2]);
}

#[test]
fn eviction_during_syncs_harms_none() {
    let world = World::new("echo x > a");
    std::thread::scope(|scope| {
        let syncs = scope.spawn(|| {
            for round in 0..12 {
                world.repo.write("a", noise(round % 3, 50_000));
                let (tree, _) = world.sync();
                assert_eq!(overlay(&world.stage(&tree, &[])), world.repo.files());
            }
        });
        while !syncs.is_finished() {
            evict_all(&world);
            std::thread::sleep(Duration::from_millis(2));
        }
    });
}

#[test]
fn a_store_of_another_format_is_emptied() {
    let mut world = World::new("echo x > a");
    world.sync();
    fs::write(world.path("store/format"), "0 None\n").unwrap();
    world.restart();
    assert_eq!(world.store.evictable().unwrap(), []);
}

#[test]
fn projects_share_nothing() {
    let world = World::new("true");
    world.repo.write("big", noise(1, 100_000));
    world.sync();
    let (near, far) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| world.store.receive(&"other".parse().unwrap(), far).unwrap());
        assert!(world.scan().send(near, |_| {}).unwrap().bytes > 100_000);
    });
}
