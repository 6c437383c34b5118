//! Each role's policies, in an offline IAM simulator.
//!
//! [`calls`] lists what each role's code does. The tests' [edge](super::edge) refuses the built
//! programs anything else, so the list cannot fall behind the code.

use std::process::Command;

use serde_json::{Value, json};

use super::stack::{ACCOUNT, Stack, arn};
use crate::support::{Call, lab};

/// The simulator is a library: this gives it the simulations on stdin, and prints its verdicts.
const SIMULATE: &str = "
    import { runSimulation } from '@cloud-copilot/iam-simulate';
    import { json } from 'node:stream/consumers';
    for (const simulation of await json(process.stdin)) {
        const result = await runSimulation(simulation, {});
        console.log(result.overallResult ?? JSON.stringify(result));
    }";

/// An action and its resource.
type Request = (&'static str, String);

fn route(path: &str) -> Request {
    ("execute-api:Invoke", arn("execute-api", &format!("Api/$default/POST{path}")))
}

fn on_group(action: &'static str, name: &str) -> Request {
    (action, arn("autoscaling", &format!("autoScalingGroup:1234:autoScalingGroupName/{name}")))
}

fn parameter(name: &str) -> Request {
    ("ssm:GetParameter", arn("ssm", &format!("parameter{name}")))
}

fn invoke(function: &str) -> Request {
    ("lambda:InvokeFunction", arn("lambda", &format!("function:{function}")))
}

fn on_log(action: &'static str) -> Request {
    (action, "arn:aws:s3:::bucket/jobs/1/log.v1".into())
}

fn scaling(group: &str) -> Vec<Request> {
    [
        "autoscaling:SetDesiredCapacity",
        "autoscaling:SuspendProcesses",
        "autoscaling:TerminateInstanceInAutoScalingGroup",
    ]
    .map(|action| on_group(action, group))
    .into()
}

fn control_plane() -> Vec<Request> {
    let table = ["dynamodb:GetItem", "dynamodb:Query", "dynamodb:PutItem", "dynamodb:DeleteItem"];
    let others = [
        ("dynamodb:Query", arn("dynamodb", "table/Table/index/recent")),
        ("autoscaling:DescribeAutoScalingGroups", "*".into()),
        ("events:PutEvents", arn("events", "event-bus/default")),
        ("logs:CreateLogStream", arn("logs", "log-group:/testbed/testbed:log-stream:one")),
        ("logs:PutLogEvents", arn("logs", "log-group:/testbed/testbed:log-stream:one")),
    ];
    table.map(|action| (action, arn("dynamodb", "table/Table"))).into_iter().chain(others).collect()
}

/// By the logical id of a role, or of a policy for people.
pub fn calls(principal: &str) -> Vec<Request> {
    match principal {
        "ApiRole" => control_plane(),
        "ScalerRole" => [
            control_plane(),
            scaling("testbed-heavy"),
            scaling("testbed-light"),
            vec![parameter("/imagebuilder/testbed/box")],
        ]
        .concat(),
        "FallbackRole" => {
            [control_plane(), vec![parameter("/testbed/testbed/github-token")]].concat()
        }
        "BoxRole" => vec![
            route("/box/heartbeat"),
            on_log("s3:PutObject"),
            on_log("s3:AbortMultipartUpload"),
            ("ssmmessages:OpenControlChannel", "*".into()),
        ],
        "CallerPolicy" => vec![
            route("/caller/claim"),
            route("/fallback/dispatch"),
            on_log("s3:GetObject"),
            ("s3:ListBucket", "arn:aws:s3:::bucket".into()),
        ],
        "OperatorPolicy" => vec![
            ("ssm:StartSession", arn("ec2", "instance/i-1")),
            ("ssm:StartSession", arn("ssm", "document/SSM-SessionManagerRunShell")),
        ],
        "GitHubRole" => vec![invoke("FallbackFunction:workflow")],
        "BuilderRole" => vec![("s3:GetObject", "arn:aws:s3:::deploy/images/1.2.3.tar".into())],
        _ => panic!("{principal} is no principal"),
    }
}

const PRINCIPALS: [&str; 8] = [
    "ApiRole",
    "ScalerRole",
    "FallbackRole",
    "BoxRole",
    "CallerPolicy",
    "OperatorPolicy",
    "GitHubRole",
    "BuilderRole",
];

/// So a box cannot touch Auto Scaling or the callers' routes, a caller cannot act as a box, and
/// GitHub cannot invoke the API.
#[test]
#[ignore = "needs the IAM simulator: cargo xtask test-full"]
fn each_role_can_make_its_own_calls_and_no_others() {
    let nobodys = vec![
        invoke("ApiFunction"),
        invoke("ScalerFunction"),
        invoke("FallbackFunction"),
        parameter("/production/password"),
        on_group("autoscaling:SetDesiredCapacity", "production"),
        on_group("autoscaling:SetInstanceProtection", "testbed-heavy"),
        on_log("s3:DeleteObject"),
        ("dynamodb:PutItem", arn("dynamodb", "table/production")),
        ("sts:AssumeRole", format!("arn:aws:iam::{ACCOUNT}:role/BoxRole")),
    ];
    let mut requests = [PRINCIPALS.map(calls).concat(), nobodys].concat();
    requests.sort();
    requests.dedup();

    let stack = Stack::new(&[]);
    let cases: Vec<_> = PRINCIPALS
        .iter()
        .flat_map(|who| requests.iter().map(move |request| (*who, request)))
        .collect();
    let simulations =
        cases.iter().map(|(who, request)| simulation(&stack, who, request, "testbed"));
    let verdicts = simulate(simulations.collect());
    assert_eq!(verdicts.len(), cases.len());
    let wrong = cases
        .iter()
        .zip(verdicts)
        .filter(|((who, request), allowed)| *allowed != calls(who).contains(request));
    assert_eq!(wrong.collect::<Vec<_>>(), []);
}

#[test]
#[ignore = "needs the IAM simulator: cargo xtask test-full"]
fn an_operator_has_no_shell_on_other_instances_and_events_have_one_source() {
    let stack = Stack::new(&[]);
    let shell = simulation(&stack, "OperatorPolicy", &calls("OperatorPolicy")[0], "other");
    let event = simulation(
        &stack,
        "ApiRole",
        &("events:PutEvents", arn("events", "event-bus/default")),
        "other",
    );
    assert_eq!(simulate(json!([shell, event])), [false, false]);
}

/// `owner` is the instance's stack, and the event's source.
fn simulation(stack: &Stack, who: &str, (action, resource): &Request, owner: &str) -> Value {
    let policies = stack.policies(who).into_iter().enumerate();
    let policies: Value =
        policies.map(|(n, policy)| json!({ "name": n.to_string(), "policy": policy })).collect();
    json!({
        "identityPolicies": policies,
        "serviceControlPolicies": [],
        "resourceControlPolicies": [],
        "request": {
            "principal": format!("arn:aws:iam::{ACCOUNT}:role/{who}"),
            "action": action,
            "resource": { "resource": resource, "accountId": ACCOUNT },
            "contextVariables": { "events:source": [owner], "ssm:resourceTag/testbed:stack": owner },
        },
    })
}

/// Whether each is allowed.
fn simulate(simulations: Value) -> Vec<bool> {
    let mut node = Command::new("node");
    node.args(["--input-type=module", "--eval", SIMULATE])
        .current_dir(lab::var("TESTBED_LAB_TOOLS") + "/iam");
    let printed = Call::new(node).stdin(simulations.to_string()).output().ok();
    let allowed = |verdict: &str| match verdict {
        "Allowed" => true,
        "ImplicitlyDenied" | "ExplicitlyDenied" => false,
        _ => panic!("the simulator said {verdict}"),
    };
    printed.lines().map(allowed).collect()
}
