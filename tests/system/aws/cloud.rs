//! A stack on emulators: the table in ministack; the groups, parameters, events and bucket in moto;
//! and the built functions, with the environment that the template gives them.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;

use axum::Router;
use serde_json::{Value, json};

use super::edge::{self, Edge};
use super::lambda::Function;
use super::stack::{REGION, Stack, text};
use super::{RUNTIME, serve};
use crate::support::{Call, Running, World, wait_for};

pub const AMI: &str = "ami-12c6146b";
pub const GITHUB_TOKEN: &str = "github-token";

pub struct Emulator {
    pub url: String,
    _process: Running,
    _folder: tempfile::TempDir,
}

impl Emulator {
    /// As it comes, it opens more ports and removes Docker containers.
    pub fn ministack() -> Self {
        let mut ministack = Command::new("ministack");
        ministack.envs([
            ("BIND_HOST", "127.0.0.1"),
            ("GATEWAY_PORT", "0"),
            ("IOT_MTLS_ENABLED", "0"),
            ("SFTP_ENABLED", "0"),
            ("DOCKER_HOST", "unix:///nonexistent"),
        ]);
        Self::start(ministack)
    }

    fn moto() -> Self {
        let mut moto = Command::new("moto_server");
        moto.args(["--host", "127.0.0.1", "--port", "0"]);
        Self::start(moto)
    }

    fn start(mut command: Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        command
            .current_dir(&folder)
            .env("TMPDIR", folder.path())
            .env("AWS_EC2_METADATA_DISABLED", "true");
        let mut process = Call::new(command).spawn();
        let listening = regex::Regex::new(r"Running on (http://127.0.0.1:[1-9]\d*)\s").unwrap();
        let url = wait_for("an emulator to listen", || {
            assert!(process.is_running(), "{process}");
            Some(listening.captures(&process.stderr())?[1].to_owned())
        });
        Self { url, _process: process, _folder: folder }
    }
}

