//! `--postgres`: the job's own server, with its data in memory, ready before the command starts.

use anyhow::{Context, Result, anyhow};
use bollard::Docker;
use bollard::exec::{CreateExecOptions, StartExecResults};
use bollard::models::{ContainerCreateBody, HostConfig, HostConfigLogConfig};
use bollard::query_parameters::{CreateContainerOptions, LogsOptions, RemoveContainerOptions};
use futures::StreamExt;
use testbed_protocol::{Problem, SandboxId, limits};

use super::gate::Gate;
use super::site::Site;
use crate::sandbox::{BOX_LABEL, Sandboxes, change};

/// The user, the password and the database. Only the job can reach the server.
const POSTGRES: &str = "postgres";
const PORT: &str = "5432";

const DATA: &str = "/var/lib/postgresql/data";
/// Over TCP, because the image first runs a server that answers on its Unix socket and stops again.
const UNTIL_READY: &str =
    "until pg_isready -q -h 127.0.0.1 -U postgres; do [ $? -lt 3 ] || exit 1; sleep 0.05; done";

pub(super) async fn start(
    sandboxes: &Sandboxes,
    image: &str,
    site: Site,
    gate: &Gate,
) -> Result<Vec<(&'static str, String)>> {
    let host = format!("testbed-{}-postgres", site.id);
    run(sandboxes, image, &host, site, gate).await?;
    Ok(vec![
        (
            "DATABASE_URL",
            format!("postgres://{POSTGRES}:{POSTGRES}@{host}:{PORT}/{POSTGRES}?sslmode=disable"),
        ),
        ("PGPORT", PORT.into()),
        ("PGUSER", POSTGRES.into()),
        ("PGPASSWORD", POSTGRES.into()),
        ("PGDATABASE", POSTGRES.into()),
        ("ENCORE_SQLDB_HOST", format!("{host}:{PORT}")),
        ("ENCORE_SQLDB_USER", POSTGRES.into()),
        ("ENCORE_SQLDB_PASSWORD", POSTGRES.into()),
        ("ENCORE_SQLDB_DATABASE", POSTGRES.into()),
        ("PGHOST", host),
    ])
}

/// Starts a server as a job would, and removes it. `prober` keeps those who share an engine apart.
pub async fn probe(sandboxes: &Sandboxes, image: &str, prober: &str) -> Result<()> {
    let (docker, name) = (sandboxes.docker().await?, format!("testbed-probe-{prober}"));
    let site = Site {
        id: SandboxId::random(),
        network: "none".into(),
        labels: [(BOX_LABEL.into(), prober.into())].into(),
        cgroup_parent: None,
        memory: limits::GIB,
    };
    let remove = || {
        docker.remove_container(
            &name,
            Some(RemoveContainerOptions { force: true, v: true, link: false }),
        )
    };
    // An agent that died in mid-probe left one.
    remove().await.ok();
    let ran = run(sandboxes, image, &name, site, &Gate::default()).await;
    let removed = remove().await;
    ran.and(removed.context("cannot remove the probe's Postgres"))
}

async fn run(
    sandboxes: &Sandboxes,
    image: &str,
    name: &str,
    site: Site,
    gate: &Gate,
) -> Result<()> {
    let docker = sandboxes.docker().await?;
    let body = describe(sandboxes.image_digest(image).await?, site);
    let creation = {
        let (docker, name) = (docker.clone(), name.to_owned());
        async move {
            let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
            change("create postgres", docker.create_container(Some(options), body)).await?;
            change("start postgres", docker.start_container(&name, None)).await
        }
    };
    gate.pass(creation).await?.context("cannot start Postgres")?;

    let failure =
        match tokio::time::timeout(limits::POSTGRES_TIMEOUT, is_ready(&docker, name)).await {
            Ok(Ok(true)) => return Ok(()),
            Ok(_) => "stopped while it started".into(),
            Err(_) => {
                format!("was not ready in {}", humantime::format_duration(limits::POSTGRES_TIMEOUT))
            }
        };
    Err(anyhow!(Problem::new(
        format!("Postgres {failure}; its last words: {:?}", last_words(&docker, name).await.trim()),
        format!(
            "check that {image} works like the official image, or start your own through --docker"
        ),
    )))
}

fn describe(image: String, site: Site) -> ContainerCreateBody {
    let memory = Some(site.memory as i64);
    let host_config = HostConfig {
        network_mode: Some(site.network),
        tmpfs: Some([(DATA.into(), format!("size={}", site.memory))].into()),
        cgroup_parent: site.cgroup_parent,
        memory,
        memory_swap: memory,
        shm_size: memory,
        security_opt: Some(vec!["no-new-privileges".into()]),
        log_config: Some(HostConfigLogConfig {
            typ: Some("json-file".into()),
            config: Some([("max-size".into(), "1m".into())].into()),
        }),
        ..Default::default()
    };
    let settings = [
        "fsync=off",
        "synchronous_commit=off",
        "full_page_writes=off",
        "max_wal_size=256MB",
        "max_connections=300",
        // Errors quote statements, which may hold the job's secrets, and Docker keeps the log on disk.
        "log_min_messages=panic",
    ];
    let arguments = settings.into_iter().flat_map(|setting| ["-c", setting]);
    ContainerCreateBody {
        image: Some(image),
        cmd: Some(["postgres"].into_iter().chain(arguments).map(Into::into).collect()),
        env: Some(vec![
            format!("POSTGRES_PASSWORD={POSTGRES}"),
            format!("PGDATA={DATA}"),
            "POSTGRES_INITDB_ARGS=--no-sync".into(),
        ]),
        labels: Some(site.labels.into_iter().collect()),
        host_config: Some(host_config),
        ..Default::default()
    }
}

/// Waits inside the container, so the wait ends if the server does.
async fn is_ready(docker: &Docker, name: &str) -> Result<bool> {
    let wait = CreateExecOptions {
        cmd: Some(vec!["sh", "-c", UNTIL_READY]),
        attach_stdout: Some(true),
        ..Default::default()
    };
    let exec = docker.create_exec(name, wait).await?.id;
    if let StartExecResults::Attached { output, input: _open } =
        docker.start_exec(&exec, None).await?
    {
        output.count().await;
    }
    loop {
        match docker.inspect_exec(&exec).await?.exit_code {
            Some(code) => return Ok(code == 0),
            None => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
        }
    }
}

async fn last_words(docker: &Docker, name: &str) -> String {
    let options =
        LogsOptions { stdout: true, stderr: true, tail: "3".into(), ..Default::default() };
    docker
        .logs(name, Some(options))
        .map(|line| line.map(|line| line.to_string()).unwrap_or_default())
        .collect()
        .await
}
