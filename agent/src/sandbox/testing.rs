//! Real sandboxes for the agent's unit tests.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::{Value, json};
use testbed_protocol::SandboxId;
use tokio::net::UnixListener;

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

/// Sandboxes under `dir` whose Docker is `answer`, which is given each request as `METHOD /path?query`.
pub async fn with_fake_docker(
    dir: &Path,
    answer: impl Fn(&str) -> (u16, Value) + Clone + Send + Sync + 'static,
) -> Sandboxes {
    let engine = axum::Router::new().fallback(async move |method: http::Method, uri: http::Uri| {
        let url = reqwest::Url::parse(&format!("http://docker{}", uri.path_and_query().unwrap()))
            .unwrap();
        let query: Vec<_> =
            url.query_pairs().map(|(key, value)| format!("{key}={value}")).collect();
        let path = url.path().trim_start_matches("/v1.41");
        let (status, body) = match path.ends_with("/version") {
            true => (200, json!({ "ApiVersion": "1.41" })),
            false => answer(format!("{method} {path}?{}", query.join("&")).trim_end_matches('?')),
        };
        (http::StatusCode::from_u16(status).unwrap(), axum::Json(body))
    });
    let socket = dir.join("docker.sock");
    tokio::spawn(axum::serve(UnixListener::bind(&socket).unwrap(), engine).into_future());
    let docker_host = Some(format!("unix://{}", socket.display()));
    Sandboxes::open(Settings { docker_host, ..settings(dir) }).await.unwrap()
}

/// As [`sandboxes`], on a machine that allows neither mounts nor namespaces.
pub fn without_rights(dir: &Path) -> Sandboxes {
    let settings = settings(dir);
    for folder in [&settings.dir, &settings.host_path] {
        std::fs::create_dir_all(folder).unwrap();
    }
    Sandboxes::with(settings, super::Abilities { mount: false, namespaces: false })
}
