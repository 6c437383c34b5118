//! Git's index file, version 2: read for its listing, and stamped so that `git status` reads no file.
//!
//! Git writes the file. Only fields of a fixed size are changed here.

use anyhow::{Context, Result, ensure};

use crate::git::{ObjectFormat, Oid};
use crate::node::Mode;

const HEADER: usize = 12;
/// Offsets in an entry. The object id is followed by two bytes of flags, the path and padding.
const MTIME: usize = 8;
const MODE: usize = 24;
const SIZE: usize = 36;
const OID: usize = 40;

pub struct Index {
    bytes: Vec<u8>,
    format: ObjectFormat,
}

pub struct IndexEntry<'a> {
    offset: usize,
    pub path: &'a [u8],
    pub mode: Mode,
    oid: &'a [u8],
}

impl IndexEntry<'_> {
    pub fn oid(&self) -> Oid {
        Oid::from_raw(self.oid)
    }
}

impl Index {
    pub fn read(path: &std::path::Path, format: ObjectFormat) -> Result<Self> {
        let bytes = std::fs::read(path)?;
        ensure!(bytes.starts_with(b"DIRC\0\0\0\x02"), "git wrote an index of an unknown version");
        Ok(Self { bytes, format })
    }

    fn oid_bytes(&self) -> usize {
        self.format.hasher().finish().len()
    }

    pub fn entries(&self) -> Result<Vec<IndexEntry<'_>>> {
        let number = |at: usize| Some(u32::from_be_bytes(*self.bytes.get(at..)?.first_chunk()?));
        let oid_bytes = self.oid_bytes();
        let mut next = HEADER;
        let entry = |_| {
            let offset = next;
            let name = OID + oid_bytes + 2;
            let path = self.bytes.get(offset + name..)?.split(|&byte| byte == 0).next()?;
            next += (name + path.len() + 1).next_multiple_of(8);
            let mode = match number(offset + MODE)? {
                0o100755 => Mode::Executable,
                0o120000 => Mode::Symlink,
                0o160000 => Mode::Folder,
                _ => Mode::File,
            };
            Some(IndexEntry { offset, path, mode, oid: &self.bytes[offset + OID..][..oid_bytes] })
        };
        let entries = number(HEADER - 4).and_then(|count| (0..count).map(entry).collect());
        entries.context("git's index is cut short")
    }

    /// The index, with `mtime` and a size on each entry for which `clean_size` gives one. Git compares
    /// the others by content.
    pub fn stamped(
        &self,
        mtime: u64,
        clean_size: impl Fn(&[u8]) -> Option<u64>,
    ) -> Result<Vec<u8>> {
        let mut bytes = self.bytes[..self.bytes.len() - self.oid_bytes()].to_vec();
        for entry in self.entries()? {
            if let Some(size) = clean_size(entry.path) {
                // Git keeps the low 32 bits of each.
                for (field, value) in [(MTIME, mtime as u32), (SIZE, size as u32)] {
                    bytes[entry.offset + field..][..4].copy_from_slice(&value.to_be_bytes());
                }
            }
        }
        let mut checksum = self.format.hasher();
        checksum.update(&bytes);
        bytes.extend(checksum.finish());
        Ok(bytes)
    }
}
