//! A fleet that can have no box, and the real CLI, the built functions and the workflow's own steps.
//!
//! Starting the emulators is slow, so each test takes one team through several cases.

use axum::http::StatusCode;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::github::{GitHub, SECRET, WORKFLOW};
use super::stack::text;
use super::{edge, read_source, runner};
use crate::support::{Ran, Running, World, lab, wait_until};

const ALIAS: &str = "FallbackFunction:workflow";
const GRANTS: &str = r#"[
    { "name": "ci", "project_id": "p", "environment": "dev", "path": "/c i", "projects": ["*"], "callers": ["*"] },
    { "name": "hidden", "project_id": "p", "environment": "dev", "path": "/", "projects": ["*"], "callers": ["*"] }
]"#;
/// Git allows it as the name of a branch.
const ODD_NAME: &str = "a$(touch${IFS}pwned)\"';`id`";

const CONFIG: &str = r#"
include = ["/packages/*/fixtures"]
before = "test -z \"$PGHOST\" || psql -qc 'create table made_before ()'"
[setup]
run = "test ! -e broken && echo \"installed${TOKEN:-}\" >installed"
inputs = ["README.md"]
[presets]
e2e = { run = "pnpm e2e" }
fails = { run = "cat installed; exit 124" }
hangs = { run = "sleep 600", timeout = "2s" }
hidden = { run = "true", secrets = ["hidden"] }
"a$(touch${IFS}pwned)\"';`id`" = { run = "sh check.sh", postgres = true, secrets = ["ci"] }
"#;
const CHECK: &str = r#"
set -ex
test "$(cat installed) $IMPORTED $CI" = "installed last 1"
test "$TOKEN" = "$(cat expected)"
psql "$DATABASE_URL" -c 'table made_before'
git diff --quiet HEAD
if env | grep -E '^(AWS|ACTIONS|GITHUB)_'; then exit 1; fi
echo all is well"#;

struct Team {
    world: World,
    cloud: Cloud,
    github: GitHub,
    github_url: String,
}

impl Team {
    fn new() -> Self {
        let mut world = World::new();
        let origin = world.path("origin.git");
        world.repo.git(&["init", "--bare", origin.to_str().unwrap()]);
        world.repo.git(&["remote", "add", "origin", origin.to_str().unwrap()]);
        let (github, github_url) = GitHub::start(origin);
        let parameters = [
            ("HeavyMax", "0"),
            ("LightMax", "0"),
            ("FallbackImage", lab::JOB),
            ("PostgresImage", lab::POSTGRES),
            ("InfisicalUrl", &github_url),
            ("InfisicalIdentity", "box-identity"),
            ("GitHubInfisicalIdentity", "workflow-identity"),
            ("Grants", GRANTS),
        ];
        let cloud = Cloud::start(&parameters, &[("TESTBED_GITHUB_API", &github_url)]);
        // The scaler is who learns that no box can come.
        cloud.tick();
        cloud.admit(&mut world);
        world.repo.write("testbed.toml", CONFIG).write("check.sh", CHECK).write("expected", SECRET);
        let team = Self { world, cloud, github, github_url };
        team.push();
        team
    }

    fn with_workflow(self) -> Self {
        self.world.testbed(&["init", "--fallback"]).output().ok();
        self.push();
        self
    }

    fn push(&self) {
        self.world.repo.commit("Change").git(&["push", "origin", "main"]);
    }

    fn start(&self, preset: &str, flags: &[&str]) -> Running {
        self.world.testbed(&["run", "--preset", preset, "--ref", "main"]).args(flags).spawn()
    }

    /// Starts a job, and waits for GitHub to have its run.
    fn dispatch(&self, preset: &str, flags: &[&str]) -> (Running, usize) {
        let id = self.github.facts().runs.len();
        let mut cli = self.start(preset, flags);
        wait_until("a dispatch", || {
            let ended = !cli.is_running() && !flags.contains(&"--detach");
            let dispatched = self.github.facts().runs.len() > id;
            assert!(dispatched || !ended, "{cli}");
            dispatched
        });
        (cli, id)
    }

    fn work(&self, id: usize) -> String {
        let log = runner::run(&self.cloud, &self.github, &self.github_url, id);
        eprintln!("=== run {id}\n{log}");
        log
    }

    fn run(&self, preset: &str) -> (Ran, String) {
        let (mut cli, id) = self.dispatch(preset, &[]);
        let log = self.work(id);
        (cli.finish(), log)
    }

