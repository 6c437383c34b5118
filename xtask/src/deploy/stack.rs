//! One stack in one account and region, through the `aws` program.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::config::{Config, Parameters, text};
use crate::process::{Run, command};

/// Twice what an image build is allowed, for the rollback.
const PATIENCE: Duration = Duration::from_hours(4);

pub struct Stack<'a> {
    config: &'a Config,
    pub account: String,
}

pub struct ChangeSet {
    id: String,
    /// One line for each resource.
    pub changes: Vec<String>,
}

impl<'a> Stack<'a> {
    pub fn sign_in(config: &'a Config) -> Result<Self> {
        let mut stack = Self { config, account: String::new() };
        let identity = stack.aws(&["sts", "get-caller-identity"]);
        let identity =
            identity.context("no AWS credentials; run `aws sso login`, or set AWS_PROFILE")?;
        stack.account = text(&identity["Account"]);
        Ok(stack)
    }

    /// Holds what is deployed. It is outside the stack, which is made from it, and it must stay:
    /// each weekly image build reads it.
    pub fn bucket(&self) -> String {
        format!("{}-deploy-{}-{}", self.config.name, self.account, self.config.region)
    }

    pub fn ensure_bucket(&self) -> Result<()> {
        if self.s3api(&["head-bucket"]).is_err() {
            self.aws(&["s3", "mb", &format!("s3://{}", self.bucket())])?;
        }
        Ok(())
    }

    /// A key names its content, so one that exists is not sent again.
    pub fn upload(&self, key: &str, file: &Path) -> Result<String> {
        if self.s3api(&["head-object", "--key", key]).is_err() {
            eprintln!("uploading {key}");
            let body = std::path::absolute(file)?;
            self.s3api(&["put-object", "--key", key, "--body", &body.to_string_lossy()])?;
        }
        Ok(format!("s3://{}/{key}", self.bucket()))
    }

    /// `None` if nothing would change.
    pub fn plan(&self, template: &Path, parameters: &Parameters) -> Result<Option<ChangeSet>> {
        let kind = match self.describe()?.map(|stack| text(&stack["StackStatus"])).as_deref() {
            None | Some("REVIEW_IN_PROGRESS") => "CREATE",
            Some("ROLLBACK_COMPLETE") => bail!(
                "the first deploy of this stack failed; delete it (see docs/deploying.md) and deploy again"
            ),
            Some(_) => "UPDATE",
        };
        let parameters = parameters.iter();
        let parameters: Value =
            parameters.map(|(k, v)| json!({ "ParameterKey": k, "ParameterValue": v })).collect();
        let name = format!("deploy-{}", std::time::UNIX_EPOCH.elapsed()?.as_millis());
        let created = self.cloudformation(
            "create-change-set",
            &[
                &format!("--change-set-name={name}"),
                &format!("--change-set-type={kind}"),
                &format!("--template-body=file://{}", template.display()),
                &format!("--parameters={parameters}"),
                "--capabilities",
                "CAPABILITY_NAMED_IAM",
                "CAPABILITY_AUTO_EXPAND",
            ],
        )?;
        let id = format!("--change-set-name={}", text(&created["Id"]));
        let described = settled("Status", || self.cloudformation("describe-change-set", &[&id]))?;
        let changes = described["Changes"].as_array().into_iter().flatten();
        let change_set = ChangeSet {
            id,
            changes: changes.map(|change| line(&change["ResourceChange"])).collect(),
        };
        if described["Status"] == "CREATE_COMPLETE" {
            return Ok(Some(change_set));
        }
        self.discard(&change_set)?;
        // CloudFormation reports this as a failure, in either of two wordings.
        let reason = text(&described["StatusReason"]);
        let unchanged = reason.contains("didn't contain changes") || reason.contains("No updates");
        ensure!(unchanged, "CloudFormation refused the template: {reason}");
        Ok(None)
    }

    pub fn discard(&self, change_set: &ChangeSet) -> Result<()> {
        self.cloudformation("delete-change-set", &[&change_set.id]).map(drop)
    }