/// The variables with which any AWS client is `principal` at `endpoint`.
pub fn credentials(endpoint: &str, principal: &str) -> BTreeMap<String, String> {
    let variables = [
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_ACCESS_KEY_ID", principal),
        ("AWS_SECRET_ACCESS_KEY", "test"),
        ("AWS_REGION", REGION),
        ("AWS_DEFAULT_REGION", REGION),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    variables.map(|(name, value)| (name.into(), value.into())).into()
}

pub struct Cloud {
    pub stack: Stack,
    pub endpoint: String,
    edge: Arc<Edge>,
    _emulators: [Emulator; 2],
}

impl Cloud {
    /// `extra` adds to the functions' environment.
    pub fn start(parameters: &[(&str, &str)], extra: &[(&str, &str)]) -> Self {
        let emulators = [Emulator::ministack(), Emulator::moto()];
        let edge = Arc::new(Edge {
            http: testbed_protocol::client::http_client()
                .timeout(crate::support::PATIENCE)
                .no_proxy()
                .build()
                .unwrap(),
            dynamodb: emulators[0].url.clone(),
            others: emulators[1].url.clone(),
            functions: Default::default(),
            denied: Default::default(),
        });
        let address = serve(Router::new().fallback(edge::answer).with_state(Arc::downgrade(&edge)));
        let cloud = Self {
            stack: Stack::new(parameters),
            endpoint: format!("http://{address}"),
            edge,
            _emulators: emulators,
        };
        cloud.create_resources();

        let functions = ["ApiFunction", "ScalerFunction", "FallbackFunction"].map(|id| {
            let role = text(&cloud.stack.get(id)["Role"]).replace(".Arn", "");
            let mut environment = cloud.stack.environment(id);
            environment.extend(credentials(&cloud.endpoint, &role));
            environment.extend(extra.iter().map(|&(name, value)| (name.into(), value.into())));
            let binary = text(&cloud.stack.resources[id]["Metadata"]["BuildProperties"]["Binary"]);
            (id, Function::start(&binary, &environment))
        });
        cloud.edge.functions.get_or_init(|| functions.into());
        cloud
    }

    fn create_resources(&self) {
        let mut table = self.stack.get("Table").clone();
        table["TableName"] = "Table".into();
        table.as_object_mut().unwrap().remove("TimeToLiveSpecification");
        self.json("dynamodb", "DynamoDB_20120810.CreateTable", table);

        let location = format!(
            "<CreateBucketConfiguration><LocationConstraint>{REGION}</LocationConstraint></CreateBucketConfiguration>"
        );
        self.admin("s3", self.edge.http.put(format!("{}/bucket", self.edge.others)).body(location));

        let variables = self.stack.environment("FallbackFunction");
        for (variable, kind, value) in [
            ("TESTBED_IMAGE_PARAMETER", "String", AMI),
            ("TESTBED_GITHUB_TOKEN_PARAMETER", "SecureString", GITHUB_TOKEN),
        ] {
            self.json(
                "ssm",
                "AmazonSSM.PutParameter",
                json!({ "Name": variables[variable], "Type": kind, "Value": value }),
            );
        }

        self.autoscaling(&format!("CreateLaunchConfiguration&LaunchConfigurationName=box&ImageId={AMI}&InstanceType=c6i.2xlarge"));
        for group in self.stack.all("AutoScaling::AutoScalingGroup") {
            let keys =
                ["AutoScalingGroupName", "MinSize", "MaxSize", "NewInstancesProtectedFromScaleIn"];
            let settings = keys.map(|key| format!("{key}={}", text(&group[key]))).join("&");
            self.autoscaling(&format!("CreateAutoScalingGroup&{settings}&LaunchConfigurationName=box&AvailabilityZones.member.1={REGION}a"));
        }
    }

    /// Makes `world` a teammate's machine.
    pub fn admit(&self, world: &mut World) {
        world.set_env("TESTBED_LOCAL", "");
        world.set_env("TESTBED_ENDPOINT", &self.endpoint);
        for (name, value) in credentials(&self.endpoint, "CallerPolicy.ada") {
            world.set_env(&name, value);
        }
    }

    /// `name` is a function's logical id, perhaps with `:ALIAS`.
    pub fn invoke(&self, name: &str, event: Value) -> Result<Value, Value> {
        RUNTIME.block_on(self.edge.function(name.split(':').next().unwrap()).invoke(name, event))
    }

    pub fn tick(&self) {
        let tick =
            json!({ "source": "aws.events", "detail-type": "Scheduled Event", "detail": {} });
        self.invoke("ScalerFunction", tick).unwrap();
    }

    /// What a function has written to its log.
    pub fn log(&self, function: &str) -> String {
        self.edge.function(function).process.stdout()
    }

    /// The XML that describes a group.
    pub fn group(&self, name: &str) -> String {
        self.autoscaling(&format!(
            "DescribeAutoScalingGroups&AutoScalingGroupNames.member.1={name}"
        ))
    }

    pub fn json(&self, service: &str, target: &str, body: Value) -> String {
        let emulator = if service == "dynamodb" { &self.edge.dynamodb } else { &self.edge.others };
        let request = self.edge.http.post(emulator).header("x-amz-target", target);
        self.admin(
            service,
            request.header("content-type", "application/x-amz-json-1.1").body(body.to_string()),
        )
    }

    fn autoscaling(&self, action: &str) -> String {
        let request = self
            .edge
            .http
            .post(&self.edge.others)
            .body(format!("Version=2011-01-01&Action={action}"));
        self.admin(
            "autoscaling",
            request.header("content-type", "application/x-www-form-urlencoded"),
        )
    }

    /// The emulators tell the service and the region by the signature, and do not check it.
    fn admin(&self, service: &str, request: reqwest::RequestBuilder) -> String {
        let scope = format!(
            "AWS4-HMAC-SHA256 Credential=admin/20270101/{REGION}/{service}/aws4_request, SignedHeaders=host, Signature=0"
        );
        RUNTIME.block_on(async {
            let response = request.header("authorization", scope).send().await.unwrap();
            let (status, body) = (response.status(), response.text().await.unwrap());
            assert!(status.is_success(), "{service}: {status} {body}");
            body
        })
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        let denied = self.edge.denied.lock().unwrap().clone();
        if !std::thread::panicking() {
            return assert_eq!(denied, [""; 0], "calls that the IAM simulation does not cover");
        }
        eprintln!("denied: {denied:?}");
        for (id, function) in self.edge.functions.get().into_iter().flatten() {
            eprintln!("=== {id}\n{}", function.process);
        }
    }
}
