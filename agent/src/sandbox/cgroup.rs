//! Control groups, versions 1 and 2: one limit for a job and all that it starts, and proof that it was passed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use testbed_protocol::limits;

use super::files::ignore_missing;

const ROOT: &str = "/sys/fs/cgroup";

/// A group, by its path from the root of the hierarchy.
pub struct Cgroup {
    root: PathBuf,
    path: String,
}

impl Cgroup {
    pub fn at(path: &str) -> Self {
        Self { root: ROOT.into(), path: path.trim_start_matches('/').into() }
    }

    /// The group that counts the memory of process `pid`.
    pub fn of(pid: i32) -> Option<Self> {
        memory_group(&fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?).map(Self::at)
    }

    pub fn limit(&self, memory: u64) -> Result<()> {
        // Version 1 limits memory and swap together, version 2 swap alone.
        let (memory_file, swap_file, swap) = match self.is_version_2() {
            true => ("memory.max", "memory.swap.max", 0),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", memory),
        };
        let set = |controller, file, value: u64| {
            fs::write(self.folder(controller).join(file), value.to_string())
        };
        set("memory", memory_file, memory).context("cannot limit the job's memory")?;
        if self.folder("memory").join(swap_file).exists() {
            set("memory", swap_file, swap).context("cannot limit the job's swap")?;
        }
        set("pids", "pids.max", limits::PROCESSES).context("cannot limit the job's processes")
    }

    /// The counts so far, for the containers below, or for this group if there are none.
    pub fn shortages(&self) -> Shortages {
        let folder = self.folder("memory");
        if self.is_version_2() {
            Shortages::in_version_2(&folder)
        } else {
            Shortages::in_version_1(&folder)
        }
    }

    /// Removes a group whose containers are gone. Docker makes a parent group, but never removes it.
    pub fn remove(&self) -> io::Result<()> {
        let hierarchies = if self.is_version_2() {
            vec![self.root.clone()]
        } else {
            subfolders(&self.root).collect()
        };
        for group in hierarchies
            .iter()
            .map(|hierarchy| hierarchy.join(&self.path))
            .filter(|group| group.exists())
        {
            subfolders(&group)
                .chain([group])
                .try_for_each(|group| ignore_missing(fs::remove_dir(group)))?;
        }
        Ok(())
    }

    fn is_version_2(&self) -> bool {
        self.root.join("cgroup.controllers").exists()
    }

    fn folder(&self, controller: &str) -> PathBuf {
        self.root.join(if self.is_version_2() { "" } else { controller }).join(&self.path)
    }
}

/// How often memory has run out. The kernel counts a kill alike whether a limit was reached or the whole
/// machine had none left, so only the other two counts tell which.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shortages {
    kills: u64,
    at_jobs_limit: u64,
    /// Also at the lower limit that one of the job's containers asked for.
    at_any_limit: u64,
}

/// Whose memory had run out when the kernel killed one of a job's processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exhausted {
    Job,
    Machine,
}

impl Shortages {
    pub fn since(self, before: Self) -> Option<Exhausted> {
        if self.kills <= before.kills {
            None
        } else if self.at_jobs_limit > before.at_jobs_limit {
            Some(Exhausted::Job)
        } else {
            (self.at_any_limit == before.at_any_limit).then_some(Exhausted::Machine)
        }
    }

    /// `memory.events` includes the groups below, even those that have gone with their containers.
    fn in_version_2(group: &Path) -> Self {
        let sharing = sharing_limit(group, "memory.max").chain([group.to_owned()]);
        Self {
            kills: counter(group, "memory.events", "oom_kill"),
            at_jobs_limit: sharing.map(|group| counter(&group, "memory.events.local", "oom")).sum(),
            at_any_limit: counter(group, "memory.events", "oom"),
        }
    }

    /// This version counts only kills. They are taken to be at the limit if the group has ever come near it.
    fn in_version_1(group: &Path) -> Self {
        const LIMIT: &str = "memory.limit_in_bytes";
        let sharing = sharing_limit(group, LIMIT).chain([group.to_owned()]);
        let kills = sharing.map(|group| counter(&group, "memory.oom_control", "oom_kill")).sum();
        let peaks = ["memory.max_usage_in_bytes", "memory.memsw.max_usage_in_bytes"];
        let peak = peaks.into_iter().filter_map(|file| number(group, file)).max();
        let came_near =
            peak.zip(number(group, LIMIT)).is_none_or(|(peak, limit)| peak + limits::MIB >= limit);
        let at_limit = if came_near { kills } else { 0 };
        Self { kills, at_jobs_limit: at_limit, at_any_limit: at_limit }
    }
}