    pub fn apply(&self, change_set: &ChangeSet) -> Result<()> {
        self.cloudformation("execute-change-set", &[&change_set.id])?;
        let stack = settled("StackStatus", || self.describe()?.context("the stack is gone"))?;
        let status = text(&stack["StackStatus"]);
        if matches!(status.as_str(), "CREATE_COMPLETE" | "UPDATE_COMPLETE") {
            return Ok(());
        }
        let events = self.cloudformation("describe-stack-events", &["--max-items=500"])?;
        bail!("the deploy ended in {status}:\n{}", failures(&events).join("\n"))
    }

    pub fn outputs(&self) -> Result<Vec<(String, String)>> {
        let stack = self.describe()?.context("the stack is gone")?;
        let outputs = stack["Outputs"].as_array().into_iter().flatten();
        Ok(outputs
            .map(|output| (text(&output["OutputKey"]), text(&output["OutputValue"])))
            .collect())
    }

    fn describe(&self) -> Result<Option<Value>> {
        match self.cloudformation("describe-stacks", &[]) {
            Ok(mut found) => Ok(Some(found["Stacks"][0].take())),
            Err(error) if error.to_string().contains("does not exist") => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn cloudformation(&self, verb: &str, args: &[&str]) -> Result<Value> {
        self.aws(&[&["cloudformation", verb, "--stack-name", &self.config.name], args].concat())
    }

    /// Bucket names are global: should a stranger hold ours, nothing is sent to it.
    fn s3api(&self, args: &[&str]) -> Result<Value> {
        let bucket = ["--bucket", &self.bucket(), "--expected-bucket-owner", &self.account];
        self.aws(&[&["s3api"], args, &bucket].concat())
    }

    /// What it prints, or null if that is not JSON.
    fn aws(&self, args: &[&str]) -> Result<Value> {
        let mut aws = command("aws", &["--output=json", "--region", &self.config.region]);
        Ok(serde_json::from_str(&aws.args(args).read()?).unwrap_or_default())
    }
}

/// Asks until the status in `field` is one that lasts, and shows each passing one.
fn settled(field: &str, describe: impl Fn() -> Result<Value>) -> Result<Value> {
    let (start, mut shown) = (Instant::now(), String::new());
    loop {
        let described = describe()?;
        let status = text(&described[field]);
        if !status.ends_with("_IN_PROGRESS") && !status.ends_with("_PENDING") {
            return Ok(described);
        }
        ensure!(start.elapsed() < PATIENCE, "still {status}; CloudFormation carries on without us");
        if status != shown {
            eprintln!("{status}");
            shown = status;
        }
        std::thread::sleep(Duration::from_secs(5));
    }
}

fn line(change: &Value) -> String {
    let [action, name, kind] =
        ["Action", "LogicalResourceId", "ResourceType"].map(|key| text(&change[key]));
    let replaced = match change["Replacement"].as_str() {
        Some("True") => " (replaced)",
        Some("Conditional") => " (may be replaced)",
        _ => "",
    };
    format!("{action:<7} {name:<32} {kind}{replaced}")
}

/// The failures of the latest deploy, the first of them first. `events` are newest first.
fn failures(events: &Value) -> Vec<String> {
    let events = events["StackEvents"].as_array().into_iter().flatten();
    let latest = events.take_while(|event| event["ResourceStatusReason"] != "User Initiated");
    let failed = latest.filter(|event| text(&event["ResourceStatus"]).ends_with("_FAILED"));
    let line = |e: &Value| {
        format!("  {}: {}", text(&e["LogicalResourceId"]), text(&e["ResourceStatusReason"]))
    };
    let mut lines: Vec<String> = failed.map(line).collect();
    lines.reverse();
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_deploys_failures_are_shown_and_the_cause_comes_first() {
        let event = |name: &str, status: &str, reason: &str| json!({ "LogicalResourceId": name, "ResourceStatus": status, "ResourceStatusReason": reason });
        let events = json!({ "StackEvents": [
            event("testbed", "UPDATE_ROLLBACK_COMPLETE", ""),
            event("HeavyGroup", "UPDATE_FAILED", "cancelled"),
            event("Image", "UPDATE_FAILED", "the test phase failed"),
            event("testbed", "UPDATE_IN_PROGRESS", "User Initiated"),
            event("Table", "CREATE_FAILED", "long ago"),
        ]});
        assert_eq!(
            failures(&events),
            ["  Image: the test phase failed", "  HeavyGroup: cancelled"]
        );
    }
}
