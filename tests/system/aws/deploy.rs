//! `cargo xtask deploy` against ministack, whose CloudFormation has change sets and both transforms.

use std::fs;

use super::cloud::{Emulator, credentials};
use crate::support::{Ran, World, lab};

/// Stands before the real `aws`, and takes out of a template what the emulator does not know.
const AWS: &str = r#"
for argument; do
  case $argument in --template-body=*)
    file=${argument#*file://}
    known=$(jq '.Resources |= with_entries(select(.value | tostring | test("AWS::ImageBuilder::|AWS::EC2::SecurityGroupIngress") | not))
      | .Resources.LaunchTemplate.DependsOn -= ["Image"]' "$file")
    printf %s "$known" >"$file"
  esac
done
PATH=${PATH#*:} exec aws "$@""#;

#[test]
#[ignore = "needs the AWS CLI and ministack: cargo xtask test-full"]
fn a_deploy_shows_its_changes_and_cost_asks_and_prints_the_endpoint() {
    let (emulator, mut world) = (Emulator::ministack(), World::new());
    for (name, value) in credentials(&emulator.url, "test") {
        world.set_env(&name, value);
    }
    world.repo.script("bin/aws", AWS);
    let path = format!("{}:{}", world.repo.path("bin").display(), lab::var("PATH"));
    let config = world.path("stack.toml");
    let deploy = |max: u32, answer: &str| -> Ran {
        let parameters = format!("AllowedCidrs = ['192.0.2.0/24'], HeavyMax = {max}");
        fs::write(
            &config,
            format!("name = 'testbed'\nregion = 'eu-west-1'\nparameters = {{ {parameters} }}"),
        )
        .unwrap();
        let xtask = world.program(lab::var("TESTBED_XTASK")).env("PATH", &path).stdin(answer);
        xtask
            .args(["deploy", "--prebuilt", &lab::var("TESTBED_LAMBDAS"), "--config"])
            .args([&config])
            .output()
    };
    let aws = |args: &str| world.program("aws").args(args.split(' ')).output().json();

    let declined = deploy(8, "n\n");
    declined
        .exits(1)
        .says("uploading images/")
        .says("Add     HeavyGroup")
        .says("2236.72")
        .says("not deployed");
    assert_eq!(aws("dynamodb list-tables")["TableNames"], serde_json::json!([]));

    let first = deploy(2, "y\n");
    assert!(!first.stderr.contains("uploading"), "{first}");
    let line: toml::Table = first.says("CallerPolicy").ok().parse().unwrap();
    assert!(line["endpoint"].as_str().unwrap().contains(".execute-api.eu-west-1."));
    let heavy =
        aws("autoscaling describe-auto-scaling-groups --auto-scaling-group-names testbed-heavy");
    assert_eq!(heavy["AutoScalingGroups"][0]["MaxSize"], 2);

    assert_eq!(deploy(2, "").says("is up to date").ok(), first.stdout);
}