/// The groups below that have no lower limit of their own.
fn sharing_limit(group: &Path, file: &'static str) -> impl Iterator<Item = PathBuf> {
    let limit = move |group: &Path| number(group, file).unwrap_or(u64::MAX);
    let shared = limit(group);
    subfolders(group).filter(move |below| limit(below) >= shared)
}

/// Reads `/proc/PID/cgroup`. A machine with both versions counts memory in version 1.
fn memory_group(listing: &str) -> Option<&str> {
    let group_with = |wanted| {
        listing.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|controller| controller == wanted).then_some(path)
        })
    };
    group_with("memory").or_else(|| group_with(""))
}

fn number(group: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(group.join(file)).ok()?.trim().parse().ok()
}

fn counter(group: &Path, file: &str, name: &str) -> u64 {
    let counters = fs::read_to_string(group.join(file)).unwrap_or_default();
    let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
    counters.lines().find_map(value).unwrap_or(0)
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hierarchy(files: &[(&str, &str)]) -> (tempfile::TempDir, Cgroup) {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), content).unwrap();
        }
        let group = Cgroup { root: root.path().into(), path: "job".into() };
        (root, group)
    }

    #[test]
    fn the_memory_controller_decides_the_group() {
        assert_eq!(memory_group("8:pids:/a\n4:cpu,memory:/b:c\n0::/d\n"), Some("/b:c"));
        assert_eq!(
            memory_group("0::/system.slice/docker-1.scope\n"),
            Some("/system.slice/docker-1.scope")
        );
    }

    fn exhausted(files: &[(&str, &str)]) -> Option<Exhausted> {
        let (_root, group) = hierarchy(files);
        assert_eq!(group.shortages().since(group.shortages()), None);
        group.shortages().since(Shortages::default())
    }

    #[test]
    fn version_1_tells_the_jobs_limit_from_a_lower_one_and_from_the_machines() {
        let after_kill_in = |container: &str, peak| {
            exhausted(&[
                ("memory/job/memory.oom_control", "oom_kill_disable 1\noom_kill 0\n"),
                ("memory/job/memory.limit_in_bytes", "8000000\n"),
                ("memory/job/memory.max_usage_in_bytes", peak),
                ("memory/job/main/memory.limit_in_bytes", "8000000\n"),
                ("memory/job/small/memory.limit_in_bytes", "4000000\n"),
                (&format!("memory/job/{container}/memory.oom_control"), "oom_kill 1\n"),
            ])
        };
        assert_eq!(after_kill_in("main", "7990000\n"), Some(Exhausted::Job));
        assert_eq!(after_kill_in("main", "5000000\n"), Some(Exhausted::Machine));
        assert_eq!(after_kill_in("small", "7990000\n"), None);
    }

    #[test]
    fn version_2_tells_the_jobs_limit_from_a_lower_one_and_from_the_machines() {
        let (at_limit, at_none) = ("max 9\noom 1\noom_kill 1\n", "max 9\noom 0\noom_kill 1\n");
        for (in_all, group, its_own, expected) in [
            (at_limit, "job/main", at_limit, Some(Exhausted::Job)),
            // The victim's container has ended, and its group is gone.
            (at_limit, "job", "oom 1\noom_kill 0\n", Some(Exhausted::Job)),
            (at_limit, "job/small", at_limit, None),
            // So has one with a lower limit.
            (at_limit, "job", "oom 0\noom_kill 0\n", None),
            (at_none, "job/main", at_none, Some(Exhausted::Machine)),
            ("oom 1\noom_kill 0\n", "job", "oom 1\noom_kill 0\n", None),
        ] {
            let found = exhausted(&[
                ("cgroup.controllers", "memory pids"),
                ("job/memory.max", "8192\n"),
                ("job/main/memory.max", "8192\n"),
                ("job/small/memory.max", "4096\n"),
                ("job/memory.events", in_all),
                (&format!("{group}/memory.events.local"), its_own),
            ]);
            assert_eq!(found, expected, "{in_all:?}, of which {group} has {its_own:?}");
        }
    }

    #[test]
    fn version_2_allows_no_swap() {
        let (root, group) =
            hierarchy(&[("cgroup.controllers", "memory pids"), ("job/memory.swap.max", "max")]);
        group.limit(4096).unwrap();
        let read = |file| fs::read_to_string(root.path().join("job").join(file)).unwrap();
        assert_eq!([read("memory.max"), read("memory.swap.max")], ["4096", "0"]);
        assert_eq!(read("pids.max"), limits::PROCESSES.to_string());
    }
}
