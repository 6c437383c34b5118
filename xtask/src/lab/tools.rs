//! The programs that the full tests need, installed once per machine.
//!
//! Debian's packages go to the system. The rest stays in a cache outside the checkout, each
//! entry stamped with its recipe, so a changed recipe or an interrupted install is done again.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{Run, command};

const CACHE: &str = "/var/cache/testbed-lab";

const DEBIAN: &[&str] = &[
    "busybox-static",
    "docker.io",
    "iproute2",
    "iptables",
    "jq",
    "mmdebstrap",
    "python3-venv",
    "slirp4netns",
    "xfsprogs",
];

/// What goes on the lab's `PATH`. Whole `bin` folders would shadow the machine's Python and OpenSSL.
const PROGRAMS: &[&str] = &[
    "lambda/bin/cargo-lambda",
    "lambda/ziglang/zig",
    "linters/bin/actionlint",
    "linters/bin/shellcheck",
    "node/bin/node",
    "node/bin/npm",
    "node/bin/npx",
    "node/bin/pnpm",
    "python/bin/aws",
    "python/bin/cfn-lint",
    "python/bin/ministack",
    "python/bin/moto_server",
    "python/bin/uv",
];

pub fn cache(entry: &str) -> PathBuf {
    Path::new(CACHE).join(entry)
}

/// `PATH` with the tools first.
pub fn path() -> String {
    format!("{CACHE}/bin:{}", std::env::var("PATH").unwrap_or_default())
}

pub fn install() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the lab needs root: it installs packages, mounts XFS and starts a Docker engine"
    );
    debian_packages()?;

    let mut pnpm = command(cache("node/bin/npm"), &["install", "--global", "pnpm@12.31.0"]);
    pnpm.arg("--prefix").arg(cache("node"));
    pnpm.env("PATH", format!("{CACHE}/node/bin:/usr/bin:/bin"));
    cached("node", [conda("node", &["nodejs=24"]), pnpm])?;
    cached("linters", [conda("linters", &["actionlint=1.7", "shellcheck=0.11"])])?;

    let mut simulator = command("npm", &["install", "@cloud-copilot/iam-simulate@0.1.173"]);
    simulator.arg("--prefix").arg(cache("iam"));
    cached("iam", [simulator])?;

    let mut clients = command(
        "npm",
        &[
            "install",
            "--ignore-scripts",
            "pg@8",
            "testcontainers@12.2.2",
            "@testcontainers/postgresql@12.2.2",
        ],
    );
    clients.arg("--prefix").arg(cache("clients"));
    cached("clients", [clients])?;

    let mut lambda = command(cache("python/bin/pip"), &["install", "-q", "--no-compile"]);
    lambda.args(["cargo-lambda==1.9.2", "ziglang==0.17.1", "--target"]).arg(cache("lambda"));
    cached(
        "python",
        venv(
            "python",
            &[
                "aws-sam-translator==1.115.0",
                "awscli==1.46.3",
                "cfn-lint==1.64.0",
                "ministack==1.5.33",
                "moto[server]==5.2.7",
                "uv==0.12.*",
            ],
        ),
    )?;
    cached("lambda", [lambda])?;

    fs::create_dir_all(cache("bin"))?;
    for program in PROGRAMS.iter().map(|program| cache(program)) {
        command("ln", &["--symbolic", "--force"]).arg(program).arg(cache("bin")).run()?;
    }
    Ok(())
}

/// Makes a cache entry by running `recipe`, unless the same recipe already made it.
pub fn cached<const N: usize>(entry: &str, mut recipe: [Command; N]) -> Result<()> {
    fs::create_dir_all(CACHE)?;
    let lock = File::create(cache("lock"))?;
    lock.lock()?;
    let stamp = cache(&format!("{entry}.recipe"));
    let text = format!("{:?}", recipe.each_ref().map(|step| step.get_args().collect::<Vec<_>>()));
    if fs::read_to_string(&stamp).is_ok_and(|stamped| stamped == text) {
        return Ok(());
    }
    eprintln!("lab: installing {entry}");
    command("rm", &["-rf"]).arg(&stamp).arg(cache(entry)).run()?;
    let made = recipe.iter_mut().try_for_each(Run::run);
    made.with_context(|| format!("cannot install {entry}"))?;
    Ok(fs::write(stamp, text)?)
}

fn debian_packages() -> Result<()> {
    let installed = |package: &&str| {
        let status = command("dpkg-query", &["-Wf", "${db:Status-Status}", package]).read();
        status.is_ok_and(|status| status == "installed")
            // Installing docker.io would remove Docker's own packages.
            || (*package == "docker.io" && command("dockerd", &["--version"]).succeeds())
    };
    let missing: Vec<&str> = DEBIAN.iter().copied().filter(|p| !installed(p)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    // One unreachable third-party source fails the update; the install says if that matters.
    command("apt-get", &["update"]).succeeds();
    command("apt-get", &["install", "--yes", "--no-install-recommends"])
        .args(["--option", "Dpkg::Options::=--force-confold"])
        .args(missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
}

fn conda(entry: &str, packages: &[&str]) -> Command {
    let mut create = command("micromamba", &["create", "-qy", "-c", "conda-forge", "-p"]);
    create.arg(cache(entry)).args(packages);
    create
}

fn venv(entry: &str, packages: &[&str]) -> [Command; 2] {
    let mut create = command("python3", &["-m", "venv"]);
    create.arg(cache(entry));
    let mut install = command(cache(entry).join("bin/pip"), &["install", "-q", "--no-compile"]);
    install.args(packages);
    [create, install]
}
