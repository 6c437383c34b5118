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

    /// How many processes the kernel has killed for memory in the containers below, or here if there are none.
    /// A container that asked for a lower limit of its own says nothing about the job's.
    pub fn oom_kills(&self) -> u64 {
        let (limit_file, kills_file) = match self.is_version_2() {
            true => ("memory.max", "memory.events"),
            false => ("memory.limit_in_bytes", "memory.oom_control"),
        };
        let limit = |group: &Path| {
            let text = fs::read_to_string(group.join(limit_file)).unwrap_or_default();
            text.trim().parse().unwrap_or(u64::MAX)
        };
        let kills = |group: &Path| oom_kills_in(&group.join(kills_file));
        let folder = self.folder("memory");
        let sharing = subfolders(&folder).filter(|group| limit(group) >= limit(&folder));
        sharing
            .map(|group| kills(&group))
            .reduce(u64::saturating_add)
            .unwrap_or_else(|| kills(&folder))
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

fn oom_kills_in(file: &Path) -> u64 {
    let counters = fs::read_to_string(file).unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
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

    #[test]
    fn version_1_counts_the_containers_that_share_the_limit() {
        let (_root, group) = hierarchy(&[
            ("memory/job/memory.oom_control", "oom_kill_disable 1\noom_kill 0\n"),
            ("memory/job/a/memory.oom_control", "oom_kill 2\n"),
            ("memory/job/b/memory.oom_control", "oom_kill 1\n"),
            ("memory/job/memory.limit_in_bytes", "8192\n"),
            ("memory/job/a/memory.limit_in_bytes", "8192\n"),
            ("memory/job/small/memory.limit_in_bytes", "4096\n"),
            ("memory/job/small/memory.oom_control", "oom_kill 9\n"),
        ]);
        assert_eq!(group.oom_kills(), 3);
    }

    #[test]
    fn version_2_counts_each_kill_once_and_allows_no_swap() {
        let (root, group) = hierarchy(&[
            ("cgroup.controllers", "memory pids"),
            ("job/memory.events", "oom 7\noom_kill 2\noom_group_kill 0\n"),
            ("job/memory.swap.max", "max"),
            ("job/a/memory.events", "oom_kill 2\n"),
        ]);
        assert_eq!(group.oom_kills(), 2);
        group.limit(4096).unwrap();
        let read = |file| fs::read_to_string(root.path().join("job").join(file)).unwrap();
        assert_eq!([read("memory.max"), read("memory.swap.max")], ["4096", "0"]);
        assert_eq!(read("pids.max"), limits::PROCESSES.to_string());
    }
}
