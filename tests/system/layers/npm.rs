//! An npm workspace with no config, and the project's own lifecycle scripts.

use serde_json::json;

use super::registry::Registry;
use super::{STAMP, one_light_box, setup_fails, world_with_registries};
use crate::support::lab;

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn dependencies_are_installed_once_and_the_projects_scripts_run_in_every_job() {
    let (world, registry) = (world_with_registries(), Registry::start());
    registry.publish(
        &world,
        "built",
        json!({"scripts": {"postinstall": format!("{STAMP} > stamp")}}),
    );
    let config = format!("image = {:?}\n", lab::JOB);
    let root = |postinstall: &str| {
        let manifest = json!({
            "name": "shop", "workspaces": ["packages/*"], "dependencies": {"@shop/built": "1.0.0"},
            "scripts": {"postinstall": postinstall, "prepare": "husky"},
        });
        world.repo.write("package.json", manifest.to_string());
    };
    root("generate > generated");
    let generator = json!({
        "name": "generator", "version": "1.2.3", "bin": {"generate": "dist/cli.js"},
        "scripts": {"prepare": "mkdir dist && cp cli.js dist/ && chmod +x dist/cli.js && echo $npm_package_version > version"},
    });
    let cli = |text: &str| {
        world.repo.write(
            "packages/generator/cli.js",
            format!("#!/usr/bin/env node\nconsole.log('{text}')"),
        )
    };
    cli("one").write("packages/generator/package.json", generator.to_string());
    world.repo.write(".npmrc", registry.npmrc()).write("testbed.toml", &config);
    world
        .program("npm")
        .args(["install", "--package-lock-only", "--ignore-scripts", "--no-audit"])
        .output()
        .ok();
    one_light_box(&world);

    let job = "cat generated packages/generator/version node_modules/@shop/built/stamp";
    let first = world.sh(job).ok();
    let stamp = first.strip_prefix("one\n1.2.3\n").expect(&first);
    cli("two");
    root("generate > generated && generate >> generated");
    assert_eq!(world.sh(job).ok(), format!("two\ntwo\n1.2.3\n{stamp}"));

    root("echo no schema; exit 3");
    setup_fails(&world).says("no schema").says("the postinstall script of package.json");
    world.repo.write("testbed.toml", format!("{config}setup.lifecycle_scripts = false"));
    assert_eq!(
        world.sh("[ ! -e packages/generator/dist ] && cat node_modules/@shop/built/stamp").ok(),
        stamp
    );
}
