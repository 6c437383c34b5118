//! The stack, as far as it can be shown without AWS: the template on paper, and the built functions
//! against emulators.

mod cloud;
mod deploy;
mod edge;
mod fallback;
mod fleet;
mod github;
mod iam;
mod images;
mod lambda;
mod runner;
mod stack;
mod template;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Runs the tests' servers. The tests themselves block.
static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// Serves `router` on a free loopback port, and returns its `host:port`.
fn serve(router: axum::Router) -> String {
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    RUNTIME.spawn(axum::serve(listener, router).into_future());
    address
}

/// A file of this project.
fn source(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(relative)
}

fn read_source(relative: &str) -> String {
    std::fs::read_to_string(source(relative)).unwrap()
}

/// A program as `cargo lambda build --release` made it.
fn built(name: &str) -> PathBuf {
    Path::new(&crate::support::lab::var("TESTBED_LAMBDAS")).join(name).join("bootstrap")
}
