//! A server of files and of npm packages in the scope `@shop`, which both the host and containers reach.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};

use axum::extract::{Request, State};
use axum::http::StatusCode;
use base64::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha512};

use crate::support::{World, lab};

pub struct Registry {
    pub url: String,
    network: String,
    state: Arc<Mutex<Served>>,
    _runtime: tokio::runtime::Runtime,
}

#[derive(Default)]
struct Served {
    /// By the end of the path that asks for them.
    files: BTreeMap<String, Vec<u8>>,
    token: Option<String>,
    downloads: Vec<String>,
}

impl Registry {
    /// Listens on the gateway of a Docker network of its own.
    pub fn start() -> Self {
        let network = format!("registry-{:x}", fastrand::u64(..));
        lab::docker(&["network", "create", &network]);
        let gateway = lab::docker(&[
            "network",
            "inspect",
            "-f",
            "{{(index .IPAM.Config 0).Gateway}}",
            &network,
        ]);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let listener =
            runtime.block_on(tokio::net::TcpListener::bind((gateway.trim(), 0))).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::default();
        let app = axum::Router::new().fallback(answer).with_state(Arc::clone(&state));
        runtime.spawn(axum::serve(listener, app).into_future());
        Self { url, network, state, _runtime: runtime }
    }

    pub fn npmrc(&self) -> String {
        format!("@shop:registry={}/\n", self.url)
    }

    /// Answers every request whose path ends in `ending`.
    pub fn serve(&self, ending: &str, bytes: impl Into<Vec<u8>>) {
        self.state.lock().unwrap().files.insert(ending.into(), bytes.into());
    }

    pub fn require(&self, token: &str) {
        self.state.lock().unwrap().token = Some(format!("Bearer {token}"));
    }

    /// Publishes `@shop/NAME@1.0.0`, whose `index.js` exports its name. `more` adds to its manifest.
    pub fn publish(&self, world: &World, name: &str, more: Value) {
        let mut manifest = json!({"name": format!("@shop/{name}"), "version": "1.0.0"});
        manifest.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let files = [
            ("package/package.json", &*manifest.to_string()),
            ("package/index.js", &format!("module.exports = '{name}'\n")),
        ];
        let tarball = archive(world, "tar.gz", &files);
        manifest["dist"] = json!({
            "tarball": format!("{}/@shop/{name}/-/{name}-1.0.0.tgz", self.url),
            "integrity": format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(&tarball))),
        });
        let long_ago = "2020-01-01T00:00:00.000Z";
        let listing = json!({
            "name": manifest["name"],
            "dist-tags": {"latest": "1.0.0"},
            "time": {"modified": long_ago, "1.0.0": long_ago},
            "versions": {"1.0.0": manifest},
        });
        self.serve(&format!("/@shop/{name}"), listing.to_string());
        self.serve(&format!("/{name}-1.0.0.tgz"), tarball);
    }

    /// The names of the archives that were downloaded since the last call, sorted.
    pub fn downloads(&self) -> Vec<String> {
        let mut downloads = std::mem::take(&mut self.state.lock().unwrap().downloads);
        downloads.sort();
        downloads
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        lab::docker(&["network", "rm", &self.network]);
    }
}

async fn answer(
    State(served): State<Arc<Mutex<Served>>>,
    request: Request,
) -> Result<Vec<u8>, StatusCode> {
    let mut served = served.lock().unwrap();
    let sent = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    if served.token.is_some() && served.token.as_deref() != sent {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let path = request.uri().path().replace("%2f", "/").replace("%2F", "/");
    let found = served.files.iter().find(|(ending, _)| path.ends_with(*ending));
    let bytes = found.ok_or(StatusCode::NOT_FOUND)?.1.clone();
    if path.ends_with("gz") || path.ends_with(".zip") {
        served.downloads.extend(path.rsplit('/').next().map(str::to_owned));
    }
    Ok(bytes)
}

/// Executable files in any format that `git archive` writes.
pub fn archive(world: &World, format: &str, files: &[(&str, &str)]) -> Vec<u8> {
    let repo = world.empty_repo(&format!("archive-{:x}", fastrand::u64(..)));
    for (path, text) in files {
        repo.write(path, text);
    }
    repo.git(&["add", "--chmod=+x", "."]);
    let tree = repo.git(&["write-tree"]);
    repo.git(&["archive", "--format", format, "--output", "archive", tree.trim()]);
    fs::read(repo.path("archive")).unwrap()
}
