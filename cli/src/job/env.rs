//! Which of the caller's variables a job gets.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use testbed_snapshot::Worktree;

use crate::config::Name;

/// What git sets for its hooks. They lead to the caller's repository, which may lie outside the worktree.
const REPOSITORY_VARIABLES: [&str; 10] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_CONFIG",
    "GIT_CONFIG_PARAMETERS",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

/// The values of those of `names` that are set.
pub fn values(names: &[Name]) -> BTreeMap<String, OsString> {
    let value = |Name(name): &Name| Some((name.clone(), std::env::var_os(name)?));
    names.iter().filter_map(value).collect()
}

/// The whole environment for the `host` runtime, less any path into the worktree: through such a
/// path, a job would use the caller's files instead of its own.
pub fn inherited(worktree: &Worktree) -> BTreeMap<String, OsString> {
    let real = worktree.root();
    // A shell that came in through a link spells its paths that way.
    let entered = std::env::var_os("PWD").map(PathBuf::from);
    let depth = worktree.subfolder().components().count();
    let linked = entered.as_ref().and_then(|pwd| pwd.ancestors().nth(depth));
    let linked = linked.filter(|link| link.canonicalize().is_ok_and(|target| target == real));
    let roots = [real, linked.unwrap_or(real)].map(|root| root.as_os_str().as_bytes());
    std::env::vars_os()
        .filter(|(name, _)| !REPOSITORY_VARIABLES.iter().any(|git| name == git))
        .filter_map(|(name, value)| {
            let value = OsString::from_vec(without_paths(value.as_bytes(), &roots)?);
            Some((name.into_string().ok()?, value))
        })
        .collect()
}

/// A list such as `PATH` loses the entries that mention a root. `None` if nothing is left.
fn without_paths(value: &[u8], roots: &[&[u8]]) -> Option<Vec<u8>> {
    let entries = value.split(|&byte| byte == b':');
    let is_clean = |entry: &&[u8]| !roots.iter().any(|root| mentions(entry, root));
    let kept: Vec<&[u8]> = entries.clone().filter(is_clean).collect();
    // A URL or a string of options is no list, and half of one is worse than none.
    let is_list = || entries.clone().all(|entry| !entry.starts_with(b"//"));
    let is_whole = kept.len() == entries.clone().count();
    (is_whole || !kept.is_empty() && is_list()).then(|| kept.join(&b':'))
}

fn mentions(entry: &[u8], root: &[u8]) -> bool {
    let is_edge = |byte: Option<&u8>| byte.is_none_or(|byte| b"/ =,;'\"".contains(byte));
    let mut windows = entry.windows(root.len()).enumerate();
    windows.any(|(at, window)| {
        window == root && is_edge(entry[..at].last()) && is_edge(entry.get(at + root.len()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_into_the_worktree_are_dropped() {
        for (value, expected) in [
            ("/w/shop/.venv/bin:/bin:./bin", Some("/bin:./bin")),
            ("/w/shop", None),
            ("--require /w/shop/hook.js", None),
            ("sqlite:///w/shop/db", None),
            ("/w/shop-2:/old/w/shop", Some("/w/shop-2:/old/w/shop")),
            ("https://example.com:80", Some("https://example.com:80")),
            ("", Some("")),
        ] {
            let kept = without_paths(value.as_bytes(), &[b"/w/shop"]);
            assert_eq!(kept.as_deref(), expected.map(str::as_bytes), "{value}");
        }
    }
}
