//! What the user typed, in the form that a job needs. No shell ever reads it a second time.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use anyhow::{Result, bail};
use testbed_protocol::Problem;
use testbed_snapshot::Worktree;

use crate::config::Name;

/// More arguments reach the script as parameters, so the shell never parses them.
pub fn through_shell(script: &str, more: Vec<OsString>) -> Vec<OsString> {
    let tail = if more.is_empty() { "" } else { r#" "$@""# };
    let shell = ["sh", "-c", &format!("{script}{tail}"), "sh"].map(OsString::from);
    shell.into_iter().chain(more).collect()
}

/// Whether the user quoted a whole command line, as `ssh` would have it.
pub fn is_script(argv: &[OsString]) -> bool {
    matches!(argv, [only] if only.as_bytes().contains(&b' ') && !Path::new(only).exists())
}

/// Only for showing and classifying: the arguments themselves are never joined.
pub fn quote(arg: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "@%+=:,./_-{}".contains(c);
    match shlex::try_quote(arg) {
        Ok(quoted) if arg.is_empty() || !arg.chars().all(is_plain) => quoted.into_owned(),
        _ => arg.to_owned(),
    }
}

/// Reads `-e`.
pub fn variable(setting: &OsString) -> Result<(String, Option<OsString>)> {
    let mut halves = setting.as_bytes().splitn(2, |&byte| byte == b'=');
    let name = String::from_utf8(halves.next().unwrap_or_default().into()).unwrap_or_default();
    let Name(name) = Name::try_from(name)
        .map_err(|why| Problem::new(format!("-e: {why}"), "write -e NAME or -e NAME=VALUE"))?;
    let value = halves.next().map(|value| std::ffi::OsStr::from_bytes(value).to_owned());
    let value = value.or_else(|| std::env::var_os(&name));
    Ok((name, value))
}

/// A glob as typed in the current folder, as seen from the worktree's root.
pub fn from_root(worktree: &Worktree, glob: &Path) -> Result<String> {
    let outside = || {
        let message = format!("--artifact {} lies outside the worktree", glob.display());
        Problem::new(message, "have the command write it inside, and name it from this folder")
    };
    let (base, rest) = match glob.strip_prefix(worktree.root()) {
        Ok(rest) => (Path::new(""), rest),
        Err(_) => (worktree.subfolder(), glob),
    };
    // A folder such as `app/[id]` is a name, not a pattern.
    let escape = |name: &std::ffi::OsStr| globset::escape(&name.to_string_lossy());
    let mut names: Vec<String> = base.iter().map(escape).collect();
    for component in rest.components() {
        match component {
            Component::Normal(name) => names.push(name.to_string_lossy().into_owned()),
            Component::CurDir => {}
            Component::ParentDir => drop(names.pop().ok_or_else(outside)?),
            Component::RootDir | Component::Prefix(_) => bail!(outside()),
        }
    }
    Ok(names.join("/"))
}
