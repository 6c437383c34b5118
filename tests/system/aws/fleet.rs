//! The built functions and the built agent serve the real CLI, from an empty fleet to an empty fleet.

use axum::Router;
use axum::extract::Path;
use axum::routing::{get, put};
use serde_json::Value;

use super::cloud::{AMI, Cloud, credentials};
use super::stack::text;
use super::{built, serve};
use crate::support::{Running, World, lab, wait_for, wait_until};

fn instances(cloud: &Cloud) -> Vec<String> {
    let (id, group) =
        (regex::Regex::new(r"<InstanceId>(i-\w+)<").unwrap(), cloud.group("testbed-heavy"));
    id.captures_iter(&group).map(|found| found[1].to_owned()).collect()
}

/// An instance of moto's, made real: a metadata service of its own, and the agent as its unit runs it.
struct Instance {
    id: String,
    agent: Running,
}

impl Instance {
    fn boot(cloud: &Cloud, world: &World, id: &str) -> Self {
        let instance = id.to_owned();
        let fact = async move |Path(name): Path<String>| match name.as_str() {
            "instance-id" => instance,
            "ami-id" => AMI.into(),
            _ => "127.0.0.1".into(),
        };
        let metadata = Router::new()
            .route("/latest/api/token", put(async || "token"))
            .route("/latest/meta-data/{name}", get(fact));

        let mut agent = world.program(built("testbed-agent")).args(["run"]);
        for (name, value) in credentials(&cloud.endpoint, &format!("BoxRole.{id}")) {
            agent = agent.env(&name, value);
        }
        let agent = agent
            .env("TESTBED_METADATA_ENDPOINT", format!("http://{}", serve(metadata)))
            .env("TESTBED_LISTEN", "127.0.0.1:0")
            .env("TESTBED_DATA", world.path("data"))
            .env("TESTBED_STATE", world.path("box"))
            .env("TESTBED_IMAGE", lab::BUSYBOX)
            .env("TESTBED_POSTGRES_IMAGE", lab::POSTGRES);
        Self { id: id.into(), agent: agent.spawn() }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("=== {}\n{}", self.id, self.agent);
            return;
        }
        // The end of an instance takes its spare sandboxes with it.
        self.agent.signal(rustix::process::Signal::TERM).finish();
        let label = format!("--filter=label=testbed.box={}", self.id);
        for container in lab::docker(&["ps", "--all", "--quiet", &label]).lines() {
            lab::docker(&["rm", "--force", "--volumes", container]);
        }
        lab::docker(&["network", "prune", "--force", &label]);
    }
}

#[test]
#[ignore = "needs Docker, the emulators and the built functions: cargo xtask test-full"]
fn a_job_gets_a_box_runs_on_it_and_the_idle_box_goes_again() {
    let cloud = Cloud::start(&[("IdleFor", "1s")], &[]);
    let mut world = World::in_lab();
    cloud.admit(&mut world);
    world.repo.write("unpushed.txt", "an edit\n");

    // Whatever protects the agent, the kernel takes a job first when memory runs out.
    let script = "grep -qx 1000 /proc/self/oom_score_adj && cat unpushed.txt && exit 3";
    let mut run = world.shell(&["--heavy"], script).spawn();
    run.wait_for_stderr("in the queue");
    cloud.tick();
    // A doubled tick adds no second box.
    cloud.tick();
    let [id] = &instances(&cloud)[..] else { panic!("{}", cloud.group("testbed-heavy")) };
    assert!(cloud.group("testbed-heavy").contains("<ProcessName>AZRebalance<"));

    let _instance = Instance::boot(&cloud, &world, id);
    assert_eq!(run.finish().exits(3).says(id).stdout, "an edit\n");
    assert_eq!(world.testbed(&["jobs", "--json"]).output().json()[0]["outcome"]["code"], 3);

    wait_until("the idle box to be terminated", || {
        cloud.tick();
        instances(&cloud).is_empty()
    });
    assert!(cloud.group("testbed-heavy").contains("<DesiredCapacity>0<"));
    assert!(world.status()["decisions"].to_string().contains(id));
    assert_eq!(world.testbed(&["logs"]).output().ok(), "an edit\n");
    alarms_and_dashboard_watch_what_the_scaler_logs(&cloud);
}

fn alarms_and_dashboard_watch_what_the_scaler_logs(cloud: &Cloud) {
    let logged: Value = wait_for("the scaler's metrics", || {
        serde_json::from_str(
            cloud.log("ScalerFunction").lines().find(|line| line.contains("_aws"))?,
        )
        .ok()
    });
    let declared = &logged["_aws"]["CloudWatchMetrics"][0];
    assert_eq!(declared["Namespace"], "Testbed");
    assert_eq!(
        (&declared["Dimensions"][0][0], &logged["Stack"]),
        (&"Stack".into(), &"testbed".into())
    );

    let alarms = cloud
        .stack
        .all("CloudWatch::Alarm")
        .into_iter()
        .filter(|alarm| alarm["Namespace"] == "Testbed");
    let dashboard = text(&cloud.stack.get("Dashboard")["DashboardBody"]);
    let graphs = dashboard
        .split(r#"["Testbed", ""#)
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap().to_owned());
    for name in alarms.map(|alarm| text(&alarm["MetricName"])).chain(graphs) {
        assert!(logged[&name].is_number(), "{name} is not in {logged}");
        assert!(
            declared["Metrics"].as_array().unwrap().iter().any(|metric| metric["Name"] == name)
        );
    }
}
