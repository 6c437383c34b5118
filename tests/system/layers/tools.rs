//! The pinned Node and Playwright's browsers: the real mise and Playwright, downloading from the test.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::registry::{Registry, archive};
use super::{setup_fails, world_with_registries};
use crate::support::{World, lab};

fn lock(world: &World, dependencies: serde_json::Value) {
    world.repo.write("package.json", json!({"dependencies": dependencies}).to_string());
    world.program("pnpm").args(["install", "--lockfile-only"]).output().ok();
}

/// Gives set-up these variables.
fn configure(world: &mut World, image: &str, variables: &[(&str, &str)], more: &str) {
    variables.iter().for_each(|(name, value)| world.set_env(name, value));
    let names: Vec<_> = variables.iter().map(|(name, _)| name).collect();
    world
        .repo
        .write("testbed.toml", format!("image = {image:?}\n[setup]\nenv = {names:?}\n{more}"));
    world.up(&["--heavy", "1:1", "--light", "0:0"]);
}

/// The lab's job image with mise, as the real one has.
struct ImageWithMise(String);

impl ImageWithMise {
    fn build() -> Self {
        let name = format!("with-mise-{:x}", fastrand::u64(..));
        let install =
            ["npm", "install", "--global", "--prefix", "/usr/local", "@jdxcode/mise@2026.9.15"];
        lab::docker(&[&["run", "--name", &name, lab::JOB], &install[..]].concat());
        lab::docker(&["commit", &name, &name]);
        lab::docker(&["rm", &name]);
        Self(name)
    }
}

impl Drop for ImageWithMise {
    fn drop(&mut self) {
        lab::docker(&["rmi", "--force", &self.0]);
    }
}

#[test]
#[ignore = "needs Docker and npm's registry: cargo xtask test-full"]
fn the_pinned_node_is_downloaded_once_and_runs_the_job() {
    let image = ImageWithMise::build();
    let (mut world, mirror) = (world_with_registries(), Registry::start());
    let name = "node-v22.99.0-linux-x64";
    let files = [
        (&*format!("{name}/bin/node"), "#!/bin/sh\necho v22.99.0\n"),
        (&format!("{name}/bin/npm"), "#!/bin/sh\necho 10.0.0\n"),
    ];
    let node = archive(&world, "tar.gz", &files);
    mirror.serve(
        "/v22.99.0/SHASUMS256.txt",
        format!("{}  {name}.tar.gz\n", hex::encode(Sha256::digest(&node))),
    );
    mirror.serve(&format!("/{name}.tar.gz"), node);
    let releases = json!([{"version": "v22.99.0", "date": "2020-01-01", "files": ["linux-x64"], "lts": "Jod"}]);
    mirror.serve("/index.json", releases.to_string());
    mirror.publish(&world, "plain", json!({}));
    world.repo.write(".npmrc", mirror.npmrc()).write(".nvmrc", "v22\n");
    lock(&world, json!({}));
    let mise = [
        ("MISE_NODE_MIRROR_URL", &*format!("{}/", mirror.url)),
        ("MISE_NODE_GPG_VERIFY", "false"),
        ("MISE_NODE_COMPILE", "false"),
        ("MISE_USE_VERSIONS_HOST", "false"),
    ];
    configure(&mut world, &image.0, &mise, "");
    assert_eq!(world.shell(&[], "node --version").output().ok(), "v22.99.0\n");
    assert_eq!(mirror.downloads(), [format!("{name}.tar.gz")]);

    lock(&world, json!({"@shop/plain": "1.0.0"}));
    assert_eq!(world.sh("node --version").ok(), "v22.99.0\n");
    assert_eq!(mirror.downloads(), ["plain-1.0.0.tgz"]);

    world.repo.write(".nvmrc", "21.0.0\n");
    setup_fails(&world).says("installing Node and pnpm failed");
}

#[test]
#[ignore = "needs Docker and npm's registry: cargo xtask test-full"]
fn the_locked_playwright_finds_its_browser_and_a_failed_download_stops_no_job() {
    let (mut world, host) = (world_with_registries(), Registry::start());
    lock(&world, json!({"playwright-core": "1.58.2"}));
    let variables =
        [("PLAYWRIGHT_DOWNLOAD_HOST", &*host.url), ("PLAYWRIGHT_SKIP_BROWSER_DOWNLOAD", "0")];
    configure(&mut world, lab::JOB, &variables, "browsers = ['firefox']");
    let browser = r#"$(node -p "require('playwright-core').firefox.executablePath()")"#;

    let without = world.shell(&[], &format!("[ ! -e {browser} ]")).output();
    without.exits(0).says("installing Playwright's browsers failed");
    world.shell(&[], "true").output().exits(0).says("failed a moment ago");

    let files = [("firefox/firefox", "#!/bin/sh\necho a browser\n"), ("ffmpeg-linux", "")];
    host.serve(".zip", archive(&world, "zip", &files));
    configure(&mut world, lab::JOB, &variables, "browsers = ['firefox', 'ffmpeg']");
    assert_eq!(world.shell(&[], browser).output().ok(), "a browser\n");
    assert_eq!(host.downloads().len(), 2);

    // Its script makes a folder beside the browsers', in another layer.
    host.publish(&world, "plain", json!({"scripts": {"postinstall": "mkdir -p ~/.cache/plain"}}));
    world.repo.write("pnpm-workspace.yaml", "allowBuilds: {'@shop/plain': true}");
    world.repo.write(".npmrc", host.npmrc());
    lock(&world, json!({"playwright-core": "1.58.2", "@shop/plain": "1.0.0"}));
    assert_eq!(world.sh(&format!("ls ~/.cache/plain && {browser}")).ok(), "a browser\n");
    assert_eq!(host.downloads(), ["plain-1.0.0.tgz"]);
}
