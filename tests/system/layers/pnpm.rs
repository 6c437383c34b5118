//! A pnpm workspace with no config, on each major version of pnpm.

use std::fs;

use serde_json::{Value, json};

use super::registry::{Registry, archive};
use super::{STAMP, one_light_box, setup_fails, stored, world_with_registries};
use crate::support::{World, lab};

/// A dependency's install script, and a job, that overwrite every file in their view of the store.
const SPOIL_STORE: &str =
    "find /testbed/pnpm-store/ -type f -exec sh -c 'for f; do echo spoilt > \"$f\"; done' sh {} +";

const PNPM_10: &str = "10.34.11";
const LAB_PNPM: &str = "12.31.0";

const WORKSPACE: &str = "\
packages: ['packages/*']
allowBuilds: {'@shop/built': true}
patchedDependencies: {'@shop/patched@1.0.0': patches/patched.patch}
";

struct Shop {
    world: World,
    registry: Registry,
    version: &'static str,
}

impl Shop {
    fn new(version: &'static str, image: Option<&str>, install_script: &str) -> Self {
        let (world, registry) = (world_with_registries(), Registry::start());
        for name in ["plain", "patched", "extra"] {
            registry.publish(&world, name, json!({}));
        }
        registry.publish(&world, "built", json!({"scripts": {"postinstall": install_script}}));
        let packed = [
            ("package/package.json", r#"{"name": "packed", "version": "1.0.0"}"#),
            ("package/index.js", "module.exports = 'packed'"),
        ];
        let lib = json!({
            "name": "lib", "version": "1.0.0", "bin": {"greet": "greet.js"},
            "scripts": {"prepare": "cp source.js index.js"},
        });
        (world.repo)
            .write(
                "testbed.toml",
                image.map_or(String::new(), |image| format!("image = {image:?}\n")),
            )
            .write(".gitignore", "node_modules\n")
            .write(".npmrc", registry.npmrc())
            .write("pnpm-workspace.yaml", WORKSPACE)
            .write("vendor/packed.tgz", archive(&world, "tar.gz", &packed))
            .write("vendor/copied/package.json", r#"{"name": "copied", "version": "1.0.0"}"#)
            .write("vendor/copied/index.js", "module.exports = 'copied'")
            .write("packages/lib/package.json", lib.to_string())
            .write("packages/lib/source.js", "module.exports = 'lib'")
            .write("packages/lib/greet.js", "#!/usr/bin/env node\nconsole.log('hello')");
        one_light_box(&world);
        let shop = Self { world, registry, version };
        shop.patch("mended");
        shop.depend_on("plain").lock();
        shop
    }

    /// Writes the root's manifest, with one dependency of the test's choice.
    fn depend_on(&self, name: &str) -> &Self {
        let mut dependencies = json!({
            "@shop/built": "1.0.0", "@shop/patched": "1.0.0", "lib": "workspace:*",
            "copied": "file:vendor/copied", "packed": "file:vendor/packed.tgz",
        });
        dependencies[format!("@shop/{name}")] = Value::from("1.0.0");
        let manifest = json!({
            "packageManager": format!("pnpm@{}", self.version),
            "dependencies": dependencies,
            "scripts": {"preinstall": "npx only-allow pnpm", "prepare": "husky", "hello": "greet"},
        });
        self.world.repo.write("package.json", manifest.to_string());
        self
    }

    fn patch(&self, export: &str) -> &Self {
        let header =
            "diff --git a/index.js b/index.js\n--- a/index.js\n+++ b/index.js\n@@ -1 +1 @@";
        let patch =
            format!("{header}\n-module.exports = 'patched'\n+module.exports = '{export}'\n");
        self.world.repo.write("patches/patched.patch", patch);
        self
    }

    /// Updates the lockfile as the user would, with the pinned pnpm.
    fn lock(&self) {
        let pnpm = match self.version {
            LAB_PNPM => self.world.program("pnpm"),
            other => self.world.program("npx").args(["--yes", &format!("pnpm@{other}")]),
        };
        pnpm.args(["install", "--lockfile-only", "--ignore-scripts"]).output().ok();
        self.registry.downloads();
    }

    /// What the job gets from requiring each of `names`.
    #[track_caller]
    fn exports(&self, names: &str) -> String {
        let print = "for (const n of process.argv.slice(1)) try { console.log(require(n)) } catch { console.log('none') }";
        let job = self.world.shell(&[], &format!("node -e \"{print}\" {names}")).output();
        job.ok().trim().replace('\n', " ")
    }

    fn store(&self) -> Vec<Vec<u8>> {
        let files = stored(&self.world, "/pnpm-store/v1/").into_iter();
        files.filter(|path| path.is_file()).map(|path| fs::read(path).unwrap()).collect()
    }
}

fn follows_the_tree_and_shares_a_store(version: &'static str) {
    let shop = Shop::new(version, Some(lab::JOB), &format!("{STAMP} > stamp; {SPOIL_STORE}"));
    let (world, repo) = (&shop.world, &shop.world.repo);
    let all = "@shop/plain @shop/patched copied packed lib";
    assert_eq!(shop.exports(all), "plain mended copied packed lib");
    assert_eq!(
        shop.registry.downloads(),
        ["built-1.0.0.tgz", "patched-1.0.0.tgz", "plain-1.0.0.tgz"]
    );
    let store = shop.store();
    assert!(store.contains(&b"module.exports = 'plain'\n".to_vec()));

    // Edits to source keep the layer, and pnpm works inside the job, also without its variables.
    let stamp = "cat node_modules/@shop/built/stamp";
    let first = world.sh(stamp).ok();
    repo.write("packages/lib/source.js", "module.exports = 'edited'");
    repo.write("packages/lib/greet.js", "#!/usr/bin/env node\nconsole.log(require('.'))");
    let pnpm =
        format!(r#"pnpm --version; env -i PATH="$PATH" HOME="$HOME" pnpm --silent hello; {stamp}"#);
    assert_eq!(world.sh(&pnpm).ok(), format!("{version}\nedited\n{first}"));
    let add = format!(
        "pnpm add -w --ignore-scripts @shop/extra >&2 && node -p \"require('@shop/extra')\"; {SPOIL_STORE}"
    );
    assert_eq!(world.sh(&add).ok(), "extra\n");
    assert_eq!(shop.registry.downloads(), ["extra-1.0.0.tgz"]);
    assert_eq!(shop.store(), store);

    // One package is swapped for another, and the patch and a copied folder change.
    repo.write("vendor/copied/index.js", "module.exports = 'recopied'");
    shop.depend_on("extra").patch("remended").lock();
    assert_eq!(
        shop.exports(&format!("{all} @shop/extra")),
        "none remended recopied packed edited extra"
    );
    assert_eq!(shop.registry.downloads(), ["extra-1.0.0.tgz"]);

    shop.depend_on("plain");
    setup_fails(world).says("OUTDATED_LOCKFILE").says("run `pnpm install`");
}

#[test]
#[ignore = "needs Docker and npm's registry: cargo xtask test-full"]
fn pnpm_10() {
    follows_the_tree_and_shares_a_store(PNPM_10);
}

#[test]
#[ignore = "needs Docker and npm's registry: cargo xtask test-full"]
fn pnpm_11() {
    follows_the_tree_and_shares_a_store("11.29.2");
}

#[test]
#[ignore = "needs Docker and npm's registry: cargo xtask test-full"]
fn pnpm_12() {
    follows_the_tree_and_shares_a_store(LAB_PNPM);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn no_pnpmfile_runs_where_the_store_is_written() {
    let shop = Shop::new(LAB_PNPM, Some(lab::JOB), "true");
    let hook = "const fs = require('fs')
        if (fs.existsSync('/testbed/pnpm-store')) fs.writeFileSync('/testbed/pnpm-store/hooked', '')
        module.exports = {hooks: {readPackage: manifest => manifest}}";
    shop.world.repo.write(".pnpmfile.cjs", hook);
    shop.lock();
    assert_eq!(shop.exports("@shop/plain"), "plain");
    assert!(!shop.store().is_empty());
    assert!(stored(&shop.world, "/hooked").is_empty());
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_private_registry_gets_its_token_and_no_job_or_file_does() {
    let (mut world, registry) = (world_with_registries(), Registry::start());
    let token = format!("token-{:x}", fastrand::u128(..));
    let vault = crate::services::secrets::connect(&mut world, "");
    vault.put("/app", &[("NPM_TOKEN", &token)], &[]);
    registry.publish(&world, "private", json!({}));
    let config = format!("image = {:?}\n", lab::JOB);
    (world.repo)
        .write("testbed.toml", &config)
        .write(".npmrc", registry.npmrc())
        .write("package.json", r#"{"dependencies": {"@shop/private": "1.0.0"}}"#);
    world.program("pnpm").args(["install", "--lockfile-only"]).output().ok();
    registry.require(&token);
    // Later versions send no token over plain HTTP.
    let pinned = json!({"packageManager": format!("pnpm@{PNPM_10}"), "dependencies": {"@shop/private": "1.0.0"}});
    world.repo.write("package.json", pinned.to_string());
    one_light_box(&world);
    setup_fails(&world).says("401");

    let auth = registry.url.replace("http:", "") + "/:_authToken=${NPM_TOKEN}\n";
    world.repo.write(".npmrc", registry.npmrc() + &auth);
    world.repo.write("testbed.toml", config + "setup.secrets = ['app']");
    for _ in 0..2 {
        let job = world.sh(r#"node -p "require('@shop/private')"; echo "${NPM_TOKEN-unset}""#);
        assert_eq!(job.ok(), "private\nunset\n");
    }
    assert_eq!(vault.vault().reads, ["/app"]);

    for file in stored(&world, "").into_iter().filter(|path| path.is_file()) {
        let bytes = fs::read(&file).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(&token), "{}", file.display());
    }
}

#[test]
#[ignore = "needs pnpm and namespaces: cargo xtask test-full"]
fn on_the_host_it_is_the_callers_pnpm_and_store() {
    let shop = Shop::new(LAB_PNPM, None, &format!("{STAMP} > stamp"));
    assert_eq!(
        shop.exports("@shop/plain @shop/patched copied packed lib"),
        "plain mended copied packed lib"
    );
    let job = "pnpm --silent hello; cat node_modules/@shop/built/stamp";
    let first = shop.world.sh(job).ok();
    assert!(first.starts_with("hello\n"), "{first}");
    assert_eq!(shop.world.sh(job).ok(), first);
    assert!(shop.world.path("user/.local/share/pnpm/store").is_dir());
    assert!(!shop.world.repo.path("node_modules/@shop").exists());
}
