//! Artifacts and `--pull`.

use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use proptest::prelude::*;

use super::properties::seeded;
use super::*;
use crate::results::{Purpose, Record};
use crate::{Applied, ApplyOptions, FORMAT, RelPath, check_globs};

pub fn options(artifacts: &[&str], pull: bool) -> ApplyOptions {
    let artifacts = artifacts.iter().map(|glob| glob.to_string()).collect();
    let since = SystemTime::now();
    // The kernel's clock for files lags, and an edit that follows must fall after `since`.
    while tempfile::tempfile().unwrap().metadata().unwrap().modified().unwrap() <= since {
        std::thread::sleep(Duration::from_millis(1));
    }
    ApplyOptions { artifacts, pull, into: None, label: "j".into(), since }
}

impl World {
    /// The results of a job that runs `script`.
    fn pack(&self, script: &str, options: &ApplyOptions) -> Vec<u8> {
        let (tree, _) = self.sync();
        let (job, mut archive) = (self.copy(&tree), Vec::new());
        job.sh(script);
        tree.pack_results(&job.0, &[], &options.artifacts, options.pull, &mut archive).unwrap();
        archive
    }

    pub(super) fn try_apply(
        &self,
        archive: &[u8],
        options: &ApplyOptions,
    ) -> anyhow::Result<Applied> {
        Worktree::discover(&self.repo.0)?.apply_results(&self.path("state"), archive, options)
    }

    /// What happened, in a line.
    fn apply(&self, archive: &[u8], options: &ApplyOptions) -> String {
        let Applied { artifacts, changed, deleted, conflicts, refused } =
            self.try_apply(archive, options).unwrap();
        let marked = |mark: &'static str, paths: Vec<RelPath>| {
            paths.into_iter().map(move |path| format!("{mark}{path}"))
        };
        let words = marked("", artifacts).chain(marked("+", changed)).chain(marked("-", deleted));
        let words = words.chain(
            conflicts
                .into_iter()
                .map(|conflict| format!("!{}", conflict.copy.unwrap_or(conflict.path))),
        );
        words
            .chain(refused.into_iter().map(|refused| format!("?{}", refused.path)))
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn round_trip(&self, script: &str, options: &ApplyOptions) -> String {
        self.apply(&self.pack(script, options), options)
    }
}

#[test]
fn artifacts_come_home_and_replace_those_of_earlier_jobs() {
    let world = World::new("echo out > .gitignore; echo x > source.xml");
    world.repo.write("out/old", "from a local run");
    for round in ["1", "2"] {
        let script = format!(
            "mkdir -p out/deep sub; echo {round} | tee out/old out/deep/a sub/report.xml other"
        );
        let home = world.round_trip(&script, &options(&["./out/", "**/*.xml"], false));
        assert_eq!(home, "out/deep/a out/old sub/report.xml");
        assert_eq!([world.repo.read("out/old"), world.repo.read("sub/report.xml")], [round, round]);
    }
}

#[test]
fn an_artifact_never_replaces_the_users_work() {
    let mut world =
        World::new("printf 'included\\nmeanwhile\\n' > .gitignore; echo mine > tracked");
    world.repo.sh("echo mine | tee untracked included");
    world.options.include = vec!["included".into()];
    let options = options(&["*"], false);
    let archive =
        world.pack("echo job | tee tracked untracked included meanwhile folder", &options);
    world.repo.sh("echo mine > meanwhile; mkdir folder");
    for _ in 0..2 {
        assert_eq!(
            world.apply(&archive, &options),
            "!folder.testbed-j !included.testbed-j !meanwhile.testbed-j !tracked.testbed-j !untracked.testbed-j"
        );
    }
    assert_eq!(
        world.repo.sh("cat tracked untracked included meanwhile | uniq; cat *.testbed-j | uniq"),
        "mine\njob"
    );
}

#[test]
fn an_artifact_that_was_edited_or_committed_since_is_the_users() {
    let world = World::new("true");
    assert_eq!(world.round_trip("echo 1 | tee a b", &options(&["?"], false)), "a b");
    world.repo.sh("git add a; echo mine | tee b b.testbed-j");
    assert_eq!(
        world.round_trip("echo 2 | tee a b", &options(&["?"], false)),
        "!a.testbed-j !b.testbed-j-2"
    );
}

