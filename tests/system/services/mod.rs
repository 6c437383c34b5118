//! What a box does around a job: secrets, Postgres, Docker, and looking after its own disk and health.

mod disk;
mod docker;
mod health;
pub mod infisical;
mod postgres;
pub mod secrets;

use crate::support::{World, lab, wait_until};

/// The lab's job image, with the `docker` client and Testcontainers.
const CLIENTS: &str = "testbed-lab/clients";

/// Shell code that prints a job's sandbox, which is in the name of its Postgres.
const PRINT_SANDBOX: &str = r#"echo "$PGHOST" | cut -d- -f2"#;

/// A world in the lab in which `--postgres` works, with further `settings`.
fn world_with_postgres(settings: &str) -> World {
    let world = World::in_lab();
    world.settings(&format!("postgres_image = '{}'\n{settings}", lab::POSTGRES));
    world
}

/// The containers, networks and volumes of a sandbox.
fn docker_objects(sandbox: &str) -> [Vec<String>; 3] {
    let filter = format!("label=testbed.sandbox={sandbox}");
    [["ps", "--all"], ["network", "ls"], ["volume", "ls"]].map(|list| {
        let ids = lab::docker(&[list[0], list[1], "--quiet", "--filter", &filter]);
        ids.lines().map(String::from).collect()
    })
}

/// Waits until no container, network, volume, mount, cgroup or folder of a sandbox is left.
#[track_caller]
fn wait_until_gone(world: &World, sandbox: &str) {
    wait_until("the sandbox's Docker objects to go", || {
        docker_objects(sandbox).iter().all(Vec::is_empty)
    });
    wait_until("the sandbox's mounts to go", || {
        !std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(sandbox)
    });
    wait_until("the sandbox's folders to go", || {
        let cgroups = walkdir::WalkDir::new("/sys/fs/cgroup").max_depth(2);
        let mut all = walkdir::WalkDir::new(world.home()).into_iter().chain(cgroups).flatten();
        !all.any(|entry| entry.file_name().to_string_lossy().contains(sandbox))
    });
}
