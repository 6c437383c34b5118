//! Changes files in the caller's worktree: each in one step, and never through a link.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::Result;
use blake3::Hash;
use rustix::fs::{self, AtFlags, Stat};
use rustix::io::Errno;

use crate::caller::Stamp;
use crate::cursor::{Cursor, create_file, mode_of, open_folder, unless_absent};
use crate::node::Mode;
use crate::path::RelPath;
use crate::wire::pump;

/// What is at a path now.
pub enum Present {
    Nothing,
    /// A file or a link.
    File {
        mode: Mode,
        hash: Hash,
        stamp: Stamp,
    },
    /// A folder or a special file.
    Other,
}

pub struct Home(Cursor);

impl Home {
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self(Cursor::new(root)?))
    }

    pub fn stamp(&mut self, path: &RelPath) -> Result<Option<Stamp>> {
        Ok(self.0.stat(path)?.as_ref().map(Stamp::of))
    }

    pub fn look(&mut self, path: &RelPath) -> Result<Present> {
        Ok(match self.0.open(path)? {
            Some((stat, opened)) => Present::File {
                mode: mode_of(&stat).unwrap_or(Mode::File),
                hash: opened.hash()?,
                stamp: Stamp::of(&stat),
            },
            None if self.0.stat(path)?.is_some() => Present::Other,
            None => Present::Nothing,
        })
    }

    /// Removes a file if it still has `stamp`, and the folders that this leaves empty.
    pub fn remove(&mut self, path: &RelPath, stamp: Stamp) -> Result<bool> {
        if self.stamp(path)? != Some(stamp) {
            return Ok(false);
        }
        for (height, path) in path.lineage().rev().enumerate() {
            let (folder, name) = path.split();
            let Some(folder) = self.0.folder(folder)? else {
                break;
            };
            if height == 0 {
                fs::unlinkat(folder, name, AtFlags::empty())?;
            } else if fs::unlinkat(folder, name, AtFlags::REMOVEDIR).is_err() {
                break;
            }
        }
        Ok(true)
    }

    /// Starts a file in the folder of `path`. `None` if a link or a file stands where a folder must be.
    pub fn draft(&mut self, path: &RelPath, mode: Mode) -> Result<Option<Draft>> {
        let make = |parent: BorrowedFd, name: &[u8]| match fs::mkdirat(
            parent,
            name,
            fs::Mode::from_raw_mode(0o777),
        ) {
            Ok(()) | Err(Errno::EXIST) => open_folder(parent, name),
            Err(error) => Err(error),
        };
        let folder = match self.0.descend(path.split().0, make) {
            Err(Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            folder => folder?.try_clone_to_owned()?,
        };
        let name = format!(".testbed-{:016x}", fastrand::u64(..));
        let permissions = if mode == Mode::Executable { 0o777 } else { 0o666 };
        let file = create_file(folder.as_fd(), name.as_bytes(), permissions)?;
        Ok(Some(Draft { folder, name, file }))
    }
}

/// A file under a passing name. It is removed unless it is placed.
pub struct Draft {
    folder: OwnedFd,
    name: String,
    file: std::fs::File,
}

impl Draft {
    pub fn fill(&mut self, from: impl Read, size: u64) -> io::Result<Hash> {
        pump(from, size, |piece| self.file.write_all(piece))
    }

    /// Takes the place of what is called `name`, if that still has `stamp`. A private file stays private.
    pub fn replace(&self, name: &[u8], stamp: Stamp) -> Result<bool> {
        let old = unless_absent(fs::statat(&self.folder, name, AtFlags::SYMLINK_NOFOLLOW))?;
        let Some(Stat { st_mode: old, .. }) = old.filter(|old| Stamp::of(old) == stamp) else {
            return Ok(false);
        };
        let allowed = old & 0o666 | (old & 0o444) >> 2;
        let new = fs::fstat(&self.file)?.st_mode;
        fs::fchmod(&self.file, fs::Mode::from_raw_mode(new & allowed))?;
        fs::renameat(&self.folder, &self.name, &self.folder, name)?;
        Ok(true)
    }

    /// Takes `name` if it is free.
    pub fn place(&self, name: &[u8]) -> Result<bool> {
        let (folder, draft) = (&self.folder, &self.name);
        let placed =
            match fs::renameat_with(folder, draft, folder, name, fs::RenameFlags::NOREPLACE) {
                // Network file systems lack that kind of rename.
                Err(Errno::INVAL | Errno::NOTSUP) => {
                    fs::linkat(folder, draft, folder, name, AtFlags::empty())
                }
                renamed => renamed,
            };
        match placed {
            Err(Errno::EXIST) => Ok(false),
            placed => Ok(placed.map(|()| true)?),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::unlinkat(&self.folder, &self.name, AtFlags::empty());
    }
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_that_changed_since_it_was_judged_stays() {
        let root = tempfile::tempdir().unwrap();
        let (mut home, path) = (Home::open(root.path()).unwrap(), RelPath::new("a").unwrap());
        let file = root.path().join("a");
        std::fs::write(&file, "judged").unwrap();
        let stamp = home.stamp(&path).unwrap().unwrap();
        std::fs::write(&file, "saved just now").unwrap();

        let draft = home.draft(&path, Mode::File).unwrap().unwrap();
        assert!(!draft.place(b"a").unwrap());
        assert!(!draft.replace(b"a", stamp).unwrap());
        assert!(!home.remove(&path, stamp).unwrap());
        assert_eq!(std::fs::read(&file).unwrap(), b"saved just now");
    }

    #[test]
    fn a_replaced_file_is_open_to_nobody_new() {
        let root = tempfile::tempdir().unwrap();
        let (mut home, path) = (Home::open(root.path()).unwrap(), RelPath::new("a").unwrap());
        let file = root.path().join("a");
        std::fs::write(&file, "").unwrap();
        for (old, mode, most) in [
            (0o600, Mode::File, 0o600),
            (0o600, Mode::Executable, 0o700),
            (0o440, Mode::Executable, 0o550),
            (0o777, Mode::File, 0o666),
        ] {
            std::fs::set_permissions(&file, Permissions::from_mode(old)).unwrap();
            let draft = home.draft(&path, mode).unwrap().unwrap();
            let by_umask = draft.file.metadata().unwrap().permissions().mode();
            assert!(draft.replace(b"a", home.stamp(&path).unwrap().unwrap()).unwrap());
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o7777, most & by_umask);
        }
    }
}
