//! Real sandboxes for the agent's unit tests.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use testbed_protocol::SandboxId;

use super::{Sandboxes, Settings};

/// The test harness owns `main`, so the test binary turns into a helper before that.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = become_helper;

extern "C" fn become_helper() {
    // SAFETY: installs no handler. Rust's runtime does the same before `main`.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    if let Some(code) = super::helper_main() {
        std::process::exit((code != ExitCode::SUCCESS).into());
    }
}

pub fn settings(dir: &Path) -> Settings {
    Settings {
        dir: dir.join("jobs"),
        box_id: format!("test-{}", SandboxId::random()).parse().unwrap(),
        host_path: dir.join("job"),
        docker_host: std::env::var("TESTBED_LAB").and(std::env::var("DOCKER_HOST")).ok(),
        blocked: Vec::new(),
        grace: Duration::from_secs(60),
    }
}

/// Sandboxes under `dir`. A test must destroy those that it creates.
pub async fn sandboxes(dir: &Path) -> Sandboxes {
    Sandboxes::open(settings(dir)).await.unwrap()
}

/// As [`sandboxes`], on a machine that allows neither mounts nor namespaces.
pub fn without_rights(dir: &Path) -> Sandboxes {
    let settings = settings(dir);
    for folder in [&settings.dir, &settings.host_path] {
        std::fs::create_dir_all(folder).unwrap();
    }
    Sandboxes::with(settings, super::Abilities { mount: false, namespaces: false })
}
