//! The lab's images, built from Debian's packages so that no image registry is needed.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::Lab;
use super::tools::{cache, cached};
use crate::process::{Run, command, root};

const CA_FILE: &str = "/etc/ssl/certs/ca-certificates.crt";

pub fn build(lab: &Lab) -> Result<()> {
    busybox(lab, tempfile::tempdir()?.path())?;
    debian(lab)?;
    // Jobs trust what this machine trusts today, which matters behind a proxy.
    fs::copy(CA_FILE, cache("node/machine-ca.crt"))?;
    derive(lab, "job", &cache("node"))?;
    let mut copy_client = command("sh", &["-c", r#"cp -L "$(command -v docker)" "$0""#]);
    copy_client.arg(cache("clients/docker")).run()?;
    derive(lab, "clients", &cache("clients"))?;
    derive(lab, "postgres", &root().join("xtask/images"))
}

fn busybox(lab: &Lab, scratch: &Path) -> Result<()> {
    let (tree, archive) = (scratch.join("busybox"), scratch.join("busybox.tar"));
    for folder in ["bin", "etc", "usr/bin", "tmp"] {
        fs::create_dir_all(tree.join(folder))?;
    }
    command("chmod", &["1777"]).arg(tree.join("tmp")).run()?;
    fs::copy("/bin/busybox", tree.join("bin/busybox"))?;
    command("chroot", &[]).arg(&tree).args(["/bin/busybox", "--install", "-s", "/bin"]).run()?;
    std::os::unix::fs::symlink("/bin/busybox", tree.join("usr/bin/env"))?;
    command("tar", &["-cf"]).arg(&archive).arg("-C").arg(&tree).arg(".").run()?;
    import(lab, &archive, "busybox")
}

/// One root file system serves the job and Postgres images: making it takes a minute.
fn debian(lab: &Lab) -> Result<()> {
    let mut bootstrap = command(
        "mmdebstrap",
        &[
            "--variant=apt",
            "--include=ca-certificates,curl,git,postgresql,procps",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/doc/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*/*",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            r#"--essential-hook=mkdir "$1/etc/postgresql-common""#,
            r#"--essential-hook=echo create_main_cluster=false >"$1/etc/postgresql-common/createcluster.conf""#,
            "bookworm",
        ],
    );
    bootstrap.arg(cache("debian.tar"));
    cached("debian.tar", [bootstrap])?;
    import(lab, &cache("debian.tar"), "debian")
}

fn import(lab: &Lab, archive: &Path, name: &str) -> Result<()> {
    let mut import = lab.docker(&["import", "--change", r#"CMD ["sh"]"#]);
    import.arg(archive).arg(format!("testbed-lab/{name}")).read().map(drop)
}

fn derive(lab: &Lab, name: &str, context: &Path) -> Result<()> {
    lab.docker(&["build", "--quiet", "--network", "none"])
        .args(["--file", &format!("xtask/images/{name}.Dockerfile")])
        .args(["--tag", &format!("testbed-lab/{name}")])
        .arg(context)
        // Debian's docker.io comes without the BuildKit plugin.
        .env("DOCKER_BUILDKIT", "0")
        .read()
        .map(drop)
}
