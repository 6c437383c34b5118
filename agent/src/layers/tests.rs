//! What keeps a layer and what makes a new one; and set-up where the agent has few rights.

use std::fs;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;
use testbed_protocol::limits::{GIB, LOCKFILE_BYTES};
use testbed_protocol::{Outcome, Output, SandboxId, Setup};
use testbed_snapshot::{ScanOptions, Worktree};

use super::plan::Plan;
use super::*;
use crate::sandbox::{Launch, Role, WORKSPACE, testing};

/// A worktree, and the box's verified copy of it.
struct Source {
    folder: TempDir,
    store: testbed_snapshot::Store,
}

impl Source {
    fn new(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let init =
            Command::new("git").args(["init", "--quiet", "repo"]).current_dir(&folder).status();
        assert!(init.unwrap().success());
        let store = testbed_snapshot::Store::open(&folder.path().join("store"), None).unwrap();
        let source = Self { folder, store };
        files.iter().for_each(|(path, text)| source.write(path, text));
        source
    }

    fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join("repo").join(path)
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn tree(&self) -> Tree {
        let worktree = Worktree::discover(&self.path("")).unwrap();
        let snapshot =
            worktree.scan(&self.folder.path().join("state"), &ScanOptions::default()).unwrap();
        let (near, far) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| snapshot.send(near, |_| {}).unwrap());
            self.store.receive(&"shop".parse().unwrap(), far).unwrap()
        })
    }

    fn plan(&self, plans: &Plans) -> Arc<Plan> {
        plans.get(&"shop".parse().unwrap(), &Setup::default(), &self.tree()).unwrap()
    }
}

const LOCKFILE: &str = "\
importers:
  .:
    dependencies:
      ui: {version: 'link:libs/ui'}
  libs/ui: {}
packages:
  copy@file:vendor/copy:
    resolution: {directory: vendor/copy}
";

