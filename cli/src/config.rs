//! `testbed.toml`. Every key is optional, an unknown key is an error, and an error names its line.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use testbed_protocol::{Kind, Problem, Project, Setup, duration, limits};
use testbed_snapshot::Depth;

pub const FILE: &str = "testbed.toml";

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub endpoint: Option<String>,
    pub project: Option<Project>,
    pub image: Option<String>,
    pub env: Vec<Name>,
    pub include: Vec<String>,
    pub history: Depth,
    pub before: Option<String>,
    pub heavy: Vec<String>,
    pub light: Vec<String>,
    pub setup: SetupTable,
    pub presets: BTreeMap<String, Preset>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SetupTable {
    enabled: Option<bool>,
    run: Option<String>,
    inputs: Vec<String>,
    pub env: Vec<Name>,
    secrets: Vec<String>,
    #[serde(deserialize_with = "timeout")]
    timeout: Option<Duration>,
    lifecycle_scripts: Option<bool>,
    browsers: Option<Vec<String>>,
    turbo_cache: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    #[serde(deserialize_with = "script")]
    pub run: String,
    pub kind: Option<Kind>,
    #[serde(default, deserialize_with = "timeout")]
    pub timeout: Option<Duration>,
    pub image: Option<String>,
    #[serde(default)]
    pub env: Vec<Name>,
    #[serde(default)]
    pub postgres: bool,
    #[serde(default)]
    pub docker: bool,
    #[serde(default)]
    pub secrets: Vec<String>,
    #[serde(default)]
    pub artifacts: Vec<String>,
    #[serde(default)]
    pub pull: bool,
    #[serde(default, deserialize_with = "shards")]
    pub shards: Option<u32>,
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = &'static str;

    // The text is not quoted back: it may hold a value that was meant to stay secret.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() || text.contains(|c: char| c == '=' || c.is_whitespace()) {
            return Err("expected the name of a variable");
        }
        Ok(Self(text))
    }
}

impl Config {
    /// The config of the worktree at `root`, or the defaults if it has none.
    pub fn load(root: &Path) -> Result<Self> {
        match std::fs::read_to_string(root.join(FILE)) {
            Ok(text) => Ok(Self::parse(&text)?),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Err(Problem::new(format!("{FILE} is not UTF-8 text"), "save it as UTF-8").into())
            }
            Err(error) => Err(error).with_context(|| format!("cannot read {FILE}")),
        }
    }

    pub fn parse(text: &str) -> Result<Self, Problem> {
        // TOML keeps a carriage return inside a multi-line string, where a shell would trip on it.
        let text = text.replace("\r\n", "\n");
        toml::from_str(&text).map_err(|error| explain(&text, error))
    }

    /// What the box needs to know about set-up.
    pub fn setup(&self) -> Setup {
        let (table, default) = (&self.setup, Setup::default());
        Setup {
            enabled: table.enabled.unwrap_or(default.enabled),
            run: table.run.clone(),
            inputs: table.inputs.clone(),
            secrets: table.secrets.clone(),
            timeout: table.timeout.unwrap_or(default.timeout),
            lifecycle_scripts: table.lifecycle_scripts.unwrap_or(default.lifecycle_scripts),
            browsers: table.browsers.clone(),
            turbo_cache: table.turbo_cache.unwrap_or(default.turbo_cache),
        }
    }

    pub fn preset(&self, name: &str) -> Result<&Preset, Problem> {
        self.presets.get(name).ok_or_else(|| {
            let names: Vec<&str> = self.presets.keys().map(String::as_str).collect();
            let hint = match names[..] {
                [] => format!("add a `[presets.{name}]` table with a `run` key"),
                _ => format!("its presets are: {}", names.join(", ")),
            };
            Problem::new(format!("{FILE} has no preset named `{name}`"), hint)
        })
    }
}

