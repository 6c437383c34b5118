//! A new user's first verbs: `init`, `doctor` and `completions`.

use insta::assert_snapshot;

use crate::command::closed_port;
use crate::support::World;
use crate::support::gateway::Gateway;

#[test]
fn init_writes_what_it_detects_and_keeps_what_exists() {
    let world = World::new();
    let package =
        r#"{"scripts": {"test": "vitest", "dev": "vite", "test:e2e": "playwright test"}}"#;
    world.repo.write("package.json", package).write("pnpm-lock.yaml", "");
    let init = world.testbed(&["init", "--endpoint", "https://shop.invalid"]);
    assert_snapshot!(init.output().seen(), @"
    exit 0
    --- stderr
    testbed: wrote testbed.toml
    testbed: wrote .claude/skills/testbed/SKILL.md
    hint: `testbed doctor` checks the way to a box
    ");
    assert_snapshot!(world.repo.read("testbed.toml"), @r#"
    endpoint = "https://shop.invalid"
    # env = ["TURBO_TEAM"]      # your variables that reach a job
    # include = [".env.test"]   # ignored files to send all the same
    # before = "make generate"  # runs before each command

    # Dependencies are installed from pnpm-lock.yaml, once for each change to it.

    [presets.test]
    run = "pnpm run test"

    [presets.e2e]
    run = "pnpm run test:e2e"
    artifacts = ["test-results/**", "playwright-report/**"]
    "#);
    assert!(world.repo.read(".claude/skills/testbed/SKILL.md").contains("testbed wait --for"));

    world.repo.write("testbed.toml", "# mine");
    world.testbed(&["init"]).output().exits(0).says("kept testbed.toml");
    assert_eq!(world.repo.read("testbed.toml"), "# mine");
    world.testbed(&["init", "--force"]).output().exits(0).says("wrote testbed.toml");
}

#[test]
fn init_has_a_valid_config_for_each_kind_of_project() {
    let world = World::new();
    for (lockfile, expected) in [
        ("Cargo.lock", "cargo build"),
        ("uv.lock", "uv sync"),
        ("package-lock.json", "installed from package-lock.json"),
        ("Makefile", "# endpoint"),
    ] {
        let repo = world.empty_repo(lockfile);
        repo.write(lockfile, "");
        // It reads back what it wrote, and fails if that is not valid.
        world.testbed(&["init"]).cwd(repo.root()).output().ok();
        assert!(repo.read("testbed.toml").contains(expected));
    }
}

#[test]
fn doctor_follows_the_way_to_a_box_and_says_what_to_mend() {
    let world = World::new();
    assert_snapshot!(world.testbed(&["doctor"]).env_remove("TESTBED_LOCAL").output().seen(), @"
    exit 125
    --- stdout
    ok    worktree: WORLD/shop
    ok    config: none, so the defaults apply
    FAIL  endpoint: no endpoint is configured
          hint: set `endpoint` in testbed.toml or TESTBED_ENDPOINT, or run on this machine with --local
    ");

    let gateway = Gateway::before(&world);
    let doctor = || gateway.route(world.testbed(&["doctor"]));
    assert_snapshot!(doctor().output().seen(), @"
    exit 0
    --- stdout
    ok    worktree: WORLD/shop
    ok    config: none, so the defaults apply
    ok    endpoint: http://ADDRESS
    ok    credentials: found
    ok    API: answers, with 0 jobs in the queue
    ok    clock: agrees with the fleet's
    ok    box BOX: answers at ADDRESS
    ");
    let no_keys = doctor().env_remove("AWS_ACCESS_KEY_ID").output();
    assert!(no_keys.exits(125).stdout.contains("FAIL  credentials"), "{no_keys}");

    gateway.conditions().edit = Some(Box::new(|_, status| {
        status["now"] = "2020-01-01T00:00:00Z".into();
        status["boxes"][0]["certificate"] = "ab".repeat(32).into();
    }));
    let sick = doctor().output();
    for line in ["FAIL  clock", "set its time from the network", "FAIL  box", "may intercept TLS"] {
        assert!(sick.exits(125).stdout.contains(line), "{sick}");
    }

    let closed = closed_port();
    gateway.conditions().edit = Some(Box::new(move |_, status| {
        status["boxes"][0]["address"] = closed.local_addr().unwrap().to_string().into();
    }));
    let shut_out = doctor().output();
    assert!(shut_out.exits(125).stdout.contains("add it and deploy again"), "{shut_out}");

    world.repo.write("testbed.toml", "imgae = 'a'");
    let checks = world.testbed(&["doctor", "--json"]).output();
    let checks: serde_json::Value = serde_json::from_str(&checks.exits(125).stdout).unwrap();
    assert_eq!((&checks[1]["check"], &checks[1]["ok"]), (&"config".into(), &false.into()));
}

#[test]
fn completions_know_the_verbs_and_flags() {
    let world = World::new();
    for shell in ["bash", "zsh", "fish"] {
        let script = world.testbed(&["completions", shell]).output().ok();
        assert!(script.contains("unlock") && script.contains("queue-timeout"));
    }
}
