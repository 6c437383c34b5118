//! The host image's settings, and the one script of its build that can run here.

use serde_json::{Value, json};

use super::{read_source, source};
use crate::support::{World, lab};

fn host_file(path: &str) -> String {
    read_source(&format!("images/host/files{path}"))
}

#[test]
fn docker_keeps_its_data_on_the_data_disk_and_its_containers_through_a_restart() {
    let docker: Value = serde_json::from_str(&host_file("/etc/docker/daemon.json")).unwrap();
    assert_eq!(docker["data-root"], "/data/docker");
    assert_eq!(docker["live-restore"], true);
    assert_eq!(docker["log-opts"]["max-size"], "10m");
    assert_eq!(docker["exec-opts"], json!(["native.cgroupdriver=cgroupfs"]));
    // 512 networks, in a range that is set aside for tests and so is no VPC's.
    assert_eq!(docker["default-address-pools"], json!([{ "base": "198.18.0.0/15", "size": 24 }]));
    // Under containerd 2 a container would get 1,024 open files, too few for a browser suite.
    assert_eq!(docker["default-ulimits"]["nofile"]["Soft"], 65536);
    let containerd: toml::Table = host_file("/etc/containerd/config.toml").parse().unwrap();
    assert_eq!(containerd["root"].as_str(), Some("/data/containerd"));
    assert!(read_source("images/host/build.sh").contains("LABEL=testbed-data /data xfs"));
}

#[test]
fn the_agents_unit_spares_supervisors_and_shares_its_mounts() {
    let unit = host_file("/etc/systemd/system/testbed-agent.service");
    let settings: Vec<&str> = unit.lines().filter(|line| !line.starts_with('#')).collect();
    for needed in
        ["KillMode=process", "OOMPolicy=continue", "Restart=always", "RequiresMountsFor=/data"]
    {
        assert!(settings.contains(&needed), "{needed}");
    }
    for prefix in [
        "Private",
        "Protect",
        "ReadOnly",
        "ReadWrite",
        "Inaccessible",
        "Bind",
        "Mount",
        "DynamicUser",
    ] {
        assert!(!settings.iter().any(|line| line.starts_with(prefix)), "{prefix}");
    }
    // An agent that ran during the build would leave its key in every box.
    assert!(
        !read_source("images/host/build.sh")
            .lines()
            .any(|line| line.contains("systemctl") && line.contains("testbed-agent"))
    );
    assert!(read_source("images/host/test.sh").ends_with("testbed-agent check\n"));
}

#[test]
fn the_hosts_services_keep_their_memory_and_their_lives() {
    for (file, setting) in [
        ("testbed-agent.service", "OOMScoreAdjust=-900"),
        ("docker.service.d/testbed.conf", "OOMScoreAdjust=-900"),
        ("containerd.service.d/testbed.conf", "OOMScoreAdjust=-999"),
        ("system.slice.d/testbed.conf", "MemoryMin=768M"),
    ] {
        let unit = host_file(&format!("/etc/systemd/system/{file}"));
        assert!(unit.lines().any(|line| line == setting), "{file}");
    }
}

#[test]
#[ignore = "needs Docker and npm: cargo xtask test-full"]
fn the_warm_store_holds_a_lockfiles_packages() {
    let world = World::in_lab();
    world.repo.write("package.json", r#"{ "dependencies": { "is-number": "7.0.0" } }"#);
    let volume = format!("{}:/project", world.repo.root().display());
    lab::docker(&[
        "run",
        "--rm",
        "-v",
        &volume,
        "-w",
        "/project",
        lab::JOB,
        "pnpm",
        "install",
        "--lockfile-only",
    ]);

    let warm = world.path("warm");
    let script = world.program(source("images/host/warm-store.sh")).args([lab::JOB]);
    script.args([world.repo.root(), &warm]).output().ok();
    let files = walkdir::WalkDir::new(warm.join("store")).into_iter().flatten();
    let mut contents = files.filter_map(|file| std::fs::read_to_string(file.path()).ok());
    assert!(contents.any(|text| text.contains(r#""name": "is-number""#)));
}
