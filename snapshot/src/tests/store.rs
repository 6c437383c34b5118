//! Seeds, layers beneath them, eviction and restarts.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::EvictableKind;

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
        let big = fs::File::create(world.repo.0.join("big")).unwrap();
        big.set_len(13_500_000 + round).unwrap();
        world.sync().0.maintain().unwrap();
    }
    let count =
        |folders| world.repo.sh(&format!("ls ../store/projects/*/{folders}")).lines().count();
    assert_eq!([count("seeds"), count("histories/*/over")], [6, 6]);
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
