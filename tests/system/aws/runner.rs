//! A GitHub runner: does the steps of the pushed workflow's own file. Of its two actions, one is a
//! `git clone` here and the other a dummy key.

use std::collections::BTreeMap;

use serde_json::Value;

use super::cloud::{Cloud, credentials};
use super::github::{GitHub, RUNNER_TOKEN, WORKFLOW};
use super::stack::{arn, text};
use crate::support::World;

/// Does run `id` to its end, and returns its log.
pub fn run(cloud: &Cloud, github: &GitHub, github_url: &str, id: usize) -> String {
    let machine = World::in_lab();
    let (temp, workspace) = (machine.path("temp"), machine.path("workspace"));
    std::fs::create_dir(&temp).unwrap();
    let inputs = github.facts().runs[id].inputs.clone();
    let job = &github.workflow(WORKFLOW).unwrap()["jobs"]["run"];

    let mut env: BTreeMap<String, String> = [
        ("RUNNER_TEMP", temp.display().to_string()),
        ("GITHUB_WORKSPACE", workspace.display().to_string()),
        ("GITHUB_RUN_ID", id.to_string()),
        ("GITHUB_RUN_ATTEMPT", "1".into()),
        ("ACTIONS_ID_TOKEN_REQUEST_URL", format!("{github_url}/oidc?api-version=2.0")),
        ("ACTIONS_ID_TOKEN_REQUEST_TOKEN", RUNNER_TOKEN.into()),
    ]
    .map(|(name, value)| (name.to_owned(), value))
    .into();
    let (mut log, mut status, mut taken) = (String::new(), "success", false);
    for step in job["steps"].as_array().unwrap() {
        let runs = match step["if"].as_str() {
            None => status == "success",
            Some("always() && steps.take.outcome == 'success'") => taken,
            Some(other) => panic!("teach the runner {other}"),
        };
        if !runs {
            continue;
        }
        let evaluate =
            |expression: &Value| match text(expression).trim_matches(['$', '{', '}', ' ']) {
                "vars.TESTBED_FUNCTION" => arn("lambda", "function:FallbackFunction:workflow"),
                "job.status" => status.to_owned(),
                input => text(&inputs[input.strip_prefix("inputs.").unwrap()]),
            };
        match step["uses"].as_str().map(|action| action.split('@').next().unwrap()) {
            Some("aws-actions/configure-aws-credentials") => {
                env.extend(credentials(&cloud.endpoint, "GitHubRole"))
            }
            Some("actions/checkout") => {
                machine
                    .program("git")
                    .args(["clone"])
                    .args([&github.origin, &workspace])
                    .output()
                    .ok();
                machine
                    .existing_repo(workspace.clone())
                    .git(&["checkout", &evaluate(&step["with"]["ref"])]);
            }
            Some(other) => panic!("teach the runner {other}"),
            None => {
                let declared =
                    [&job["env"], &step["env"]].into_iter().filter_map(Value::as_object).flatten();
                let variables = env
                    .clone()
                    .into_iter()
                    .chain(declared.map(|(name, value)| (name.clone(), evaluate(value))));
                let bash =
                    machine.program("bash").args(["-eo", "pipefail", "-c", &text(&step["run"])]);
                let ran =
                    variables.fold(bash, |bash, (name, value)| bash.env(&name, value)).output();
                log += &ran.to_string();
                taken |= step["id"] == "take" && ran.code == 0;
                if ran.code != 0 {
                    status = "failure";
                }
            }
        }
    }
    for file in walkdir::WalkDir::new(temp).into_iter().flatten() {
        let content = std::fs::read_to_string(file.path()).unwrap_or_default();
        assert!(!content.contains("of two lines"), "a secret is in {}", file.path().display());
    }
    github.facts().runs[id].conclusion = Some(status);
    log
}
