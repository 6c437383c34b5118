//! What set-up takes from the caller's own machine on the host runtime, where no image's digest says it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

type Caller = BTreeMap<String, OsString>;

/// Variables that change what an install makes. The rest, such as the terminal's, change too often.
const SETTINGS: [&str; 3] = ["node_env", "npm_config_", "pnpm_config_"];

/// Where the caller's `PATH` has `program`.
pub fn find(caller: &Caller, program: &str) -> Option<PathBuf> {
    let paths = std::env::split_paths(caller.get("PATH")?).map(|folder| folder.join(program));
    let runs = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    };
    paths.filter(|path| path.is_absolute()).find(runs)
}

/// The words of a shell command that could name a program.
pub fn programs(command: &str) -> Vec<&str> {
    let words = command.split(|it: char| !(it.is_alphanumeric() || "-_.+".contains(it)));
    let mut words: Vec<&str> = words.filter(|word| word.starts_with(char::is_alphabetic)).collect();
    words.sort_unstable();
    words.dedup();
    words
}

/// A text that changes when one of `programs` is replaced, or a package manager's settings change.
pub fn describe(caller: &Caller, programs: &[&str]) -> String {
    let mut text = String::new();
    let programs = programs.iter().filter_map(|program| find(caller, program));
    for file in programs.chain([home(caller).join(".npmrc")]) {
        let stamp =
            file.metadata().ok().map(|it| (it.ino(), it.len(), it.mtime(), it.mtime_nsec()));
        writeln!(text, "{stamp:?}").ok();
    }
    for (name, value) in caller {
        if SETTINGS.iter().any(|setting| name.to_lowercase().starts_with(setting)) {
            writeln!(text, "{name}={value:?}").ok();
        }
    }
    text
}

/// The store that pnpm uses for a project in the caller's home.
pub fn pnpm_store(caller: &Caller) -> PathBuf {
    let folder = |name: &str| caller.get(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let data = folder("XDG_DATA_HOME").unwrap_or_else(|| home(caller).join(".local/share"));
    let default = folder("PNPM_HOME").unwrap_or_else(|| data.join("pnpm")).join("store");
    (folder("pnpm_config_store_dir").or(folder("npm_config_store_dir"))).unwrap_or(default)
}

fn home(caller: &Caller) -> &Path {
    caller.get("HOME").map_or(Path::new("/tmp"), Path::new)
}
