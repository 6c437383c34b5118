//! What the proxy asks of Docker, where a real engine cannot be made to give the answer.

use std::sync::mpsc::{Receiver, channel};
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::sandbox::testing;

struct Rig {
    /// The job's end of its socket.
    client: Engine,
    /// The requests to Docker that change something.
    changes: Receiver<String>,
    dir: TempDir,
}

impl Rig {
    /// A Docker that has no image, and refuses to connect a container to the job's network `back`.
    async fn new() -> Self {
        let (dir, (sender, changes)) = (tempfile::tempdir().unwrap(), channel());
        let docker = move |request: &str| {
            if !request.starts_with("GET") {
                sender.send(request.to_owned()).unwrap();
            }
            match request.split('?').next().unwrap() {
                "GET /networks/own" => {
                    (200, json!({ "IPAM": { "Config": [{ "Gateway": "192.0.2.1" }] } }))
                }
                "GET /networks/job-ab12-back" => {
                    (200, json!({ "Id": "n1", "Labels": { "testbed.made-by": "ab12" } }))
                }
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
            labels: Default::default(),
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
    let rig = Rig::new().await;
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
    let rig = Rig::new().await;
    rig.client
        .post("/images/create?fromImage=docker.io/library/redis", &Value::Null)
        .await
        .unwrap();
    let mark = File::open(rig.dir.path().join("jobs/.pulled/redis:latest")).unwrap();
    mark.set_modified(UNIX_EPOCH).unwrap();
    rig.client.post("/containers/create", &json!({ "Image": "redis" })).await.unwrap();
    assert_ne!(mark.metadata().unwrap().modified().unwrap(), UNIX_EPOCH);
}
