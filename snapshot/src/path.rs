//! A path that stays inside a worktree and outside its `.git`. No other can be made or decoded.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use testbed_protocol::limits::PATH_BYTES;

/// A path from the worktree's root. It is displayed with its control characters escaped.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct RelPath(Bytes);

#[derive(Debug, thiserror::Error)]
pub enum BadPath {
    #[error("the path is longer than the limit of {PATH_BYTES} bytes")]
    TooLong,
    #[error("the path does not stay inside the worktree")]
    Escapes,
    #[error("the path leads into a .git folder")]
    Git,
}

impl TryFrom<Bytes> for RelPath {
    type Error = BadPath;

    fn try_from(bytes: Bytes) -> Result<Self, BadPath> {
        if bytes.len() > PATH_BYTES {
            return Err(BadPath::TooLong);
        }
        for name in names(&bytes) {
            if matches!(name, b"" | b"." | b"..") || name.contains(&0) {
                return Err(BadPath::Escapes);
            }
            if may_name(name, ".git") {
                return Err(BadPath::Git);
            }
        }
        Ok(Self(bytes))
    }
}

impl RelPath {
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self, BadPath> {
        Bytes::copy_from_slice(bytes.as_ref()).try_into()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        as_path(&self.0)
    }

    pub fn to_str(&self) -> Option<&str> {
        str::from_utf8(&self.0).ok()
    }

    /// The folder, empty for the root, and the name in it.
    pub(crate) fn split(&self) -> (&[u8], &[u8]) {
        split(&self.0)
    }

    /// The folders above this path, outermost first, and then the path itself.
    pub(crate) fn lineage(&self) -> impl DoubleEndedIterator<Item = Self> {
        (1..=self.0.len())
            .filter(|&end| self.0.get(end).is_none_or(|&byte| byte == b'/'))
            .map(|end| Self(self.0.slice(..end)))
    }

    pub(crate) fn is_under(&self, folder: &[u8]) -> bool {
        let rest = self.0.strip_prefix(folder);
        folder.is_empty() || rest.is_some_and(|rest| rest.starts_with(b"/"))
    }
}

pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

pub(crate) fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

pub(crate) fn join(folder: &[u8], rest: &[u8]) -> Bytes {
    let slash: &[u8] = if folder.is_empty() { b"" } else { b"/" };
    [folder, slash, rest].concat().into()
}

/// Whether some file system takes `name` for `reserved`. Those of macOS fold case, and HFS+ also
/// ignores some invisible characters.
pub(crate) fn may_name(name: &[u8], reserved: &str) -> bool {
    if name.is_ascii() {
        return name.eq_ignore_ascii_case(reserved.as_bytes());
    }
    let ignored = |c: &char| matches!(*c as u32, 0x200c..=0x200f | 0x202a..=0x202e | 0x206a..=0x206f | 0xfeff);
    let name = String::from_utf8_lossy(name);
    let folded = name.chars().filter(|c| !ignored(c)).flat_map(char::to_uppercase);
    folded.eq(reserved.chars().flat_map(char::to_uppercase))
}

/// Orders paths name by name, so that whatever lies under a path follows it directly.
pub(crate) fn order(a: &[u8], b: &[u8]) -> Ordering {
    let rank = |byte: u8| if byte == b'/' { 0 } else { byte };
    // Neighbours share long beginnings, which are skipped eight bytes at a time.
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let shared = 8 * words.take_while(|(a, b)| a == b).count();
    match a[shared..].iter().zip(&b[shared..]).find(|(a, b)| a != b) {
        Some((&a, &b)) => rank(a).cmp(&rank(b)),
        None => a.len().cmp(&b.len()),
    }
}

/// Any bytes as text that is safe on a terminal.
pub(crate) fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for c in String::from_utf8_lossy(bytes).chars() {
        if c.is_control() {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    text
}

impl Ord for RelPath {
    fn cmp(&self, other: &Self) -> Ordering {
        order(&self.0, &other.0)
    }
}

impl PartialOrd for RelPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl AsRef<Path> for RelPath {
    fn as_ref(&self) -> &Path {
        self.as_path()
    }
}

impl fmt::Display for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&printable(&self.0))
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_path().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_sort_name_by_name() {
        let sorted = [
            "a",
            "a/b",
            "a-b",
            "long/shared/a",
            "long/shared/a/b",
            "long/shared/a.b",
            "lung/shared/a",
        ];
        let paths = sorted.map(|path| RelPath::new(path).unwrap());
        for (i, a) in paths.iter().enumerate() {
            for (j, b) in paths.iter().enumerate() {
                assert_eq!(a.partial_cmp(b), Some(i.cmp(&j)), "{a} and {b}");
            }
        }
    }

    #[test]
    fn a_path_is_shown_without_control_characters() {
        let (text, bytes) = (RelPath::new("é\x1b").unwrap(), RelPath::new(b"\xff").unwrap());
        assert_eq!(format!("{text} {text:?} {bytes}"), "é\\u{1b} \"é\\u{1b}\" \u{fffd}");
        assert_eq!([text.to_str(), bytes.to_str()], [Some("é\x1b"), None]);
    }
}
