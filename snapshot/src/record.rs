//! Small files that hold one value, with the format's version and a checksum.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::FORMAT;

/// Replaces `path` in one step.
pub fn store(path: &Path, value: &impl Serialize) -> Result<()> {
    let bytes = postcard::to_stdvec(&(FORMAT, value))?;
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(blake3::hash(&bytes).as_bytes())?;
    file.write_all(&bytes)?;
    // ext4 writes a file out when it is renamed over another, but not when the two are exchanged.
    if renameat_with(CWD, file.path(), CWD, path, RenameFlags::EXCHANGE).is_err() {
        file.persist(path)?;
    }
    Ok(())
}

/// What [`store`] wrote, or `None` if it is missing, damaged or of another format.
pub fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = fs::read(path).ok()?;
    let (checksum, bytes) = bytes.split_first_chunk::<32>()?;
    let (format, value) = postcard::take_from_bytes::<u32>(bytes).ok()?;
    let sound = format == FORMAT && blake3::hash(bytes) == *checksum;
    sound.then(|| postcard::from_bytes(value).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_is_damaged_or_of_another_format_is_not_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record");
        for value in [6, 7_u8] {
            store(&path, &value).unwrap();
            assert_eq!(load(&path), Some(value));
        }
        let (ours, later) = (FORMAT as u8, FORMAT as u8 + 1);
        for (hashed, found, loaded) in [
            ([ours, 7], [ours, 7], Some(7_u8)),
            ([ours, 7], [ours, 8], None),
            ([later, 7], [later, 7], None),
        ] {
            fs::write(&path, [blake3::hash(&hashed).as_slice(), &found].concat()).unwrap();
            assert_eq!(load(&path), loaded);
        }
    }
}
