//! `stack.toml`, checked against the template before anything is built.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Parameters that the deploy works out.
const DERIVED: [&str; 3] = ["Grants", "ImageBucket", "ImageVersion"];
/// A Lambda's whole environment holds 4 KiB, measured as JSON: the grants' quotes count twice.
const GRANTS_BYTES: usize = 2400;
/// What a bucket's name has room for, beside the account and the region.
pub const NAME_BYTES: usize = 28;

pub type Parameters = BTreeMap<String, String>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub name: String,
    pub region: String,
    pub warm_store: Option<PathBuf>,
    #[serde(default)]
    parameters: BTreeMap<String, Value>,
    #[serde(default)]
    grants: Vec<Grant>,
}

/// Checked here because the API would not start with a grant that it cannot read.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    name: String,
    project_id: String,
    environment: String,
    path: String,
    projects: Vec<String>,
    callers: Vec<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| {
            format!("cannot read {}; start from stack.example.toml", path.display())
        })?;
        let mut config = Self::parse(&text).with_context(|| format!("bad {}", path.display()))?;
        config.warm_store = config.warm_store.map(|lockfile| path.with_file_name(lockfile));
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text)?;
        // Image Builder lowers the case of names in its ARNs, which the template matches on.
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        ensure!(
            config.name.starts_with(|c: char| c.is_ascii_lowercase())
                && config.name.chars().all(allowed)
                && config.name.len() <= NAME_BYTES,
            "`name` takes up to {NAME_BYTES} of a-z, 0-9 and -, and starts with a letter"
        );
        for pattern in config.grants.iter().flat_map(|g| g.projects.iter().chain(&g.callers)) {
            globset::Glob::new(pattern)?;
        }
        Ok(config)
    }

    /// Every parameter but the image's. Defaults are spelt out, so that a line taken out of the
    /// file goes back to its default.
    pub fn parameters(&self, template: &Value) -> Result<Parameters> {
        let declared =
            template["Parameters"].as_object().context("the template has no parameters")?;
        let settable = |name: &str| declared.contains_key(name) && !DERIVED.contains(&name);
        if let Some(unknown) = self.parameters.keys().find(|name| !settable(name)) {
            bail!("`{unknown}` is not a parameter that can be set: see docs/deploying.md");
        }
        let mut parameters = Parameters::new();
        for (name, declaration) in declared.iter().filter(|(name, _)| settable(name)) {
            let value = self.parameters.get(name).or(declaration.get("Default"));
            let value = value
                .with_context(|| format!("set `{name}`: {}", text(&declaration["Description"])))?;
            parameters.insert(name.clone(), text(value));
        }

        for group in ["Heavy", "Light"] {
            let (min, max) = (format!("{group}Min"), format!("{group}Max"));
            ensure!(
                number(&parameters, &min)? <= number(&parameters, &max)?,
                "`{min}` is above `{max}`"
            );
        }
        let mut ranges = BTreeSet::new();
        for range in parameters["AllowedCidrs"].split(',') {
            ensure!(
                is_range(range),
                "`AllowedCidrs` has {range:?}: write a range as 203.0.113.0/24 or 203.0.113.7/32"
            );
            ensure!(ranges.insert(range), "`AllowedCidrs` has {range} twice");
        }
        let grants = serde_json::to_string(&self.grants)?;
        let size = serde_json::to_string(&grants)?.len();
        ensure!(
            size <= GRANTS_BYTES,
            "the grants take {size} bytes and the limit is {GRANTS_BYTES}: name callers by pattern"
        );
        ensure!(
            self.grants.is_empty() || !parameters["InfisicalIdentity"].is_empty(),
            "grants need the parameter `InfisicalIdentity`"
        );
        parameters.insert("Grants".into(), grants);
        Ok(parameters)
    }
}

/// EC2 would widen `203.0.113.7/24` to its whole network without a word.
fn is_range(range: &str) -> bool {
    let parsed = range.split_once('/').and_then(|(address, prefix)| {
        Some((address.parse::<Ipv4Addr>().ok()?, prefix.parse::<u32>().ok()?))
    });
    parsed.is_some_and(|(address, prefix)| {
        prefix <= 32 && address.to_bits().trailing_zeros() >= 32 - prefix
    })
}