#[test]
fn an_ignored_link_or_a_file_as_new_as_the_job_is_the_users() {
    let world = World::new("echo '*.log' > .gitignore; ln -s .gitignore link.log");
    assert_eq!(
        world.round_trip("echo job > link.log", &options(&["*.log"], false)),
        "!link.log.testbed-j"
    );
    world.repo.write("a.log", "mine");
    let written = world.repo.0.join("a.log").metadata().unwrap();
    let since =
        SystemTime::UNIX_EPOCH + Duration::new(written.ctime() as u64, written.ctime_nsec() as u32);
    let options = ApplyOptions { since, ..options(&["*.log"], false) };
    assert_eq!(world.round_trip("echo job > a.log", &options), "!a.log.testbed-j");
}

#[test]
fn a_long_name_is_shortened_for_the_jobs_version() {
    let name = "n".repeat(255);
    let world = World::new(&format!("echo mine > {name}"));
    let home = world.round_trip(&format!("echo job > {name}"), &options(&["*"], false));
    assert_eq!(home, format!("!{}.testbed-j", &name[..245]));
}

#[test]
fn a_shard_pulls_to_the_sources_own_places() {
    let world = World::new("echo x > a");
    let options = ApplyOptions { into: Some("shard".into()), ..options(&["*.xml"], true) };
    assert_eq!(world.round_trip("echo y | tee a b.xml", &options), "shard/b.xml +a");
}

#[test]
fn shards_are_kept_apart() {
    let world = World::new("true");
    for shard in ["1", "2"] {
        let options =
            ApplyOptions { into: Some(format!("shards/{shard}")), ..options(&["*.xml"], false) };
        assert_eq!(
            world.round_trip(&format!("echo {shard} > a.xml"), &options),
            format!("shards/{shard}/a.xml")
        );
    }
    assert_eq!(world.repo.sh("cat shards/*/a.xml"), "1\n2");
}

#[test]
fn pull_applies_every_kind_of_change() {
    let world = World::new(
        "mkdir -p folder gone/deep; echo out > .gitignore; echo x | tee same edit mode file folder/a gone/deep/a; chmod 600 edit",
    );
    let script = "cp -p edit ../old; echo y > edit; touch -r ../old edit; chmod +x mode; rm -r file folder gone
                  mkdir file out cache; echo '*' > cache/.gitignore; echo y | tee file/a folder new out/a cache/a";
    assert_eq!(
        world.round_trip(script, &options(&[], true)),
        "+edit +file/a +folder +mode +new -file -folder/a -gone/deep/a"
    );
    assert_eq!(world.repo.names(), ".gitignore edit file/a folder mode new same");
    assert_eq!(world.repo.sh("cat edit; test -x mode; ls -l edit | cut -c1-10"), "y\n-rw-------");
}

#[test]
fn pull_keeps_both_where_the_user_edited_meanwhile() {
    let world = World::new("echo x | tee both agreed deleted-there deleted-here");
    let options = options(&[], true);
    let archive =
        world.pack("echo job | tee both agreed deleted-here new; rm deleted-there", &options);
    world.repo.sh("echo mine | tee both deleted-there new; echo job > agreed; rm deleted-here");
    assert_eq!(
        world.apply(&archive, &options),
        "!both.testbed-j !deleted-here.testbed-j !new.testbed-j !deleted-there"
    );
    assert_eq!(world.repo.sh("cat both deleted-there new | uniq; test ! -e deleted-here"), "mine");
}

/// A hard link stands in for a file system that folds case, where `A` and `a` are one file too.
#[test]
fn a_rename_never_deletes_the_file_that_its_new_name_leads_to() {
    let world = World::new("echo x | tee moved edited");
    let options = options(&[], true);
    let archive = world.pack("mv moved a; mv edited b; echo y > b", &options);
    world.repo.sh("ln moved a; ln edited b");
    assert_eq!(world.apply(&archive, &options), "!b.testbed-j !edited !moved");
    assert_eq!(world.repo.sh("cat moved edited b.testbed-j"), "x\nx\ny");
}