fn workspace() -> Source {
    Source::new(&[
        ("pnpm-lock.yaml", LOCKFILE),
        (
            "pnpm-workspace.yaml",
            "packages: ['libs/*', '!libs/old']\npatchedDependencies: {a: ./patches/a.patch}",
        ),
        ("package.json", "\u{feff}{\"scripts\": {\"postinstall\": \"generate\"}}"),
        ("patches/a.patch", "patch"),
        ("libs/ui/package.json", r#"{"name": "ui", "bin": "cli.js"}"#),
        ("libs/ui/cli.js", "#!/usr/bin/env node\r\ncode"),
        ("vendor/copy/index.js", "code"),
    ])
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_edit_that_an_install_would_notice_changes_the_inputs() {
    let (source, plans) = (workspace(), Plans::default());
    let mut before = source.plan(&plans).inputs.digest();
    for (path, text, is_noticed) in [
        ("libs/ui/index.js", "source", false),
        ("libs/ui/cli.js", "#!/usr/bin/env node\nother code", false),
        ("libs/ui/fixture/package.json", "not even JSON", false),
        ("libs/old/package.json", "{}", false),
        ("package.json", r#"{"scripts": {"test": "vitest"}}"#, false),
        ("patches/unused.patch", "patch", false),
        ("package.json", r#"{"dependencies": {"a": "1"}}"#, true),
        ("libs/new/package.json", "{}", true),
        ("libs/ui/cli.js", "#!/usr/bin/env tsx\n", true),
        ("libs/ui/.npmrc", "", true),
        ("patches/a.patch", "other patch", true),
        ("vendor/copy/deep/new.js", "", true),
        (".npmrc", "pnpmfile = hooks.cjs", true),
        ("hooks.cjs", "", true),
        (".nvmrc", "24", true),
    ] {
        source.write(path, text);
        let after = source.plan(&plans).inputs.digest();
        assert_eq!(after != before, is_noticed, "{path}: {text}");
        assert_eq!(
            after,
            source.plan(&Plans::default()).inputs.digest(),
            "a kept plan is stale after {path}"
        );
        before = after;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edit_to_source_reads_no_file_again() {
    let (source, plans) = (workspace(), Plans::default());
    let first = source.plan(&plans);
    source.write("libs/ui/index.js", "source");
    assert!(Arc::ptr_eq(&first, &source.plan(&plans)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_linked_setting_is_read_through_its_link() {
    let (source, plans) = (workspace(), Plans::default());
    std::os::unix::fs::symlink("config/npmrc", source.path(".npmrc")).unwrap();
    source.write("config/npmrc", "a=1");
    let before = source.plan(&plans).inputs.digest();
    source.write("config/npmrc", "a=2");
    assert_ne!(source.plan(&plans).inputs.digest(), before);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pinned_package_manager_chooses_the_lockfile() {
    let source = Source::new(&[("pnpm-lock.yaml", ""), ("package-lock.json", "{}")]);
    let lockfiles = || {
        let plan = source.plan(&Plans::default());
        let paths = plan.inputs.iter().map(|(path, _)| path.display().to_string());
        paths.filter(|path| path.contains("lock")).collect::<String>()
    };
    assert_eq!(lockfiles(), "");
    for (pin, lockfile) in
        [("pnpm@12.0.0", "pnpm-lock.yaml"), ("npm@11.0.0", "package-lock.json"), ("yarn@4.0.0", "")]
    {
        source.write("package.json", &format!(r#"{{"packageManager": "{pin}"}}"#));
        assert_eq!(lockfiles(), lockfile);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lockfile_that_is_too_large_is_refused_with_the_limit() {
    let source = Source::new(&[("package.json", "{}")]);
    fs::File::create(source.path("pnpm-lock.yaml")).unwrap().set_len(LOCKFILE_BYTES + 1).unwrap();
    let plan = Plans::default().get(&"shop".parse().unwrap(), &Setup::default(), &source.tree());
    let error = plan.unwrap_err().to_string();
    assert!(error.starts_with("pnpm-lock.yaml passes the limit of 64 MiB"), "{error}");
}

/// A box whose agent may not mount, and stands in for its attempts.
struct PlainBox {
    layers: Layers,
    source: Source,
    spec: JobSpec,
    image: Option<String>,
    _folder: TempDir,
}

impl Requester for PlainBox {
    async fn fresh(&self, spec: &SandboxSpec) -> Result<Sandbox> {
        self.layers.sandboxes.create(&SandboxId::random(), spec).await
    }

    async fn discard(&self, sandbox: Sandbox) -> Result<()> {
        self.layers.sandboxes.destroy(sandbox.id()).await
    }

    async fn secrets(&self) -> Result<Vec<(String, SecretString)>> {
        Ok(vec![("TOKEN".into(), "a-long-secret".into())])
    }

    fn show(&self, output: Bytes) {
        eprint!("{}", String::from_utf8_lossy(&output));
    }

    fn note(&self, _: &str) {}
}

impl PlainBox {
    fn new(image: Option<&str>, source: Source, run: Option<&str>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let sandboxes = testing::without_rights(folder.path());
        let mut spec = JobSpec::default();
        spec.setup.run = run.map(str::to_owned);
        Self {
            layers: Layers::open(folder.path(), sandboxes).unwrap(),
            source,
            spec,
            image: image.map(str::to_owned),
            _folder: folder,
        }
    }

    /// The job's output, and its pins.
    async fn run(&self, script: &str) -> Result<(String, Pins)> {
        let sandbox = self.fresh(&SandboxSpec { image: self.image.clone(), memory: GIB }).await?;
        let ran = self.run_in(&sandbox, script).await;
        self.discard(sandbox).await.and(ran)
    }

    async fn run_in(&self, sandbox: &Sandbox, script: &str) -> Result<(String, Pins)> {
        let mut env = JobEnv::default();
        env.inherited.insert("PATH".into(), std::env::var_os("PATH").unwrap());
        let (project, tree) = ("shop".parse()?, self.source.tree());
        let request =
            Request { project: &project, tree: &tree, spec: &self.spec, env: &env, sandbox };
        let mut prepared = self.layers.prepare(request, self).await?;
        tree.copy_to(&sandbox.upper(WORKSPACE)?)?;
        sandbox.mount(WORKSPACE, &prepared.lowers).await?;
        prepared.steps.push(Step::shell(script, self.spec.setup.timeout, Role::Command));
        let inherited = env.inherited.into_iter().filter(|_| self.image.is_none());
        let env = inherited.chain(prepared.env).collect();
        sandbox.start(Launch { steps: prepared.steps, env, ..Launch::default() }).await?;
        let (mut reader, mut output) = (sandbox.output(0), String::new());
        while let Some(Output::Data(_, bytes)) = reader.next().await? {
            output += std::str::from_utf8(&bytes)?;
        }
        assert_eq!(sandbox.wait().await.outcome, Outcome::Exited { code: 0 }, "{output}");
        Ok((output, prepared.pins))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_namespaces_set_up_runs_in_each_job_at_its_own_path_and_gets_no_secret() {
    let mut plain = PlainBox::new(None, Source::new(&[]), Some("pwd > where; echo installed"));
    for _ in 0..2 {
        let (output, _) = plain.run(r#"[ "$(cat where)" = "$PWD" ]"#).await.unwrap();
        assert_eq!(output, "installed\n");
    }
    assert!(plain.layers.keys().is_empty());

    plain.spec.setup.secrets.push("npm".into());
    let error = plain.run("true").await.err().unwrap();
    assert!(error.to_string().contains("cannot have secrets"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn without_overlays_a_job_gets_a_copy_and_only_an_unused_layer_is_evicted() {
    let run = "cat /proc/sys/kernel/random/uuid | tee stamp > ~/stamp";
    let plain = PlainBox::new(Some("testbed-lab/busybox"), Source::new(&[]), Some(run));
    let job = "cat stamp ~/stamp; echo spoilt | tee stamp > ~/stamp";
    let (first, pins) = plain.run(job).await.unwrap();
    assert_eq!(plain.run(job).await.unwrap().0, first);

    let layers = &plain.layers;
    let recovered = layers.pin(&pins.names());
    drop(pins);
    assert!(layers.evictable().unwrap().is_empty());
    drop(recovered);
    let idle = layers.evictable().unwrap().pop().unwrap();
    let evict = || tokio::task::block_in_place(|| layers.evict(&idle).unwrap());
    let (_, taken_meanwhile) = plain.run("true").await.unwrap();
    assert!(!evict());
    drop(taken_meanwhile);
    assert!(evict() && !idle.path.exists());
    assert_ne!(plain.run(job).await.unwrap().0, first);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn without_overlays_pnpm_installs_and_its_store_can_be_evicted() {
    let source = Source::new(&[
        ("package.json", "{}"),
        ("pnpm-lock.yaml", "lockfileVersion: '9.0'\nimporters:\n  .: {}\n"),
    ]);
    let plain = PlainBox::new(Some("testbed-lab/job"), source, None);
    for version in ["1.0.0", "2.0.0"] {
        plain.source.write("package.json", &format!(r#"{{"version": "{version}"}}"#));
        plain.run("pnpm install").await.unwrap();
        assert_eq!(plain.layers.store.shelf().names().len(), 1);
    }
    let store = plain.layers.evictable().unwrap().pop().unwrap();
    assert_eq!(store.kind, EvictableKind::Fetched);
    assert!(tokio::task::block_in_place(|| plain.layers.evict(&store)).unwrap());
    plain.run("pnpm install").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn a_set_up_that_leaves_a_secret_in_its_home_leaves_no_layer() {
    let plain = PlainBox::new(
        Some("testbed-lab/busybox"),
        Source::new(&[]),
        Some("echo token=$TOKEN > ~/.npmrc"),
    );
    let error = plain.run("true").await.err().unwrap().to_string();
    assert_eq!(error, "set-up wrote the secret TOKEN to home/.npmrc, so nothing of it was kept");
    assert!(plain.layers.keys().is_empty());
}
