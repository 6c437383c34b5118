//! The job's `.git`.

use super::*;
use crate::Depth;

/// Commits `NAME1` to `NAMEn`, each adding the file of that name.
fn commits(repo: &Repo, name: &str, count: u32) {
    repo.sh(&format!("for i in $(seq {count}); do echo {name}$i > {name}$i; git add .; git commit -qm {name}$i; done"));
}

/// A clone on an unpushed branch, whose origin has moved on.
fn branched() -> (World, Repo) {
    let world = World::unborn("");
    commits(&world.repo, "old", 3);
    world.repo.sh("git clone -q . ../clone; cd ../clone; git checkout -qb feature/x");
    let clone = Repo(world.path("clone"));
    commits(&clone, "mine", 2);
    commits(&world.repo, "theirs", 2);
    clone.sh("git fetch -q");
    (world, clone)
}

#[track_caller]
fn assert_same(job: &Repo, caller: &Repo, questions: &[&str]) {
    job.sh("git fsck --no-dangling");
    for question in questions {
        assert_eq!(job.sh(question), caller.sh(question), "{question}");
    }
}

const COMPARISONS: [&str; 5] = [
    "git rev-parse HEAD --abbrev-ref HEAD",
    "git diff origin/main...",
    "git diff --name-only main...HEAD",
    "git log --format=%H origin/HEAD..",
    "git status --short",
];

#[test]
fn history_reaches_the_merge_base_and_no_further() {
    let (world, clone) = branched();
    clone.sh("echo edit > mine1; echo new > new; rm old1");
    let job = world.job_of(&clone);
    assert_same(&job, &clone, &COMPARISONS);
    assert_eq!(job.sh("git log --all --topo-order --format=%s"), "mine2\nmine1\nold3");
    job.commit("git checkout -qb own; git stash -q; git stash pop -q");
}

#[test]
fn a_branch_that_merged_its_base_compares_as_it_does_at_home() {
    let (world, clone) = branched();
    world.job_of(&clone);
    clone.sh("git merge -q --no-edit origin/main; git branch -qf main origin/main");
    assert_same(&world.job_of(&clone), &clone, &COMPARISONS);
}

#[test]
fn a_box_that_has_newer_history_still_gets_the_older() {
    let (world, clone) = branched();
    assert_eq!(world.job().sh("git log --format=%s"), "theirs2");
    clone.sh("git rebase -q origin/main");
    assert_same(&world.job_of(&clone), &clone, &COMPARISONS);
    clone.sh("git checkout -q --detach main~1");
    let job = world.job_of(&clone);
    assert_same(&job, &clone, &COMPARISONS);
    assert_eq!(job.files(), clone.files());
}

#[test]
fn full_history_has_the_real_bases_and_the_tags() {
    let (mut world, clone) = branched();
    clone.sh("git tag -am v1 v1 HEAD~3");
    world.job_of(&clone);
    world.options.history = Depth::Full;
    for _ in 0..2 {
        let questions = [
            "git log --format=%H HEAD origin/main",
            "git describe",
            "git rev-parse --is-shallow-repository",
        ];
        assert_same(&world.job_of(&clone), &clone, &questions);
        clone.commit("true");
    }
}

