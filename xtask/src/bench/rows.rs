//! What is measured. Each row prints one table.

use std::fs::{self, File};
use std::io::Read;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::baseline::Baseline;
use super::measure::{Samples, Timed, millis, rest, time};
use super::repo::{Edit, Repo};
use super::subject::Testbed;
use super::{IMAGE, link};
use crate::process::Run;

const BURST: u32 = 20;
const GIGABYTE: u64 = 1_000_000_000;
const OURS: &str = "testbed, ms";
const THEIRS: &str = "baseline, ms";
const RATIO: &str = "times as fast";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Row {
    /// First byte after a one-file edit, with its phases
    Edit,
    /// 20 runs back to back
    Burst,
    /// Round trips before the first byte, over an 80 ms link
    Link,
    /// A freed slot to the next waiter's first byte
    Handover,
    /// A gigabyte of output
    Output,
    /// The other verbs
    Verbs,
    /// A repository that the box has never seen
    FirstSync,
    /// A new worktree, a branch switch, a lockfile change and the host runtime
    Changes,
    /// The CLI's memory while it sends a 1 GB file
    LargeFile,
}

pub struct Bench {
    pub testbed: Testbed,
    pub baseline: Baseline,
    pub repo: Repo,
    pub runs: u32,
}

impl Bench {
    pub fn warm_up(&self) -> Result<()> {
        for _ in 0..2 {
            self.ours()?;
            self.theirs()?;
        }
        let count = "find . -path '*/node_modules/*' -type f | wc -l";
        let installed = time(&mut self.testbed.run(&self.repo.root, &[], count))?.output;
        let (files, cores) = (self.repo.file_count()?, std::thread::available_parallelism()?);
        println!("{files} files, {} files of dependencies, {cores} cores", installed.trim());
        Ok(())
    }

    pub fn measure(&self, row: Row) -> Result<()> {
        let mut samples = Samples::default();
        let title = match row {
            Row::Edit => self.edit(&mut samples),
            Row::Burst => self.burst(&mut samples),
            Row::Link => self.link(&mut samples),
            Row::Handover => self.handover(&mut samples),
            Row::Output => self.output(&mut samples),
            Row::Verbs => self.verbs(&mut samples),
            Row::FirstSync => self.first_sync(&mut samples),
            Row::Changes => self.changes(&mut samples),
            Row::LargeFile => self.large_file(&mut samples),
        }?;
        samples.print(title);
        Ok(())
    }

    fn few(&self) -> std::ops::Range<u32> {
        0..self.runs.div_ceil(3)
    }

    fn rest(&self) -> Result<()> {
        self.baseline.step(&["settle"]).run().map(|()| rest())
    }

    fn ours(&self) -> Result<Timed> {
        checked(self.repo.edit()?, |script| self.testbed.run(&self.repo.root, &[], script))
    }

    fn theirs(&self) -> Result<Timed> {
        checked(self.repo.edit()?, |script| self.baseline.step(&["run", script]))
    }

