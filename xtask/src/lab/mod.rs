//! The lab: a Docker engine, its images and an XFS volume, for the tests that need them.
//!
//! A lab and its tests live in a network namespace of their own, which reaches out through
//! slirp4netns. So it changes no firewall rule of the machine, and disturbs neither the machine's
//! own Docker nor another lab.

mod images;
mod sweep;
pub mod tools;

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use crate::process::{Run, cargo, command, wait_until};
use crate::release;

const LABS: &str = "/var/tmp/testbed-lab";
/// The lab of `lab up`. Any other belongs to the `test-full` that holds its lock.
const STANDING: &str = "standing";
/// Tells the tests where the built functions are. Set it to spare `test-full` the build.
const LAMBDAS: &str = "TESTBED_LAMBDAS";

pub fn up() -> Result<()> {
    tools::install()?;
    let lab = Lab::named(STANDING);
    lab.remove()?;
    lab.start()?;
    for (name, value) in lab.variables() {
        println!("export {name}={}", shlex::try_quote(&value)?);
    }
    Ok(())
}

pub fn down() -> Result<()> {
    remove_abandoned()?;
    Lab::named(STANDING).remove()
}

pub fn test_full(harness: &[String]) -> Result<()> {
    tools::install()?;
    remove_abandoned()?;
    let lambdas = match std::env::var_os(LAMBDAS) {
        Some(built) => built.into(),
        None => release::for_aws(&tools::path())?,
    };
    passing(|lab| {
        cargo(&["test", "--workspace", "--tests", "--no-fail-fast", "--", "--ignored"])
            .args(harness)
            .envs(lab.variables())
            .env(LAMBDAS, lambdas)
            .run()
    })
}

/// Does `work` inside a lab's network, given the lab's XFS folder and its `DOCKER_HOST`.
/// The lab is the one that `TESTBED_LAB` names, or else one made for the purpose.
pub fn enter(work: impl FnOnce(&Path, &str) -> Result<()> + Send) -> Result<()> {
    let within = |lab: &Lab| {
        // A thread has a network of its own, which its children inherit.
        let inside = || {
            join_network(File::open(lab.net()).context("the lab is not up")?)?;
            work(&lab.folder.join("xfs/tests"), &lab.docker_host())
        };
        let done = std::thread::scope(|scope| scope.spawn(inside).join());
        done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    };
    match std::env::var("TESTBED_LAB") {
        Ok(folder) => within(&Lab::named(folder.rsplit('/').next().unwrap_or(STANDING))),
        Err(_) => {
            tools::install()?;
            remove_abandoned()?;
            passing(within)
        }
    }
}

#[cfg(target_os = "linux")]
fn join_network(network: File) -> Result<()> {
    use std::os::fd::AsFd;
    Ok(rustix::thread::move_into_link_name_space(network.as_fd(), None)?)
}

/// xtask must build here too, to deploy from a Mac.
#[cfg(not(target_os = "linux"))]
fn join_network(_: File) -> Result<()> {
    anyhow::bail!("the lab needs Linux")
}

/// Makes a lab, does `work` and removes the lab.
fn passing(work: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    let lab = Lab::named(&format!("run-{}", std::process::id()));
    fs::create_dir_all(&lab.folder)?;
    let owner = File::open(&lab.folder)?;
    owner.lock()?;
    outlive_ctrl_c();
    let worked = lab.start().and_then(|()| work(&lab));
    worked.and(lab.remove())
}

/// Set by a Ctrl-C that we outlived.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Ctrl-C then ends only the program that we wait for, and we stay to clean up.
pub fn outlive_ctrl_c() {
    // Children would inherit `SIG_IGN`; a handler they do not.
    extern "C" fn carry_on(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only sets an atomic, so it may run at any moment.
    unsafe { libc::signal(libc::SIGINT, carry_on as *const () as libc::sighandler_t) };
}

/// Removes the labs of `test-full` runs that were killed.
fn remove_abandoned() -> Result<()> {
    for entry in fs::read_dir(LABS).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let folder = File::open(entry.path())?;
        if name != STANDING && folder.try_lock().is_ok() {
            Lab::named(&name).remove()?;
        }
    }
    Ok(())
}

struct Lab {
    folder: PathBuf,
    namespace: String,
}

impl Lab {
    fn named(name: &str) -> Self {
        Self { folder: Path::new(LABS).join(name), namespace: format!("testbed-lab-{name}") }
    }

    fn start(&self) -> Result<()> {
        eprintln!("lab: starting in {}", self.folder.display());
        self.start_xfs()?;
        self.start_network()?;
        self.start_docker()?;
        images::build(self)
    }

