//! The project's own lifecycle scripts. They read source, so they run in each job and not in set-up.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::Manager;
use super::manifest::Manifest;

/// Programs that run the program named after them.
const RUNNERS: &[&str] = &[
    "npx",
    "pnpx",
    "pnx",
    "pnpm",
    "npm",
    "yarn",
    "exec",
    "dlx",
    "-y",
    "--yes",
    "--no",
    "--no-install",
];

#[derive(Debug, PartialEq)]
pub struct Script {
    pub folder: PathBuf,
    pub event: &'static str,
    pub command: String,
    pub package: String,
    pub version: String,
}

/// The scripts that an install runs for one package, in order, less the chores.
pub fn of(manifest: &Manifest, manager: Manager, has_binding: bool) -> Vec<Script> {
    let is_root = manifest.folder.as_os_str().is_empty();
    let events = [
        ("pnpm:devPreinstall", manager == Manager::Pnpm && is_root),
        ("preinstall", true),
        ("install", true),
        ("postinstall", true),
        ("prepublish", manager == Manager::Npm && is_root),
        ("preprepare", true),
        ("prepare", true),
        ("postprepare", true),
    ];
    let written = |event: &str| manifest.text(&format!("/scripts/{event}"));
    let implies_build =
        has_binding && written("preinstall").is_none() && manifest.json["gypfile"] != false;
    let field = |pointer| manifest.text(pointer).unwrap_or_default().to_owned();
    let script = |(event, applies)| {
        let implied = (event == "install" && implies_build).then_some("node-gyp rebuild");
        let command = written(event).or(implied)?;
        (applies && !is_chore(command)).then(|| Script {
            folder: manifest.folder.clone(),
            event,
            command: command.to_owned(),
            package: field("/name"),
            version: field("/version"),
        })
    };
    events.into_iter().filter_map(script).collect()
}

/// The packages, each after those that it depends on, and otherwise the root last.
pub fn in_order(members: &[Manifest]) -> Vec<&Manifest> {
    let named = members.iter().filter_map(|member| Some((member.text("/name")?, member)));
    let named: BTreeMap<&str, &Manifest> = named.collect();
    let (roots, others): (Vec<_>, Vec<_>) =
        members.iter().partition(|it| it.folder.as_os_str().is_empty());

    // A depth-first walk with its own stack: a package is pushed again as `ready` below its dependencies.
    let mut stack: Vec<_> = others.into_iter().chain(roots).rev().map(|it| (it, false)).collect();
    let mut seen = BTreeSet::new();
    let mut ordered = Vec::new();
    while let Some((member, ready)) = stack.pop() {
        if ready {
            ordered.push(member);
        } else if seen.insert(&member.folder) {
            stack.push((member, true));
            stack.extend(member.dependencies().filter_map(|name| Some((*named.get(name)?, false))));
        }
    }
    ordered
}

/// Whether `script` does no more than install git hooks or check the package manager. In doubt, it does more.
fn is_chore(script: &str) -> bool {
    let script = [">/dev/null", "> /dev/null", "2>&1"]
        .iter()
        .fold(script.replace("2>/dev/null", ""), |script, quiet| script.replace(quiet, ""));
    let script = script.replace("&&", ";").replace("||", ";");
    if script.contains(['$', '`', '|', '&', '<', '>', '(']) {
        return false;
    }
    script.split([';', '\n']).all(|command| {
        let words: Vec<&str> =
            command.split_whitespace().skip_while(|word| RUNNERS.contains(word)).collect();
        let Some((program, arguments)) = words.split_first() else {
            return command.trim().is_empty();
        };
        let program =
            program.rsplit("node_modules/.bin/").next().and_then(|it| it.split('@').next());
        matches!(
            (program.unwrap_or_default(), arguments),
            ("husky" | "simple-git-hooks" | "only-allow" | "is-ci" | "true" | ":", _)
                | ("lefthook" | "pre-commit" | "prek", ["install", ..])
                | (
                    "git",
                    ["config", "core.hooksPath", _] | ["config", "--local", "core.hooksPath", _]
                )
                | ("node", [".husky/install.mjs"])
                | ("exit", ["0"])
        )
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn manifest(folder: &str, json: &str) -> Manifest {
        Manifest::parse(Path::new(folder), json.as_bytes()).unwrap()
    }

    #[test]
    fn only_hooks_and_checks_of_the_package_manager_are_chores() {
        for chore in [
            "",
            "husky",
            "husky install .config/husky",
            "is-ci || husky",
            "husky || true",
            "npx only-allow pnpm",
            "npx -y only-allow@1.2.1 pnpm",
            "pnpm exec simple-git-hooks",
            "./node_modules/.bin/lefthook install -f > /dev/null 2>&1",
            "git config core.hooksPath .githooks 2>/dev/null || exit 0",
            "node .husky/install.mjs",
        ] {
            assert!(is_chore(chore), "{chore}");
        }
        for work in [
            "husky && pnpm build",
            "husky; prisma generate",
            "husky\ntsc",
            "husky & tsc",
            "husky $(node generate.js)",
            "true > src/flag",
            "husky-like",
            "lefthook run generate",
            "git config user.name x",
            "patch-package",
            "pnpm",
            "exit 1",
        ] {
            assert!(!is_chore(work), "{work}");
        }
    }

    #[test]
    fn a_package_runs_its_scripts_in_the_order_of_an_install() {
        let root = manifest(
            "",
            r#"{"scripts": {"prepare": "c", "test": "no", "postinstall": "b", "prepublish": "npm only",
                "preinstall": "npx only-allow pnpm", "pnpm:devPreinstall": "a"}}"#,
        );
        let commands = |manager| {
            of(&root, manager, false).into_iter().map(|it| it.command).collect::<Vec<_>>()
        };
        assert_eq!(commands(Manager::Pnpm), ["a", "b", "c"]);
        assert_eq!(commands(Manager::Npm), ["b", "npm only", "c"]);
    }

    #[test]
    fn a_binding_implies_a_build_unless_the_package_says_otherwise() {
        let commands = |json| {
            of(&manifest("addon", json), Manager::Npm, true)
                .into_iter()
                .map(|it| it.command)
                .collect::<Vec<_>>()
        };
        assert_eq!(commands("{}"), ["node-gyp rebuild"]);
        assert_eq!(commands(r#"{"scripts": {"install": "make"}}"#), ["make"]);
        assert!(commands(r#"{"gypfile": false}"#).is_empty());
    }

    #[test]
    fn dependencies_come_first_and_a_cycle_ends() {
        let members = [
            manifest("", r#"{"name": "root"}"#),
            manifest("app", r#"{"name": "app", "dependencies": {"ui": "*", "left-pad": "1"}}"#),
            manifest("core", r#"{"name": "core", "devDependencies": {"ui": "*"}}"#),
            manifest("ui", r#"{"name": "ui", "dependencies": {"core": "*"}}"#),
        ];
        let folders: Vec<_> =
            in_order(&members).iter().map(|it| it.folder.to_str().unwrap()).collect();
        assert_eq!(folders, ["core", "ui", "app", ""]);
    }
}