    fn edit(&self, samples: &mut Samples) -> Result<&'static str> {
        const STATUS: &str = "git status, ms";
        // So that git does not take the fresh clone's files for racily clean.
        self.rest()?;
        self.repo.git(&["status"]).read()?;
        for _ in 0..self.runs {
            self.rest()?;
            let ours = self.ours()?;
            let report = self.testbed.last_report()?;
            self.rest()?;
            let status = time(&mut self.repo.git(&["status"]))?;
            samples.add(OURS, ours.first_byte);
            samples.add(THEIRS, self.theirs()?.first_byte);
            samples.add(STATUS, status.whole);
            samples.add(
                "the command's exit to the CLI's exit, ms",
                ours.ended_at - ours.printed_time()?,
            );
            samples.add("sent, bytes", report.bytes_sent);
            samples.add("the CLI's peak memory, MB", ours.peak_megabytes);
            samples.add_phases(report.phases_ms);
        }
        samples.add_ratio(RATIO, THEIRS, OURS);
        samples.add("beyond git status, ms", samples.median(OURS) - samples.median(STATUS));
        samples.add_ratio("the scan, in times git status", "phase: scan, ms", STATUS);
        Ok("First byte after a one-file edit")
    }

    fn burst(&self, samples: &mut Samples) -> Result<&'static str> {
        for (name, run) in [(OURS, Self::ours as fn(&Self) -> _), (THEIRS, Self::theirs)] {
            self.rest()?;
            let started = Instant::now();
            (0..BURST).try_for_each(|_| run(self).map(drop))?;
            samples.add(name, millis(started.elapsed()));
        }
        samples.add_ratio(RATIO, THEIRS, OURS);
        Ok("20 runs back to back")
    }

    fn link(&self, samples: &mut Samples) -> Result<&'static str> {
        const FAR: &str = "over the link, ms";
        let far_home = link::open(&self.testbed.home)?;
        let far = || {
            checked(self.repo.edit()?, |script| {
                let mut run = self.testbed.run(&self.repo.root, &[], script);
                run.env("TESTBED_HOME", &far_home);
                run
            })
        };
        far()?;
        for _ in self.few() {
            self.rest()?;
            samples.add(FAR, far()?.first_byte);
        }
        // All of the time counts, so this is an upper bound.
        samples.add(
            "in round trips, all work included",
            samples.median(FAR) / millis(link::ROUND_TRIP),
        );
        self.ours()?;
        Ok("First byte over an 80 ms link")
    }

    fn handover(&self, samples: &mut Samples) -> Result<&'static str> {
        let testbed = &self.testbed;
        let root = &self.repo.root;
        let heavy = |script| time(&mut testbed.run(root, &["--heavy"], script));
        for _ in self.few() {
            self.rest()?;
            // The box has one heavy slot, and whichever job comes second waits for it.
            let script = "echo; sleep 1.5; exec date +%s.%N";
            let (one, other) = std::thread::scope(|scope| {
                let one = scope.spawn(|| heavy(script));
                std::thread::sleep(Duration::from_millis(100));
                (heavy(script), one.join())
            });
            let mut both = [one?, other.map_err(|_| anyhow!("a run panicked"))??];
            both.sort_by(|a, b| a.first_byte_at.total_cmp(&b.first_byte_at));
            samples.add(OURS, both[1].first_byte_at - both[0].printed_time()?);
        }
        Ok("A job's exit to the next waiter's first byte")
    }

    fn output(&self, samples: &mut Samples) -> Result<&'static str> {
        for _ in self.few() {
            self.rest()?;
            let script = format!("head -c {GIGABYTE} /dev/zero");
            let run = time(&mut self.testbed.run(&self.repo.root, &[], &script))?;
            ensure!(run.bytes == GIGABYTE, "{} bytes arrived", run.bytes);
            samples.add("MB/s", run.bytes as f64 / 1000.0 / (run.whole - run.first_byte));
        }
        Ok("1 GB of output")
    }

    fn verbs(&self, samples: &mut Samples) -> Result<&'static str> {
        let detach = format!("run --detach --image {IMAGE} -- true");
        let sync = format!("sync --image {IMAGE}");
        for _ in self.few() {
            for verb in
                [&detach, "wait", "logs", "jobs", "status", "sync --dry-run", &sync, "doctor"]
            {
                if verb.contains(IMAGE) {
                    self.rest()?;
                }
                let words: Vec<_> = verb.split(' ').collect();
                let run = time(&mut self.testbed.verb(&self.repo.root, &words))?;
                samples.add(
                    &format!("{}, ms", verb.split(" --image").next().unwrap_or(verb)),
                    run.whole,
                );
            }
        }
        Ok("Other verbs, start to exit")
    }

    fn first_sync(&self, samples: &mut Samples) -> Result<&'static str> {
        const RSYNC: &str = "rsync -z of the files and .git alone, ms";
        for round in self.few() {
            self.repo.name_project(&format!("unseen-{round}"))?;
            fs::remove_dir_all(self.testbed.home.join("scans"))?;
            self.rest()?;
            let run = |script: &str| self.testbed.run(&self.repo.root, &["--no-setup"], script);
            samples.add(OURS, checked(self.repo.edit()?, run)?.first_byte);
            let report = self.testbed.last_report()?;
            self.rest()?;
            samples.add(RSYNC, time(&mut self.baseline.step(&["copy"]))?.whole);
            samples.add("sent, KB", report.bytes_sent / 1000.0);
            samples.add_phases(report.phases_ms);
        }
        samples.add_ratio(RATIO, RSYNC, OURS);
        self.repo.name_project("bench")?;
        self.ours()?;
        Ok("First byte with no stat cache and an empty box")
    }

    fn changes(&self, samples: &mut Samples) -> Result<&'static str> {
        let (repo, testbed) = (&self.repo, &self.testbed);
        for round in self.few() {
            let worktree = repo.root.with_file_name(format!("worktree-{round}"));
            repo.git(&["worktree", "add", "--quiet"]).arg(&worktree).run()?;
            fs::copy(repo.root.join("testbed.toml"), worktree.join("testbed.toml"))?;
            self.rest()?;
            let run =
                checked(repo.edit_in(&worktree)?, |script| testbed.run(&worktree, &[], script))?;
            samples.add("a new worktree, ms", run.first_byte);
            samples.add("a new worktree, bytes sent", testbed.last_report()?.bytes_sent);

            repo.switch_branch()?;
            self.rest()?;
            samples.add("a new branch that changes 2% of the sources, ms", self.ours()?.first_byte);
        }
        if repo.dependencies {
            repo.append(&repo.root.join("pnpm-lock.yaml"), "#")?;
            self.rest()?;
            samples.add("a changed lockfile, ms", self.ours()?.first_byte);
        }
        let on_host = || {
            checked(repo.edit()?, |script| testbed.run_on_host(&repo.root, &["--no-setup"], script))
        };
        on_host()?;
        for _ in self.few() {
            self.rest()?;
            samples.add("a one-file edit on the host runtime, ms", on_host()?.first_byte);
        }
        Ok("First byte after")
    }

    fn large_file(&self, samples: &mut Samples) -> Result<&'static str> {
        let path = self.repo.root.join("large.bin");
        let noise = blake3::Hasher::new().finalize_xof();
        std::io::copy(
            &mut noise.take(GIGABYTE),
            &mut std::io::BufWriter::with_capacity(1 << 20, File::create(&path)?),
        )?;
        self.rest()?;
        let run = time(&mut self.testbed.run(&self.repo.root, &[], "wc -c < large.bin"))?;
        ensure!(run.output.trim() == GIGABYTE.to_string(), "the job saw {} bytes", run.output);
        samples.add("first byte, ms", run.first_byte);
        samples.add("the CLI's peak memory, MB", run.peak_megabytes);
        fs::remove_file(path)?;
        Ok("A new 1 GB file that does not compress")
    }
}

/// Times the run of an edit's script, which must show that edit.
fn checked(edit: Edit, run: impl FnOnce(&str) -> Command) -> Result<Timed> {
    let timed = time(&mut run(&edit.script))?;
    ensure!(
        timed.output.lines().next() == Some(&edit.mark),
        "the job missed the edit: {}",
        timed.output
    );
    Ok(timed)
}
