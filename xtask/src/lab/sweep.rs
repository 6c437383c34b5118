//! Finds and removes what belongs to one lab, even after the run that made it was killed.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};

use crate::process::{Run, command, wait_until};

/// Kills what runs in the network namespace at `net` or serves it, and their descendants:
/// containers have namespaces of their own.
pub fn processes(net: &str) -> Result<()> {
    wait_until("the lab's processes are gone", || {
        let members = members(net);
        for pid in members.iter().copied().filter_map(Pid::from_raw) {
            // It may have ended meanwhile; the next round tells.
            let _ = kill_process(pid, Signal::KILL);
        }
        members.is_empty()
    })
}

fn members(net: &str) -> BTreeSet<i32> {
    let identity = |path: &str| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let lab = identity(net);
    let belongs = |pid: i32| {
        let arguments = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let serves =
            arguments.starts_with("slirp4netns\0") && arguments.split('\0').any(|a| a == net);
        serves || (lab.is_some() && identity(&format!("/proc/{pid}/ns/net")) == lab)
    };
    // With the lab's variables set, cargo starts xtask itself inside the lab.
    let others = fs::read_dir("/proc").into_iter().flatten().flatten();
    let others = others.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let others = others.filter(|pid: &i32| pid.unsigned_abs() != std::process::id());
    let parents: Vec<(i32, i32)> = others.filter_map(|pid| Some((pid, parent(pid)?))).collect();

    let mut members = BTreeSet::new();
    let mut found: Vec<i32> =
        parents.iter().map(|&(pid, _)| pid).filter(|&pid| belongs(pid)).collect();
    while let Some(member) = found.pop() {
        if members.insert(member) {
            found
                .extend(parents.iter().filter(|(_, parent)| *parent == member).map(|(pid, _)| pid));
        }
    }
    members
}

fn parent(pid: i32) -> Option<i32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

/// Unmounts everything under `folder`, so that deleting it cannot reach through a bind mount.
pub fn mounts(folder: &Path) -> Result<()> {
    wait_until("the lab's mounts are gone", || {
        let Ok(table) = fs::read_to_string("/proc/self/mounts") else {
            return false;
        };
        let targets = table.lines().rev().filter_map(|line| line.split(' ').nth(1));
        let inside: Vec<&str> = targets.filter(|t| Path::new(t).starts_with(folder)).collect();
        // A lazy unmount takes the mounts below with it, so some of these fail.
        command("umount", &["--lazy"]).args(&inside).succeeds();
        inside.is_empty()
    })
}
