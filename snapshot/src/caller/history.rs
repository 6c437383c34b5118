//! Chooses the history that a job gets, and packs the part of it that a box lacks.
//!
//! A scan only reads a few refs. Commits never change, so the walks wait until a box asks.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use blake3::Hash;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::worktree::Worktree;
use crate::git::{Git, ObjectFormat, Oid, Running, fields};
use crate::message::{Commits, Depth, History, Ref, Target};
use crate::path::RelPath;

/// The branches that tools compare with, the most telling first.
const BASES: [&str; 8] = [
    "refs/remotes/origin/HEAD",
    "refs/remotes/origin/main",
    "refs/remotes/origin/master",
    "refs/heads/main",
    "refs/heads/master",
    "refs/remotes/*/HEAD",
    "refs/remotes/*/main",
    "refs/remotes/*/master",
];
/// A base other than the first is stale, and left out, when HEAD is more commits ahead than this.
const STALE_BASE: usize = 1000;
/// Full history comes with this many of its newest tags, for `git describe`.
const TAGS: &str = "--count=50";

#[derive(Serialize, Deserialize)]
pub struct Refs {
    format: ObjectFormat,
    pub depth: Depth,
    pub commit: Option<Oid>,
    /// `None` for a detached HEAD.
    branch: Option<RelPath>,
    bases: Vec<Named>,
    tags: Vec<Named>,
    /// Where the caller's own history ends.
    shallow: Vec<Oid>,
}

#[derive(Serialize, Deserialize)]
struct Named {
    name: RelPath,
    oid: Oid,
    /// The ref that this one is an alias of.
    alias_of: Option<RelPath>,
}

impl Refs {
    pub fn read(worktree: &Worktree, depth: Depth) -> Result<Self> {
        let git = || Git::at(worktree.root());
        let head =
            git().args(["rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--"]).spawn()?;
        let mut bases = named(git(), &BASES)?;
        bases.sort_by_key(|base| {
            BASES.iter().take_while(|name| name.as_bytes() != base.name.as_bytes()).count()
        });
        let (commit, branch) = match head.output() {
            Ok(answer) => match &fields(&answer, b'\n').collect::<Vec<_>>()[..] {
                [commit, branch, ..] => (Some(commit.clone().try_into()?), branch.clone()),
                _ => bail!("git did not say what HEAD is"),
            },
            Err(_) => {
                let unborn = git().args(["symbolic-ref", "HEAD"]).output()?;
                (None, unborn.slice_ref(unborn.trim_ascii()))
            }
        };
        let tags = match (depth, &commit) {
            (Depth::Full, Some(_)) => {
                named(git(), &["--merged=HEAD", "--sort=-creatordate", TAGS, "refs/tags"])?
            }
            _ => Vec::new(),
        };
        let shallow = std::fs::read(worktree.repository.join("shallow")).unwrap_or_default();
        Ok(Self {
            format: worktree.format,
            depth,
            commit,
            branch: branch.starts_with(b"refs/").then(|| branch.try_into()).transpose()?,
            bases,
            tags,
            shallow: Oid::parse_lines(&shallow.into())?,
        })
    }

    pub fn key(&self) -> Result<Hash> {
        Ok(blake3::hash(&postcard::to_stdvec(self)?))
    }

