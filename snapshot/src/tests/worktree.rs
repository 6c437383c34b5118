//! Which files a job gets, and with which bytes.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn git_chooses_the_files() {
    let mut world = World::new(
        "mkdir dist; echo a > dist/tracked; git add dist; printf 'dist/\\n.env*\\nout/\\n' > .gitignore
         mkdir out; echo b > out/forced; git add -f out/forced; echo c > gone",
    );
    world.repo.sh("echo x | tee dist/built .env .env.test out/more new local; echo local >> .git/info/exclude; rm gone; mkfifo pipe");
    assert_eq!(world.job().names(), ".gitignore dist/tracked new out/forced");
    world.options.include = vec!["/.env.test".into(), "out".into(), "new".into(), "**/none".into()];
    assert_eq!(world.job().names(), ".env.test .gitignore dist/tracked new out/forced out/more");
    world.options.include = vec!["d*".into(), "out/".into()];
    assert_eq!(world.job().names(), ".gitignore dist/built dist/tracked new out/forced out/more");
}

#[test]
fn a_rewrite_that_keeps_size_and_mtime_is_seen() {
    let world = World::new("echo one > a");
    settle();
    world.sync();
    world.repo.sh("cp -p a ../old; echo two > a; touch -r ../old a");
    assert_eq!(world.job().read("a"), "two");
    for round in 0..10 {
        world.repo.write("a", format!("{round:03}\n"));
        assert_eq!(world.sync().0.read("a").unwrap().unwrap(), format!("{round:03}\n").as_bytes());
    }
}

#[test]
fn edits_that_git_was_told_to_overlook_are_sent() {
    let world = World::new("echo old | tee a b");
    world.repo.sh("git update-index --assume-unchanged a; git update-index --skip-worktree b; echo new | tee a b");
    let job = world.job();
    assert_eq!([job.read("a"), job.read("b")], ["new", "new"]);
}

#[test]
fn a_changed_file_with_an_old_mtime_looks_new() {
    let world = World::new("echo old | tee a b");
    world.repo.sh("echo new > a; touch -t 200101010000 a");
    let (tree, _) = world.sync();
    let mtime = |path: PathBuf| path.metadata().unwrap().mtime();
    let (copy, staged) = (world.copy(&tree), world.stage(&tree, &[]));
    assert!(mtime(copy.0.join("a")) > mtime(copy.0.join("b")));
    assert!(mtime(staged[0].join("a")) > mtime(staged[2].join("b")));
    assert!(mtime(copy.0.join("b")) > mtime(world.repo.0.join("a")));
}

#[test]
fn a_sparse_checkout_gives_the_files_on_disk() {
    let world = World::new("mkdir in out; echo x | tee in/a out/b top");
    world.stage(&world.sync().0, &[]);
    world.repo.sh("git sparse-checkout set in");
    for _ in 0..2 {
        assert_eq!(names(&overlay(&world.stage(&world.sync().0, &[]))), "in/a top");
    }
    world.repo.sh("git sparse-checkout disable");
    assert_eq!(world.job().names(), "in/a out/b top");
}

#[test]
fn submodules_and_inner_repositories_are_sent_as_they_are() {
    let world = World::new(
        "git init -q ../lib; (cd ../lib; echo old > a; echo log > .gitignore; git add .; git commit -qm lib)
         git -c protocol.file.allow=always submodule -q add ../lib lib",
    );
    world.repo.sh("echo new | tee lib/a lib/b lib/log; git init -q inner; echo c > inner/c");
    let job = world.job();
    assert_eq!(job.names(), ".gitmodules inner/c lib/.gitignore lib/a lib/b");
    assert_eq!(job.read("lib/a"), "new");
    assert_eq!(job.sh("git status --short"), "?? inner/");

    world.repo.sh("rm -rf inner; git submodule -q deinit -f lib");
    let job = world.job();
    assert_eq!(job.files(), world.repo.files());
    assert_eq!(job.sh("git status --short"), "");
}

#[test]
fn other_worktrees_inside_this_one_are_not_its_files() {
    let world = World::new("echo x > a");
    world.repo.sh("git worktree add -q .worktrees/agent");
    assert_eq!(world.job().names(), "a");
}

