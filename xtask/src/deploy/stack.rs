//! The stack in CloudFormation: its change sets, its outputs, and why a deploy failed.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::account::Account;
use super::config::{Parameters, text};

/// Twice what an image build is allowed, for the rollback.
const PATIENCE: Duration = Duration::from_hours(4);

pub struct Stack<'a>(pub &'a Account<'a>);

pub struct ChangeSet {
    /// The flag that names it.
    id: String,
    creates: bool,
    /// One line for each resource.
    pub changes: Vec<String>,
}

impl Stack<'_> {
    /// `None` if nothing would change.
    pub fn plan(&self, template: &Path, parameters: &Parameters) -> Result<Option<ChangeSet>> {
        let kind = match self.describe()?.map(|stack| text(&stack["StackStatus"])).as_deref() {
            None | Some("REVIEW_IN_PROGRESS") => "CREATE",
            Some("CREATE_FAILED" | "ROLLBACK_COMPLETE") => bail!(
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
            creates: kind == "CREATE",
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
        // Rolling back a first deploy would delete the log that says why its image build failed.
        let rollback =
            if change_set.creates { "--disable-rollback" } else { "--no-disable-rollback" };
        self.cloudformation("execute-change-set", &[&change_set.id, rollback])?;
        let stack = settled("StackStatus", || self.describe()?.context("the stack is gone"))
            .context("CloudFormation carries on unwatched; deploy again once it has ended")?;
        let status = text(&stack["StackStatus"]);
        if matches!(status.as_str(), "CREATE_COMPLETE" | "UPDATE_COMPLETE") {
            return Ok(());
        }
        let events = self.cloudformation("describe-stack-events", &["--max-items=500"])?;
        bail!(
            "the deploy ended in {status}:\n{}\nimage builds log to /aws/imagebuilder/{}-box",
            failures(&events).join("\n"),
            self.0.config.name
        )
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
        let stack = ["cloudformation", verb, "--stack-name", &self.0.config.name];
        self.0.aws(&[&stack, args].concat())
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
        ensure!(start.elapsed() < PATIENCE, "it is still {status}");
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
