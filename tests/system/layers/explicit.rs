//! A `[setup]` command: when it runs, what it sees, and what jobs see of it.

use super::{STAMP, one_light_box, runtimes, set_up, stored};
use crate::support::{World, lab, wait_until};

#[test]
fn source_shows_through_folders_that_set_up_made() {
    let world = World::new();
    world.repo.write("src/main.c", "source\n").write("src/generated/kept.h", "kept\n");
    set_up(&world, None, "mkdir -p src/generated && echo made > src/generated/made.h", "");
    for _ in 0..2 {
        let job = world.sh("cat src/main.c src/generated/kept.h src/generated/made.h");
        assert_eq!(job.ok(), "source\nkept\nmade\n");
    }
}

#[test]
#[ignore = "needs Docker and namespaces: cargo xtask test-full"]
fn set_up_runs_again_only_when_its_command_inputs_or_variables_change() {
    for (world, image) in runtimes() {
        let configure = |run: &str| {
            set_up(&world, image, run, "inputs = ['lock', 'conf/*.ini']\nenv = ['FLAVOUR']")
        };
        configure(&format!("{STAMP} > stamp"));
        world.repo.write("lock", "1");
        let stamp = || world.sh("cat stamp").ok();
        let first = stamp();

        world.repo.write("README.md", "edited").write("conf/deep/other.ini", "");
        assert_eq!(world.shell(&["-e", "SEED=1"], "cat stamp").output().ok(), first);
        world.repo.commit("Configure");
        let elsewhere = world.repo.worktree("other");
        assert_eq!(world.shell(&[], "cat stamp").cwd(elsewhere.root()).output().ok(), first);

        let mut seen = vec![first.clone()];
        let mut is_new = |stamp: String| {
            assert!(!seen.contains(&stamp));
            seen.push(stamp);
        };
        is_new(world.shell(&[], "cat stamp").env("FLAVOUR", "mint").output().ok());
        world.repo.write("lock", "2");
        is_new(stamp());
        world.repo.write("conf/new.ini", "");
        is_new(stamp());
        configure(&format!("{STAMP} >> stamp"));
        is_new(stamp());

        world.repo.git(&["checkout", "."]);
        world.repo.git(&["clean", "-f"]);
        assert_eq!(stamp(), first);
    }
}

#[test]
#[ignore = "needs Docker and namespaces: cargo xtask test-full"]
fn set_up_sees_only_its_inputs_and_cannot_hide_source() {
    for (world, image) in runtimes() {
        world
            .repo
            .write("patches/deep/a.patch", "")
            .write("src/main.c", "source\n")
            .script("tool", "true");
        let run = "./tool; find . -type f ! -name seen | sort > seen; echo ${SEED-unset} $PWD > where
            rm -rf src; mkdir -p src README.md .git/hooks; echo layer > src/main.c; touch .git/hooks/pre-commit";
        set_up(&world, image, run, "inputs = ['patches', 'tool', 'absent']");
        let script = r#"cat seen src/main.c README.md; [ "$(cat where)" = "unset $PWD" ] && [ ! -e .git/hooks/pre-commit ]"#;
        let job = world.shell(&["-e", "SEED=1"], script).output();
        assert_eq!(job.ok(), "./patches/deep/a.patch\n./tool\nsource\nA shop.\n");
    }
}

#[test]
#[ignore = "needs Docker and namespaces: cargo xtask test-full"]
fn a_file_that_left_the_source_does_not_hide_the_layer() {
    for (world, image) in runtimes() {
        set_up(&world, image, "mkdir -p deps && echo layer > deps/a", "");
        world.repo.write("deps/a", "committed\n").commit("Commit dependencies by mistake");
        // The second job has the first one's tree as its seed.
        for _ in 0..2 {
            assert_eq!(world.sh("cat deps/a").ok(), "committed\n");
        }
        world.repo.git(&["rm", "-rq", "deps"]);
        assert_eq!(world.sh("cat deps/a").ok(), "layer\n");

        std::os::unix::fs::symlink("../main/deps", world.repo.path("deps")).unwrap();
        world.sh("true").exits(125).says("deps is a link in your worktree");
    }
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_job_changes_only_its_own_view_of_a_layer() {
    let world = World::in_lab();
    set_up(
        &world,
        Some(lab::BUSYBOX),
        "mkdir deps; echo a > deps/a; echo b > deps/b; echo c > ~/c",
        "",
    );
    let edit =
        "echo more >> deps/a && rm deps/b && mv deps moved && echo other > ~/c && cat moved/a ~/c";
    assert_eq!(world.sh(edit).ok(), "a\nmore\nother\n");
    assert_eq!(world.sh("cat deps/a deps/b ~/c; [ ! -e moved ]").ok(), "a\nb\nc\n");
}

#[test]
#[ignore = "needs namespaces: cargo xtask test-full"]
fn jobs_with_one_key_wait_for_one_set_up() {
    let world = World::in_lab();
    let (gate, runs) = (world.gate("set-up"), world.path("runs"));
    let run = format!("echo ran >> '{}'; {}; {STAMP} > stamp", runs.display(), gate.wait());
    set_up(&world, None, &run, "");
    one_light_box(&world);

    let mut first = world.shell(&[], "cat stamp").spawn();
    wait_until("set-up to start", || runs.exists());
    let mut second = world.shell(&[], "cat stamp").spawn();
    second.wait_for_stderr("waiting for another job that is running set-up");
    gate.open();
    assert_eq!(first.finish().ok(), second.finish().ok());
    assert_eq!(std::fs::read_to_string(runs).unwrap(), "ran\n");
}

#[test]
#[ignore = "needs namespaces: cargo xtask test-full"]
fn sync_builds_the_layer_ahead_of_the_first_job() {
    let world = World::in_lab();
    set_up(&world, None, &format!("{STAMP} > stamp"), "");
    one_light_box(&world);
    world.testbed(&["sync"]).output().ok();
    let [stamp] = &stored(&world, "/workspace/stamp")[..] else {
        panic!("expected one layer");
    };
    assert_eq!(world.sh("cat stamp").ok(), std::fs::read_to_string(stamp).unwrap());
}

#[test]
fn a_project_shares_its_turbo_cache_unless_it_says_no() {
    let world = World::new();
    one_light_box(&world);
    let unset = r#"echo "${TURBO_CACHE_DIR-unset}""#;
    assert_eq!(world.sh(unset).ok(), "unset\n");

    world.repo.write("turbo.json", "{}");
    world.sh(r#"echo built > "$TURBO_CACHE_DIR/abc.tar.zst""#).ok();
    assert_eq!(world.sh(r#"cat "$TURBO_CACHE_DIR/abc.tar.zst""#).ok(), "built\n");

    world.repo.write("testbed.toml", "project = 'another'");
    assert_eq!(world.sh(r#"ls "$TURBO_CACHE_DIR/""#).ok(), "");
    world.repo.write("testbed.toml", "setup.turbo_cache = false");
    assert_eq!(world.sh(unset).ok(), "unset\n");
}
