//! The versions of Node and of the package manager that a project asks for.

use anyhow::Result;
use testbed_protocol::Problem;

use super::manifest::{self, Manifest, without_bom};
use crate::layers::inputs::Reader;

type Parser = fn(&str) -> Option<String>;

/// The files that may pin Node, the strongest first.
pub const FILES: [(&str, Parser); 5] = [
    ("mise.toml", in_mise_toml),
    (".mise.toml", in_mise_toml),
    (".tool-versions", in_tool_versions),
    (".node-version", in_version_file),
    (".nvmrc", in_version_file),
];

#[derive(Debug)]
pub struct NodePin {
    file: &'static str,
    text: String,
}

impl NodePin {
    /// The version as mise spells it. `None` is the Node that is there.
    pub fn for_mise(&self) -> Result<Option<String>, Problem> {
        let Self { file, text } = self;
        let version = match text.to_lowercase().as_str() {
            "system" => return Ok(None),
            "lts/*" => "lts".to_owned(),
            "node" | "stable" => "latest".to_owned(),
            other => other.trim_start_matches('v').trim_end_matches(".x").replace("lts/", "lts-"),
        };
        // mise would also take a path, or a commit to build.
        if !is_word(&version) {
            let message = format!("{file} pins Node to {text:?}, which is not a version");
            return Err(Problem::new(message, "write a version such as 24, 24.14.0 or lts/*"));
        }
        Ok(Some(version))
    }
}

/// The name and version in `packageManager`, or else in `devEngines`.
pub fn package_manager(root: &Manifest) -> Option<(&str, Option<&str>)> {
    let (name, version) = match root.text("/packageManager") {
        Some(pin) => pin.split_once('@').unwrap_or((pin, "")),
        None => (
            root.text("/devEngines/packageManager/name")?,
            root.text("/devEngines/packageManager/version").unwrap_or_default(),
        ),
    };
    // A range or a URL is left to the package manager, which reads the pin too.
    let version = version.split('+').next().filter(|version| is_exact(version));
    Some((name, version))
}

/// The first pin of Node that a version manager would find.
pub fn node(reader: &mut Reader, root: &Manifest) -> Result<Option<NodePin>> {
    let pin = |file, text: String| NodePin { file, text };
    for (file, parse) in FILES {
        let bytes = reader.read(file)?.unwrap_or_default();
        if let Some(text) = parse(&String::from_utf8_lossy(without_bom(&bytes))) {
            return Ok(Some(pin(file, text)));
        }
    }
    Ok(root.text("/volta/node").map(|text| pin(manifest::FILE, text.into())))
}

/// Whether `version` is one release, such as `1.2.3` or `1.2.3-beta.1`.
pub fn is_exact(version: &str) -> bool {
    let release = version.split('-').next().unwrap_or_default();
    is_word(version) && release.split('.').map(|part| part.parse::<u32>().is_ok()).eq([true; 3])
}

fn is_word(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || matches!(it, '.' | '-'))
}

fn in_mise_toml(text: &str) -> Option<String> {
    let config: toml::Table = text.parse().ok()?;
    let pin = config.get("tools")?.get("node")?;
    let pin = pin.get(0).unwrap_or(pin);
    Some(pin.get("version").unwrap_or(pin).as_str()?.to_owned())
}

fn in_tool_versions(text: &str) -> Option<String> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        matches!(words.next()?, "node" | "nodejs").then(|| words.next().map(str::to_owned))?
    })
}

fn in_version_file(text: &str) -> Option<String> {
    let mut lines = text.lines().filter_map(|line| line.split('#').next()).map(str::trim);
    lines.find(|line| !line.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_file_gives_its_pin() {
        let pins = [
            in_mise_toml("[tools]\nnode = \"22.1.0\""),
            in_mise_toml("[tools]\nnode = [\"22.1.0\", \"20\"]"),
            in_mise_toml("[tools]\nnode = { version = \"22.1.0\" }"),
            in_tool_versions("python 3.12\nnodejs 22.1.0 20.0.0 # both\n"),
            in_version_file("# for CI\r\n22.1.0 # pinned\r\n"),
        ];
        assert_eq!(pins.each_ref().map(Option::as_deref), [Some("22.1.0"); 5]);
        assert_eq!(in_mise_toml("[tools]\nuv = \"1\""), None);
        assert_eq!(in_version_file("\n"), None);
    }

    #[test]
    fn a_pin_is_a_version_and_never_a_path_or_a_flag() {
        let for_mise = |text: &str| NodePin { file: ".nvmrc", text: text.into() }.for_mise();
        for (pin, version) in [
            ("v22.1.0", "22.1.0"),
            ("22.x", "22"),
            ("lts/*", "lts"),
            ("lts/Iron", "lts-iron"),
            ("node", "latest"),
        ] {
            assert_eq!(for_mise(pin).unwrap().as_deref(), Some(version));
        }
        assert_eq!(for_mise("system"), Ok(None));
        for bad in ["path:./node", "--help", "ref:main", ">=20"] {
            assert!(for_mise(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_an_exact_package_manager_is_installed_ahead() {
        for (json, pin) in [
            (r#"{"packageManager": "pnpm@10.33.4+sha512.1c67"}"#, Some(("pnpm", Some("10.33.4")))),
            (r#"{"packageManager": "pnpm@https://example.invalid/p.tgz"}"#, Some(("pnpm", None))),
            (
                r#"{"devEngines": {"packageManager": {"name": "pnpm", "version": "^12.0.0"}}}"#,
                Some(("pnpm", None)),
            ),
            ("{}", None),
        ] {
            let root = Manifest::parse("".as_ref(), json.as_bytes()).unwrap();
            assert_eq!(package_manager(&root), pin);
        }
    }
}