#[test]
fn a_linked_worktree_sends_its_submodules_and_the_worktrees_of_other_repositories() {
    let world = World::new(
        "git init -q ../lib; cd ../lib; echo x > a; git add a; git commit -qm lib; cd -",
    );
    world.repo.sh("git worktree add -q ../second; git -C ../lib worktree add -q ../second/other
         cd ../second; git -c protocol.file.allow=always submodule -q add ../lib lib");
    assert_eq!(world.job_of(&Repo(world.path("second"))).names(), ".gitmodules lib/a other/a");
}

#[test]
fn the_bytes_on_disk_are_sent_whatever_filters_git_has() {
    let world = World::new(
        "git config core.autocrlf true; git config filter.lfs.clean 'sed s/real/pointer/'
         echo '*.bin filter=lfs' > .gitattributes; echo real > a.bin; printf 'x\\r\\n' > a.txt",
    );
    assert_eq!(world.repo.sh("git show HEAD:a.bin HEAD:a.txt"), "pointer\nx");
    assert_eq!(world.job().files(), world.repo.files());
}

#[test]
fn nothing_of_an_old_form_stays() {
    let world = World::new(
        "mkdir -p folder/deep linked ../elsewhere; echo x | tee mode file folder/deep/a linked/a ../elsewhere/a",
    );
    world.stage(&world.sync().0, &[]);
    world.repo.sh("chmod +x mode; rm -r file folder linked; mkdir file; echo y | tee file/a folder; ln -s ../elsewhere linked");
    let (tree, _) = world.sync();
    assert_eq!(overlay(&world.stage(&tree, &[])), world.repo.files());
    assert_eq!(world.copy(&tree).names(), "file/a folder linked mode");
}

#[test]
fn odd_names_arrive() {
    let world = World::new("true");
    for name in [
        "-n",
        "a b",
        "é",
        "new\nline",
        "tab\t\"\\",
        "*",
        ":(top)x",
        "a/b",
        "a.b",
        ".github/x",
        "git~1",
    ] {
        world.repo.write(name, name);
    }
    if cfg!(target_os = "linux") {
        world.repo.sh("echo x > \"$(printf 'not\\377utf8')\"");
    }
    assert_eq!(world.job().files(), world.repo.files());
    world.repo.commit("rm git~1; : > empty; ln -s nowhere dangling");
    let job = world.job();
    assert_eq!(job.files(), world.repo.files());
    assert_eq!(job.sh("git status --short"), "");
}

#[test]
fn a_merge_in_conflict_is_sent() {
    let world = World::new("echo base > a; git checkout -qb side");
    world.repo.commit("git branch main; echo side > a");
    world.repo.commit("git checkout -q main; echo main > a");
    world.repo.sh("! git merge side");
    assert_eq!(world.job().files(), world.repo.files());
}

#[test]
fn a_file_that_keeps_changing_is_never_sent_torn() {
    let world = World::new("true");
    const SIZE: usize = 4 << 20;
    world.repo.write("busy", vec![0; SIZE]);
    let file = fs::File::options().write(true).open(world.repo.0.join("busy")).unwrap();
    let done = AtomicBool::new(false);
    let scanned = std::thread::scope(|scope| {
        scope.spawn(|| {
            // The start is written before the end, so the end is never ahead of it.
            for count in (1_u64..).take_while(|_| !done.load(Ordering::Relaxed)) {
                for offset in [0, SIZE as u64 - 8] {
                    file.write_all_at(&count.to_be_bytes(), offset).unwrap();
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let scanned = world.try_scan(&world.repo);
        done.store(true, Ordering::Relaxed);
        scanned
    });
    match scanned {
        Ok(snapshot) => {
            let bytes = world.send(&snapshot).0.read("busy").unwrap().unwrap();
            assert!(bytes[..8] >= bytes[SIZE - 8..]);
        }
        failed => assert_fails(failed, "reading busy: it changed each of the 6 times"),
    }
}

#[test]
fn a_snapshot_outlasts_edits_and_other_scans() {
    let world = World::new("echo committed | tee clean edited staged");
    world.repo.sh("echo s > staged; git add staged; echo u > untracked; ln -s u link");
    world.repo.write("edited", noise(1, 100_000));
    let (expected, snapshot) = (world.repo.files(), world.scan());
    let uncommitted = snapshot.uncommitted().unwrap();
    let uncommitted: Vec<_> = uncommitted.iter().map(|entry| entry.path.to_string()).collect();
    assert_eq!(uncommitted, ["edited", "link", "staged", "untracked"]);
    snapshot.save(&world.path("saved")).unwrap();

    world.repo.commit("echo later | tee clean edited staged; rm untracked link");
    world.scan();
    world.scan();
    assert_eq!(world.copy(&world.send(&snapshot).0).files(), expected);

    // A process that another test is just starting may still hold the lock.
    drop(snapshot);
    for _ in 0..500 {
        world.scan();
        if world.repo.sh("find ../state -path '*frozen/*'").is_empty() {
            break;
        }
    }
    assert_eq!(world.repo.sh("find ../state -path '*frozen/*'"), "", "unused copies are removed");
    let other_box = World::unborn("");
    let (tree, _) = other_box.send(&Snapshot::load(&world.path("saved")).unwrap());
    assert_eq!(other_box.copy(&tree).files(), expected);
}

#[test]
fn damaged_state_costs_at_most_one_run() {
    let world = World::new("true");
    world.repo.write("new", "text");
    settle();
    world.scan();
    world.repo.sh("for copy in ../state/scans/*/frozen/*; do echo txt > $copy; done");
    assert_fails(
        world.try_send(&world.scan()).1,
        "sending new: its content at the time of the call",
    );
    assert_eq!(world.job().read("new"), "text");
    world.repo.sh("for cache in ../state/scans/*/cache; do printf junk | dd of=$cache bs=1 seek=44 conv=notrunc; done");
    assert_eq!(world.job().files(), world.repo.files());
}

#[test]
fn twenty_runs_at_once_are_right_and_touch_nothing() {
    let world = World::new("echo x | tee a b c");
    world.repo.sh("echo y | tee a new; touch b");
    let fingerprint = || {
        let entries = walkdir::WalkDir::new(&world.repo.0).sort_by_file_name().into_iter();
        let stamp = |entry: walkdir::DirEntry| {
            (entry.metadata().unwrap().modified().unwrap(), entry.into_path())
        };
        entries.map(Result::unwrap).map(stamp).collect::<Vec<_>>()
    };
    let before = fingerprint();
    std::thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| {
                assert_eq!(overlay(&world.stage(&world.sync().0, &[])), world.repo.files())
            });
        }
    });
    assert_eq!(fingerprint(), before);
}

#[test]
fn state_inside_the_worktree_is_not_sent() {
    let world = World::new("echo x | tee a b");
    let worktree = Worktree::discover(&world.repo.0).unwrap();
    let scan = || worktree.scan(&world.repo.0.join("state"), &world.options).unwrap();
    scan();
    assert_eq!((scan().files(), scan().bytes()), (2, 4));
    assert_fails(worktree.scan(&world.repo.0, &world.options), "state folder is the worktree");
}

#[test]
fn a_worktree_is_found_from_any_folder_in_it() {
    let world = World::new("mkdir -p a/b; echo x > a/b/c");
    world.repo.sh("git worktree add -q ../second");
    let find = |path: PathBuf| Worktree::discover(&path);
    let (main, inner) =
        (find(world.repo.0.clone()).unwrap(), find(world.repo.0.join("a/b")).unwrap());
    let second = find(world.path("second/a")).unwrap();
    assert_eq!((inner.root(), inner.id()), (main.root(), main.id()));
    assert_eq!([main.subfolder(), inner.subfolder()], ["", "a/b"].map(Path::new));
    assert_ne!(second.id(), main.id());
    assert_eq!(second.default_project().as_str(), "a répo");
    world.repo.sh("git remote add origin git@example.com:acme/shop.git");
    assert_eq!(
        find(world.path("second")).unwrap().default_project().as_str(),
        "example.com/acme/shop"
    );
    assert_fails(find(world.repo.0.join(".git")), "is not in a git worktree");
    assert_fails(find("/".into()), "is not in a git worktree");
}

#[test]
fn a_worktree_past_a_limit_is_refused_before_it_is_read() {
    let world = World::new("true");
    let huge = fs::File::create(world.repo.0.join("huge")).unwrap();
    huge.set_len(testbed_protocol::limits::TREE_BYTES + 1).unwrap();
    assert_fails(world.try_scan(&world.repo), "more than the limit of 50 GiB");
}

#[test]
fn a_path_that_no_tree_may_hold_is_named() {
    let world = World::unborn("");
    world.repo.write(".g\u{200c}it/config", "");
    assert_fails(world.try_scan(&world.repo), "it/config: the path leads into a .git folder");
}
