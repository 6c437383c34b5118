//! A pnpm or npm project: what its install must see, and what is left for each job to run.
//!
//! Set-up gets all that a frozen install reads and no more, so an edit to source keeps the layer, and
//! any edit that would change `node_modules` makes a new one.

mod install;
mod lifecycle;
mod lockfile;
mod manifest;
mod pins;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use testbed_snapshot::Mode;

use self::lockfile::Locked;
use self::manifest::{Manifest, texts, unreadable, without_bom};
use super::inputs::{Inputs, Reader, glob_set, join};

const PNPM_LOCK: &str = "pnpm-lock.yaml";
const PNPM_WORKSPACE: &str = "pnpm-workspace.yaml";
const NPMRC: &str = ".npmrc";
/// Beside a package's manifest, an install may read these.
const SETTINGS: [&str; 5] = [
    NPMRC,
    ".pnpmfile.cjs",
    ".pnpmfile.mjs",
    "package.yaml",
    "package.json5",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    Pnpm,
    Npm,
}

impl Manager {
    pub fn program(self) -> &'static str {
        match self {
            Self::Pnpm => "pnpm",
            Self::Npm => "npm",
        }
    }
}

#[derive(Debug)]
pub struct NodeProject {
    manager: Manager,
    lockfile: &'static str,
    /// The manager's exact version, if the project pins one.
    version: Option<String>,
    node: Option<pins::NodePin>,
    /// The locked versions of Playwright.
    playwright: Vec<String>,
    scripts: Vec<lifecycle::Script>,
    /// The project's programs that an install would make executable.
    bins: Vec<PathBuf>,
}

impl NodeProject {
    /// Looks for a lockfile in the tree's root, and adds what its install reads to `inputs`.
    pub fn detect(reader: &mut Reader, inputs: &mut Inputs) -> Result<Option<Self>> {
        let root = Path::new("");
        let lockfiles = [
            (Manager::Pnpm, PNPM_LOCK),
            (Manager::Npm, "npm-shrinkwrap.json"),
            (Manager::Npm, "package-lock.json"),
        ];
        let mut found = lockfiles.to_vec();
        found.retain(|(_, lockfile)| reader.get(lockfile.as_ref()).is_some());
        if found.is_empty() {
            return Ok(None);
        }
        let manifest = match Manifest::read(reader, root)? {
            Some(manifest) => manifest,
            None if reader.get(PNPM_WORKSPACE.as_ref()).is_some() => Manifest::parse(root, b"{}")?,
            None => return Ok(None),
        };
        let pin = pins::package_manager(&manifest);
        // A project that has moved to another package manager may have left a lockfile behind.
        found.retain(|(manager, _)| pin.is_none_or(|(name, _)| name == manager.program()));
        let Some(&(manager, lockfile)) = found.first() else {
            return Ok(None);
        };

        let mut survey = Survey {
            reader,
            inputs,
            manager,
            locked: Locked::default(),
        };
        survey.add_lockfile(Path::new(lockfile))?;
        let members = survey.add_members(&manifest)?;
        survey.add_local_dependencies()?;
        let scripts = survey.scripts(&members);
        let bins = survey.add_linked(&scripts)?;
        // On the host, a version manager's shims read them.
        for (file, _) in pins::FILES {
            survey.add_file(file.as_ref())?;
        }
        let playwright = survey
            .locked
            .versions("playwright-core")
            .filter(|it| pins::is_exact(it));
        Ok(Some(Self {
            manager,
            lockfile,
            version: pin.and_then(|(_, version)| version).map(str::to_owned),
            playwright: playwright.map(str::to_owned).collect(),
            node: pins::node(reader, &manifest)?,
            scripts,
            bins,
        }))
    }
}

struct Survey<'a, 'tree> {
    reader: &'a mut Reader<'tree>,
    inputs: &'a mut Inputs,
    manager: Manager,
    locked: Locked,
}

impl Survey<'_, '_> {
    /// Adds a file, or what a link there leads to, and returns its bytes.
    fn add_file(&mut self, path: &Path) -> Result<Option<Vec<u8>>> {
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

    fn add_lockfile(&mut self, path: &Path) -> Result<()> {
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
    fn add_members(&mut self, root: &Manifest) -> Result<Vec<Manifest>> {
        let workspace = self.workspace_settings()?;
        let npmrc = self.add_file(NPMRC.as_ref())?.unwrap_or_default();
        let npmrc = String::from_utf8_lossy(without_bom(&npmrc));
        let npmrc = |key: &str| {
            let mut settings = npmrc.lines().rev().filter_map(|line| line.split_once('='));
            let (_, value) = settings.find(|(name, _)| name.trim() == key)?;
            Some(value.trim().trim_matches(['"', '\'']))
        };
        let named = [
            "patchedDependencies",
            "pnpmfile",
            "onlyBuiltDependenciesFile",
            "cafile",
        ];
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
            let globs: Vec<_> = folders
                .map(|folder| folder.join(manifest::FILE).display().to_string())
                .collect();
            glob_set(&globs)
                .map_err(|error| unreadable(Path::new("the list of workspace packages"), error))
        };
        let (included, excluded) = (manifests(false)?, manifests(true)?);
        if included.is_empty() {
            return Ok(BTreeSet::new());
        }
        let paths = self
            .reader
            .named(manifest::FILE)
            .into_iter()
            .map(|entry| entry.path.as_path());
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
    fn add_local_dependencies(&mut self) -> Result<()> {
        for path in &self.locked.copied {
            self.inputs.copy(self.reader.at(path));
        }
        // Its install script generates a client from the project's schema.
        if self.locked.versions("@prisma/client").next().is_some() {
            self.inputs.copy(self.reader.select(&["**/*.prisma"])?);
        }
        Ok(())
    }

    fn scripts(&mut self, members: &[Manifest]) -> Vec<lifecycle::Script> {
        let mut scripts = Vec::new();
        for member in lifecycle::in_order(members) {
            // Set-up sees all of a package that it copies, and has run its scripts.
            if !self
                .locked
                .copied
                .iter()
                .any(|copied| member.folder.starts_with(copied))
            {
                let has_binding = self
                    .reader
                    .get(&member.folder.join("binding.gyp"))
                    .is_some();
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
    fn add_linked(&mut self, scripts: &[lifecycle::Script]) -> Result<Vec<PathBuf>> {
        let mut unmarked = Vec::new();
        for folder in std::mem::take(&mut self.locked.linked) {
            let Some(manifest) = self.add_manifest(&folder)? else {
                continue;
            };
            let mut bins: Vec<PathBuf> = manifest.bins().collect();
            if let Some(all) = manifest
                .text("/directories/bin")
                .and_then(|all| join(&folder, all))
            {
                bins.extend(
                    self.reader
                        .at(&all)
                        .iter()
                        .map(|entry| entry.path.as_path().to_owned()),
                );
            }
            for bin in bins {
                let first_line = match self.reader.read(&bin)? {
                    Some(bytes) => interpreter_line(&bytes),
                    // A fresh install would link what the package's own script builds.
                    None if scripts.iter().any(|script| script.folder == folder) => {
                        interpreter_line(b"#!/usr/bin/env node")
                    }
                    None => continue,
                };
                let mode = self.reader.get(&bin).map(|entry| entry.mode);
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
    [
        line.filter(|line| line.starts_with(b"#!"))
            .unwrap_or_default(),
        b"\n",
    ]
    .concat()
}
