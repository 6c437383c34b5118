//! What a runner does for a preset, worked out from the `testbed.toml` of its commit.
//!
//! The CLI has checked that file in full, so this reads only the keys that it needs.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use testbed_protocol::api::Grant;
use testbed_protocol::{Problem, Setup, limits};

/// GitHub ends a job after six hours, pulling images and reporting included.
const LONGEST: Duration = Duration::from_hours(5);

/// pnpm switches to the version that `packageManager` pins by itself.
const DETECTED_SETUP: &str = "\
set -e
if [ -f pnpm-lock.yaml ]; then
  command -v pnpm >/dev/null || npm install --global pnpm@12
  pnpm install --frozen-lockfile
elif [ -f package-lock.json ] || [ -f npm-shrinkwrap.json ]; then
  npm ci
fi";

const BROWSERS: &str = r#"
playwright=$(find . -path '*/node_modules/.bin/playwright' | head -n 1)
[ -z "$playwright" ] || "$playwright" install --with-deps"#;

#[derive(Deserialize)]
struct Config {
    image: Option<String>,
    before: Option<String>,
    #[serde(default)]
    setup: Setup,
    #[serde(default)]
    presets: BTreeMap<String, Preset>,
}

#[derive(Deserialize)]
struct Preset {
    run: String,
    image: Option<String>,
    #[serde(default = "default_timeout", with = "testbed_protocol::duration")]
    timeout: Duration,
    #[serde(default)]
    postgres: bool,
    #[serde(default)]
    docker: bool,
    #[serde(default)]
    secrets: Vec<String>,
}

fn default_timeout() -> Duration {
    limits::DEFAULT_TIMEOUT
}

/// The stack's choices for what a config leaves open.
pub struct Images {
    pub job: String,
    pub postgres: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub image: String,
    pub postgres_image: Option<String>,
    /// In order. The last is the command, and the failure of any other is `setup_failed`.
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    /// For `sh -c`, in the repository's root.
    pub script: String,
    pub seconds: u64,
    pub grants: Vec<Grant>,
}

impl Recipe {
    /// `granted` is what the job's claim was allowed: a commit cannot add to it.
    pub fn new(
        config: &str,
        preset: &str,
        granted: &[Grant],
        images: &Images,
    ) -> Result<Self, Problem> {
        let config: Config = toml::from_str(&config.replace("\r\n", "\n")).map_err(|error| {
            Problem::plain(format!("the commit's testbed.toml is broken: {}", error.message()))
        })?;
        let Some(chosen) = config.presets.get(preset) else {
            return Err(Problem::plain(format!(
                "the commit's testbed.toml has no preset `{preset}`"
            )));
        };
        if chosen.docker {
            return Err(Problem::plain("only a box gives a job Docker"));
        }

        let step = |name: &str, script: &str, limit: Duration, names: &[String]| {
            let grant = |name: &String| {
                let found = granted.iter().find(|grant| grant.name == *name).cloned();
                found.ok_or_else(|| {
                    Problem::plain(format!("the job was not given the grant `{name}`"))
                })
            };
            let grants = names.iter().map(grant).collect::<Result<_, Problem>>()?;
            let seconds = limit.as_secs().max(1);
            Ok(Step { name: name.into(), script: script.into(), seconds, grants })
        };
        let setup = &config.setup;
        let steps = [
            setup
                .enabled
                .then(|| step("set-up", &setup_script(setup), setup.timeout, &setup.secrets)),
            config
                .before
                .as_ref()
                .map(|before| step("`before`", before, setup.timeout, &chosen.secrets)),
            Some(step("the command", &chosen.run, chosen.timeout, &chosen.secrets)),
        ];
        let recipe = Self {
            image: chosen.image.as_ref().or(config.image.as_ref()).unwrap_or(&images.job).clone(),
            postgres_image: chosen.postgres.then(|| images.postgres.clone()),
            steps: steps.into_iter().flatten().collect::<Result<_, Problem>>()?,
        };
        if recipe.longest() > LONGEST {
            let limit = humantime::format_duration(LONGEST);
            return Err(Problem::plain(format!(
                "its time limits add up to more than a runner's {limit}"
            )));
        }
        Ok(recipe)
    }

    pub fn longest(&self) -> Duration {
        Duration::from_secs(self.steps.iter().fold(0, |sum, step| step.seconds.saturating_add(sum)))
    }
}

fn setup_script(setup: &Setup) -> String {
    match (&setup.run, setup.browsers.as_deref()) {
        (Some(run), _) => run.clone(),
        (None, Some([])) => DETECTED_SETUP.into(),
        (None, browsers) => {
            let quoted = browsers.unwrap_or_default().iter();
            let quoted = quoted.map(|name| format!(" '{}'", name.replace('\'', r"'\''")));
            [DETECTED_SETUP.into(), BROWSERS.into()].into_iter().chain(quoted).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(name: &str) -> Grant {
        Grant {
            name: name.into(),
            project_id: "p".into(),
            environment: "dev".into(),
            path: "/".into(),
        }
    }

    fn recipe(config: &str) -> Result<Recipe, Problem> {
        let images = Images { job: "node".into(), postgres: "postgres".into() };
        Recipe::new(config, "e2e", &[grant("ci"), grant("npm")], &images)
    }

    #[test]
    fn each_step_has_its_own_limit_and_grants() {
        let config = "\u{feff}image = 'a'\r\nbefore = '''\r\nbuild\r\n'''\r\n\
            setup = { run = 'sync', secrets = ['npm'], timeout = '5m', env = ['A'] }\r\n\
            presets.e2e = { run = 'test', image = 'b', postgres = true, secrets = ['ci'], timeout = '1m' }";
        let recipe = recipe(config).unwrap();
        let steps: Vec<_> =
            recipe.steps.iter().map(|s| (s.script.as_str(), s.seconds, s.grants.clone())).collect();
        assert_eq!(
            steps,
            [
                ("sync", 300, vec![grant("npm")]),
                ("build\n", 300, vec![grant("ci")]),
                ("test", 60, vec![grant("ci")]),
            ]
        );
        assert_eq!(
            (recipe.image.as_str(), recipe.postgres_image.as_deref()),
            ("b", Some("postgres"))
        );
    }

    #[test]
    fn set_up_is_detected_unless_it_is_off() {
        let first = |setup: &str| {
            recipe(&format!("presets.e2e.run = 'test'\n{setup}")).unwrap().steps.remove(0).script
        };
        assert!(first("").ends_with("install --with-deps"));
        assert!(first("setup.browsers = [\"we'bkit\"]").ends_with(r"--with-deps 'we'\''bkit'"));
        assert_eq!(first("setup.browsers = []"), DETECTED_SETUP);
        assert_eq!(first("setup.enabled = false"), "test");
    }

    #[test]
    fn what_a_runner_cannot_do_is_refused() {
        for (config, says) in [
            ("presets = ", "is broken"),
            ("presets.e2e = { run = 'a', timeout = '18446744073709551615s 1000ms' }", "is broken"),
            ("presets.unit.run = 'a'", "no preset `e2e`"),
            ("presets.e2e = { run = 'a', docker = true }", "Docker"),
            ("presets.e2e = { run = 'a', secrets = ['production'] }", "grant `production`"),
            ("presets.e2e = { run = 'a', timeout = '271m' }", "a runner's 5h"),
        ] {
            let message = recipe(config).unwrap_err().message;
            assert!(message.contains(says), "{message}");
        }
        assert!(recipe("presets.e2e = { run = 'a', timeout = '270m' }").is_ok());
    }
}
