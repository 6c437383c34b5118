//! The layers of a pnpm or npm project.
//!
//! In a container there are three, so that a new lockfile downloads neither Node nor a browser again:
//! tools, browsers and dependencies. The host has the caller's own tools, browsers and store.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Manager, NodeProject};
use crate::layers::builder::Builder;
use crate::layers::inputs::Inputs;
use crate::layers::recipe::{Env, Recipe, script_step, variable};
use crate::layers::shelf::Pin;
use crate::layers::{Prepared, Requester, host, store};
use crate::sandbox::{HOME, Role, Step, WORKSPACE};

const TOOLS: &str = include_str!("../scripts/tools.sh");
const BROWSERS: &str = include_str!("../scripts/browsers.sh");
const INSTALL: &str = include_str!("../scripts/install.sh");
const LIFECYCLE: &str = include_str!("../scripts/lifecycle.sh");

const SKIP_BROWSERS: &str = "PLAYWRIGHT_SKIP_BROWSER_DOWNLOAD";

impl NodeProject {
    pub async fn prepare(
        &self,
        inputs: &Inputs,
        builder: &Builder<'_, impl Requester>,
    ) -> Result<Prepared> {
        let mut prepared = match builder.request.sandbox.container() {
            Some(_) => self.in_container(inputs, builder).await?,
            None => self.on_host(inputs, builder).await?,
        };
        // Without a layer nothing is installed, or the job's own install runs the scripts.
        if prepared.key.is_some() {
            prepared.steps.extend(self.steps(builder));
        }
        Ok(prepared)
    }

    async fn in_container(
        &self,
        inputs: &Inputs,
        builder: &Builder<'_, impl Requester>,
    ) -> Result<Prepared> {
        let sandbox = builder.request.sandbox;
        let (home, store) = (sandbox.inside(HOME), sandbox.inside(store::MOUNT));
        let mut path =
            OsString::from(format!("{0}/.testbed/bin:{0}/.testbed/node:", home.display()));
        path.push(sandbox.image_var("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin"));
        let mut env = vec![variable("PATH", path)];
        env.extend(self.pnpm_settings(&store.join("store")));

        let node = self.node.as_ref().map(|pin| pin.for_mise()).transpose()?.flatten();
        let versions = [self.version.clone(), node].map(Option::unwrap_or_default);
        let tools = Recipe {
            title: format!("installing Node and {}", self.manager.program()),
            hint: "check the project's pins and that the image has Node, or run without dependencies: `testbed run --no-setup`".into(),
            script: TOOLS,
            arguments: [self.manager.program().into(), store.clone().into()].into_iter().chain(versions.map(OsString::from)).collect(),
            env: env.clone(),
            ..Recipe::default()
        };
        let tools = builder.layer(&tools).await?;
        let browsers = self.browsers(&tools, &env, builder).await;

        let mut install = self.install(inputs, "container", &store.join("store"), &env);
        install.below.push(tools.clone());
        install.env.extend([
            // They have their own layer, whatever package would download them.
            variable(SKIP_BROWSERS, "1"),
            // Not in the layer: no job reads them again.
            variable("npm_config_cache", "/tmp/npm"),
            variable("NODE_DISABLE_COMPILE_CACHE", "1"),
        ]);
        install.uses_store = self.manager == Manager::Pnpm;
        let dependencies = builder.layer(&install).await?;

        if browsers.is_some() {
            env.push(variable("PLAYWRIGHT_BROWSERS_PATH", home.join(".cache/ms-playwright")));
        }
        let below = browsers.into_iter().chain([tools]).collect();
        let mut prepared = builder.attach(dependencies, below, install.uses_store).await?;
        prepared.env = env;
        Ok(prepared)
    }

    /// Most jobs start no browser, so none fails for the lack of one.
    async fn browsers(
        &self,
        tools: &Pin,
        env: &Env,
        builder: &Builder<'_, impl Requester>,
    ) -> Option<Pin> {
        let request = &builder.request;
        let named = request.env.setup.get(SKIP_BROWSERS).map(|value| value.to_string_lossy());
        let skip = named.as_deref().or(request.sandbox.image_var(SKIP_BROWSERS));
        let wanted = &request.spec.setup.browsers;
        if self.playwright.is_empty()
            || wanted.as_ref().is_some_and(Vec::is_empty)
            || !matches!(skip, None | Some("" | "0" | "false"))
        {
            return None;
        }
        let arguments =
            [self.playwright.join(" ")].into_iter().chain(wanted.iter().flatten().cloned());
        let recipe = Recipe {
            title: "installing Playwright's browsers".into(),
            hint: "choose them, or none, with `[setup] browsers`".into(),
            script: BROWSERS,
            arguments: arguments.map(OsString::from).collect(),
            env: env.clone(),
            below: vec![tools.clone()],
            ..Recipe::default()
        };
        builder.optional_layer(&recipe).await
    }

