//! `--docker`: a socket that speaks Docker's API, and shows a job only what it made itself.
//!
//! The real socket is root on the box. So nothing that a job sends is passed on: each request is
//! parsed, checked against lists of what is allowed, and written anew. All state is in Docker's
//! labels and names, so a restarted agent carries on where the last one stopped.

mod answer;
mod engine;
mod fields;
mod objects;
mod policy;
mod refusal;
mod route;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::UnixListener;
use tokio::sync::Semaphore;

use super::gate::Gate;
use super::site::Site;
use crate::sandbox::{Pulled, Sandboxes};
use engine::Engine;
use policy::Policy;

pub const SOCKET: &str = "docker.sock";
/// More than these wait their turn, so that a job cannot use up the agent's files.
const CONNECTIONS: usize = 128;

struct Proxy {
    engine: Engine,
    gate: Gate,
    policy: Policy,
    pulled: Pulled,
}

/// Serves [`SOCKET`] in `folder` until the gate closes. Returns where ports are published.
pub async fn serve(
    sandboxes: &Sandboxes,
    site: Site,
    gate: &Gate,
    folder: &Path,
) -> Result<Ipv4Addr> {
    let engine = Engine::at(&sandboxes.docker_socket()?)?;
    let network = sandboxes
        .docker()
        .await?
        .inspect_network(&site.network, None)
        .await
        .context("cannot inspect the job's network")?;
    let subnets = network.ipam.and_then(|ipam| ipam.config).unwrap_or_default();
    let gateway = subnets.into_iter().find_map(|subnet| subnet.gateway?.parse().ok());
    let gateway = gateway.context("the job's network has no gateway")?;

    let listener =
        listen(folder, sandboxes.owner()).context("cannot make the job's Docker socket")?;
    let (policy, pulled) = (Policy::new(site, gateway), sandboxes.pulled().clone());
    gate.spawn(accept(listener, Arc::new(Proxy { engine, gate: gate.clone(), policy, pulled })));
    Ok(gateway)
}

fn listen(folder: &Path, owner: Option<(u32, u32)>) -> std::io::Result<UnixListener> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    // A socket's path holds 107 bytes, which the folder's own may pass.
    let folder = File::open(folder)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd());
    fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    let (user, group) = owner.unzip();
    std::os::unix::fs::chown(&path, user, group)?;
    Ok(listener)
}

async fn accept(listener: UnixListener, proxy: Arc<Proxy>) {
    let seats = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (answerer, seat) = (proxy.clone(), Arc::new(seat));
        let service = service_fn(move |request| {
            answerer.clone().answer(request, seat.clone()).map(Ok::<_, Infallible>)
        });
        let connection = http1::Builder::new()
            .title_case_headers(true)
            .serve_connection(TokioIo::new(stream), service);
        proxy.gate.spawn(connection.with_upgrades().map(drop));
    }
}
