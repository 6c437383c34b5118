//! What only a container promises: confinement, limits, and removal by label.

use bollard::models::{ContainerCreateBody, HostConfig, NetworkCreateRequest, VolumeCreateRequest};
use bollard::query_parameters::{CreateContainerOptions, InspectContainerOptions};
use testbed_protocol::{JobId, Problem};

use super::*;

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn a_job_is_an_ordinary_user_with_no_rights() {
    let rig = Rig::docker().await;
    let look = "id; grep -E 'CapBnd|NoNewPrivs' /proc/self/status; echo $CI $HOME $PWD; df -k /dev/shm | awk 'END {print $2}'
        touch ~/file && ! touch /testbed/file && ! touch /.testbed/file && ls -A /testbed";
    let ran = rig.run(Launch { env: Vec::new(), ..script(look) }).await;
    let expected = "uid=1000(testbed) gid=1000(testbed) groups=1000(testbed)\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1\n\
        1 /testbed/home /testbed/workspace\n262144\nhome\nworkspace\n";
    assert_eq!(ran.ok(), expected);
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn docker_knows_the_jobs_name_and_nothing_that_it_was_given() {
    let rig = Rig::docker().await;
    let sandbox = rig
        .start(Launch {
            secrets: vec![("KEY".into(), "private-value".into())],
            ..script("cat # private-script")
        })
        .await;
    let job = JobId::random();
    sandbox.adopt(&job).await.unwrap();
    let name = format!("testbed-{}-job-{job}", sandbox.id());
    let seen = rig
        .sandboxes
        .docker()
        .await
        .unwrap()
        .inspect_container(&name, None::<InspectContainerOptions>)
        .await
        .unwrap();
    assert!(!serde_json::to_string(&seen).unwrap().contains("private-"));
    let host = seen.host_config.unwrap();
    assert_eq!(
        (host.log_config.unwrap().typ.as_deref(), host.pids_limit),
        (Some("none"), Some(limits::PROCESSES as i64))
    );
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn passing_the_memory_limit_is_named_if_the_command_fails() {
    let mut rig = Rig::docker().await;
    rig.spec.memory = 64 * limits::MIB;
    let hog = "dd if=/dev/zero of=/dev/null bs=200M count=1";
    // Files in /dev/shm count too, and then the largest process is the init.
    for script_text in [hog, &format!("{hog}; exit 1"), "exec cat /dev/zero >/dev/shm/fill"] {
        assert_eq!(
            rig.run(script(script_text)).await.outcome,
            Outcome::OutOfMemory { limit: rig.spec.memory },
            "{script_text}"
        );
    }
    rig.run(script(&format!("{hog}; true"))).await.ok();
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn what_carries_the_label_shares_the_limit_and_goes_with_the_sandbox() {
    let mut rig = Rig::docker().await;
    rig.spec.memory = 64 * limits::MIB;
    let sandbox = rig.start(script("echo up; cat; exit 1")).await;
    first_output(&sandbox).await;
    let (docker, container) = (rig.sandboxes.docker().await.unwrap(), sandbox.container().unwrap());
    let (name, labels) = (format!("extra-{}", sandbox.id()), Some(container.labels.clone()));
    docker
        .create_network(NetworkCreateRequest {
            name: name.clone(),
            labels: labels.clone(),
            ..Default::default()
        })
        .await
        .unwrap();
    docker
        .create_volume(VolumeCreateRequest {
            name: Some(name.clone()),
            labels: labels.clone(),
            ..Default::default()
        })
        .await
        .unwrap();
    let sibling = ContainerCreateBody {
        image: Some(BUSYBOX.into()),
        cmd: Some(
            [
                "sh",
                "-c",
                "while :; do dd if=/dev/zero of=/dev/null bs=200M count=1 || sleep 300; done",
            ]
            .map(String::from)
            .into(),
        ),
        labels,
        host_config: Some(HostConfig {
            cgroup_parent: container.cgroup_parent.clone(),
            network_mode: Some(name.clone()),
            binds: Some(vec![format!("{name}:/volume")]),
            // Ahead of the job's own processes.
            oom_score_adj: Some(1000),
            ..Default::default()
        }),
        ..Default::default()
    };
    docker
        .create_container(
            Some(CreateContainerOptions { name: Some(name.clone()), ..Default::default() }),
            sibling,
        )
        .await
        .unwrap();
    docker.start_container(&name, None).await.unwrap();
    let group = cgroup::Cgroup::at(container.cgroup_parent.as_ref().unwrap());
    until(|| group.shortages().since(Default::default()).is_some()).await;
    sandbox.close_stdin().await.unwrap();
    assert_eq!(finish(&sandbox).await.outcome.name(), "out_of_memory");

    // As if the agent's disk had been lost: the labels are enough.
    rig.sandboxes.forget(sandbox.id()).await.unwrap();
    assert_eq!(rig.sandboxes.list().await.unwrap(), [sandbox.id().clone()].into());
    rig.sandboxes.destroy(sandbox.id()).await.unwrap();
    assert_eq!(rig.sandboxes.list().await.unwrap(), [].into());
    let groups = walkdir::WalkDir::new("/sys/fs/cgroup").max_depth(2).into_iter().flatten();
    assert_eq!(groups.filter(|group| group.path().ends_with(&container.network)).count(), 0);
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn a_creation_that_was_dropped_is_still_removed() {
    let (rig, id) = (Rig::docker().await, SandboxId::random());
    let folder = rig.sandboxes.folder(&id);
    tokio::select! {
        _ = rig.sandboxes.create(&id, &rig.spec) => {}
        () = until(|| folder.0.exists()) => {}
    }
    rig.sandboxes.destroy(&id).await.unwrap();
    rig.sandboxes.forget(&id).await.unwrap();
    assert_eq!(rig.sandboxes.list().await.unwrap(), [].into());
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn a_container_killed_from_outside_is_lost() {
    let rig = Rig::docker().await;
    let sandbox = rig.start(script("echo up; cat")).await;
    first_output(&sandbox).await;
    rig.sandboxes
        .docker()
        .await
        .unwrap()
        .kill_container(&sandbox.container().unwrap().network, None)
        .await
        .unwrap();
    assert_eq!(finish(&sandbox).await.outcome.name(), "lost");
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn a_missing_image_is_pulled_and_a_failure_names_it() {
    let rig = Rig::docker().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let image = format!("{}/nonesuch", listener.local_addr().unwrap());
    let (sender, asked) = std::sync::mpsc::channel();
    let registry = axum::Router::new().fallback(async move |uri: http::Uri| {
        sender.send(uri.path().to_owned()).ok();
        if uri.path() == "/v2/" { http::StatusCode::OK } else { http::StatusCode::NOT_FOUND }
    });
    tokio::spawn(axum::serve(listener, registry).into_future());
    for image in [&image, "../containers"] {
        let problem = Problem::of(&rig.sandboxes.image_digest(image).await.unwrap_err());
        assert!(
            problem.message.starts_with(&format!("cannot get the image {image:?}"))
                && problem.hint.is_some(),
            "{problem}"
        );
    }
    assert!(asked.try_iter().any(|path| path == "/v2/nonesuch/manifests/latest"));
}

#[tokio::test]
async fn a_silent_docker_matters_only_to_a_box_that_has_used_it() {
    let mut rig = Rig::host().await;
    let host = format!("unix://{}/absent.sock", rig.dir.path().display());
    rig.restart(|settings| settings.docker_host = Some(host));
    assert!(
        Problem::of(&rig.sandboxes.image_digest(BUSYBOX).await.unwrap_err())
            .message
            .starts_with("Docker does not answer")
    );
    assert_eq!(rig.sandboxes.list().await.unwrap(), [].into());

    let used = rig.sandboxes.0.settings.dir.join(".boot");
    fs::create_dir(&used).unwrap();
    assert!(rig.sandboxes.list().await.is_err());
    assert!(rig.sandboxes.destroy(&SandboxId::random()).await.is_err());
    let sandbox = rig.start(script("cat")).await;
    rig.sandboxes.purge().await.unwrap();
    assert!(!sandbox.folder.0.exists());
    assert_ne!(soon(sandbox.wait()).await.outcome, SUCCESS);
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn the_images_own_variables_are_kept() {
    let mut rig = Rig::docker().await;
    rig.spec.image = Some("testbed-lab/job".into());
    let sandbox = rig
        .start(Launch { env: Vec::new(), ..script("echo $PATH; node -p 'os.userInfo().username'") })
        .await;
    assert_eq!(
        finish(&sandbox).await.ok(),
        format!("{}\ntestbed\n", sandbox.image_var("PATH").unwrap())
    );
}
