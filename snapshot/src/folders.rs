//! Questions about folders that more than one part asks.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::path::RelPath;

pub fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

/// Whether any of `folders` has something at `path`.
pub fn any_has(folders: &[PathBuf], path: &RelPath) -> bool {
    folders.iter().any(|folder| folder.join(path).symlink_metadata().is_ok())
}
