//! The checks between a set-up's end and its layer. They read what untrusted code wrote, and follow no link.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result};
use secrecy::{ExposeSecret, SecretString};
use testbed_protocol::Problem;
use walkdir::{DirEntry, WalkDir};

use crate::secrets::forms;

/// Anything shorter turns up by chance in a gigabyte of dependencies.
const SHORTEST_SECRET: usize = 8;
const CHUNK_BYTES: u64 = 256 * 1024;

/// Removes the inputs, given with their hashes, from `workspace`, so that only what set-up made is left.
/// Fails if it changed one: no job would see that change.
pub fn remove_inputs(workspace: &Path, mut inputs: BTreeMap<PathBuf, [u8; 32]>) -> Result<()> {
    let wanted: BTreeSet<PathBuf> = (inputs.keys().flat_map(|path| path.ancestors()))
        .map(|path| workspace.join(path))
        .collect();
    let entries = WalkDir::new(workspace).min_depth(1).into_iter();
    let entries = entries.filter_entry(|entry| wanted.contains(entry.path()));
    for entry in entries.collect::<Result<Vec<_>, _>>()?.iter().rev() {
        let path = entry.path().strip_prefix(workspace)?;
        if entry.file_type().is_dir() {
            // It stays if set-up put something in it.
            fs::remove_dir(entry.path()).ok();
        } else if inputs.get(path).is_some_and(|before| hash(entry).is_ok_and(|now| now == *before))
        {
            fs::remove_file(entry.path())?;
            inputs.remove(path);
        }
    }
    let Some((path, _)) = inputs.first_key_value() else {
        return Ok(());
    };
    let others = match inputs.len() - 1 {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    Err(Problem::new(
        format!("set-up changed the source file {}{others}", path.display()),
        "make that change in your worktree, or have set-up leave its inputs alone, as a frozen install does",
    )
    .into())
}

fn hash(entry: &DirEntry) -> Result<blake3::Hash> {
    Ok(blake3::Hasher::new().update_reader(contents(entry)?)?.finalize())
}

/// A file's bytes or a link's target. A pipe or a device has none.
fn contents(entry: &DirEntry) -> std::io::Result<Box<dyn Read>> {
    Ok(if entry.file_type().is_file() {
        Box::new(File::open(entry.path())?)
    } else if entry.file_type().is_symlink() {
        let target = fs::read_link(entry.path())?.into_os_string();
        Box::new(std::io::Cursor::new(target.into_encoded_bytes()))
    } else {
        Box::new(std::io::empty())
    })
}

/// Fails if a name, a link or a file under `folder` holds a secret, in any form that would be masked in a log.
pub fn refuse_secrets(folder: &Path, secrets: &[(String, SecretString)]) -> Result<()> {
    let forms = secrets.iter().flat_map(|(name, value)| {
        let forms = forms::of(value.expose_secret()).into_iter();
        forms.filter(|form| form.len() >= SHORTEST_SECRET).map(move |form| (name, form))
    });
    let (names, forms): (Vec<_>, Vec<_>) = forms.unzip();
    if forms.is_empty() {
        return Ok(());
    }
    let searcher = AhoCorasick::new(forms)?;
    for entry in WalkDir::new(folder).min_depth(1) {
        let entry = entry?;
        let path = entry.path().strip_prefix(folder)?;
        let (found, place) = match find(&searcher, entry.file_name().as_bytes())? {
            Some(found) => (Some(found), "the name of a file".to_owned()),
            None => {
                let found = contents(&entry).and_then(|contents| find(&searcher, contents));
                (
                    found.with_context(|| format!("cannot read {}", path.display()))?,
                    path.display().to_string(),
                )
            }
        };
        if let Some(form) = found {
            return Err(Problem::new(
                format!("set-up wrote the secret {} to {place}, so nothing of it was kept", names[form]),
                "refer to the variable by name or remove the file before set-up ends; give set-up a grant that holds only tokens",
            )
            .into());
        }
    }
    Ok(())
}

/// The number of a pattern that `source` holds.
fn find(searcher: &AhoCorasick, mut source: impl Read) -> std::io::Result<Option<usize>> {
    let mut window = Vec::new();
    while source.by_ref().take(CHUNK_BYTES).read_to_end(&mut window)? > 0 {
        if let Some(found) = searcher.find(&window) {
            return Ok(Some(found.pattern().as_usize()));
        }
        window.drain(..window.len().saturating_sub(searcher.max_pattern_len()));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (path, bytes) in files {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        folder
    }

    fn inputs(paths: &[&str]) -> BTreeMap<PathBuf, [u8; 32]> {
        paths.iter().map(|path| (path.into(), blake3::hash(b"source").into())).collect()
    }

    #[test]
    fn only_what_set_up_made_stays() {
        let made = folder(&[("a/lock", b"source"), ("a/made", b""), ("b/c/lock", b"source")]);
        remove_inputs(made.path(), inputs(&["a/lock", "b/c/lock"])).unwrap();
        let left = WalkDir::new(made.path()).min_depth(1).into_iter();
        let left: Vec<_> = left.map(|entry| entry.unwrap().into_path()).collect();
        assert_eq!(left, ["a", "a/made"].map(|path| made.path().join(path)));
    }

    #[test]
    fn an_input_that_was_rewritten_removed_or_moved_behind_a_link_is_named() {
        let outside = folder(&[("lock", b"source")]);
        let made = folder(&[("edited", b"other")]);
        symlink(outside.path(), made.path().join("linked")).unwrap();
        for path in ["edited", "removed", "linked/lock"] {
            let error = remove_inputs(made.path(), inputs(&[path])).unwrap_err();
            assert_eq!(error.to_string(), format!("set-up changed the source file {path}"));
        }
        assert!(outside.path().join("lock").exists());
    }

    #[test]
    fn a_secret_is_found_wherever_it_lies_and_is_never_quoted() {
        const TOKEN: &str = "npm_s3cr3t-t0k3n";
        let secrets = [("PORT".into(), "5432".into()), ("TOKEN".into(), TOKEN.into())];
        let across_chunks = [&vec![b'x'; CHUNK_BYTES as usize - 5], TOKEN.as_bytes()].concat();
        let in_a_link = folder(&[]);
        symlink(TOKEN, in_a_link.path().join("link")).unwrap();
        for leak in [
            folder(&[("home/.npmrc", &across_chunks)]),
            folder(&[("auth", b"dXNlcjpucG1fczNjcjN0LXQwazNu")]),
            folder(&[(&format!("cache/{TOKEN}/file"), b"")]),
            in_a_link,
        ] {
            let message = refuse_secrets(leak.path(), &secrets).unwrap_err().to_string();
            assert!(message.contains("the secret TOKEN") && !message.contains(TOKEN), "{message}");
        }
        refuse_secrets(folder(&[("config", b"port 5432, ${TOKEN}")]).path(), &secrets).unwrap();
    }
}
