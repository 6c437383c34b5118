//! A git worktree for a test to edit.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Call;

pub struct Repo {
    root: PathBuf,
    env: Vec<(OsString, OsString)>,
}

impl Repo {
    pub(super) fn at(root: PathBuf, env: Vec<(OsString, OsString)>) -> Self {
        Self { root, env }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// Writes a file, and the folders above it.
    pub fn write(&self, relative: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> &Self {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    /// Writes an executable shell script.
    pub fn script(&self, relative: &str, body: &str) -> &Self {
        self.write(relative, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(self.path(relative), fs::Permissions::from_mode(0o755)).unwrap();
        self
    }

    #[track_caller]
    pub fn read(&self, relative: &str) -> String {
        match fs::read_to_string(self.path(relative)) {
            Ok(text) => text,
            Err(error) => panic!("cannot read {relative}: {error}"),
        }
    }

    /// Runs git, which must succeed, and returns what it printed.
    #[track_caller]
    pub fn git(&self, args: &[&str]) -> String {
        let mut git = Command::new("git");
        git.args(args).current_dir(&self.root);
        git.env_clear().envs(self.env.iter().cloned());
        Call::new(git).output().ok()
    }

    /// Commits everything that is not ignored.
    #[track_caller]
    pub fn commit(&self, message: &str) -> &Self {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--allow-empty", "--message", message]);
        self
    }

    /// Adds a linked worktree beside this one, on a new branch of the same name.
    #[track_caller]
    pub fn worktree(&self, name: &str) -> Repo {
        let root = self.root.with_file_name(name);
        self.git(&["worktree", "add", "-qb", name, root.to_str().unwrap()]);
        Repo::at(root, self.env.clone())
    }
}