    /// One of the workflow's calls about the job of run `id`, as run `by`.
    fn call(&self, id: usize, by: usize, verb: &str, argument: Value) -> Result<Value, String> {
        let job = self.github.facts().runs[id].inputs["job"].clone();
        let answer = self
            .cloud
            .invoke(ALIAS, json!({ "version": 1, "job": job, "run": by, verb: argument }));
        answer.map_err(|error| text(&error["errorMessage"]))
    }

    fn take(&self, id: usize, by: usize, attempt: u32) -> Result<Value, String> {
        let commit = self.github.facts().runs[id].inputs["commit"].clone();
        self.call(id, by, "take", json!({ "commit": commit, "attempt": attempt }))
    }

    #[track_caller]
    fn waits_for_a_box(&self, mut cli: Running, why: &str) {
        cli.wait_for_stderr(why).signal(Signal::INT).finish().exits(130);
        assert!(self.github.facts().runs.is_empty());
    }
}

#[test]
fn nothing_that_a_caller_names_is_pasted_into_the_workflows_shell() {
    let workflow: Value =
        serde_yaml_ng::from_str(&read_source("cli/src/fallback/testbed-fallback.yml")).unwrap();
    for step in workflow["jobs"]["run"]["steps"].as_array().unwrap() {
        assert!(!text(&step["run"]).contains("${{"), "{}", step["name"]);
    }
    assert_eq!(workflow["permissions"], json!({ "contents": "read", "id-token": "write" }));
}

#[test]
#[ignore = "needs Docker, the emulators and the built functions: cargo xtask test-full"]
fn a_preset_runs_on_a_runner_and_its_verdict_comes_home() {
    let team = Team::new().with_workflow();
    team.world.repo.git(&["branch", ODD_NAME]);
    let mut cli = team.world.testbed(&["run", "--preset", ODD_NAME, "--ref", ODD_NAME]).spawn();
    cli.wait_for_stderr("https://github.com/acme/shop/actions/runs/0");
    let log = team.work(0);
    cli.finish().exits(0);
    assert!(log.contains("all is well") && !team.github.facts().infisical_token_lives);
    assert!(SECRET.lines().all(|line| log.contains(&format!("::add-mask::{line}\n"))));
    assert!(!team.world.repo.path("pwned").exists());

    // The command's own 124 is no timeout.
    team.run("fails").0.exits(124).says("failed with exit 124");
    team.run("hangs").0.exits(124).says("time limit of 2s");
    team.run("hidden").0.exits(125).says("cannot read the job's secrets");
    assert!(!team.github.facts().infisical_token_lives);

    team.world.repo.write("broken", "");
    team.push();
    team.run("fails").0.exits(125).says("set-up failed with exit 1");
}

#[test]
#[ignore = "needs the emulators and the built functions: cargo xtask test-full"]
fn anything_but_a_preset_on_a_pushed_commit_waits_for_a_box_and_is_told_why() {
    let team = Team::new();
    let why = "has no workflow testbed-fallback.yml on its default branch; run `testbed init";
    team.waits_for_a_box(team.start("fails", &[]), why);
    let team = team.with_workflow();
    let (world, repo) = (&team.world, &team.world.repo);
    assert!(repo.path(WORKFLOW).exists());

    team.waits_for_a_box(world.shell(&[], "true").spawn(), "only a preset");
    team.waits_for_a_box(world.testbed(&["run", "--preset", "fails"]).spawn(), "needs --ref");
    team.waits_for_a_box(team.start("fails", &["-e", "A=b"]), "-e needs a box");
    team.waits_for_a_box(team.start("fails", &["--", "more"]), "a further argument needs");
    repo.write(".git/info/exclude", "fixtures").write("packages/a/fixtures/ignored", "");
    team.waits_for_a_box(team.start("fails", &[]), "`include` adds files");
    std::fs::remove_dir_all(repo.path("packages")).unwrap();
    repo.write("untracked", "");
    team.waits_for_a_box(team.start("fails", &[]), "uncommitted changes");
    repo.commit("Not pushed");
    team.waits_for_a_box(team.start("fails", &[]), "is not pushed to acme/shop");
    let behind = world.testbed(&["run", "--preset", "fails", "--ref", "origin/main"]);
    team.waits_for_a_box(behind.spawn(), "is not at origin/main");
}

