use std::fs::{self, File};
use std::path::PathBuf;

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use serde_json::Value;

use crate::lifecycle::probe::boxes;
use crate::support::{World, wait_until};

const MIB: u64 = 1 << 20;

/// A fleet whose first box keeps its data on a small XFS volume. Later boxes have room.
struct Cramped {
    world: World,
    volume: PathBuf,
}

impl Cramped {
    fn new() -> Self {
        let world = World::in_lab();
        let (image, volume) = (world.path("small.img"), world.path("small"));
        File::create(&image).unwrap().set_len(320 * MIB).unwrap();
        fs::create_dir(&volume).unwrap();
        world.program("mkfs.xfs").args(["-q", "-i", "maxpct=1"]).args([&image]).output().ok();
        world.program("mount").args(["-o", "loop"]).args([&image, &volume]).output().ok();
        let cramped = Self { world, volume };

        let (world, place) = (&cramped.world, cramped.world.home().join("local/boxes/heavy-0"));
        world.settings(&format!("volume = '{}'\ntick = '200ms'", world.path("roomy").display()));
        fs::create_dir_all(&place).unwrap();
        fs::create_dir(cramped.volume.join("data")).unwrap();
        std::os::unix::fs::symlink(cramped.volume.join("data"), place.join("data")).unwrap();
        world.up(&["--heavy", "1:2", "--light", "0:0"]);
        cramped
    }

    /// Bytes used, and bytes in all.
    fn usage(&self) -> (u64, u64) {
        let stat = statvfs(&self.volume).unwrap();
        ((stat.f_blocks - stat.f_bfree) * stat.f_frsize, stat.f_blocks * stat.f_frsize)
    }

    /// Adds a file that is not testbed's.
    fn fill_to(&self, percent: u64) {
        let (used, total) = self.usage();
        let ballast = File::create_new(self.volume.join("ballast")).unwrap();
        fallocate(ballast, FallocateFlags::empty(), 0, total * percent / 100 - used).unwrap();
    }

    /// Runs a job that must pass, and returns its box.
    fn run(&self, script: &str) -> Value {
        let (ran, report) = self.world.reported(&["--heavy"], script);
        ran.ok();
        assert_eq!(report["attempts"], 1);
        report["box"].clone()
    }

    fn has_box(&self, id: &Value) -> bool {
        boxes(&self.world).iter().any(|host| host.id() == *id)
    }

    fn wait_until_replaced(&self, sick: &Value, why: &str) {
        wait_until("the box to go", || !self.has_box(sick));
        wait_until(why, || self.world.status()["decisions"].to_string().contains(why));
    }
}

impl Drop for Cramped {
    fn drop(&mut self) {
        self.world.testbed(&["local", "down"]).output();
        self.world.program("umount").args(["--lazy"]).args([&self.volume]).output();
    }
}

fn noise(mib: u64) -> Vec<u8> {
    let mut bytes = vec![0; (mib * MIB) as usize];
    fastrand::fill(&mut bytes);
    bytes
}

/// Leaves `mib` of a project that nothing uses any more on the box.
fn leave_unused_content(world: &World, mib: u64) {
    let old = world.empty_repo("old");
    old.write("big", noise(mib));
    world.shell(&["--heavy"], "test -s big").cwd(old.root()).output().ok();
}

#[test]
#[ignore = "needs root and XFS: cargo xtask test-full"]
fn from_70_percent_what_is_unused_goes_and_a_running_job_keeps_its_files() {
    let cramped = Cramped::new();
    let world = &cramped.world;
    let gate = world.gate("swept");
    let mut running =
        world.shell(&["--light"], &format!("echo up; {}; cat README.md", gate.wait())).spawn();
    running.wait_for_stdout("up\n");
    leave_unused_content(world, 24);
    let first = cramped.run("true");

    cramped.fill_to(73);
    wait_until("the sweep", || {
        assert_eq!(cramped.run("true"), first);
        let (used, total) = cramped.usage();
        100 * used < 70 * total
    });
    gate.open();
    assert_eq!(running.finish().ok(), "up\nA shop.\n");
    assert!(cramped.volume.join("ballast").exists());
    let resent = world.shell(&["--heavy"], "wc -c <big").cwd(world.path("old")).output();
    assert_eq!(resent.ok().trim(), (24 * MIB).to_string());
}

#[test]
#[ignore = "needs root and XFS: cargo xtask test-full"]
fn from_85_percent_the_caller_lands_on_another_box_and_a_running_job_finishes() {
    let cramped = Cramped::new();
    let gate = cramped.world.gate("moved");
    let mut running = cramped
        .world
        .shell(&["--light"], &format!("echo up; {}; cat README.md", gate.wait()))
        .spawn();
    running.wait_for_stdout("up\n");
    let sick = cramped.run("true");

    cramped.fill_to(90);
    assert_ne!(cramped.run("true"), sick);
    assert!(cramped.has_box(&sick));
    gate.open();
    assert_eq!(running.finish().ok(), "up\nA shop.\n");
    cramped.wait_until_replaced(&sick, "% of its space");
}

#[test]
#[ignore = "needs root and XFS: cargo xtask test-full"]
fn a_box_without_inodes_is_replaced_with_most_of_its_space_free() {
    let cramped = Cramped::new();
    let sick = cramped.run("true");
    for file in 0..statvfs(&cramped.volume).unwrap().f_files * 9 / 10 {
        File::create(cramped.volume.join(file.to_string())).unwrap();
    }
    let (used, total) = cramped.usage();
    assert!(used < total / 2);
    assert_ne!(cramped.run("true"), sick);
    cramped.wait_until_replaced(&sick, "% of its inodes");
}

#[test]
#[ignore = "needs root and XFS: cargo xtask test-full"]
fn a_job_that_fills_the_disk_ends_clearly_and_the_next_one_runs() {
    let cramped = Cramped::new();
    let script = "cat /dev/zero >fill; head -c 5000000 /dev/zero | tr '\\0' .; exit 7";
    let (ran, report) = cramped.world.reported(&["--heavy"], script);
    match report["outcome"].as_str() {
        Some("exited") => assert_eq!(ran.exits(7).stdout.len(), 5_000_000),
        _ => drop(ran.exits(125).says("disk")),
    }
    cramped.run("dd if=/dev/zero of=room bs=1M count=50");
}

#[test]
fn local_mode_keeps_to_its_budget_and_still_takes_jobs() {
    let world = World::new();
    leave_unused_content(&world, 2);
    let data = world.home().join("local/boxes/heavy-0/data");
    let has_big_file = || {
        let mut files = walkdir::WalkDir::new(&data).into_iter().flatten();
        files.any(|file| file.metadata().is_ok_and(|file| file.len() > MIB))
    };
    assert!(has_big_file());

    // An agent measures when it starts, and then every five minutes.
    world.testbed(&["local", "down"]).output().ok();
    world.settings("budget_mib = 1");
    assert_eq!(world.sh("cat README.md").ok(), "A shop.\n");
    wait_until("the sweep", || !has_big_file());
}
