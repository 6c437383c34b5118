//! What a command's words say about it: the kind of slot it needs, and whether it is testbed itself.
//!
//! This only reads the command. What runs is always the caller's own arguments, untouched.

use testbed_protocol::Kind;

const HEAVY_PHRASES: [&str; 4] = ["build", "e2e", "playwright", "encore test"];

/// Programs that run the program named after them.
const WRAPPERS: [&str; 10] =
    ["command", "env", "exec", "gh", "nice", "nohup", "npx", "sudo", "time", "timeout"];

const SHELLS: [&str; 4] = ["bash", "dash", "sh", "zsh"];

/// The kind that `argv` needs. The project's own phrases come first, and the longest one wins.
pub fn kind(argv: &[String], heavy: &[String], light: &[String]) -> Kind {
    let command: Vec<&str> = argv.iter().flat_map(|arg| words(arg)).collect();
    let length_if_present = |phrase: &str| {
        let phrase: Vec<&str> = words(phrase).collect();
        let present = !phrase.is_empty() && command.windows(phrase.len()).any(|at| at == phrase);
        present.then_some(phrase.len())
    };
    let longest = |phrases: &[String]| phrases.iter().filter_map(|p| length_if_present(p)).max();
    let is_heavy = match (longest(heavy), longest(light)) {
        (None, None) => {
            HEAVY_PHRASES.iter().any(|p| length_if_present(p).is_some()) || runs_act(argv)
        }
        (heavy, light) => heavy >= light,
    };
    if is_heavy { Kind::Heavy } else { Kind::Light }
}

/// Whether the command's program is testbed, under either of its names.
pub fn is_testbed(argv: &[String]) -> bool {
    matches!(program(argv.iter().map(String::as_str)), Some("testbed" | "ci-box"))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// `act` is an ordinary word and the name of a React helper, so it counts only as a program.
fn runs_act(argv: &[String]) -> bool {
    match program(argv.iter().map(String::as_str)) {
        Some(shell) if SHELLS.contains(&shell) => argv
            .iter()
            .skip_while(|arg| !(arg.starts_with('-') && arg.ends_with('c')))
            .nth(1)
            .into_iter()
            .flat_map(|script| script.split([';', '&', '|', '(', '\n']))
            .any(|part| program(part.split_whitespace()) == Some("act")),
        program => program == Some("act"),
    }
}

/// The file name of the program that ends up running, past wrappers and their settings.
fn program<'a>(argv: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let is_setting =
        |arg: &str| arg.contains('=') || arg.starts_with(|c: char| c == '-' || c.is_ascii_digit());
    argv.filter(|arg| !is_setting(arg))
        .filter_map(|arg| arg.rsplit('/').next())
        .find(|name| !WRAPPERS.contains(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argv(line: &str) -> Vec<String> {
        shlex::split(line).unwrap()
    }

    #[test]
    fn builds_and_browser_suites_are_heavy() {
        for line in [
            "pnpm build",
            "pnpm test:e2e",
            "pnpm run build:web",
            "npx playwright test",
            "pnpm -F @shop/e2e test",
            "encore test ./...",
            "act -j test",
            "/usr/local/bin/act",
            "env CI=1 timeout 30m act push",
            "gh act",
            "bash -ec 'pnpm lint && act -j test'",
            "sh -c 'cd web; pnpm build'",
        ] {
            assert_eq!(kind(&argv(line), &[], &[]), Kind::Heavy, "{line}");
        }
    }

    #[test]
    fn parts_of_words_and_arguments_named_act_are_light() {
        for line in [
            "pnpm -F react test",
            "pnpm rebuild",
            "pnpm test builder build_id",
            "vitest run act",
            "sh -c 'vitest -t act'",
            "encore check",
            "pnpm test encore",
            "actionlint",
        ] {
            assert_eq!(kind(&argv(line), &[], &[]), Kind::Light, "{line}");
        }
    }

    #[test]
    fn the_longest_phrase_of_the_project_decides() {
        let heavy = ["cargo test".to_owned(), String::new()];
        let light = ["cargo test --doc".to_owned(), "build:types".to_owned()];
        let kind = |line| kind(&argv(line), &heavy, &light);
        assert_eq!(kind("cargo test -p shop"), Kind::Heavy);
        assert_eq!(kind("cargo test --doc"), Kind::Light);
        assert_eq!(kind("pnpm build:types"), Kind::Light);
        assert_eq!(kind("pnpm build"), Kind::Heavy);
        assert_eq!(kind("cargo check"), Kind::Light);
    }

    #[test]
    fn only_the_program_can_be_testbed() {
        for line in ["testbed status", "./bin/ci-box run", "env A=1 testbed"] {
            assert!(is_testbed(&argv(line)), "{line}");
        }
        for line in ["cargo test -p testbed", "ls testbed", "testbed/check.sh"] {
            assert!(!is_testbed(&argv(line)), "{line}");
        }
    }
}