#[test]
fn a_linked_worktree_gives_a_whole_repository_without_the_callers_settings() {
    let world = World::new("echo x > a");
    world.repo.sh("git remote add origin https://bot:hunter2@example.com/x; echo hunter2 > .git/hooks/pre-commit
                   git worktree add -qb side ../second; cd ../second; echo y > a; git add a");
    let job = world.job_of(&Repo(world.path("second")));
    assert_eq!(
        job.sh("git rev-parse --git-common-dir; git branch --show-current; git status --short"),
        ".git\nside\n M a"
    );
    job.sh("! grep -r hunter2 .git");
}

#[test]
fn a_repository_with_no_commit_works() {
    let world = World::unborn("");
    assert_eq!(world.scan().head(), None);
    assert_eq!(world.job().names(), "");
    world.repo.sh("echo x | tee staged new; git add staged");
    assert_eq!(
        world.job().sh("git branch --show-current; git status --short"),
        "main\n?? new\n?? staged"
    );
}

#[test]
fn a_detached_head_stays_detached() {
    let world = World::new("echo x > a");
    world.repo.commit("git checkout -q --detach; echo y > a");
    let snapshot = world.scan();
    assert_eq!(snapshot.head(), Some(&*world.repo.sh("git rev-parse HEAD")));
    let job = world.copy(&world.send(&snapshot).0);
    assert_same(
        &job,
        &world.repo,
        &["git rev-parse HEAD --symbolic-full-name HEAD", "git diff main..."],
    );
}

#[test]
fn a_base_far_behind_is_left_out_unless_it_is_the_first() {
    let world = World::unborn("");
    world.repo.sh(
        r"for i in $(seq 1003); do printf 'commit refs/heads/side\ncommitter A <a@example.com> %s +0000\ndata 0\n' $i; done |
          git fast-import --quiet
          git checkout -q side; git branch main side~1001; git branch master side~1000
          git update-ref refs/remotes/origin/main side~1002",
    );
    let job = world.job();
    assert_eq!(job.sh("git for-each-ref --format='%(refname:short)'"), "master\nside\norigin/main");
    assert_same(&job, &world.repo, &["git rev-parse master origin/main"]);
}

#[test]
fn a_commit_may_build_on_what_a_partial_clone_left_out() {
    let world = World::unborn("");
    world.repo.commit("mkdir hidden; seq 5000 > hidden/a; git config uploadpack.allowFilter true");
    world.repo.sh("git clone -q --filter=blob:none --sparse \"file://$PWD\" ../partial");
    world.job_of(&Repo(world.path("partial")));
    world.repo.commit("seq 4999 > hidden/a");
    let job = world.job();
    assert_eq!(job.files(), world.repo.files());
    assert_same(&job, &world.repo, &["git show HEAD:hidden/a"]);
}

#[test]
fn shallow_and_partial_clones_work() {
    let world = World::unborn("");
    world.repo.commit("mkdir hidden; echo x > hidden/a; git config uploadpack.allowFilter true");
    commits(&world.repo, "old", 3);
    for (name, flags) in [("shallow", "--depth 2"), ("partial", "--filter=blob:none --sparse")] {
        world.repo.sh(&format!(
            "git clone -q {flags} \"file://$PWD\" ../{name}; git -C ../{name} checkout -qb side"
        ));
        let clone = Repo(world.path(name));
        commits(&clone, "mine", 1);
        for history in [Depth::MergeBase, Depth::Full] {
            let mut own_box = World::unborn("");
            own_box.options.history = history;
            let job = own_box.job_of(&clone);
            assert_eq!(job.files(), clone.files());
            assert_eq!(job.sh("git diff --name-only origin/main...; git log > /dev/null"), "mine1");
        }
    }
}

#[test]
fn a_sha256_repository_works_also_in_a_project_that_has_sha1() {
    let world = World::unborn("--object-format=sha256");
    world.job_of(&World::new("echo x > a").repo);
    world.repo.commit("echo x | tee a b");
    world.repo.write("a", "y");
    assert_same(&world.job(), &world.repo, &["git rev-parse HEAD", "git status --short"]);
}

#[test]
fn git_status_in_the_job_reads_only_what_changed_and_misses_nothing() {
    let world = World::new("echo x | tee a b c; ln -s a link");
    world.repo.write("a", "y\n");
    let job = world.job();
    // `diff-files` goes by the index's stat data alone.
    assert_eq!(job.sh("git diff-files --name-only"), "a");
    assert_eq!(job.sh("echo z > b; git status --short"), " M a\n M b");
}

#[test]
fn the_index_is_read_whatever_padding_its_names_need() {
    let world = World::new("for i in $(seq 9); do echo $i > $(printf %0${i}d 0); done");
    assert_eq!(world.job().sh("git diff-files --name-only; git ls-files | wc -l").trim(), "9");
}

#[test]
fn many_commits_do_not_leave_many_packs() {
    let world = World::new("git checkout -qb side");
    world.repo.sh("git branch main");
    let packs_after = |rounds: std::ops::Range<u32>| {
        for round in rounds {
            world.repo.commit(&format!("echo {round} > a"));
            world.sync();
        }
        world.sync().0.maintain().unwrap();
        world.job().sh("ls .git/objects/pack/*.pack").lines().count()
    };
    assert_eq!(packs_after(0..24), 24);
    assert!(packs_after(24..26) < 10);
    assert_same(&world.job(), &world.repo, &["git log -p"]);
}