#[test]
fn a_deletion_spares_a_folder_and_needs_no_file() {
    let world = World::new("echo x | tee a b");
    world.repo.sh("mkdir sub; git update-index --add --cacheinfo 160000,$(printf %040d 1),sub");
    let options = options(&[], true);
    let archive = world.pack("rm -r a b sub", &options);
    world.repo.sh("rm a b; mkdir a");
    assert_eq!(world.apply(&archive, &options), "!a");
}

#[test]
fn the_layer_stays_on_the_box() {
    let world = World::new("true");
    let (tree, _) = world.sync();
    let (job, layers) = (world.copy(&tree), [world.empty_folder()]);
    for folder in [&job, &Repo(layers[0].clone())] {
        folder.sh("mkdir -p node_modules/dist venv/dist; echo x | tee node_modules/dist/a venv/dist/a venv/dist/b");
    }
    job.sh("echo y | tee new node_modules/dist/a venv/dist/b");
    for (options, home) in [
        (options(&[], true), "+new"),
        (options(&["**/dist"], false), "venv/dist/b"),
        (options(&["node_modules/**"], false), "node_modules/dist/a"),
    ] {
        let mut archive = Vec::new();
        tree.pack_results(&job.0, &layers, &options.artifacts, options.pull, &mut archive).unwrap();
        assert_eq!(world.apply(&archive, &options), home);
    }
}

#[test]
fn a_report_that_was_sent_is_an_artifact_only_if_the_job_writes_it_again() {
    let world = World::new("true");
    for (script, home) in [("echo 1 > a.xml", "a.xml"), ("echo 1 > a.xml", "a.xml"), ("true", "")] {
        assert_eq!(world.round_trip(script, &options(&["*.xml"], false)), home);
    }
}

#[test]
fn a_file_that_was_sent_is_an_artifact_by_its_time_or_by_its_bytes() {
    let world = World::new("echo x | tee untouched touched backdated");
    let script =
        "touch touched; cp -p backdated ../old; echo y > backdated; touch -r ../old backdated";
    assert_eq!(world.round_trip(script, &options(&["*"], false)), "touched !backdated.testbed-j");
}

#[test]
fn a_moved_file_is_written_before_it_is_deleted_also_in_a_new_repository() {
    let world = World::new("true");
    world.repo.write("a", noise(0, 1_500_000));
    let options = options(&[], true);
    let archive = world.pack("git init -q sub; mv a sub/a", &options);
    assert_fails(world.try_apply(&archive[..archive.len() - 1], &options), "sub/a");
    assert!(world.repo.0.join("a").exists());
    assert_eq!(world.apply(&archive, &options), "+sub/a -a");
}

#[test]
fn a_job_can_neither_read_the_box_nor_write_outside_the_worktree() {
    let world = World::new(
        "mkdir src ../outside; echo secret > ../outside/a; echo x | tee src/a testbed.toml; echo linked > .gitignore",
    );
    world.repo.sh("ln -s ../outside linked");
    let script = "rm -r src; ln -s ../outside src; ln -s ../outside/a leak; mkfifo fifo; mkdir linked; echo y | tee linked/a testbed.toml
                  git config core.fsmonitor 'touch ../outside/ran'; echo y > .git/hooks/pre-commit";
    assert_eq!(
        world.round_trip(script, &options(&["**"], true)),
        "-src/a ?leak ?linked/a ?src ?testbed.toml"
    );
    assert_eq!(world.repo.sh("ls ../outside; cat ../outside/a testbed.toml"), "a\nsecret\nx");
    assert_eq!(world.repo.names(), ".gitignore linked testbed.toml");
}

#[test]
fn results_past_the_limit_are_refused_before_any_is_read() {
    let world = World::new("true");
    let (tree, _) = world.sync();
    let job = world.copy(&tree);
    fs::File::create(job.0.join("huge"))
        .unwrap()
        .set_len(testbed_protocol::limits::RESULT_BYTES + 1)
        .unwrap();
    assert_fails(
        tree.pack_results(&job.0, &[], &["huge".into()], false, Vec::new()),
        "limit of 2 GiB",
    );
}

#[test]
fn globs_that_cannot_match_are_refused() {
    for glob in ["", ".", "/etc/*", "../x", "a["] {
        assert_fails(check_globs(&[glob.into()]), "is not a glob of artifacts");
    }
}

