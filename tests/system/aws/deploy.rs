//! `cargo xtask deploy` against ministack, whose CloudFormation has change sets and SAM's transform.

use std::fs;

use super::cloud::{Emulator, credentials};
use super::stack::text;
use crate::support::{Ran, World, lab};

/// Stands before the real `aws`, and takes out of a template what the emulator does not know.
const AWS: &str = r#"
for argument; do
  case $argument in --template-body=*)
    file=${argument#*file://}
    known=$(jq '.Resources |= with_entries(select(.value.Type | startswith("AWS::ImageBuilder::") | not))
      | (.Resources[].DependsOn | arrays) -= ["Image"]' "$file")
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
        let parameters =
            format!("AllowedCidrs = ['192.0.2.0/24', '198.51.100.7/32'], HeavyMax = {max}");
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

    let groups = aws("ec2 describe-security-groups --query SecurityGroups[].IpPermissions[]");
    assert!(["192.0.2.0/24", "198.51.100.7/32"].iter().all(|r| groups.to_string().contains(r)));
    let stack = aws("cloudformation describe-stacks --stack-name testbed");
    assert_eq!(stack["Stacks"][0]["DisableRollback"], true, "a failed build's log must stay");

    let [outdated, published, strangers] =
        [("old", "testbed"), ("new", "testbed"), ("far", "other")].map(|(name, stack)| {
            let tags =
                format!("{{Key=testbed:stack,Value={stack}}},{{Key=testbed:recipe,Value=1.0.0}}");
            let tags = format!("--tag-specifications ResourceType=image,Tags=[{tags}]");
            text(&aws(&format!("ec2 register-image --name {name} {tags}"))["ImageId"])
        });
    aws(&format!(
        "ssm put-parameter --type String --name /imagebuilder/testbed/box --value {published}"
    ));
    assert_eq!(deploy(2, "").says("is up to date").says(&outdated).ok(), first.stdout);
    let left = aws("ec2 describe-images --owners self").to_string();
    assert_eq!([outdated, published, strangers].map(|id| left.contains(&id)), [false, true, true]);
}
