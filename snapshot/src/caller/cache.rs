//! The stat cache: what the last scan found, so that this one reads only the files that changed.
//!
//! A file counts as unchanged only if its inode, size, mtime and ctime all are. No program can put a
//! ctime back, and a file that changed within a tick of the clock before a scan is not remembered.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blake3::Hash;
use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use crate::git::Oid;
use crate::node::Entry;
use crate::path::RelPath;

/// Well above a kernel's clock tick.
const TICK: Duration = Duration::from_millis(100);
/// For file systems that keep whole or even seconds.
const COARSE_TICK: Duration = Duration::from_millis(2100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    mtime: (i64, u32),
    ctime: (i64, u32),
}

impl Stamp {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
    pub fn of(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino as u64,
            size: stat.st_size as u64,
            mtime: (stat.st_mtime as i64, stat.st_mtime_nsec as u32),
            ctime: (stat.st_ctime as i64, stat.st_ctime_nsec as u32),
        }
    }

    pub fn changed(&self) -> SystemTime {
        time(self.ctime)
    }

    pub fn modified(&self) -> SystemTime {
        time(self.mtime)
    }

    /// Whether any change after `now` must give the file another stamp.
    pub fn is_settled(&self, now: SystemTime) -> bool {
        let tick = if self.ctime.1 == 0 { COARSE_TICK } else { TICK };
        self.changed() + tick < now
    }
}

fn time((seconds, nanos): (i64, u32)) -> SystemTime {
    let since = Duration::new(seconds.max(0) as u64, nanos);
    UNIX_EPOCH.checked_add(since).unwrap_or(UNIX_EPOCH)
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Scanned {
    pub entry: Entry,
    /// `None` if it cannot be trusted.
    pub stamp: Option<Stamp>,
    /// The id that git would give to exactly these bytes.
    pub blob: Oid,
    /// Whether the index names another blob, or none, so that the content had to be copied.
    pub frozen: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Cache {
    /// Sorted by path.
    pub files: Vec<Scanned>,
    pub nodes: Vec<Hash>,
}

impl Cache {
    /// Looks at `*next` first, since paths are asked for nearly in order.
    pub fn find(&self, path: &RelPath, next: &mut usize) -> Option<&Scanned> {
        if self.files.get(*next).is_none_or(|file| file.entry.path != *path) {
            *next = self.files.binary_search_by(|file| file.entry.path.cmp(path)).ok()?;
        }
        *next += 1;
        self.files.get(*next - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_as_new_as_the_scan_is_not_trusted() {
        let settled = |nanos, millis_later| {
            let stamp = Stamp { inode: 1, size: 1, mtime: (0, 0), ctime: (1000, nanos) };
            stamp.is_settled(UNIX_EPOCH + Duration::from_millis(millis_later))
        };
        assert!(!settled(1, 999_000), "from the future");
        assert!(!settled(1, 1_000_050));
        assert!(!settled(1_000_000, 1_000_101), "just a tick old");
        assert!(settled(1, 1_000_200));
        assert!(!settled(0, 1_002_000), "whole seconds");
        assert!(settled(0, 1_002_200));
    }

    #[test]
    fn a_file_is_found_in_any_order_and_the_next_is_expected() {
        let path = |name| RelPath::new(name).unwrap();
        let scanned = |name| Scanned {
            entry: Entry::folder(path(name)),
            stamp: None,
            blob: Oid::from_raw(&[0; 20]),
            frozen: false,
        };
        let cache = Cache { files: ["a", "b", "c"].map(scanned).into(), nodes: Vec::new() };
        let mut next = 0;
        for (name, then) in [("a", 1), ("b", 2), ("a", 1), ("c", 3), ("b", 2)] {
            assert_eq!(cache.find(&path(name), &mut next).unwrap().entry.path, path(name));
            assert_eq!(next, then);
        }
        assert!(cache.find(&path("bb"), &mut next).is_none());
    }
}
