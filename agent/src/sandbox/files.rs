//! Copying and removing trees that a job may have made. Neither follows a link.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use tokio::process::Command;
use walkdir::WalkDir;

use super::process::run;

/// Removes `path` if it exists, read-only folders included.
///
/// The standard library recurses, so a job could nest folders until the agent's stack overflows; `rm` does not.
pub async fn remove_tree(path: &Path) -> Result<()> {
    let remove = async || run(Command::new("rm").args(["-rf", "--"]).arg(path)).await;
    if remove().await.is_ok() {
        return Ok(());
    }
    run(Command::new("chmod").args(["-R", "u+rwX", "--"]).arg(path)).await.ok();
    remove().await.with_context(|| format!("cannot remove {}", path.display()))
}

/// Copies `lower` in under what `upper` holds, as an overlay would show the two. Times and modes are kept.
pub fn copy_under(lower: &Path, upper: &Path, owner: Option<(u32, u32)>) -> Result<()> {
    let mut entries = WalkDir::new(lower).min_depth(1).into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let target = upper.join(entry.path().strip_prefix(lower)?);
        match target.symlink_metadata() {
            Ok(above) if entry.file_type().is_dir() && !above.is_dir() => {
                entries.skip_current_dir()
            }
            Ok(_) => {}
            Err(_) => copy_entry(entry.path(), &target, owner)
                .with_context(|| format!("cannot copy to {}", target.display()))?,
        }
    }
    Ok(())
}

fn copy_entry(source: &Path, target: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    let metadata = source.symlink_metadata()?;
    if metadata.is_dir() {
        fs::create_dir(target)?;
        fs::set_permissions(target, Permissions::from_mode(metadata.mode() | 0o700))?;
    } else if metadata.is_symlink() {
        symlink(fs::read_link(source)?, target)?;
    } else if metadata.is_file() {
        // Clones the blocks where the file system can.
        fs::copy(source, target)?;
        File::open(target)?.set_modified(metadata.modified()?)?;
    } else {
        return Ok(());
    }
    give(target, owner)
}

/// Makes `path` itself, and nothing below it, the `owner`'s if there is one.
pub fn give(path: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))
}

/// Makes a folder that a job's user can enter whatever the agent's umask, unless it exists.
pub fn make_folder(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
}

pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
