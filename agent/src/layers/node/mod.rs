//! A pnpm or npm project: what its install must see, and what is left for each job to run.
//!
//! Set-up gets all that a frozen install reads and no more, so an edit to source keeps the layer, and
//! any edit that would change `node_modules` makes a new one.

mod install;
mod lifecycle;
mod lockfile;
mod manifest;
pub mod pins;
mod survey;

use std::path::{Path, PathBuf};

use anyhow::Result;
use testbed_protocol::Setup;

use self::lockfile::Locked;
use self::manifest::Manifest;
use self::survey::Survey;
use super::inputs::{Inputs, Reader};

const PNPM_LOCK: &str = "pnpm-lock.yaml";
const PNPM_WORKSPACE: &str = "pnpm-workspace.yaml";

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
    pub fn detect(reader: &mut Reader, inputs: &mut Inputs, setup: &Setup) -> Result<Option<Self>> {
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

        let mut survey = Survey { reader, inputs, manager, locked: Locked::default() };
        survey.add_lockfile(Path::new(lockfile))?;
        let members = survey.add_members(&manifest)?;
        survey.add_local_dependencies(setup.lifecycle_scripts)?;
        let scripts = survey.scripts(&members);
        let bins = survey.add_linked(&scripts)?;
        // On the host, a version manager's shims read them.
        for (file, _) in pins::FILES {
            survey.add_file(file.as_ref())?;
        }
        let playwright = survey.locked.versions("playwright-core").filter(|it| pins::is_exact(it));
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
