//! What the agent may do on this machine, found by trying.

use std::fs;

use anyhow::Result;

use super::{Settings, mounts, process};

#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub mount: bool,
    pub namespaces: bool,
}

impl Abilities {
    pub async fn probe(settings: &Settings) -> Result<Self> {
        let scratch = settings.dir.join(".probe");
        // It stays, so that an agent can start on a full disk and clean up.
        fs::create_dir_all(&scratch)?;
        let mount = mounts::probe(&scratch).await;
        let mut helper = process::helper(process::PROBE);
        helper.arg(&settings.host_path).current_dir(&scratch);
        let namespaces = process::run(&mut helper.into()).await;
        tracing::info!(?mount, ?namespaces, "probed what sandboxes may use");
        Ok(Self { mount: mount.is_ok(), namespaces: namespaces.is_ok() })
    }
}
