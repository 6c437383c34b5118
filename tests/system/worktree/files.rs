//! The workspace and its `.git`.

use std::fs;

use crate::support::{Repo, World, lab, wait_until};

/// Every file and link outside `.git`, with its kind, executable bit and checksum.
const LISTING: &str =
    "find . -name .git -prune -o ! -type d -print | LC_ALL=C sort | while read -r path; do
    if [ -L \"$path\" ]; then echo \"$path -> $(readlink \"$path\")\"
    else echo \"$path $(ls -l \"$path\" | cut -c4) $(cksum < \"$path\")\"; fi
done";

fn here(world: &World, repo: &Repo, script: &str) -> String {
    world.program("sh").args(["-ec", script]).cwd(repo.root()).output().ok()
}

/// One box, so that each run lies over the seed and the history of the first.
fn every_kind_of_edit_arrives(world: &World, flags: &[&str]) {
    let repo = &world.repo;
    here(
        world,
        repo,
        "mkdir -p dist folder/deep; echo x | tee dist/kept edit mode file folder/deep/a hidden",
    );
    repo.commit("Files").write(".gitignore", "dist\n");
    for edit in [
        "true",
        "cp -p edit ../old; echo y > edit; touch -r ../old edit; chmod +x mode; ln -s edit link",
        "git update-index --assume-unchanged hidden; echo y > hidden; rm -r file folder; mkdir file; echo y | tee file/a folder",
        "git add -A; git commit -qm Later; rm -r file README.md",
    ] {
        here(world, repo, edit);
        let script = format!("{LISTING}; git rev-parse HEAD; git status --short -- . ':!hidden'");
        let seen = world.shell(flags, &format!("{script}; rm -rf ./* .git")).output().ok();
        assert_eq!(seen, here(world, repo, &script), "after {edit}");
    }
}

#[test]
fn every_kind_of_edit_arrives_on_the_host() {
    every_kind_of_edit_arrives(&World::new(), &[]);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn every_kind_of_edit_arrives_in_a_container() {
    every_kind_of_edit_arrives(&World::in_lab(), &["--image", lab::JOB]);
}

/// In a linked worktree on an unpushed branch.
fn the_job_has_a_repository_of_its_own(world: &World, flags: &[&str]) {
    world.repo.git(&["update-ref", "refs/remotes/origin/main", "HEAD"]);
    let side = world.repo.worktree("side");
    side.write("mine", "1\n").commit("Mine").write("mine", "2\n");
    // `diff-files` reads no file, so it shows that the index fits the workspace.
    let script = "git diff-files --name-only; git diff --name-only origin/main...; git branch --show-current
        git -c user.name=Job -c user.email=job@example.invalid commit -qam Job && git gc -q --prune=now
        git log --format=%s; chmod -R u+w .git; for pack in .git/objects/pack/*; do echo > $pack; done";
    for _ in 0..2 {
        let seen = world.shell(flags, script).cwd(side.root()).output().ok();
        assert_eq!(seen, "mine\nmine\nside\nJob\nMine\nStart\n");
    }
    assert_eq!(side.git(&["log", "--format=%s"]), "Mine\nStart\n");
}

#[test]
fn the_job_has_a_repository_of_its_own_on_the_host() {
    the_job_has_a_repository_of_its_own(&World::new(), &[]);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn the_job_has_a_repository_of_its_own_in_a_container() {
    the_job_has_a_repository_of_its_own(&World::in_lab(), &["--image", lab::JOB]);
}

#[test]
fn ignored_files_stay_home_unless_they_are_included() {
    let world = World::new();
    world.repo.write(".gitignore", ".env*\n").write(".env", "hunter2").write(".env.test", "x");
    world.repo.write("testbed.toml", "include = ['.env.test']\n");
    assert_eq!(world.sh("ls .env*").ok(), ".env.test\n");
    // Its status says nothing: clean-up may remove files under it.
    let search = world.program("grep").args(["-rls", "hunter2"]);
    assert_eq!(search.args([world.home()]).output().stdout, "");
}

#[test]
fn a_job_that_waits_runs_the_tree_of_its_call() {
    let (world, heavy) = (World::new(), ["--heavy"]);
    let gate = world.gate("slot");
    let mut holder = world.shell(&heavy, &format!("echo holding; {}", gate.wait())).spawn();
    holder.wait_for_stdout("holding");
    world.repo.write("new", "early\n");
    // It returns once it has scanned.
    let job = world.shell(&["--heavy", "--detach"], "cat README.md new").output().ok();
    world.repo.write("README.md", "late\n").write("new", "late\n").commit("Late");
    assert_eq!(world.sh("cat new").ok(), "late\n");
    gate.open();
    world.testbed(&["wait", job.trim()]).output().ok();
    wait_until("the log", || {
        world.testbed(&["logs", job.trim()]).output().stdout == "A shop.\nearly\n"
    });
    holder.finish().ok();
}

#[test]
fn twenty_runs_at_once_are_right_and_touch_nothing() {
    let world = World::new();
    world.repo.write("README.md", "edited\n").write("new", "new\n");
    let stamp = |path: &str| fs::metadata(world.repo.path(path)).unwrap().modified().unwrap();
    let stamps = || [".", ".git", ".git/index", "README.md", "new"].map(stamp);
    let before = stamps();
    let runs: Vec<_> = (0..20)
        .map(|_| world.shell(&["-q"], "cat README.md new; echo job > new").spawn())
        .collect();
    for mut run in runs {
        assert_eq!(run.finish().ok(), "edited\nnew\n");
    }
    assert_eq!(stamps(), before);
}

#[test]
fn an_edit_and_a_second_worktree_send_little() {
    let world = World::new();
    here(&world, &world.repo, "mkdir flat; for n in $(seq 1500); do echo $n > flat/$n; done");
    world.repo.commit("Many");
    let sent = |repo: &Repo| {
        let report = world.path("report.json");
        world.shell(&["--report", report.to_str().unwrap()], "true").cwd(repo.root()).output().ok();
        let report: serde_json::Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
        report["bytes_sent"].as_u64().unwrap()
    };
    assert!(sent(&world.repo) > 40_000);
    assert!(sent(world.repo.write("flat/700", "edit")) < 20_000);
    assert!(sent(&world.repo.worktree("second")) < 20_000);
}

#[test]
fn ordinary_repositories_work() {
    let world = World::new();
    let unborn = world.empty_repo("no commits, café");
    unborn.write("a é", "x");
    world.repo.commit("Second");
    here(
        &world,
        &world.repo,
        "git clone -q --depth 1 \"file://$PWD\" ../shallow; git checkout -q --detach HEAD~1",
    );
    for repo in [&unborn, &world.existing_repo(world.path("shallow")), &world.repo] {
        let script = format!(
            "{LISTING}; git status --short; git rev-parse -q --verify HEAD; git branch --show-current"
        );
        let seen = world.shell(&["-q"], &script).cwd(repo.root()).output().ok();
        assert_eq!(seen, here(&world, repo, &format!("set +e; {script}")));
    }
}
