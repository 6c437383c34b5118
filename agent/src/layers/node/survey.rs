//! Collects the files that a frozen install reads.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use testbed_protocol::limits::LOCKFILE_BYTES;
use testbed_snapshot::Mode;

use super::lockfile::Locked;
use super::manifest::{self, Manifest, texts, unreadable, without_bom};
use super::{Manager, PNPM_LOCK, PNPM_WORKSPACE, lifecycle};
use crate::layers::inputs::{Inputs, Reader, glob_set, join};

const NPMRC: &str = ".npmrc";
const BINDING: &str = "binding.gyp";
/// Beside a package's manifest, an install may read these.
const SETTINGS: [&str; 5] =
    [NPMRC, ".pnpmfile.cjs", ".pnpmfile.mjs", "package.yaml", "package.json5"];

pub struct Survey<'a, 'tree> {
    pub reader: &'a mut Reader<'tree>,
    pub inputs: &'a mut Inputs,
    pub manager: Manager,
    pub locked: Locked,
}

impl Survey<'_, '_> {
    /// Adds a file, or what a link there leads to, and returns its bytes.
    pub fn add_file(&mut self, path: &Path) -> Result<Option<Vec<u8>>> {
        let bytes = self.reader.read(path)?;
        match (self.reader.get(path), &bytes) {
            (Some(link), Some(bytes)) if link.mode == Mode::Symlink => {
                self.inputs.stand_in(path.to_owned(), bytes.clone())
            }
            (Some(file), Some(_)) => self.inputs.copy(vec![file]),
            _ => {}
        }
        Ok(bytes)
    }

    pub fn add_lockfile(&mut self, path: &Path) -> Result<()> {
        let Some(bytes) = self.add_file(path)? else {
            return Ok(());
        };
        let (folder, bytes) = (path.parent().unwrap_or(path), without_bom(&bytes));
        Ok(match self.manager {
            Manager::Pnpm => {
                (self.locked.add_pnpm(folder, bytes)).map_err(|error| unreadable(path, error))
            }
            Manager::Npm => (self.locked.add_npm(bytes)).map_err(|error| unreadable(path, error)),
        }?)
    }

    /// Adds the project's packages and settings, and the files that the settings name.
    pub fn add_members(&mut self, root: &Manifest) -> Result<Vec<Manifest>> {
        let workspace = self.workspace_settings()?;
        let npmrc = self.add_file(NPMRC.as_ref())?.unwrap_or_default();
        let npmrc = String::from_utf8_lossy(without_bom(&npmrc));
        let npmrc = |key: &str| {
            let mut settings = npmrc.lines().rev().filter_map(|line| line.split_once('='));
            let (_, value) = settings.find(|(name, _)| name.trim() == key)?;
            Some(value.trim().trim_matches(['"', '\'']))
        };
        let named = ["patchedDependencies", "pnpmfile", "onlyBuiltDependenciesFile", "cafile"];
        let named = named.iter().flat_map(|key| {
            (texts(&workspace[key]).chain(texts(&root.json["pnpm"][key]))).chain(npmrc(key))
        });
        for path in named.filter_map(|path| join(&root.folder, path)) {
            self.add_file(&path)?;
        }

        let workspaces = &root.json["workspaces"];
        let patterns = match self.manager {
            Manager::Pnpm => &workspace["packages"],
            Manager::Npm => workspaces.get("packages").unwrap_or(workspaces),
        };
        // The patterns find a package that the lockfile lacks, which the install must then notice.
        let mut folders = self.matching_packages(patterns)?;
        folders.extend(self.locked.members.iter().chain([&root.folder]).cloned());
        let own_lockfiles = workspace["sharedWorkspaceLockfile"] == false
            || npmrc("shared-workspace-lockfile") == Some("false");
        let mut members = Vec::new();
        for folder in folders {
            for name in SETTINGS {
                self.add_file(&folder.join(name))?;
            }
            if own_lockfiles {
                self.add_lockfile(&folder.join(PNPM_LOCK))?;
            }
            members.extend(self.add_manifest(&folder)?);
        }
        Ok(members)
    }

    fn workspace_settings(&mut self) -> Result<Value> {
        let path = Path::new(PNPM_WORKSPACE);
        let Some(bytes) = self.add_file(path)? else {
            return Ok(Value::Null);
        };
        Ok(serde_yaml_ng::from_slice(without_bom(&bytes))
            .map_err(|error| unreadable(path, error))?)
    }

