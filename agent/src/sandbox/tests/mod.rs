//! Real sandboxes, supervisors and inits. What holds on every runtime is written once and run on each.

mod commands;
mod docker;
mod folders;
mod lifetime;
mod network;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use testbed_protocol::{Outcome, Output, SandboxId, Stream, limits};

use super::*;

const BUSYBOX: &str = "testbed-lab/busybox";
const LONG: Duration = Duration::from_secs(300);
const SUCCESS: Outcome = Outcome::Exited { code: 0 };

/// Makes a test of each named `async fn(Rig)` for each runtime.
macro_rules! on_every_runtime {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::sandbox::tests::Rig;

            #[tokio::test]
            async fn host() {
                super::$test(Rig::host().await).await;
            }

            #[tokio::test]
            async fn host_without_rights() {
                super::$test(Rig::host().await.without_rights()).await;
            }

            #[tokio::test]
            #[ignore = "needs Docker: cargo xtask test-full"]
            async fn docker() {
                super::$test(Rig::docker().await).await;
            }
        }
    )*};
}
use on_every_runtime;

/// A box of its own, which removes its sandboxes however the test ends.
struct Rig {
    sandboxes: Sandboxes,
    spec: SandboxSpec,
    dir: TempDir,
}

impl Rig {
    async fn host() -> Self {
        // Far longer than a socket's path may be, and with what mount options must escape.
        let dir = tempfile::Builder::new().prefix(&"a b,c:é".repeat(20)).tempdir().unwrap();
        Self {
            sandboxes: testing::sandboxes(dir.path()).await,
            spec: SandboxSpec { image: None, memory: limits::GIB },
            dir,
        }
    }

    async fn docker() -> Self {
        let dir =
            tempfile::tempdir_in(std::env::var("TESTBED_LAB_XFS").expect("the lab is up")).unwrap();
        let spec = SandboxSpec { image: Some(BUSYBOX.into()), memory: 256 * limits::MIB };
        Self { sandboxes: testing::sandboxes(dir.path()).await, spec, dir }
    }

    fn without_rights(mut self) -> Self {
        self.sandboxes = Sandboxes::with(
            self.sandboxes.0.settings.clone(),
            Abilities { mount: false, namespaces: false },
        );
        self
    }

    /// Replaces the agent's side, as a restart does.
    fn restart(&mut self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.sandboxes.0.settings.clone();
        change(&mut settings);
        self.sandboxes = Sandboxes::with(settings, self.sandboxes.0.abilities);
    }

    async fn bare(&self) -> Sandbox {
        self.sandboxes.create(&SandboxId::random(), &self.spec).await.unwrap()
    }

    async fn start(&self, launch: Launch) -> Sandbox {
        let sandbox = self.bare().await;
        sandbox.mount(WORKSPACE, &[]).await.unwrap();
        sandbox.start(launch).await.unwrap();
        sandbox
    }

    async fn run(&self, launch: Launch) -> Ran {
        finish(&self.start(launch).await).await
    }

    /// Makes a folder of the job's user, with these files.
    fn folder(&self, name: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.dir.path().join(name);
        fs::create_dir(&folder).unwrap();
        for (path, content) in files {
            fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
            fs::write(folder.join(path), content).unwrap();
        }
        for entry in walkdir::WalkDir::new(&folder) {
            files::give(
                entry.unwrap().path(),
                self.sandboxes.owner().filter(|_| self.spec.image.is_some()),
            )
            .unwrap();
        }
        folder
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        #[tokio::main(flavor = "current_thread")]
        async fn clear(sandboxes: Sandboxes) {
            sandboxes.purge().await.unwrap();
        }
        let sandboxes =
            Sandboxes::with(self.sandboxes.0.settings.clone(), self.sandboxes.0.abilities);
        let cleared = std::thread::spawn(|| clear(sandboxes)).join();
        assert!(cleared.is_ok() || std::thread::panicking());
    }
}

fn steps(steps: impl Into<Vec<Step>>) -> Launch {
    Launch {
        steps: steps.into(),
        env: vec![("PATH".into(), "/usr/bin:/bin".into())],
        attached: true,
        ..Launch::default()
    }
}

fn script(script: &str) -> Launch {
    steps([Step::shell(script, LONG, Role::Command)])
}

#[derive(Debug)]
struct Ran {
    outcome: Outcome,
    stdout: String,
    stderr: String,
}

impl Ran {
    #[track_caller]
    fn ok(&self) -> &str {
        assert_eq!(self.outcome, SUCCESS, "{self:?}");
        &self.stdout
    }

    #[track_caller]
    fn problem(&self) -> &str {
        match &self.outcome {
            Outcome::SetupFailed { problem } | Outcome::Lost { problem } => &problem.message,
            _ => panic!("{self:?}"),
        }
    }
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future).await.expect("it happens in time")
}

async fn until(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

async fn finish(sandbox: &Sandbox) -> Ran {
    let (mut reader, mut stdout, mut stderr) = (sandbox.output(0), Vec::new(), Vec::new());
    while let Some(piece) = soon(reader.next()).await.unwrap() {
        match piece {
            Output::Data(Stream::Stdout, bytes) => stdout.extend(bytes),
            Output::Data(Stream::Stderr, bytes) => stderr.extend(bytes),
            Output::Cut(_) => panic!("the output is cut"),
        }
    }
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { outcome: sandbox.wait().await.outcome, stdout: text(stdout), stderr: text(stderr) }
}

async fn first_output(sandbox: &Sandbox) {
    assert!(soon(sandbox.output(0).next()).await.unwrap().is_some());
}

/// Whether any process of the machine has `word` in its arguments.
fn is_running(word: &str) -> bool {
    let arguments = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    arguments.into_iter().any(|arguments| String::from_utf8_lossy(&arguments).contains(word))
}
