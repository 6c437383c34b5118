//! Finds the worktree that a folder belongs to, and names it and its project.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use testbed_protocol::{Problem, Project, WorktreeId};

use crate::git::{Git, ObjectFormat};
use crate::path::{as_path, printable};

#[derive(Clone, Debug)]
pub struct Worktree {
    root: PathBuf,
    subfolder: PathBuf,
    id: WorktreeId,
    project: Project,
    /// The `.git` of the main worktree.
    pub(super) repository: PathBuf,
    pub(super) format: ObjectFormat,
}

impl Worktree {
    pub fn discover(cwd: &Path) -> Result<Self> {
        let cwd = cwd.canonicalize().with_context(|| format!("cannot enter {}", cwd.display()))?;
        let origin = Git::at(&cwd).args(["config", "--get", "remote.origin.url"]).spawn()?;
        // The way up is asked for, not the root: a folder's name may hold a newline.
        let question =
            ["--is-inside-work-tree", "--show-object-format", "--show-cdup", "--git-common-dir"];
        let outside = |why: String| {
            Problem::new(
                format!("{} is not in a git worktree{why}", cwd.display()),
                "run testbed inside a repository, or make one with `git init`",
            )
        };
        let answer = Git::at(&cwd).args(["rev-parse"]).args(question).output();
        let answer = answer.map_err(|error| outside(format!(" ({error})")))?;
        let lines = answer.strip_suffix(b"\n").unwrap_or(&answer).splitn(4, |&byte| byte == b'\n');
        let [b"true", format, up, repository] = lines.collect::<Vec<_>>()[..] else {
            return Err(outside(String::new()).into());
        };
        let root = cwd.join(as_path(up)).canonicalize()?;
        let repository = cwd.join(as_path(repository)).canonicalize()?;

        let origin =
            origin.output().ok().and_then(|url| project_of(str::from_utf8(&url).ok()?.trim()));
        let machine = rustix::system::uname();
        let identity = [machine.nodename().to_bytes(), root.as_os_str().as_bytes()].join(&0);
        Ok(Self {
            subfolder: cwd.strip_prefix(&root)?.to_owned(),
            id: blake3::hash(&identity).to_hex()[..16].parse()?,
            project: origin.map_or_else(|| project_at(&repository), Ok)?,
            format: if format == b"sha256" { ObjectFormat::Sha256 } else { ObjectFormat::Sha1 },
            root,
            repository,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where the caller stands, from the root.
    pub fn subfolder(&self) -> &Path {
        &self.subfolder
    }

    pub fn id(&self) -> &WorktreeId {
        &self.id
    }

    /// The origin, or else the name of the main worktree's folder.
    pub fn default_project(&self) -> &Project {
        &self.project
    }

    /// Whether `folder` is a linked worktree of the same repository. Agents keep theirs inside the main one.
    pub(super) fn has_sibling_at(&self, folder: &Path) -> bool {
        let pointer = std::fs::read(folder.join(".git")).unwrap_or_default();
        let target = pointer.trim_ascii().strip_prefix(b"gitdir: ");
        let target = target.and_then(|target| folder.join(as_path(target)).canonicalize().ok());
        target.is_some_and(|target| {
            target.starts_with(self.repository.join("worktrees"))
                && target.join("commondir").exists()
        })
    }

    /// This worktree's own folder in testbed's state.
    pub(crate) fn state_in(&self, state_dir: &Path) -> PathBuf {
        state_dir.join("scans").join(self.id.as_str())
    }
}

/// `host/path`, the same for ssh and https, and never with the credentials that a URL may hold.
fn project_of(url: &str) -> Option<Project> {
    let (authority, path) = match url.split_once("://") {
        Some((_, rest)) => rest.split_once('/')?,
        None => url.split_once(':').filter(|(host, _)| !host.contains('/')).unwrap_or(("", url)),
    };
    let host = authority.rsplit('@').next()?.split(':').next()?.to_lowercase();
    let path = path.split(['?', '#']).next()?.trim_matches('/');
    let path = path.trim_end_matches(".git").trim_end_matches('/');
    format!("{host}/{path}").parse().ok()
}

fn project_at(repository: &Path) -> Result<Project> {
    let mut names = repository.iter().rev().map(|name| printable(name.as_bytes()));
    let name = names.find(|name| name != ".git").unwrap_or_default();
    Ok(name[..name.floor_char_boundary(200)].parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_origin_is_one_project_without_credentials() {
        for url in [
            "git@github.com:acme/shop.git",
            "ssh://git@GitHub.com:22/acme/shop",
            "https://github.com/acme/shop/",
            "https://bot:s3cr@t@github.com/acme/shop.git?token=1",
        ] {
            assert_eq!(project_of(url).unwrap().as_str(), "github.com/acme/shop", "{url}");
        }
        for url in ["/srv/a:b/shop/.git", "file:///srv/a:b/shop.git"] {
            assert_eq!(project_of(url).unwrap().as_str(), "/srv/a:b/shop", "{url}");
        }
    }
}
