//! The recipes in docs/dependencies.md, read from there.

use std::path::Path;

use super::registry::archive;
use crate::support::World;

/// The first TOML block under a heading.
fn recipe(heading: &str) -> &'static str {
    let page = include_str!("../../../docs/dependencies.md");
    let (_, section) = page.split_once(&format!("### {heading}\n")).unwrap();
    let (_, block) = section.split_once("```toml\n").unwrap();
    block.split_once("```").unwrap().0
}

#[test]
#[ignore = "needs namespaces: cargo xtask test-full"]
fn cargo_builds_only_the_projects_own_crates_in_a_job() {
    let mut world = World::in_lab();
    let toolchain = Path::new(env!("CARGO")).parent().unwrap().display();
    world.set_env("PATH", format!("{toolchain}:{}", std::env::var("PATH").unwrap()));
    let package =
        |name: &str| format!("[package]\nname = {name:?}\nversion = '1.0.0'\nedition = '2024'\n");
    let dependency = world.empty_repo("answer");
    dependency
        .write("Cargo.toml", package("answer"))
        .write("src/lib.rs", "pub const IT: u8 = 42;")
        .commit("Answer");
    let uses = format!("[dependencies]\nanswer.git = 'file://{}'\n", dependency.root().display());
    (world.repo)
        .write("testbed.toml", recipe("Cargo"))
        .write(
            "Cargo.toml",
            package("shop")
                + "[dependencies]\nprices.path = 'prices'\n[workspace]\nexclude = ['prices']\n",
        )
        .write("src/main.rs", r#"fn main() { println!("{}", prices::PRICE) }"#)
        .write("prices/Cargo.toml", package("prices") + &uses)
        .write("prices/src/lib.rs", "pub const PRICE: u8 = answer::IT;");
    world.program("cargo").args(["generate-lockfile"]).output().ok();
    world.shell(&[], "true").output().exits(0).says("Compiling answer");

    // The source is now older than the layer, and must be built all the same.
    let job = world.sh("cargo run --locked");
    assert_eq!(job.says("Compiling prices").ok(), "42\n");
    assert!(!job.stderr.contains("Compiling answer"), "{job}");
    world.repo.write("prices/src/lib.rs", "pub const PRICE: u8 = answer::IT + 1;");
    assert_eq!(world.sh("cargo run --locked").ok(), "43\n");
}

#[test]
#[ignore = "needs uv and namespaces: cargo xtask test-full"]
fn uv_finds_its_environment_ready() {
    let mut world = World::in_lab();
    world.set_env("UV_OFFLINE", "1");
    world.set_env("UV_PYTHON", "/usr/bin/python3");
    let wheel = [
        ("answer.py", "IT = 42\n"),
        ("answer-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n"),
        (
            "answer-1.0.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        ),
        ("answer-1.0.dist-info/RECORD", "answer.py,,\n"),
    ];
    let file = world.path("answer-1.0-py3-none-any.whl");
    std::fs::write(&file, archive(&world, "zip", &wheel)).unwrap();
    let project = format!(
        "[project]\nname = 'shop'\nversion = '1'\ndependencies = ['answer @ file://{}']\n",
        file.display()
    );
    (world.repo)
        .write("testbed.toml", recipe("uv"))
        .write("pyproject.toml", project)
        .write("main.py", "import answer\nprint(answer.IT)\n");
    world.program("uv").args(["lock"]).output().ok();
    world.shell(&[], "true").output().exits(0).says("+ answer==1.0");

    let job = world.sh("uv run --frozen main.py");
    assert_eq!((&*job.ok(), &*job.stderr), ("42\n", ""));
}
