//! Looks at a world's boxes from outside: their processes, journals, folders and containers.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{World, lab, wait_for, wait_until};

/// A box's folder and id.
pub struct LocalBox(pub PathBuf, String);

pub fn boxes(world: &World) -> Vec<LocalBox> {
    let places = fs::read_dir(world.home().join("local/boxes")).unwrap();
    let places = places.map(|place| place.unwrap().path());
    let found =
        |place: PathBuf| Some(LocalBox(place.clone(), fs::read_to_string(place.join("id")).ok()?));
    places.filter_map(found).collect()
}

/// Starts a fleet of one box, which no second one will join.
pub fn one_box(world: &World, flags: &[&str]) -> LocalBox {
    world.up(&[&["--heavy", "1:1", "--light", "0:0"], flags].concat());
    boxes(world).pop().unwrap()
}

/// The live process that holds a pid file.
pub fn holder(pid_file: &Path) -> Option<Pid> {
    let question = rustix::process::FlockType::WriteLock.into();
    rustix::process::fcntl_getlk(fs::File::open(pid_file).ok()?, &question).ok()??.pid
}

/// `kill -9`, and waits until it has taken effect.
pub fn kill(pid_file: &Path) {
    let pid = wait_for("the process to be there", || holder(pid_file));
    kill_process(pid, Signal::KILL).ok();
    wait_until("the process to die", || holder(pid_file) != Some(pid));
}

/// A figure in KiB from `/proc/PID/status`, such as `VmHWM`.
pub fn memory_kib(pid: Pid, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

impl LocalBox {
    pub fn id(&self) -> String {
        self.1.clone()
    }

    pub fn pid_file(&self) -> PathBuf {
        self.0.join("state/agent.pid")
    }

    pub fn pid(&self) -> Pid {
        wait_for("the agent", || holder(&self.pid_file()))
    }

    /// The first column of a query on the journal.
    pub fn journal(&self, sql: &str) -> Vec<String> {
        let db = rusqlite::Connection::open(self.0.join("state/journal.sqlite")).unwrap();
        let mut query = db.prepare(sql).unwrap();
        query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    }

    /// All that exists for a job, or for nothing. Spares are the box's own.
    pub fn leftovers(&self, docker: bool) -> BTreeSet<String> {
        let names = |folder: &str| {
            let entries = fs::read_dir(self.0.join("data").join(folder)).unwrap();
            let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
            // Those with a dot are the box's own.
            names.filter(|name| !name.starts_with('.')).collect::<Vec<_>>()
        };
        let mut found = BTreeSet::from_iter([names("jobs"), names("attempts")].concat());
        found.extend(self.journal("SELECT job || state FROM attempts WHERE state != '\"done\"'"));
        found.extend(self.journal("SELECT id FROM sandboxes"));
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        let mounts = mounts.lines().filter_map(|line| line.split(' ').nth(4));
        found.extend(
            mounts.filter(|point| Path::new(point).starts_with(&self.0)).map(str::to_owned),
        );
        if docker {
            let label = format!("--filter=label=testbed.box={}", self.id());
            for listing in [["ps", "--all"], ["network", "ls"], ["volume", "ls"]] {
                let format = "--format={{.Label \"testbed.sandbox\"}}";
                found.extend(
                    lab::docker(&[&listing[..], &[&label, format]].concat())
                        .lines()
                        .map(str::to_owned),
                );
            }
        }
        let spares = self.journal("SELECT id FROM sandboxes WHERE generation IS NULL");
        found.retain(|name| !spares.iter().any(|spare| name.contains(spare)));
        found
    }

    #[track_caller]
    pub fn wait_until_clean(&self, docker: bool) {
        let mut last = BTreeSet::new();
        wait_until("the box to be clean", || {
            let left = self.leftovers(docker);
            if left != last {
                eprintln!("left: {left:?}");
            }
            last = left;
            last.is_empty()
        });
    }
}

/// Steers the agents of a world through the points that their debug build has for tests.
pub struct Plan(PathBuf);

impl Plan {
    pub fn for_world(world: &mut World) -> Self {
        let path = world.path("plan");
        world.set_env("TESTBED_CRASH_PLAN", &path);
        Self(path)
    }

    /// A number: die after passing so many points. A point's name: wait there.
    pub fn arm(&self, order: impl ToString) {
        fs::remove_file(self.0.with_extension("reached")).ok();
        fs::write(self.0.with_extension("new"), order.to_string()).unwrap();
        fs::rename(self.0.with_extension("new"), &self.0).unwrap();
    }

    pub fn disarm(&self) {
        fs::remove_file(&self.0).ok();
    }

    pub fn reached(&self) -> Option<String> {
        fs::read_to_string(self.0.with_extension("reached")).ok()
    }
}
