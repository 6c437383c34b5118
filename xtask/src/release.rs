//! Release builds: what runs on AWS, and the archive for users.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::process::{Run, cargo, command, root};

/// Builds the functions and the agent for x86-64 Linux, from any machine. The answer is a folder
/// with `NAME/bootstrap` and `NAME/bootstrap.zip` for each.
pub fn for_aws(path: &str) -> Result<PathBuf> {
    let folder = root().join("target/lambda");
    for format in ["zip", "binary"] {
        command("cargo-lambda", &["lambda", "build", "--release", "--locked", "--x86-64"])
            .args(["--package", "testbed-functions", "--package", "testbed-agent"])
            // Leaves out local mode's embedded engine.
            .args(["--no-default-features", "--features", "testbed-functions/aws"])
            // Its own profile aborts on a panic, which would end all of an agent's jobs for one.
            .arg("--disable-optimizations")
            .args(["--output-format", format, "--lambda-dir"])
            .arg(&folder)
            .env("PATH", path)
            .run()?;
    }
    Ok(folder)
}

/// Packs the CLI for this machine with its manual, and prints the archive's path.
pub fn dist() -> Result<()> {
    let built = cli()?;
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    let name = format!("testbed-{}-{os}-{arch}", env!("CARGO_PKG_VERSION"));
    let scratch = tempfile::tempdir()?;
    let tree = scratch.path().join(&name);
    fs::create_dir(&tree)?;
    fs::copy(built, tree.join("testbed"))?;
    std::os::unix::fs::symlink("testbed", tree.join("ci-box"))?;
    command("cp", &["-R", "LICENSE", "README.md", "docs"]).arg(&tree).run()?;
    command("chmod", &["-R", "a+rX"]).arg(&tree).run()?;

    let folder = root().join("target/dist");
    fs::create_dir_all(&folder)?;
    let archive = folder.join(format!("{name}.tar.gz"));
    command("tar", &["-czf"]).arg(&archive).arg("-C").arg(scratch.path()).arg(&name).run()?;
    println!("{}", archive.display());
    Ok(())
}

/// Builds the CLI for release, and returns the program.
pub fn cli() -> Result<PathBuf> {
    let mut build = cargo(&["build", "--release", "--locked", "--package", "testbed"]);
    build.arg("--message-format=json-render-diagnostics").stderr(std::io::stderr());
    let messages = build.read()?;
    let built = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    });
    built.context("cargo built no program")
}
