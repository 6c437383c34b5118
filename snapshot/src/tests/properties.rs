//! After any sequence of edits the box's tree is the worktree, and a cached scan is a fresh one.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::diff::Diff;
use crate::node::Node;
use crate::{Entry, RelPath};

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.
pub fn seeded(cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        (config.cases, config.rng_seed) = (cases, RngSeed::Fixed(1));
    }
    config
}

#[derive(Clone, Debug)]
enum Step {
    /// A script that makes `$p`, in the place of whatever is in its way.
    Put(String, &'static str),
    /// A script that changes `$p`, if it is a regular file.
    Change(String, &'static str),
    Git(&'static str),
    Settle,
    Evict,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let path = || "(a|b|a\\.b)(/(a|b)){0,2}";
    let put = prop::sample::select(
        &["echo 1 > $p", "echo 2 > $p", ": > $p", "ln -s a $p", "ln -s .. $p", "true"][..],
    );
    let change = prop::sample::select(
        &[
            "chmod +x $p",
            "cp -p $p ../old; tr 12 21 < ../old > $p; touch -r ../old $p",
            "mv $p moved",
        ][..],
    );
    let git = prop::sample::select(
        &[
            "git add -A",
            "git add -A; git commit -q --allow-empty -m x",
            "git reset -q",
            "git checkout -qB side",
        ][..],
    );
    prop_oneof![
        8 => (path(), put).prop_map(|(path, script)| Step::Put(path, script)),
        5 => (path(), change).prop_map(|(path, script)| Step::Change(path, script)),
        3 => git.prop_map(Step::Git),
        1 => Just(Step::Settle),
        1 => Just(Step::Evict),
        1 => Just(Step::Restart),
    ]
}

fn take(world: &mut World, step: &Step) {
    let is_real = |path: &Path| {
        world.repo.0.join(path).canonicalize().ok()
            == Some(world.repo.0.canonicalize().unwrap().join(path))
    };
    match step {
        Step::Put(path, script) => {
            let above: Vec<_> = Path::new(path).ancestors().skip(1).collect();
            for folder in above.into_iter().rev().skip(1).map(|folder| world.repo.0.join(folder)) {
                _ = fs::remove_file(&folder);
                _ = fs::create_dir(&folder);
            }
            world.repo.sh(&format!("p={path}; rm -rf $p; {script}"));
        }
        Step::Change(path, script) if is_real(Path::new(path)) => {
            world.repo.sh(&format!("p={path}; if [ -f $p ]; then {script}; fi"));
        }
        Step::Change(..) => {}
        Step::Git(script) => drop(world.repo.sh(script)),
        Step::Settle => settle(),
        Step::Evict => drop(
            world.store.evictable().unwrap().first().map(|item| world.store.evict(item).unwrap()),
        ),
        Step::Restart => world.restart(),
    }
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn the_box_has_the_worktree_after_any_edits(rounds in prop::collection::vec(prop::collection::vec(step(), 1..5), 6)) {
        let mut world = World::new("mkdir -p a/a b; echo 1 | tee a/a/a a/b b/a a.b");
        for steps in rounds {
            steps.iter().for_each(|step| take(&mut world, step));
            let mut expected = world.repo.files();
            expected.retain(|_, (mode, _)| *mode != Mode::Folder);
            let snapshot = world.scan();
            let fresh = Worktree::discover(&world.repo.0).unwrap().scan(&world.empty_folder(), &world.options);
            prop_assert_eq!(snapshot.id(), fresh.unwrap().id());
            let (tree, _) = world.send(&snapshot);
            prop_assert_eq!(&overlay(&world.stage(&tree, &[])), &expected);
            prop_assert_eq!(&world.copy(&tree).files(), &expected);
        }
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn look_ups_and_differences_agree_with_a_map(
        count in 0..3000_u64,
        edits in prop::collection::vec((0..3200_u64, 0..40_u64, any::<bool>()), 0..6),
    ) {
        let entry = |n: u64, size| Entry { size, ..Entry::folder(RelPath::new(format!("{}/{n}", n / 100)).unwrap()) };
        let old: BTreeMap<_, _> = (0..count).map(|n| entry(n, 0)).map(|entry| (entry.path.clone(), entry)).collect();
        let mut new = old.clone();
        for (start, length, remove) in edits {
            for entry in (start..start + length).map(|n| entry(n, 1)) {
                if remove { new.remove(&entry.path) } else { new.insert(entry.path.clone(), entry) };
            }
        }
        let [from, to] = [&old, &new].map(|map| Node::build(map.values().cloned()).unwrap());
        let diff = Diff::between(&from, &to);
        prop_assert!(diff.written.into_iter().eq(new.values().filter(|entry| old.get(&entry.path) != Some(entry))));
        prop_assert!(diff.removed.into_iter().eq(old.values().filter(|entry| !new.contains_key(&entry.path))));
        prop_assert!(to.entries().eq(new.values()));
        prop_assert!(old.keys().step_by(7).all(|path| to.get(path.as_bytes()) == new.get(path)));
        prop_assert!(to.under(b"1").eq(new.values().filter(|entry| entry.path.as_path().starts_with("1"))));
    }
}