#[test]
#[ignore = "needs the emulators and the built functions: cargo xtask test-full"]
fn a_job_has_one_run_and_one_outcome_whatever_github_does() {
    let team = Team::new().with_workflow();
    let exited = |code: u8| json!({ "outcome": "exited", "code": code });

    // Only its own run gets the job, and only the first report counts.
    let (mut cli, id) = team.dispatch("fails", &[]);
    cli.wait_for_stderr("/actions/runs/0");
    assert!(team.take(id, 99, 1).unwrap_err().contains("another run"));
    assert!(team.take(id, id, 2).unwrap_err().contains("runs once"));
    assert!(
        team.call(id, id, "take", json!({ "commit": "other", "attempt": 1 }))
            .unwrap_err()
            .contains("another commit")
    );
    assert!(team.call(id, 99, "report", exited(0)).unwrap_err().contains("another run"));
    assert_eq!(team.call(id, id, "report", exited(7)), Ok(json!(true)));
    assert_eq!(team.call(id, id, "report", exited(0)), Ok(json!(false)));
    cli.finish().exits(7);
    assert!(team.take(id, id, 1).unwrap_err().contains("has ended"));

    // Through its alias the function takes nobody's word for who calls.
    let head = axum::http::Request::post("/fallback/reconcile").header("x-testbed-protocol", "1");
    let event = edge::gateway_event(
        "CallerPolicy/ada",
        &head.body(()).unwrap().into_parts().0,
        br#"{"job":"a"}"#,
    );
    assert_eq!(team.cloud.invoke("FallbackFunction", event.clone()).unwrap()["statusCode"], 200);
    assert!(team.cloud.invoke(ALIAS, event).is_err());

    // A run that ends without a word.
    let (mut cli, id) = team.dispatch("fails", &["--detach"]);
    cli.finish().ok();
    team.github.facts().runs[id].conclusion = Some("success");
    team.world.testbed(&["wait"]).output().exits(125).says("never reported");

    // Ctrl-C and `cancel` reach the run.
    let (mut cli, id) = team.dispatch("hangs", &[]);
    cli.wait_for_stderr("/actions/runs/").signal(Signal::INT).finish().exits(130);
    assert_eq!(team.github.facts().runs[id].conclusion, Some("cancelled"));
    let (mut cli, id) = team.dispatch("hangs", &[]);
    cli.wait_for_stderr("/actions/runs/");
    team.world.testbed(&["cancel"]).output().ok();
    assert_eq!(team.github.facts().runs[id].conclusion, Some("cancelled"));
    cli.finish().exits(130);

    // An older server does not name the run, and a failing one may have started it all the same.
    for status in [StatusCode::NO_CONTENT, StatusCode::BAD_GATEWAY] {
        team.github.facts().dispatch_status = Some(status);
        let (mut cli, id) = team.dispatch("fails", &[]);
        team.take(id, id, 1).unwrap();
        cli.wait_for_stderr(&format!("/actions/runs/{id}"));
        team.call(id, id, "report", exited(0)).unwrap();
        cli.finish().exits(0);
        assert_eq!(team.github.facts().runs.len(), id + 1);
    }

    team.github.facts().dispatch_status = Some(StatusCode::FORBIDDEN);
    let refused = team.start("fails", &[]).finish();
    refused.exits(125).says("cannot start the fallback workflow: GitHub answered 403 Forbidden");
    refused.says("hint: store a token with Actions (read and write)");
}

#[test]
#[ignore = "needs the emulators and the built functions: cargo xtask test-full"]
fn the_sample_events_take_a_job_to_its_end() {
    let team = Team::new().with_workflow();
    let head = team.world.repo.git(&["rev-parse", "HEAD"]);
    let invoke = |function: &str, sample: &str| {
        let event = read_source(&format!("events/{sample}.json"));
        let event = event.replace("9fceb02d0ae598e95dc970b74767f19372d61af8", head.trim());
        team.cloud.invoke(function, serde_json::from_str(&event).unwrap()).unwrap()
    };
    assert_eq!(invoke("ApiFunction", "api-claim")["statusCode"], 200);
    // A repeated request starts no second run.
    for _ in 0..2 {
        assert_eq!(invoke("FallbackFunction", "fallback-dispatch")["statusCode"], 200);
    }
    assert_eq!(team.github.facts().runs.len(), 1);
    assert_eq!(invoke(ALIAS, "fallback-take")["steps"][2]["script"], "pnpm e2e");
    assert_eq!(invoke("FallbackFunction", "fallback-reconcile")["statusCode"], 200);
    assert_eq!(invoke(ALIAS, "fallback-report"), true);
    assert!(
        text(&invoke("ApiFunction", "api-poll")["body"]).contains(r#""outcome":"exited","code":0"#)
    );
}
