//! One user's machine, with a local fleet that starts on first use and stops with the test.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use testbed_protocol::api::FleetStatus;

use super::{Call, Ran, Repo, Running, lab};

const GITCONFIG: &str = "\
[user]
name = Test
email = test@example.invalid
[init]
defaultBranch = main
[maintenance]
auto = false
";

pub struct World {
    /// A repository named `shop`, on `main`, with one commit that holds `README.md`.
    pub repo: Repo,
    env: BTreeMap<OsString, OsString>,
    root: PathBuf,
    bin: TempDir,
    _folder: TempDir,
}

impl World {
    /// A world whose jobs use the `host` runtime, unless they name an image.
    pub fn new() -> Self {
        Self::under(&std::env::temp_dir())
    }

    /// A world on the lab's XFS volume that can reach the lab's Docker engine.
    pub fn in_lab() -> Self {
        let mut world = Self::under(&lab::xfs());
        world.set_env("DOCKER_HOST", lab::var("DOCKER_HOST"));
        world
    }

    /// A world whose files all lie under `parent`.
    pub fn under(parent: &Path) -> Self {
        let folder = TempDir::with_prefix_in("tb", parent).unwrap();
        let root = folder.path().canonicalize().unwrap();
        fs::create_dir(root.join("user")).unwrap();
        fs::write(root.join("user/.gitconfig"), GITCONFIG).unwrap();

        // A hard link gives the program its real name, and outlives a rebuild.
        let built = Path::new(env!("CARGO_BIN_EXE_testbed-under-test"));
        let bin = TempDir::with_prefix_in("bin", built.parent().unwrap()).unwrap();
        fs::hard_link(built, bin.path().join("testbed")).unwrap();
        let mut path = OsString::from(bin.path());
        path.push(":");
        path.push(std::env::var_os("PATH").unwrap());

        let env: [(&str, OsString); 7] = [
            ("PATH", path),
            ("HOME", root.join("user").into()),
            ("TESTBED_HOME", root.join("state").into()),
            ("TESTBED_LOCAL", "1".into()),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            // No test may reach the machine's own Docker engine.
            ("DOCKER_HOST", { format!("unix://{}/no-docker.sock", root.display()).into() }),
        ];
        let env = BTreeMap::from(env.map(|(name, value)| (OsString::from(name), value)));
        let world = Self {
            repo: Repo::at(root.join("shop"), env.clone().into_iter().collect()),
            env,
            root,
            bin,
            _folder: folder,
        };
        let repo = world.empty_repo("shop");
        repo.write("README.md", "A shop.\n").commit("Start");
        world
    }

    /// Another repository, with no commits yet.
    pub fn empty_repo(&self, name: &str) -> Repo {
        fs::create_dir_all(self.path(name)).unwrap();
        let repo = self.existing_repo(self.path(name));
        repo.git(&["init", "--quiet"]);
        repo
    }

    /// A worktree that the test made by other means, such as `git clone`.
    pub fn existing_repo(&self, root: PathBuf) -> Repo {
        Repo::at(root, self.env.clone().into_iter().collect())
    }

    /// Sets a variable for every later call.
    pub fn set_env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().into());
    }

    /// A scratch path outside the repository.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// `TESTBED_HOME`.
    pub fn home(&self) -> PathBuf {
        self.path("state")
    }

    /// The program under test.
    pub fn binary(&self) -> PathBuf {
        self.bin.path().join("testbed")
    }

    /// Writes local mode's settings, which it reads when it starts.
    pub fn settings(&self, toml: &str) -> &Self {
        let folder = self.home().join("local");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("settings.toml"), toml).unwrap();
        self
    }

    /// Any program, with this world's environment, in the repository.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Call {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env);
        command.current_dir(self.repo.root());
        Call::new(command)
    }

    /// `testbed ARGS`, not yet started.
    pub fn testbed(&self, args: &[&str]) -> Call {
        self.program(self.binary()).args(args)
    }

    /// `testbed run FLAGS -- sh -c SCRIPT`, not yet started.
    pub fn shell(&self, flags: &[&str], script: &str) -> Call {
        let run = self.testbed(&["run"]).args(flags);
        run.args(["--", "sh", "-c", script])
    }

    /// Runs a shell script as a job, with `-q`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Ran {
        self.shell(&["-q"], script).output()
    }

    /// Runs a shell script as a job, and also returns what `--report` wrote.
    #[track_caller]
    pub fn reported(&self, flags: &[&str], script: &str) -> (Ran, Value) {
        let file = tempfile::NamedTempFile::new_in(&self.root).unwrap();
        let report = ["--report", file.path().to_str().unwrap()];
        let ran = self.shell(&[flags, &report].concat(), script).output();
        match serde_json::from_slice(&fs::read(file.path()).unwrap()) {
            Ok(report) => (ran, report),
            Err(error) => panic!("no report ({error}) after {ran}"),
        }
    }

    /// `testbed local up FLAGS`.
    #[track_caller]
    pub fn up(&self, flags: &[&str]) -> &Self {
        self.testbed(&["local", "up"]).args(flags).output().ok();
        self
    }

    /// `testbed status --json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.testbed(&["status", "--json"]).output().json()
    }

    /// Waits until no slot is held and no job waits.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        super::wait_until("the fleet to be idle", || {
            let status: FleetStatus = serde_json::from_value(self.status()).unwrap();
            let mut slots = status.boxes.iter().flat_map(|found| &found.slots);
            status.queue.is_empty() && slots.all(|slot| slot.job.is_none())
        });
    }

    /// Starts a fleet with one heavy slot, and a job that holds it until its stdin is closed.
    #[track_caller]
    pub fn occupy_the_heavy_slot(&self) -> Running {
        self.up(&["--heavy", "1:1", "--light", "0:0"]);
        let mut holder = self.shell(&["--heavy"], "echo holding; cat").open_stdin().spawn();
        holder.wait_for_stdout("holding");
        holder
    }

    /// A gate for jobs on the `host` runtime, shut at first.
    pub fn gate(&self, name: &str) -> Gate {
        Gate(self.path(&format!("{name}.gate")))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            print_logs(&self.home());
        }
        let mut down = self.testbed(&["local", "down"]).cwd("/").into_command();
        let _ = down.output();
    }
}

/// Shows the end of local mode's logs beside a failed assertion.
fn print_logs(home: &Path) {
    let files = walkdir::WalkDir::new(home).max_depth(4).into_iter();
    for file in files.flatten().map(walkdir::DirEntry::into_path) {
        if file.extension().is_some_and(|suffix| suffix == "log")
            && let Ok(text) = fs::read_to_string(&file)
        {
            let lines: Vec<&str> = text.lines().collect();
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- {}\n{tail}", file.display());
        }
    }
}

/// Holds a job at a point of its script until the test lets it pass.
pub struct Gate(PathBuf);

impl Gate {
    /// The shell code that waits.
    pub fn wait(&self) -> String {
        format!("until [ -e '{}' ]; do sleep 0.05; done", self.0.display())
    }

    pub fn open(&self) {
        fs::write(&self.0, "").unwrap();
    }
}
