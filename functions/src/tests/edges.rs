//! The Auto Scaling, SSM and EventBridge edges, against answers that the emulators never give.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aws_config::{BehaviorVersion, Region, SdkConfig, retry::RetryConfig};
use aws_sdk_dynamodb::config::{Credentials, SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use serde_json::{Value, json};
use testbed_protocol::BoxId;
use testbed_protocol::api::Group;

use crate::aws::bus::Bus;
use crate::aws::groups::AutoScaling;
use crate::embedded::response;
use crate::events::{Change, Event, Events};
use crate::groups::{GroupView, Groups, Terminated};

/// Gives its answers in order, and keeps the requests.
#[derive(Clone, Debug, Default)]
struct Script {
    answers: Arc<Mutex<VecDeque<(u16, String)>>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl HttpConnector for Script {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        self.requests
            .lock()
            .unwrap()
            .push(str::from_utf8(request.body().bytes().unwrap()).unwrap().to_owned());
        let (status, body) =
            self.answers.lock().unwrap().pop_front().expect("one request too many");
        HttpConnectorFuture::ready(Ok(response(status, body)))
    }
}

impl Script {
    fn new(answers: impl IntoIterator<Item = (u16, String)>) -> Self {
        Self { answers: Arc::new(Mutex::new(answers.into_iter().collect())), ..Self::default() }
    }

    fn config(&self) -> SdkConfig {
        let connector = SharedHttpConnector::new(self.clone());
        SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new("eu-west-1"))
            .endpoint_url("http://127.0.0.1")
            .credentials_provider(SharedCredentialsProvider::new(Credentials::new(
                "test", "test", None, None, "test",
            )))
            .retry_config(RetryConfig::standard())
            .http_client(http_client_fn(move |_, _| connector.clone()))
            .build()
    }

    fn groups(&self) -> AutoScaling {
        AutoScaling::new(
            &self.config(),
            ["big".into(), "small".into()],
            Some("/imagebuilder/ami".into()),
        )
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn answer(action: &str, result: &str) -> (u16, String) {
    (200, format!("<{action}Response><{action}Result>{result}</{action}Result></{action}Response>"))
}

fn error(code: &str, message: &str) -> (u16, String) {
    (
        400,
        format!(
            "<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
        ),
    )
}

fn described() -> (u16, String) {
    let states = ["Pending:Wait", "InService", "Terminating", "Standby"].into_iter().enumerate();
    let instances = states.map(|(n, state)| format!("<member><InstanceId>i-{n}</InstanceId><LifecycleState>{state}</LifecycleState></member>"));
    let groups = format!(
        "<AutoScalingGroups><member><AutoScalingGroupName>small</AutoScalingGroupName><MaxSize>4</MaxSize>\
         <SuspendedProcesses><member><ProcessName>AZRebalance</ProcessName></member></SuspendedProcesses></member>\
         <member><AutoScalingGroupName>big</AutoScalingGroupName><MinSize>1</MinSize><MaxSize>8</MaxSize>\
         <DesiredCapacity>3</DesiredCapacity><Instances>{}</Instances></member></AutoScalingGroups>",
        instances.collect::<String>()
    );
    answer("DescribeAutoScalingGroups", &groups)
}

#[tokio::test(start_paused = true)]
async fn groups_are_read_by_name_and_zone_rebalancing_is_suspended_once() {
    let none = answer("DescribeAutoScalingGroups", "");
    let script = Script::new([described(), described(), answer("SuspendProcesses", ""), none]);
    let groups = script.groups();
    let ids = |names: [&str; 2]| names.map(|name| name.parse::<BoxId>().unwrap()).to_vec();
    let (live, leaving) = (ids(["i-0", "i-1"]), ids(["i-2", "i-3"]));
    let views = groups.describe().await.unwrap();
    assert_eq!(
        views[0],
        GroupView { group: Group::Heavy, min: 1, max: 8, desired: 3, live, leaving }
    );
    assert_eq!((views[1].group, views[1].max), (Group::Light, 4));
    groups.prepare().await.unwrap();
    assert!(
        script.requests()[2]
            .ends_with("AutoScalingGroupName=big&ScalingProcesses.member.1=AZRebalance")
    );
    assert_eq!(groups.describe().await.unwrap_err().to_string(), "there is no group big");
}

#[tokio::test(start_paused = true)]
async fn groups_are_found_behind_an_empty_page() {
    let empty = answer("DescribeAutoScalingGroups", "<NextToken>more</NextToken>");
    let script = Script::new([empty, described()]);
    assert_eq!(script.groups().describe().await.unwrap().len(), 2);
    assert!(script.requests()[1].contains("NextToken=more"));
}

#[tokio::test(start_paused = true)]
async fn growth_and_the_image_use_the_configured_names() {
    let parameter = json!({ "Parameter": { "Value": "ami-2" } }).to_string();
    let script = Script::new([answer("SetDesiredCapacity", ""), (200, parameter)]);
    script.groups().grow(Group::Light, 3).await.unwrap();
    assert_eq!(script.groups().image().await.unwrap().as_deref(), Some("ami-2"));
    let requests = script.requests();
    assert!(requests[0].ends_with("AutoScalingGroupName=small&DesiredCapacity=3"), "{requests:?}");
    assert!(requests[1].contains("/imagebuilder/ami"));
}

#[tokio::test(start_paused = true)]
async fn a_termination_is_sent_once_and_only_the_minimum_undoes_it() {
    let at_minimum = "Currently, desiredSize equals minSize (1). Terminating instance without replacement \
                      will violate group's min size constraint.";
    for (answer, expected) in [
        (answer("TerminateInstanceInAutoScalingGroup", ""), Some(Terminated::Yes)),
        (error("ValidationError", at_minimum), Some(Terminated::AtMinimum)),
        (error("ValidationError", "Instance Id not found"), None),
        (error("Throttling", "Rate exceeded"), None),
        ((500, String::new()), None),
    ] {
        let script = Script::new([answer]);
        assert_eq!(script.groups().terminate(&"i-1".parse().unwrap(), true).await.ok(), expected);
        assert!(
            script.requests()[0].ends_with("InstanceId=i-1&ShouldDecrementDesiredCapacity=true")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_names_its_stack_and_a_failed_entry_is_a_failure() {
    let failed =
        json!({ "FailedEntryCount": 1, "Entries": [{ "ErrorCode": "ThrottlingException" }] });
    let script = Script::new([
        (200, json!({ "FailedEntryCount": 0 }).to_string()),
        (200, failed.to_string()),
    ]);
    let bus = Bus::new(&script.config(), "ci".into());
    let event = Event::BoxChanged {
        box_id: "i-1".parse().unwrap(),
        change: Change::Lost,
        reason: "silent".into(),
    };
    bus.publish(event.clone()).await.unwrap();
    assert_eq!(
        bus.publish(event).await.unwrap_err().to_string(),
        "EventBridge refused it: ThrottlingException"
    );
    let entry = &serde_json::from_str::<Value>(&script.requests()[0]).unwrap()["Entries"][0];
    assert_eq!(
        (&entry["Source"], &entry["DetailType"]),
        (&json!("testbed"), &json!("Box Changed"))
    );
    let detail: Value = serde_json::from_str(entry["Detail"].as_str().unwrap()).unwrap();
    assert_eq!(
        detail,
        json!({ "stack": "ci", "box_id": "i-1", "change": "lost", "reason": "silent" })
    );
}