fn archive(format: u32, records: &[(&str, Purpose, Option<Mode>)], hash_of: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut wire = Wire::new(&mut bytes);
    wire.send(&format).unwrap();
    for &(path, purpose, mode) in records {
        let sent = Some((Mode::File, blake3::hash(b"x\n")));
        let record = Record {
            path: path.to_owned().into(),
            purpose,
            sent,
            left: mode.map(|mode| (mode, 2)),
        };
        wire.send(&Some(record)).unwrap();
        if mode.is_some() {
            wire.write_all(b"..").unwrap();
            wire.send(&blake3::hash(hash_of)).unwrap();
        }
    }
    wire.send(&None::<Record>).unwrap();
    wire.flush().unwrap();
    bytes
}

#[test]
fn a_damaged_or_unasked_result_changes_nothing() {
    let world = World::new("echo x > a");
    let (pull, change) = (options(&[], true), [("a", Purpose::Source, Some(Mode::File))]);
    let whole = archive(FORMAT, &change, b"..");
    assert_fails(world.try_apply(&archive(FORMAT, &change, b"other"), &pull), "a: it was damaged");
    assert_fails(world.try_apply(&archive(FORMAT + 1, &change, b".."), &pull), "format 2");
    assert_fails(world.try_apply(&whole[..whole.len() - 1], &pull), "applying the job's results");
    let unasked =
        [change[0], ("a", Purpose::Artifact, None), ("b\x1b", Purpose::Artifact, Some(Mode::File))];
    assert_eq!(
        world.apply(&archive(FORMAT, &unasked, b".."), &options(&["a"], false)),
        "?a ?a ?b\\u{1b}"
    );
    assert_eq!(world.repo.sh("git status --short"), "");
}

#[test]
fn a_mangled_archive_brings_no_wrong_bytes() {
    let world = World::unborn("");
    let (worktree, options) = (Worktree::discover(&world.repo.0).unwrap(), options(&["a"], false));
    let whole = archive(FORMAT, &[("a", Purpose::Artifact, Some(Mode::File))], b"..");
    let plain = zstd::bulk::decompress(&whole[4..], 1000).unwrap();
    proptest!(seeded(300), |(flips in prop::collection::vec((0..plain.len(), any::<u8>()), 0..3), compressed: bool)| {
        let applied = worktree.apply_results(&world.path("state"), &mangled(&plain, &flips, compressed)[..], &options);
        let files = world.repo.files();
        prop_assert!(files.iter().all(|(path, (_, bytes))| path == "a" && bytes == b".."), "{:?}", files);
        prop_assert!(!flips.is_empty() || (applied.is_ok() && files.len() == 1));
        _ = fs::remove_file(world.repo.0.join("a"));
    });
}

#[test]
fn no_archive_reaches_what_is_protected() {
    let world = World::new(
        "mkdir ../outside; echo x | tee ../outside/a testbed.toml .git/a; ln -s ../outside link; ln -s .git git",
    );
    let protected = || {
        world.repo.sh("ls -A .. ../outside .git | grep -v state; ls | grep -i toml; cat ../outside/a .git/a testbed.toml")
    };
    let (before, options) = (protected(), options(&["**"], true));
    let name = "(\\.\\.|\\.|\\.git|\\.GIT|link|git|outside|a|testbed\\.toml|TESTBED\\.toml|)";
    let purpose = prop::sample::select(&[Purpose::Artifact, Purpose::Source][..]);
    let mode = prop::sample::select(&[None, Some(Mode::File), Some(Mode::Symlink)][..]);
    let records = prop::collection::vec((prop::collection::vec(name, 1..4), purpose, mode), 30);
    proptest!(seeded(20), |(records in records)| {
        let records: Vec<_> = records.iter().map(|(names, purpose, mode)| (names.join("/"), *purpose, *mode)).collect();
        let records: Vec<_> = records.iter().map(|(path, purpose, mode)| (&path[..], *purpose, *mode)).collect();
        world.apply(&archive(FORMAT, &records, b".."), &options);
        prop_assert_eq!(protected(), before.clone());
        prop_assert_eq!(world.repo.sh("find . -type l | sort"), "./git\n./link");
    });
}