    /// The job's history, and the process that packs what a box with `had` lacks of it, if anything.
    /// Git reads `scratch` for as long as it packs.
    pub fn export(
        &self,
        root: &Path,
        had: &Commits,
        scratch: &mut NamedTempFile,
    ) -> Result<(History, Option<Running>)> {
        let mut history = History {
            format: self.format,
            depth: self.depth,
            commit: self.commit.clone(),
            commits: Commits::default(),
            refs: Vec::new(),
        };
        let mut add =
            |name: &RelPath, target| history.refs.push(Ref { name: name.clone(), target });
        let detached = self.commit.clone().map(Target::Object);
        if let Some(head) = self.branch.clone().map(Target::Ref).or(detached) {
            add(&RelPath::new("HEAD")?, head);
        }
        let Some(head) = &self.commit else {
            return Ok((history, None));
        };

        let walker = Walker { root, shallow: &self.shallow };
        let bases = self.reached_bases(&walker, head)?;
        let mut direct = HashSet::new();
        let own = self.branch.iter().map(|branch| (branch, head));
        let others =
            bases.iter().map(|(base, at)| (base.alias_of.as_ref().unwrap_or(&base.name), at));
        for (name, oid) in
            own.chain(others).chain(self.tags.iter().map(|tag| (&tag.name, &tag.oid)))
        {
            if direct.insert(name) {
                add(name, Target::Object(oid.clone()));
            }
        }
        for (base, _) in &bases {
            base.alias_of.iter().for_each(|target| add(&base.name, Target::Ref(target.clone())));
        }

        let forks: BTreeSet<_> = bases.into_iter().map(|(_, at)| at).collect();
        let mut commits = Commits {
            shallow: match self.depth {
                Depth::Full => Vec::new(),
                Depth::MergeBase => walker.floor(head, &forks)?,
            },
            tips: forks.into_iter().chain([head.clone()]).collect(),
        };
        let wanted = walker.list(&commits)?;
        commits.shallow.extend_from_slice(&self.shallow);
        commits.shallow.retain(|commit| wanted.contains(commit));
        let tags: Vec<_> = self.tags.iter().map(|tag| &tag.oid).collect();
        // Repositories of both object formats may go by one project's name.
        let ours =
            |oids: &[Oid]| oids.iter().filter(|oid| oid.format() == self.format).cloned().collect();
        let had = Commits { tips: ours(&had.tips), shallow: ours(&had.shallow) };
        let pack = walker.pack(&commits, &wanted, &tags, &had, scratch)?;
        history.commits = commits;
        Ok((history, pack))
    }

    /// The bases that the job gets, and where each points there. Short of full history that is the merge
    /// base: `origin/main...` means the same as here, and a fetch adds nothing to send.
    fn reached_bases(&self, walker: &Walker, head: &Oid) -> Result<Vec<(&Named, Oid)>> {
        let mut reached: Vec<(&Named, Oid)> = Vec::new();
        for base in &self.bases {
            let at = if self.depth == Depth::Full || base.oid == *head {
                Some(base.oid.clone())
            } else if let Some((_, at)) = reached.iter().find(|(same, _)| same.oid == base.oid) {
                Some(at.clone())
            } else if reached.is_empty() || walker.ahead(head, &base.oid)? <= STALE_BASE {
                walker.merge_base([head, &base.oid])
            } else {
                None
            };
            reached.extend(at.map(|at| (base, at)));
        }
        Ok(reached)
    }
}

fn named(git: Git, arguments: &[&str]) -> Result<Vec<Named>> {
    let format = "--format=%(objectname) %(refname) %(symref)";
    let listing = git.args(["for-each-ref", format]).args(arguments).output()?;
    let parse = |line| {
        let mut words = fields(&line, b' ');
        Ok(Named {
            oid: words.next().unwrap_or_default().try_into()?,
            name: words.next().unwrap_or_default().try_into()?,
            alias_of: words.next().map(TryInto::try_into).transpose()?,
        })
    };
    fields(&listing, b'\n').map(parse).collect()
}

/// Asks git about the graph of commits.
struct Walker<'a> {
    root: &'a Path,
    shallow: &'a [Oid],
}