pub fn number(parameters: &Parameters, name: &str) -> Result<u32> {
    parameters[name].parse().with_context(|| format!("`{name}` must be a whole number"))
}

/// A value as CloudFormation takes it.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const HEAD: &str = "name = 'testbed'\nregion = 'eu-west-1'\n[parameters]\n";
    const GRANT: &str = "[[grants]]\nname = 'ci'\nproject_id = 'p'\nenvironment = 'dev'\n\
                         path = '/'\nprojects = ['shop']\ncallers = ['*']\n";

    fn parameters(text: &str) -> Result<Parameters> {
        Config::parse(text)?.parameters(&crate::deploy::template::load()?)
    }

    /// The example's parameters, with one of them changed.
    pub fn example(name: &str, value: &str) -> Parameters {
        let mut example = parameters(include_str!("../../../stack.example.toml")).unwrap();
        example.insert(name.into(), value.into());
        example
    }

    #[test]
    fn lists_are_joined_and_defaults_spelt_out() {
        let lines = "AllowedCidrs = ['10.0.0.0/8', '192.0.2.1/32']\nInfisicalIdentity = 'i'\n";
        let parameters = parameters(&format!("{HEAD}{lines}{GRANT}")).unwrap();
        assert_eq!(parameters["AllowedCidrs"], "10.0.0.0/8,192.0.2.1/32");
        assert_eq!(parameters["HeavyMax"], "8");
        assert!(parameters["Grants"].starts_with(r#"[{"name":"ci","project_id":"p","#));
    }

    #[test]
    fn the_largest_grants_leave_room_for_the_rest_of_the_environment() {
        let template = crate::deploy::template::load().unwrap();
        let levels = [
            &template["Globals"]["Function"],
            &template["Resources"]["FallbackFunction"]["Properties"],
        ];
        let variables = levels.map(|level| level["Environment"]["Variables"].as_object().unwrap());
        let size = |(name, value): (&String, &Value)| {
            // An id has 36 bytes, and a name that is made from the stack's up to 64.
            let is_parameter = template["Parameters"].get(text(&value["Ref"])).is_some();
            let value = "x".repeat(if is_parameter { 36 } else { 64 });
            format!("{name:?}:{value:?},").len()
        };
        let rest: usize = variables.into_iter().flatten().map(size).sum();
        assert!(rest + GRANTS_BYTES <= 4096, "{rest}");
    }

    #[test]
    fn a_mistake_is_named() {
        let good = format!("{HEAD}AllowedCidrs = ['10.0.0.0/8']\n");
        for (text, says) in [
            (HEAD.to_owned(), "set `AllowedCidrs`"),
            (format!("{HEAD}AllowedCidrs = []"), "write a range"),
            (good.replace("/8", ""), "write a range"),
            (good.replace("/8", "/33"), "write a range"),
            (good.replace("0/8", "7/8"), "write a range"),
            (good.replace("/8'", "/8', '10.0.0.0/8'"), "10.0.0.0/8 twice"),
            (good.replace("testbed", "Testbed"), "`name` takes"),
            (format!("{good}HeavyMaks = 1"), "`HeavyMaks` is not a parameter"),
            (format!("{good}ImageVersion = '1.0.0'"), "`ImageVersion` is not a parameter"),
            (format!("{good}LightMin = 5"), "`LightMin` is above `LightMax`"),
            (format!("{good}HeavyMax = 'many'"), "`HeavyMax` must be a whole number"),
            (format!("{good}{GRANT}"), "need the parameter `InfisicalIdentity`"),
            (format!("{good}{}", GRANT.replace("callers", "caller")), "unknown field `caller`"),
            (format!("{good}{}", GRANT.replace('*', "[")), "error parsing glob"),
            (format!("{good}{}", GRANT.repeat(22)), "the limit is 2400"),
        ] {
            let error = format!("{:#}", parameters(&text).unwrap_err());
            assert!(error.contains(says), "no {says:?} in {error:?}");
        }
    }
}
