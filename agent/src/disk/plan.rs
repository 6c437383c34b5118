//! What the disk guard does about what it measured. Nothing here touches a disk.

use std::time::{Duration, SystemTime};

use testbed_protocol::api::DiskUse;
use testbed_protocol::limits::GIB;
use testbed_snapshot::{Evictable, EvictableKind};

const CLEAN_FROM_PERCENT: u64 = 70;
const REFUSE_FROM_PERCENT: u64 = 85;
const SYSTEM_FREE_BYTES: u64 = 10 * GIB;
const UNUSED_AFTER: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const TASK_CACHE_BYTES: u64 = 20 * GIB;

pub fn needs_cleaning(disk: &DiskUse) -> bool {
    reaches(disk, CLEAN_FROM_PERCENT).is_some()
}

/// Why a box with these volumes must take no job.
pub fn refusal(data: &DiskUse, system: &DiskUse) -> Option<String> {
    let full = [data, system].into_iter().find_map(|disk| reaches(disk, REFUSE_FROM_PERCENT));
    let free = system.bytes_total - system.bytes_used;
    let cramped =
        || format!("the {} disk has under {} GiB free", system.name, SYSTEM_FREE_BYTES / GIB);
    full.or_else(|| (free < SYSTEM_FREE_BYTES).then(cramped))
}

fn reaches(disk: &DiskUse, limit: u64) -> Option<String> {
    let shares = [
        ("space", disk.bytes_used, disk.bytes_total),
        ("inodes", disk.inodes_used, disk.inodes_total),
    ];
    shares.into_iter().find_map(|(what, used, total)| {
        // Some file systems have no fixed number of inodes, and report none.
        let percent = (100 * used).checked_div(total)?;
        (percent >= limit)
            .then(|| format!("the {} disk has used {percent}% of its {what}", disk.name))
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Unused,
    TaskCacheOverCap,
    /// Only while the disk is still too full. Reflinks hide what a removal frees until it is done.
    LeastRecentlyUsed,
}

/// The order in which to remove `items`, as indexes. `size` is asked about the task cache only.
pub fn removals(
    items: &[Evictable],
    size: impl Fn(&Evictable) -> u64,
    now: SystemTime,
) -> Vec<(usize, Reason)> {
    let mut newest_first: Vec<_> = items.iter().enumerate().collect();
    newest_first.sort_by_key(|(_, item)| std::cmp::Reverse(item.last_used));
    let mut task_cache = 0;
    let mut plan = Vec::new();
    for (index, item) in newest_first {
        if item.kind == EvictableKind::TaskCache {
            task_cache += size(item);
        }
        let reason = match item.kind {
            EvictableKind::Built if item.last_used + UNUSED_AFTER <= now => Reason::Unused,
            EvictableKind::TaskCache if task_cache > TASK_CACHE_BYTES => Reason::TaskCacheOverCap,
            _ => Reason::LeastRecentlyUsed,
        };
        plan.push((index, reason));
    }
    plan.sort_by_key(|&(index, reason)| (reason, items[index].last_used));
    plan
}

#[cfg(test)]
mod tests {
    use EvictableKind::*;

    use super::*;

    /// A disk of 100 GiB and 100 inodes.
    fn disk(name: &str, gib: u64, inodes_used: u64) -> DiskUse {
        DiskUse {
            name: name.into(),
            bytes_used: gib * GIB,
            bytes_total: 100 * GIB,
            inodes_used,
            inodes_total: 100,
        }
    }

    #[test]
    fn cleaning_starts_at_70_percent_of_bytes_or_of_inodes() {
        assert!(!needs_cleaning(&disk("data", 69, 69)));
        assert!(needs_cleaning(&disk("data", 70, 0)));
        assert!(needs_cleaning(&disk("data", 0, 70)));
        assert!(!needs_cleaning(&DiskUse { inodes_total: 0, ..disk("data", 0, 0) }));
    }

    #[test]
    fn refusal_starts_at_85_percent_on_either_disk() {
        let why = |data: (u64, u64), system: (u64, u64)| {
            refusal(&disk("data", data.0, data.1), &disk("system", system.0, system.1))
        };
        assert_eq!(why((84, 84), (84, 84)), None);
        assert_eq!(why((85, 0), (0, 0)).unwrap(), "the data disk has used 85% of its space");
        assert_eq!(why((0, 85), (0, 0)).unwrap(), "the data disk has used 85% of its inodes");
        assert_eq!(why((0, 0), (0, 99)).unwrap(), "the system disk has used 99% of its inodes");
    }

    #[test]
    fn only_the_system_disk_needs_10_gib_free() {
        let small = |name, gib| DiskUse { bytes_total: 40 * GIB, ..disk(name, gib, 0) };
        assert_eq!(refusal(&small("data", 31), &small("system", 30)), None);
        assert_eq!(
            refusal(&small("data", 0), &small("system", 31)).unwrap(),
            "the system disk has under 10 GiB free"
        );
    }

    #[test]
    fn the_stale_go_first_then_the_excess_task_cache_then_the_oldest() {
        let now = SystemTime::now();
        let items = [
            ("new layer", Built, 6),
            ("old content", Fetched, 30),
            ("task b", TaskCache, 2),
            ("old seed", Built, 7),
            ("task c", TaskCache, 3),
            ("task a", TaskCache, 1),
            ("pnpm store", Fetched, 0),
        ]
        .map(|(name, kind, days)| Evictable {
            path: name.into(),
            kind,
            last_used: now - Duration::from_hours(24 * days),
        });
        let plan = removals(&items, |_| 10 * GIB, now);
        let plan: Vec<_> =
            plan.iter().map(|&(index, why)| (items[index].path.to_str().unwrap(), why)).collect();
        assert_eq!(
            plan,
            [
                ("old seed", Reason::Unused),
                ("task c", Reason::TaskCacheOverCap),
                ("old content", Reason::LeastRecentlyUsed),
                ("new layer", Reason::LeastRecentlyUsed),
                ("task b", Reason::LeastRecentlyUsed),
                ("task a", Reason::LeastRecentlyUsed),
                ("pnpm store", Reason::LeastRecentlyUsed),
            ]
        );
    }
}
