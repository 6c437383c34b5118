//! The other tests run as whoever starts them, which is often root. These make sure of an ordinary user.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::{Call, World, lab};

const UID: &str = "54321";

/// A user whose one further group is that of Docker's socket.
struct User(World);

impl User {
    fn new() -> Self {
        let world = World::in_lab();
        world.repo.write("README.md", "Edited.\n");
        // The build's folder may be closed to others.
        fs::copy(world.binary(), world.path("testbed")).unwrap();
        world
            .program("chown")
            .args(["-R", &format!("{UID}:{UID}")])
            .args([world.path("")])
            .output()
            .ok();
        Self(world)
    }

    fn testbed(&self, args: &[&str]) -> Call {
        let docker = fs::metadata(lab::var("DOCKER_HOST").trim_start_matches("unix://"))
            .unwrap()
            .gid()
            .to_string();
        let become_user = ["--reuid", UID, "--regid", UID, "--groups", &docker];
        self.0.program("setpriv").args(become_user).args([self.0.path("testbed")]).args(args)
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.testbed(&["local", "down"]).output();
    }
}

#[test]
#[ignore = "needs root and Docker: cargo xtask test-full"]
fn an_ordinary_user_can_use_both_runtimes() {
    let user = User::new();
    let script = "set -e; id -u; git status --porcelain; echo more >>README.md; mkdir -p locked/in; chmod 0 locked";
    for runtime in [&[][..], &[], &["--image", lab::JOB]] {
        let job = user.testbed(&["run"]).args(runtime).args(["--", "sh", "-c", script]);
        assert_eq!(job.output().ok(), format!("{UID}\n M README.md\n"));
    }
    user.testbed(&["local", "down"]).output().ok();
    assert_eq!(
        user.0.program("find").args([user.0.home()]).args(["-name", "locked"]).output().ok(),
        ""
    );
}