    fn start_xfs(&self) -> Result<()> {
        let (file, mount) = (self.folder.join("xfs.img"), self.folder.join("xfs"));
        fs::create_dir_all(&mount)?;
        // Sparse, and `discard` gives freed blocks back.
        File::create(&file)?.set_len(60 << 30)?;
        command("mkfs.xfs", &["-q", "-m", "reflink=1"]).arg(&file).run()?;
        command("mount", &["-o", "loop,discard"]).arg(&file).arg(&mount).run()?;
        command("mount", &["--make-shared"]).arg(&mount).run()?;
        command("install", &["-d", "-m", "1777"]).arg(mount.join("tests")).run()
    }

    fn start_network(&self) -> Result<()> {
        command("ip", &["netns", "add", &self.namespace]).run()?;
        let flags = ["--configure", "--disable-host-loopback", "--netns-type=path"];
        self.daemon("slirp4netns", command("slirp4netns", &flags).args([&self.net(), "tap0"]))?;
        wait_until("the lab has a route out", || {
            let route = self.inside("ip", &["route", "show", "default"]).read();
            route.is_ok_and(|route| !route.is_empty())
        })?;
        // On a cloud machine, no test may find the real metadata service.
        self.inside("ip", &["route", "add", "unreachable", "169.254.0.0/16"]).run()
    }

    fn start_docker(&self) -> Result<()> {
        let config = self.folder.join("daemon.json");
        let settings = serde_json::json!({
            "hosts": [self.docker_host()],
            "data-root": self.folder.join("xfs/docker"),
            "exec-root": self.folder.join("run"),
            "pidfile": self.folder.join("dockerd.pid"),
            "containerd-namespace": self.namespace,
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "default-address-pools": [{ "base": "172.24.0.0/13", "size": 24 }],
        });
        fs::write(&config, settings.to_string())?;
        self.daemon("dockerd", self.inside("dockerd", &["--config-file"]).arg(config))?;
        wait_until("Docker answers", || self.docker(&["version"]).succeeds()).with_context(|| {
            fs::read_to_string(self.folder.join("dockerd.log")).unwrap_or_default()
        })
    }

    /// Starts a process that outlives this one. `remove` finds it again.
    fn daemon(&self, name: &str, command: &mut Command) -> Result<()> {
        let log = File::create(self.folder.join(format!("{name}.log")))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        command.spawn().with_context(|| format!("cannot start {name}")).map(drop)
    }

    /// Works on whatever part of the lab exists.
    fn remove(&self) -> Result<()> {
        if !self.folder.exists() {
            return Ok(());
        }
        // Killing would do, but only Docker removes its containers' cgroups.
        if let Ok(containers) = self.docker(&["ps", "--all", "--quiet"]).read() {
            self.docker(&["rm", "--force"]).args(containers.lines()).succeeds();
        }
        sweep::processes(&self.net())?;
        sweep::mounts(&self.folder)?;
        command("ip", &["netns", "delete", &self.namespace]).succeeds();
        fs::remove_dir_all(&self.folder)
            .with_context(|| format!("cannot remove {}", self.folder.display()))
    }

    fn variables(&self) -> Vec<(String, String)> {
        let text = |path: &Path| path.display().to_string();
        let runner = format!(
            "CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER",
            std::env::consts::ARCH.to_uppercase()
        );
        vec![
            ("DOCKER_HOST".into(), self.docker_host()),
            ("TESTBED_LAB".into(), text(&self.folder)),
            ("TESTBED_LAB_XFS".into(), text(&self.folder.join("xfs/tests"))),
            ("TESTBED_LAB_TOOLS".into(), text(&tools::cache(""))),
            ("TESTBED_XTASK".into(), text(&std::env::current_exe().unwrap_or_default())),
            ("PATH".into(), tools::path()),
            // Cargo starts each test program through this.
            (runner, format!("nsenter --net={}", self.net())),
        ]
    }

    fn net(&self) -> String {
        format!("/run/netns/{}", self.namespace)
    }

    fn docker_host(&self) -> String {
        format!("unix://{}/docker.sock", self.folder.display())
    }

    fn docker(&self, args: &[&str]) -> Command {
        let mut docker = command("docker", &["--host", &self.docker_host()]);
        docker.args(args);
        docker
    }

    fn inside(&self, program: &str, args: &[&str]) -> Command {
        let mut nsenter = command("nsenter", &[&format!("--net={}", self.net()), program]);
        nsenter.args(args);
        nsenter
    }
}