    fn matching_packages(&mut self, patterns: &Value) -> Result<BTreeSet<PathBuf>> {
        let manifests = |excluded: bool| {
            let patterns = texts(patterns).filter(|pattern| pattern.starts_with('!') == excluded);
            let folders =
                patterns.filter_map(|pattern| join(Path::new(""), pattern.trim_start_matches('!')));
            let globs: Vec<_> =
                folders.map(|folder| folder.join(manifest::FILE).display().to_string()).collect();
            glob_set(&globs)
                .map_err(|error| unreadable(Path::new("the list of workspace packages"), error))
        };
        let (included, excluded) = (manifests(false)?, manifests(true)?);
        if included.is_empty() {
            return Ok(BTreeSet::new());
        }
        let files = self.reader.named(&[&[manifest::FILE, BINDING][..], &SETTINGS].concat());
        let paths = files.into_iter().map(|entry| entry.path.as_path());
        let paths = paths.filter(|path| included.is_match(path) && !excluded.is_match(path));
        let paths = paths.filter(|path| path.iter().all(|name| name != "node_modules"));
        Ok(paths.filter_map(Path::parent).map(Path::to_owned).collect())
    }

    fn add_manifest(&mut self, folder: &Path) -> Result<Option<Manifest>> {
        let manifest = Manifest::read(self.reader, folder)?;
        if let Some(manifest) = &manifest {
            (self.inputs).stand_in(folder.join(manifest::FILE), manifest.scriptless.clone());
        }
        Ok(manifest)
    }

    /// Adds the source that ends up in `node_modules`.
    pub fn add_local_dependencies(&mut self, with_scripts: bool) -> Result<()> {
        for path in &self.locked.copied {
            match with_scripts {
                true => self.inputs.copy(self.reader.at(path)),
                false => self.inputs.copy_beside(self.reader.at(path)),
            }
        }
        // Its install script generates a client from the project's schema.
        if self.locked.versions("@prisma/client").next().is_some() {
            self.inputs.copy(self.reader.select(&["**/*.prisma"])?);
        }
        Ok(())
    }

    pub fn scripts(&mut self, members: &[Manifest]) -> Vec<lifecycle::Script> {
        let mut scripts = Vec::new();
        for member in lifecycle::in_order(members) {
            // Set-up sees all of a package that it copies, and has run its scripts.
            if !self.locked.copied.iter().any(|copied| member.folder.starts_with(copied)) {
                let has_binding = self.reader.get(&member.folder.join(BINDING)).is_some();
                scripts.extend(lifecycle::of(member, self.manager, has_binding));
            }
        }
        // The root's `preinstall` comes before all that an install does.
        scripts.sort_by_key(|script| {
            !(script.folder.as_os_str().is_empty()
                && script.event.to_lowercase().ends_with("preinstall"))
        });
        scripts
    }

    /// Adds what it takes to link a package's programs into `.bin`: of each, only the line that names
    /// its interpreter. Returns the programs that a job must make executable.
    pub fn add_linked(&mut self, scripts: &[lifecycle::Script]) -> Result<Vec<PathBuf>> {
        let mut unmarked = Vec::new();
        for folder in std::mem::take(&mut self.locked.linked) {
            let Some(manifest) = self.add_manifest(&folder)? else {
                continue;
            };
            let mut bins: Vec<PathBuf> = manifest.bins().collect();
            if let Some(all) = manifest.text("/directories/bin").and_then(|all| join(&folder, all))
            {
                bins.extend(
                    self.reader.at(&all).iter().map(|entry| entry.path.as_path().to_owned()),
                );
            }
            for bin in bins {
                let entry = self.reader.get(&bin);
                let first_line = match entry {
                    // Too large to be a script.
                    Some(entry) if entry.size > LOCKFILE_BYTES => Some(Vec::new()),
                    Some(_) => self.reader.read(&bin)?,
                    // A fresh install would link what the package's own script builds.
                    None => {
                        let is_built = scripts.iter().any(|script| script.folder == folder);
                        let has_room =
                            bin.ancestors().all(|above| self.reader.get(above).is_none());
                        (is_built && has_room && self.reader.at(&bin).is_empty())
                            .then(|| b"#!/usr/bin/env node".into())
                    }
                };
                let Some(first_line) = first_line.as_deref().map(interpreter_line) else {
                    continue;
                };
                let mode = entry.map(|entry| entry.mode);
                self.inputs.stand_in(bin.clone(), first_line);
                // npm's `.bin` holds links. pnpm's holds scripts that start the interpreter.
                if self.manager == Manager::Npm && mode != Some(Mode::Executable) {
                    unmarked.push(bin);
                }
            }
        }
        Ok(unmarked)
    }
}

/// With a plain line end, since an install rewrites any other.
fn interpreter_line(program: &[u8]) -> Vec<u8> {
    let line = program.split(|byte| b"\r\n".contains(byte)).next();
    [line.filter(|line| line.starts_with(b"#!")).unwrap_or_default(), b"\n"].concat()
}
