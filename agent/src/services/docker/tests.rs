//! What the proxy asks of Docker, where a real engine cannot be made to give the answer.

use std::sync::mpsc::{Receiver, channel};
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::sandbox::{BOX_LABEL, testing};

struct Rig {
    /// The job's end of its socket.
    client: Engine,
    /// The requests to Docker that change something.
    changes: Receiver<String>,
    dir: TempDir,
}

impl Rig {
    /// A Docker that has no image, lists `count` of each other object, and refuses to connect a
    /// container to the job's network `back`.
    async fn new(count: usize) -> Self {
        let (dir, (sender, changes)) = (tempfile::tempdir().unwrap(), channel());
        let docker = move |request: &str| {
            if !request.starts_with("GET") {
                sender.send(request.to_owned()).ok();
            }
            match request.split('?').next().unwrap() {
                "GET /networks/own" => {
                    (200, json!({ "IPAM": { "Config": [{ "Gateway": "192.0.2.1" }] } }))
                }
                "GET /networks/job-ab12-back" => {
                    (200, json!({ "Id": "n1", "Labels": { "testbed.made-by": "ab12" } }))
                }
                "GET /containers/json" | "GET /networks" => (200, json!(vec![(); count])),
                "GET /volumes" => (200, json!({ "Volumes": vec![(); count] })),
                "POST /containers/create" => (201, json!({ "Id": "c1" })),
                "POST /networks/n1/connect" => (400, json!({ "message": "no address is left" })),
                other if other.starts_with("GET /images/") => {
                    (404, json!({ "message": "No such image" }))
                }
                _ => (200, Value::Null),
            }
        };
        let sandboxes = testing::with_fake_docker(dir.path(), docker).await;
        let site = Site {
            id: "ab12".parse().unwrap(),
            network: "own".into(),
            labels: [(BOX_LABEL.into(), "i-1".into())].into(),
            cgroup_parent: None,
            memory: 1000,
        };
        let folder = dir.path().join("job");
        serve(&sandboxes, site, &Gate::default(), &folder).await.unwrap();
        Self { client: Engine::at(&folder.join(SOCKET)).unwrap(), changes, dir }
    }
}

#[tokio::test]
async fn a_container_that_cannot_join_its_network_is_removed() {
    let rig = Rig::new(0).await;
    let body = json!({ "Image": "redis", "HostConfig": { "NetworkMode": "back" } });
    let refusal = rig.client.post("/containers/create?name=db", &body).await.unwrap_err();
    assert_eq!(refusal.message, "no address is left");
    assert_eq!(
        Vec::from_iter(rig.changes.try_iter()),
        [
            "POST /containers/create?name=job-ab12-db",
            "POST /networks/n1/connect",
            "DELETE /containers/c1?v=1"
        ]
    );
}

#[tokio::test]
async fn what_a_job_pulls_and_runs_is_noted_for_the_disk_guard() {
    let rig = Rig::new(0).await;
    rig.client
        .post("/images/create?fromImage=docker.io/library/redis", &Value::Null)
        .await
        .unwrap();
    let mark = File::open(rig.dir.path().join("jobs/.pulled/redis:latest")).unwrap();
    mark.set_modified(UNIX_EPOCH).unwrap();
    rig.client.post("/containers/create", &json!({ "Image": "redis" })).await.unwrap();
    assert_ne!(mark.metadata().unwrap().modified().unwrap(), UNIX_EPOCH);
}

#[tokio::test]
async fn one_object_too_many_is_refused_with_the_limit() {
    for (object, body, limit) in [
        ("container", json!({ "Image": "redis" }), 64),
        ("network", json!({ "Name": "n" }), 8),
        ("volume", json!({ "Name": "v" }), 256),
    ] {
        let path = format!("/{object}s/create");
        Rig::new(limit - 1).await.client.post(&path, &body).await.unwrap();
        let full = Rig::new(limit).await;
        assert_eq!(
            full.client.post(&path, &body).await.unwrap_err().message,
            format!("testbed refuses another {object}: a job may have {limit} at once")
        );
        assert!(full.changes.try_recv().is_err());
    }
}

#[tokio::test]
async fn a_client_that_sends_a_large_body_first_still_reads_the_refusal() {
    let (rig, image) = (Rig::new(0).await, vec![0; 8 << 20]);
    let socket = rig.dir.path().join("job").join(SOCKET);
    let mut client = tokio::net::UnixStream::connect(socket).await.unwrap();
    let length = image.len();
    let head = format!(
        "POST /images/load HTTP/1.1\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
    );
    client.write_all(&[head.as_bytes(), &image].concat()).await.unwrap();
    let mut answer = String::new();
    client.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains("testbed refuses POST /images/load"), "{answer}");
}
