//! The linters of everything that is not Rust.

use anyhow::Result;

use crate::lab::tools;
use crate::process::{Run, command};

pub fn run() -> Result<()> {
    tools::install()?;
    let linters: [(&str, &[&str], &[&str]); 3] = [
        ("cfn-lint", &["--include-checks", "I", "--"], &["template.yaml"]),
        ("shellcheck", &[], &["*.sh", ".ci/run"]),
        ("actionlint", &[], &["*.yml"]),
    ];
    for (linter, flags, patterns) in linters {
        let files = command("git", &["ls-files", "--"]).args(patterns).read()?;
        command(linter, flags)
            .args(files.lines())
            .env("PATH", tools::path())
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .run()?;
        eprintln!("{linter}: clean");
    }
    Ok(())
}
