//! The turbo cache: the one folder that a project's jobs share and may write.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use walkdir::WalkDir;

use super::Request;
use super::node::pins;
use super::recipe::name_for;
use crate::sandbox::{give, remove_tree};

const MOUNT: &str = "turbo";

pub struct TurboCache {
    pub folder: PathBuf,
    pub owner: Option<(u32, u32)>,
}

impl TurboCache {
    /// Shows the project's cache in the job's sandbox, and says where.
    pub fn attach(&self, request: &Request) -> Result<PathBuf> {
        let Request { project, tree, sandbox, .. } = request;
        // turbo's own hashes know nothing of the image or of Node's pin.
        let pins = pins::FILES.map(|(file, _)| tree.get(file).map(|entry| entry.hash));
        let scope = serde_json::json!([project, sandbox.image_digest(), pins]);
        let cache = self.folder.join(name_for(&scope));
        fs::create_dir_all(&cache)?;
        give(&cache, self.owner)?;
        sandbox.bind(MOUNT, &cache)?;
        Ok(sandbox.inside(MOUNT))
    }

    /// Every entry of every project, with its last use. None is ever pinned: to turbo, an entry
    /// that vanishes is a miss.
    pub fn entries(&self) -> impl Iterator<Item = (PathBuf, SystemTime)> {
        // Jobs remove entries meanwhile, and may take away the right to list them.
        let entries = WalkDir::new(&self.folder).min_depth(2).max_depth(2).into_iter().flatten();
        entries.filter_map(|entry| {
            let status = entry.metadata().ok()?;
            Some((entry.into_path(), status.modified().ok()?.max(status.accessed().ok()?)))
        })
    }

    pub fn evict(&self, entry: &Path) -> Result<bool> {
        if entry.parent().and_then(Path::parent) != Some(&self.folder) {
            return Ok(false);
        }
        // Nearly all are files, and there are thousands.
        if fs::remove_file(entry).is_err() {
            tokio::runtime::Handle::current().block_on(remove_tree(entry))?;
        }
        Ok(true)
    }
}