impl Walker<'_> {
    fn git(&self, arguments: &[&str]) -> Git {
        Git::at(self.root).args(arguments)
    }

    /// Git as if history also ended at `ends`, for as long as `file` lasts.
    fn cut_at<'a>(
        &'a self,
        ends: impl IntoIterator<Item = &'a Oid>,
        file: &mut NamedTempFile,
    ) -> Result<Git> {
        file.write_all(Oid::lines("", ends.into_iter().chain(self.shallow)).as_bytes())?;
        Ok(Git::at(self.root).env("GIT_SHALLOW_FILE", file.path()))
    }

    fn ahead(&self, head: &Oid, base: &Oid) -> Result<usize> {
        let most = format!("--max-count={}", STALE_BASE + 1);
        let commits = self.git(&["rev-list", &most, &format!("{base}..{head}"), "--"]).output()?;
        Ok(fields(&commits, b'\n').count())
    }

    /// `None` if the commits share no history, as far as the caller has it.
    fn merge_base<'a>(&self, commits: impl IntoIterator<Item = &'a Oid>) -> Option<Oid> {
        let git = self.git(&["merge-base", "--octopus"]).args(commits.into_iter().map(Oid::as_str));
        Oid::parse_lines(&git.output().ok()?).ok()?.pop()
    }

    /// The commits in `base` that are parents of those that `head` adds to it.
    fn boundary(&self, head: &Oid, base: &Oid) -> Result<Vec<Oid>> {
        let listing =
            self.git(&["rev-list", "--boundary", &format!("{base}..{head}"), "--"]).output()?;
        let marked = fields(&listing, b'\n').filter(|line| line.starts_with(b"-"));
        marked.map(|line| line.slice(1..).try_into()).collect()
    }

    /// Where history may end. A branch that merged its base left it more than once, and only history to
    /// the first of those forks keeps `git log base..` right.
    fn floor(&self, head: &Oid, merge_bases: &BTreeSet<Oid>) -> Result<Vec<Oid>> {
        let mut forks = BTreeSet::new();
        for base in merge_bases.iter().filter(|&base| base != head) {
            forks.extend(self.boundary(head, base)?);
        }
        Ok(match forks.len() {
            0 => vec![head.clone()],
            1 => forks.into_iter().collect(),
            _ => match self.merge_base(&forks) {
                Some(first) => self.boundary(head, &first)?,
                None => forks.into_iter().collect(),
            },
        })
    }

    /// Those of `commits` that the caller's repository can reach.
    fn list(&self, commits: &Commits) -> Result<HashSet<Oid>> {
        if commits.tips.is_empty() {
            return Ok(HashSet::new());
        }
        let mut file = NamedTempFile::new()?;
        let git = self.cut_at(&commits.shallow, &mut file)?;
        let git = git.args(["rev-list", "--ignore-missing", "--missing=allow-any", "--stdin"]);
        let listing = git.feed(Oid::lines("", &commits.tips))?.output()?;
        Ok(Oid::parse_lines(&listing)?.into_iter().collect())
    }

    fn pack(
        &self,
        commits: &Commits,
        wanted: &HashSet<Oid>,
        tags: &[&Oid],
        had: &Commits,
        scratch: &mut NamedTempFile,
    ) -> Result<Option<Running>> {
        let held = self.list(had)?;
        let lacking: Vec<_> = wanted.difference(&held).chain(tags.iter().copied()).collect();
        if lacking.is_empty() {
            return Ok(None);
        }
        // Git takes a commit that it must leave out to stand for all its ancestors, which the box may
        // lack. With history cut at the box's ends too, that holds, and each lacking commit is named.
        let git = self.cut_at(commits.shallow.iter().chain(&had.shallow), scratch)?;
        let tips = had.tips.iter().filter(|tip| held.contains(tip));
        let input = Oid::lines("", lacking) + &Oid::lines("^", tips);
        // Deltas against what the box holds are worth a search. Others are reused or done without.
        let deltas: &[&str] =
            if held.is_empty() { &["--window=0"] } else { &["--thin", "--shallow"] };
        let git = git.args(["pack-objects", "--revs", "--stdout", "-q", "--delta-base-offset"]);
        git.args(["--compression=1", "--missing=allow-promisor"]).args(deltas).feed(input).map(Some)
    }
}