fn explain(text: &str, mut error: toml::de::Error) -> Problem {
    let start = error.span().map_or(0, |span| span.start);
    let before = &text[..text.floor_char_boundary(start)];
    let line = before.matches('\n').count() + 1;
    // Without its input, the error ends with the path of the key instead of an excerpt.
    error.set_input(None);
    let shown = error.to_string();
    let key = match shown.trim_end().rsplit_once("\nin `") {
        Some((_, path)) => Some(path.trim_end_matches('`')),
        None => {
            let line = text.lines().nth(line - 1).unwrap_or_default();
            line.split_once('=').map(|(key, _)| key.trim())
        }
    };
    let place = key.map_or_else(String::new, |key| format!(", in `{key}`"));
    let what = error.message().replace("unknown field", "unknown key");
    let what = what.replace("missing field", "missing key");
    Problem::new(
        format!("{FILE}, line {line}{place}: {what}"),
        "testbed's docs/configuration.md lists every key",
    )
}

/// Reads a duration such as `90s` or `1h 30m`, for flags and config alike.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let longest = humantime::format_duration(limits::LONGEST_TIMEOUT);
    match duration::parse(text) {
        Some(duration) if duration <= limits::LONGEST_TIMEOUT => Ok(duration),
        Some(_) => Err(format!("the limit is {longest}")),
        None => Err("expected a number and a unit, such as 90s, 30m or 2h".into()),
    }
}

pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err("a timeout must be above zero".into()),
        timeout => Ok(timeout),
    }
}

fn timeout<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(value)?;
    parse_timeout(&text).map(Some).map_err(Error::custom)
}

fn shards<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u32>, D::Error> {
    match u32::deserialize(value)? {
        count @ 1..=limits::SHARDS => Ok(Some(count)),
        _ => Err(Error::custom(format!("expected 1 to {}", limits::SHARDS))),
    }
}

/// An empty script would exit 0, and so look like a pass.
fn script<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    match String::deserialize(value)?.trim() {
        "" => Err(Error::custom("expected a command")),
        script => Ok(script.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: &str = r#"
project = "café" # naïve
env = ["TURBO_TEAM"]
history = "full"
before = """
pnpm build
"""

[setup]
run = "uv sync"
timeout = "5m"
turbo_cache = false

[presets.e2e]
run = "pnpm e2e"
kind = "heavy"
"#;

    #[test]
    fn windows_saves_the_same_config() {
        let plain = Config::parse(FULL).unwrap();
        assert_eq!(plain.project.as_ref().unwrap().as_str(), "café");
        assert_eq!(plain.before.as_deref(), Some("pnpm build\n"));
        let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
        assert_eq!(Config::parse(&windows).unwrap(), plain);
    }

    #[test]
    fn set_up_keeps_the_defaults_that_are_not_named() {
        assert_eq!(Config::default().setup(), Setup::default());
        let expected = Setup {
            run: Some("uv sync".into()),
            timeout: Duration::from_secs(300),
            turbo_cache: false,
            ..Setup::default()
        };
        assert_eq!(Config::parse(FULL).unwrap().setup(), expected);
    }

    #[test]
    fn an_error_names_its_line_and_key() {
        for (text, start) in [
            ("\nimgae = 'a'", "line 2, in `imgae`: unknown key `imgae`"),
            ("[setup]\n\nrn = 'a'", "line 3, in `setup`: unknown key `rn`"),
            ("include = [\n'a',\n3]", "line 3, in `include`: invalid type"),
            ("image = acme", "line 1, in `image`: string values must be"),
            ("env = ['A=secret']", "line 1, in `env`: expected the name"),
            ("[presets.a]", "line 1, in `presets.a`: missing key `run`"),
            ("presets.a.run = ' '", "line 1, in `presets.a.run`: expected"),
            ("setup.timeout = '30'", "line 1, in `setup.timeout`: expected"),
            ("setup.timeout = '2d'", "line 1, in `setup.timeout`: the limit"),
            ("setup.timeout = '18446744073709551615s 1000ms'", "line 1, in `setup.timeout`: exp"),
            ("image = 'a'\nimage = 'b'", "line 2, in `image`: duplicate"),
        ] {
            let message = Config::parse(text).unwrap_err().message;
            assert!(message.starts_with(&format!("{FILE}, {start}")), "{message}");
            assert!(!message.contains("secret'"), "{message}");
        }
    }
}
