//! How full a volume is, and how large a folder.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use testbed_protocol::api::DiskUse;

/// The volume that holds `path`. As for `df`, blocks reserved for root are not room.
pub fn volume(name: &str, path: &Path) -> Result<DiskUse> {
    let stat =
        rustix::fs::statvfs(path).with_context(|| format!("cannot measure the {name} disk"))?;
    let bytes_used = stat.f_blocks.saturating_sub(stat.f_bfree) * stat.f_frsize;
    Ok(DiskUse {
        name: name.into(),
        bytes_used,
        bytes_total: bytes_used + stat.f_bavail * stat.f_frsize,
        inodes_used: stat.f_files.saturating_sub(stat.f_ffree),
        inodes_total: stat.f_files,
    })
}

/// The bytes under `path`, without what is mounted there. Hard links share their file's size.
pub fn folder(path: &Path) -> u64 {
    // Jobs run meanwhile, so files vanish under the walk.
    let entries = walkdir::WalkDir::new(path).same_file_system(true).into_iter().flatten();
    let files = entries.filter_map(|entry| entry.metadata().ok());
    files
        .map(|file| file.blocks() * 512 / if file.is_dir() { 1 } else { file.nlink().max(1) })
        .sum()
}