    async fn on_host(
        &self,
        inputs: &Inputs,
        builder: &Builder<'_, impl Requester>,
    ) -> Result<Prepared> {
        let (caller, program) = (&builder.request.env.inherited, self.manager.program());
        if host::find(caller, program).is_none() {
            let lockfile = self.lockfile;
            let note = format!(
                "running without dependencies: {lockfile} needs {program}, which is not on your PATH"
            );
            builder.requester.note(&note);
            return Ok(Prepared::default());
        }
        // Left to itself, pnpm would start a new store inside the workspace, which is a mount of its own.
        let store = host::pnpm_store(caller);
        let mut env = self.pnpm_settings(&store);
        // pnpm 10 reads only npm's variables. npm warns of each that it does not know.
        let major =
            self.version.as_ref().and_then(|version| version.split('.').next()?.parse().ok());
        if self.manager == Manager::Pnpm && major.unwrap_or(0) < 11 {
            env.push(variable("npm_config_store_dir", &store));
        }
        let mut install = self.install(inputs, "host", &store, &env);
        install.programs = vec!["node", program];
        let mut prepared = builder.layer_or_step(&install).await?;
        prepared.env = env;
        Ok(prepared)
    }

    fn install<'a>(
        &self,
        inputs: &'a Inputs,
        runtime: &str,
        store: &Path,
        env: &Env,
    ) -> Recipe<'a> {
        let program = self.manager.program();
        Recipe {
            title: format!("installing dependencies from {}", self.lockfile),
            hint: format!(
                "if the lockfile is out of date, run `{program} install`; if the install reads other files, list them in \
                 `[setup] inputs`; to run without dependencies, use `testbed run --no-setup`"
            ),
            script: INSTALL,
            arguments: vec![program.into(), store.into(), runtime.into()],
            inputs: Some(inputs),
            env: env.clone(),
            uses_secrets: true,
            ..Recipe::default()
        }
    }

    /// These outrank the project's own settings. A job's files are newer than the layer, and pnpm would
    /// answer that with an install before every script.
    fn pnpm_settings(&self, store: &Path) -> Env {
        match self.manager {
            Manager::Pnpm => vec![
                variable("pnpm_config_store_dir", store),
                variable("pnpm_config_verify_deps_before_run", "false"),
            ],
            Manager::Npm => Vec::new(),
        }
    }

    /// What a fresh install would do with the project's own source.
    fn steps(&self, builder: &Builder<'_, impl Requester>) -> Vec<Step> {
        let root = builder.request.sandbox.inside(WORKSPACE);
        let setup = &builder.request.spec.setup;
        let wanted = |_: &_| setup.lifecycle_scripts;
        let step = |name: String, script, arguments: Vec<OsString>, folder: &PathBuf| {
            let step = script_step(name, script, arguments, setup.timeout, Role::Prepare);
            Step { cwd: folder.into(), ..step }
        };
        let scripts = self.scripts.iter().filter(wanted).map(|script| {
            let manifest = script.folder.join(super::manifest::FILE);
            let texts = [
                self.manager.program(),
                script.event,
                &script.package,
                &script.version,
                &script.command,
            ];
            let arguments = [root.clone().into()].into_iter().chain(texts.map(OsString::from));
            let name = format!("the {} script of {}", script.event, manifest.display());
            step(name, LIFECYCLE, arguments.collect(), &script.folder)
        });
        let mut steps: Vec<Step> = scripts.collect();
        if !self.bins.is_empty() {
            let bins = self.bins.iter().map(OsString::from).collect();
            let chmod = step(
                "linking the project's programs".into(),
                r#"chmod +x -- "$@" 2>/dev/null || :"#,
                bins,
                &PathBuf::new(),
            );
            // A script may run one of them, and may build one.
            if !steps.is_empty() {
                steps.insert(0, chmod.clone());
            }
            steps.push(chmod);
        }
        steps
    }
}
