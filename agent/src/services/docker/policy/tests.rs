use super::container::NewContainer;
use super::*;

fn policy() -> Policy {
    let site = Site {
        id: "ab12".parse().unwrap(),
        network: "testbed-ab12".into(),
        labels: [(BOX_LABEL.into(), "i-1".into())].into(),
        cgroup_parent: Some("/testbed-ab12".into()),
        memory: 1000,
    };
    Policy::new(site, Ipv4Addr::new(10, 0, 0, 1))
}

fn labels() -> Value {
    json!({ "testbed.box": "i-1", "testbed.made-by": "ab12" })
}

fn with_host(host: Value) -> Result<NewContainer> {
    policy().container(
        None,
        json!({ "Image": "a", "ExposedPorts": { "80/tcp": {} }, "HostConfig": host }),
    )
}

#[test]
fn a_container_gets_the_jobs_network_labels_and_limits() {
    let request = json!({
        "Image": "redis",
        "MacAddress": "",
        "HostConfig": {
            "Privileged": false,
            "MaskedPaths": [],
            "MemorySwap": -1,
            "NetworkMode": "back",
            "Binds": ["data:/data:ro"],
            "PortBindings": { "6379/tcp": [{ "HostIp": "0.0.0.0", "HostPort": "6379" }] },
            "LogConfig": { "Type": "syslog" },
        },
        "NetworkingConfig": { "EndpointsConfig": { "back": { "Aliases": ["kv"] } } },
    });
    let new = policy().container(Some("cache"), request).unwrap();
    let expected = json!({
        "Image": "redis",
        "Labels": labels(),
        "HostConfig": {
            "CgroupParent": "/testbed-ab12",
            "Memory": 1000,
            "MemorySwap": 1000,
            "NetworkMode": "testbed-ab12",
            "Mounts": [{
                "Type": "volume",
                "Source": "job-ab12-data",
                "Target": "/data",
                "ReadOnly": true,
                "VolumeOptions": { "NoCopy": false, "Labels": labels() },
            }],
            "PortBindings": { "6379/tcp": [{ "HostIp": "10.0.0.1", "HostPort": "6379" }] },
            "LogConfig": { "Type": "json-file", "Config": { "max-size": "16m", "max-file": "2" } },
            "SecurityOpt": [],
        },
        "NetworkingConfig": { "EndpointsConfig": { "testbed-ab12": { "Aliases": ["cache"] } } },
    });
    assert_eq!(new.body, expected);
    assert_eq!(new.volumes, ["data"]);
    assert_eq!(json!(new.networks), json!({ "back": { "Aliases": ["kv", "cache"] } }));
}

#[test]
fn a_job_keeps_its_own_labels_and_may_copy_ours() {
    let mut theirs = labels();
    theirs["team"] = "shop".into();
    let volume = policy().volume(json!({ "Labels": theirs })).unwrap();
    assert_eq!(volume["Labels"], theirs);
}

