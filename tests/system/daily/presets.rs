//! Presets, and how flags and more arguments combine with them.

use insta::assert_snapshot;

use crate::support::World;

const CONFIG: &str = r#"
[presets.e2e]
run = """
cat README.md > out && printf '%s|' "$TEAM"
"""
kind = "light"
env = ["TEAM"]
artifacts = ["out"]

[presets.slow]
run = "exec sleep 600 # build"
timeout = "1s"

[presets.format]
run = "true"
pull = true

[presets.nested]
run = "testbed run -- true"
"#;

#[test]
fn a_preset_runs_from_the_root_with_its_settings() {
    let world = World::new();
    world.repo.write("testbed.toml", CONFIG).write("web/a", "").write(".gitignore", "out\n");
    let preset = |args: &[&str]| {
        let run = world.testbed(&["run", "--preset"]).args(args);
        run.cwd(world.repo.path("web")).env("TEAM", "red").output()
    };
    assert_snapshot!(preset(&["e2e", "--", "a b", "$(id); x"]).seen(), @"
    exit 0
    --- stdout
    red|a b|$(id); x|
    --- stderr
    testbed: light job JOB on BOX
    testbed: fetched 1 artifact: out
    ");
    assert_eq!(world.repo.read("out"), "A shop.\n");

    preset(&["e2e", "--heavy"]).exits(0).says("heavy job");
    preset(&["slow"]).exits(124).says("heavy job").says("limit of 1s");
    preset(&["slow", "--timeout", "500ms"]).exits(124).says("limit of 0.5s");
    preset(&["nested"]).exits(125).says("cannot be testbed itself");
    assert_snapshot!(preset(&["format", "--detach"]).seen(), @"
    exit 125
    --- stderr
    error: pull cannot be used with --detach
    hint: leave one of them out of the flags or the preset
    ");
    assert_snapshot!(preset(&["e3e"]).seen(), @"
    exit 125
    --- stderr
    error: testbed.toml has no preset named `e3e`
    hint: its presets are: e2e, format, nested, slow
    ");
}
