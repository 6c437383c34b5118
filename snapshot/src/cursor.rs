//! Reaches paths under a root one folder at a time, and never through a symbolic link.
//!
//! The folders of the last path stay open, so a walk in sorted order opens each folder once.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, OFlags, Stat};
use rustix::io::Errno;

use crate::node::Mode;
use crate::path::{RelPath, names};

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// For a folder that is only passed through, which Linux can open more cheaply.
#[cfg(target_os = "linux")]
const PASSAGE: OFlags = FOLDER.union(OFlags::PATH);
#[cfg(not(target_os = "linux"))]
const PASSAGE: OFlags = FOLDER;

pub struct Cursor {
    root: OwnedFd,
    open: Vec<(Vec<u8>, OwnedFd)>,
}

/// A regular file or a symbolic link, opened.
pub enum Opened {
    File(File),
    Symlink(Vec<u8>),
}

impl Cursor {
    pub fn new(root: &Path) -> io::Result<Self> {
        let root = fs::open(root, FOLDER, fs::Mode::empty())?;
        Ok(Self { root, open: Vec::new() })
    }

    /// Goes to `folder`, with `step` to open each folder on the way that is not open yet.
    pub fn descend(
        &mut self,
        folder: &[u8],
        step: impl Fn(BorrowedFd, &[u8]) -> Result<OwnedFd, Errno>,
    ) -> Result<BorrowedFd<'_>, Errno> {
        let wanted = || names(folder).filter(|name| !name.is_empty());
        let shared = wanted().zip(&self.open).take_while(|(name, (open, _))| name == open).count();
        self.open.truncate(shared);
        for name in wanted().skip(shared) {
            let opened = step(self.here(), name)?;
            self.open.push((name.to_vec(), opened));
        }
        Ok(self.here())
    }

    fn here(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(&self.root, |(_, folder)| folder).as_fd()
    }

    /// The folder, or `None` if it or one above it is missing or is no real folder.
    pub fn folder(&mut self, folder: &[u8]) -> io::Result<Option<BorrowedFd<'_>>> {
        unless_absent(self.descend(folder, |parent, name| {
            fs::openat(parent, name, PASSAGE | OFlags::NOFOLLOW, fs::Mode::empty())
        }))
    }

    pub fn stat(&mut self, path: &RelPath) -> io::Result<Option<Stat>> {
        let (folder, name) = path.split();
        let Some(folder) = self.folder(folder)? else {
            return Ok(None);
        };
        unless_absent(fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW))
    }

    /// The file or link at `path`, or `None` if there is neither.
    pub fn open(&mut self, path: &RelPath) -> io::Result<Option<(Stat, Opened)>> {
        let Some(stat) = self.stat(path)? else {
            return Ok(None);
        };
        let (folder, name) = (self.here(), path.split().1);
        match mode_of(&stat) {
            Some(Mode::Symlink) => {
                let target = unless_absent(fs::readlinkat(folder, name, Vec::new()))?;
                Ok(target.map(|target| (stat, Opened::Symlink(target.into_bytes()))))
            }
            Some(Mode::File | Mode::Executable) => {
                Ok(unless_absent(open_file(folder, name))?.map(|file| (stat, Opened::File(file))))
            }
            Some(Mode::Folder) | None => Ok(None),
        }
    }
}

impl Opened {
    pub fn reader(&self) -> Box<dyn io::Read + '_> {
        match self {
            Self::File(file) => Box::new(file),
            Self::Symlink(target) => Box::new(&target[..]),
        }
    }

    pub fn hash(&self) -> io::Result<blake3::Hash> {
        Ok(blake3::Hasher::new().update_reader(self.reader())?.finalize())
    }
}

pub fn open_folder(parent: BorrowedFd, name: &[u8]) -> Result<OwnedFd, Errno> {
    fs::openat(parent, name, FOLDER | OFlags::NOFOLLOW, fs::Mode::empty())
}

/// A link or a FIFO may just have taken the file's place: neither is followed or waited for.
fn open_file(parent: BorrowedFd, name: &[u8]) -> Result<File, Errno> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    fs::openat(parent, name, flags, fs::Mode::empty()).map(File::from)
}

/// Creates a file where nothing is, not even a link.
pub fn create_file(
    parent: BorrowedFd,
    name: &[u8],
    permissions: fs::RawMode,
) -> Result<File, Errno> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    fs::openat(parent, name, flags, fs::Mode::from_raw_mode(permissions)).map(File::from)
}

/// `None` for what a tree cannot hold: sockets, FIFOs and devices.
pub fn mode_of(stat: &Stat) -> Option<Mode> {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile if stat.st_mode & 0o100 != 0 => Some(Mode::Executable),
        FileType::RegularFile => Some(Mode::File),
        FileType::Symlink => Some(Mode::Symlink),
        FileType::Directory => Some(Mode::Folder),
        _ => None,
    }
}

pub fn unless_absent<T>(result: Result<T, Errno>) -> io::Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::{FdFlags, fcntl_getfd};

    use super::*;

    #[test]
    fn opening_a_file_follows_no_link_waits_for_no_writer_and_leaks_to_no_child() {
        let root = tempfile::tempdir().unwrap();
        let cursor = Cursor::new(root.path()).unwrap();
        let folder = cursor.here();
        let created = create_file(folder, b"file", 0o600).unwrap();
        fs::symlinkat("file", folder, "link").unwrap();
        assert_eq!(open_file(folder, b"link").unwrap_err(), Errno::LOOP);
        assert_eq!(create_file(folder, b"link", 0o600).unwrap_err(), Errno::EXIST);

        let opened = open_file(folder, b"file").unwrap();
        assert!(fs::fcntl_getfl(&opened).unwrap().contains(OFlags::NONBLOCK));
        for file in [created, opened] {
            assert_eq!(fcntl_getfd(file).unwrap(), FdFlags::CLOEXEC);
        }
    }
}