#[test]
fn a_job_owns_only_what_it_made_and_reads_its_own_names() {
    let policy = policy();
    assert!(policy.owns(&labels()));
    assert!(!policy.owns(&json!({ "testbed.made-by": "cd34" })));
    assert!(!policy.owns(&json!({ "testbed.sandbox": "ab12" })));
    assert_eq!(policy.translate(r#"["/job-ab12-db","testbed-ab12"]"#), r#"["/db","bridge"]"#);
}

#[test]
fn no_port_is_left_for_docker_to_publish_on_every_address() {
    for host in [
        json!({ "PublishAllPorts": true }),
        json!({ "PortBindings": { "80/tcp": [] } }),
        json!({ "PortBindings": { "80/tcp": null } }),
        json!({ "PortBindings": { "80/tcp": [{ "hostip": "::" }] } }),
    ] {
        let ours = &with_host(host).unwrap().body["HostConfig"];
        assert_eq!(
            ours["PortBindings"],
            json!({ "80/tcp": [{ "HostIp": "10.0.0.1", "HostPort": null }] })
        );
        assert_eq!(ours.get("PublishAllPorts"), None);
    }
}

#[test]
fn a_container_may_ask_for_less_memory_but_not_for_more() {
    let granted = |asked: u64| {
        with_host(json!({ "Memory": asked })).unwrap().body["HostConfig"]["Memory"].clone()
    };
    assert_eq!([granted(10), granted(5000)], [10, 1000]);
}

#[test]
fn what_reaches_beyond_the_job_is_refused_by_name() {
    let driver = json!({ "DriverConfig": { "Options": { "device": "/srv" } } });
    for (host, named) in [
        (json!({ "Privileged": true }), "Privileged: a job's containers get no extra privileges"),
        (json!({ "privileged": true }), "privileged"),
        (json!({ "CapAdd": ["NET_ADMIN"] }), "CapAdd"),
        (
            json!({ "SecurityOpt": ["no-new-privileges", "seccomp=unconfined"] }),
            "the security option seccomp",
        ),
        (json!({ "PidMode": "host" }), "PidMode: a job's containers share no namespace"),
        (json!({ "IpcMode": "host" }), "IpcMode"),
        (json!({ "UsernsMode": "host" }), "UsernsMode"),
        (json!({ "CgroupnsMode": "host" }), "CgroupnsMode"),
        (json!({ "NetworkMode": "host" }), "the network mode host"),
        (json!({ "NetworkMode": "container:a" }), "the network mode container:a"),
        (
            json!({ "Devices": [{ "PathOnHost": "/dev/fuse" }] }),
            "Devices: a job's containers get no devices",
        ),
        (json!({ "Binds": ["/srv:/srv"] }), "to mount /srv"),
        (json!({ "Binds": ["../srv:/srv"] }), "to mount ../srv"),
        (json!({ "Mounts": [{ "Type": "bind", "Source": "/srv" }] }), "to mount /srv"),
        (
            json!({ "Mounts": [{ "Type": "volume", "VolumeOptions": driver }] }),
            "DriverConfig: a job gets the default",
        ),
        (json!({ "Mounts": [{ "Type": "volume", "source": "theirs" }] }), "source"),
        (json!({ "VolumesFrom": ["a"] }), "VolumesFrom"),
        (json!({ "CgroupParent": "/" }), "CgroupParent"),
        (json!({ "OomScoreAdj": -1000 }), "OomScoreAdj"),
        (json!({ "NotYetInvented": 1 }), "NotYetInvented"),
    ] {
        let message = with_host(host).unwrap_err().message;
        assert!(message.starts_with(&format!("testbed refuses {named}")), "{message}");
    }
    for request in
        [json!({ "Binds": ["/srv:/srv"] }), json!({ "Labels": { "testbed.made-by": "other" } })]
    {
        assert_eq!(policy().container(None, request).unwrap_err().status, 403);
    }
    assert_eq!(exec(json!({ "Cmd": ["id"], "Privileged": true })).unwrap_err().status, 403);
    assert_eq!(exec(json!({ "Cmd": ["id"], "privileged": true })), Ok(json!({ "Cmd": ["id"] })));
}

#[test]
fn networks_and_volumes_get_the_default_driver_without_options() {
    let network = policy()
        .network(json!({ "Name": "n", "Driver": "bridge", "IPAM": { "Driver": "default" } }))
        .unwrap();
    assert_eq!(
        [&network["Name"], &network["Internal"], &network["Labels"]],
        [&json!("job-ab12-n"), &json!(true), &labels()]
    );
    let volume = policy().volume(json!({ "Name": "v", "Driver": "local" }));
    assert_eq!(volume, Ok(json!({ "Name": "job-ab12-v", "Labels": labels() })));

    for request in [
        json!({ "Name": "n", "Driver": "macvlan" }),
        json!({ "Name": "n", "Options": { "parent": "eth0" } }),
        json!({ "Name": "n", "DriverOpts": { "o": "bind" } }),
        json!({ "Name": "n", "IPAM": { "Config": [{ "Subnet": "10.0.0.0/8" }] } }),
    ] {
        assert_eq!(policy().network(request.clone()).unwrap_err().status, 403);
        assert_eq!(policy().volume(request).unwrap_err().status, 403);
    }
}

#[test]
fn every_listing_is_narrowed_to_the_job() {
    let narrowed = |theirs| policy().filters(theirs).unwrap();
    assert_eq!(narrowed(None), r#"{"label":["testbed.made-by=ab12"]}"#);
    for theirs in
        [r#"{"label":["a"],"name":["^/db$"]}"#, r#"{"label":{"a":true},"name":{"^db$":true}}"#]
    {
        assert_eq!(
            narrowed(Some(theirs)),
            r#"{"label":["a","testbed.made-by=ab12"],"name":["job-ab12-db$"]}"#
        );
    }
    assert!(policy().filters(Some("[")).is_err());
}

#[test]
fn a_pull_names_one_tag_or_digest() {
    assert_eq!(pull("host:5000/a", ""), Ok(("host:5000/a", "latest")));
    assert_eq!(pull("a:1", ""), Ok(("a", "1")));
    assert_eq!(pull("a:1", "2"), Ok(("a", "2")));
    assert_eq!(pull("a:1@sha256:00", ""), Ok(("a", "sha256:00")));
    assert_eq!(pull("", "").unwrap_err().status, 403);
    assert_eq!(pull("a", "../b").unwrap_err().status, 400);
}
