//! Where a job can connect to. Every address here is one that the test made.

use tokio::process::Command;

use super::*;

/// A network namespace of this test's own, routed from the engine's, with a server on two addresses.
struct StandIn {
    _server: tokio::process::Child,
}

impl StandIn {
    const OPEN: &str = "203.0.113.2";
    const BLOCKED: &str = "203.0.113.3";

    async fn start(files: &std::path::Path) -> Self {
        let (open, blocked) = (Self::OPEN, Self::BLOCKED);
        let set_up = format!(
            "ip link add far type veth peer name standin netns $PPID
            nsenter -t $PPID -n sh -ec 'ip address add 203.0.113.1/29 dev standin; ip link set standin up'
            ip address add {open}/29 dev far; ip address add {blocked}/29 dev far; ip link set far up
            touch ready; exec busybox httpd -f -p 8080"
        );
        let mut command = Command::new("unshare");
        let server = command
            .args(["--net", "sh", "-ec", &set_up])
            .current_dir(files)
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        until(|| files.join("ready").exists()).await;
        Self { _server: server }
    }
}

#[tokio::test]
#[ignore = "needs Docker and root: cargo xtask test-full"]
async fn a_job_reaches_out_but_not_a_blocked_address_or_another_job() {
    let mut rig = Rig::docker().await;
    let _stand_in = StandIn::start(&rig.folder("served", &[("index.html", "reached\n")])).await;
    rig.restart(|settings| settings.blocked = vec![StandIn::BLOCKED.parse().unwrap()]);
    let serve = "echo reached >index.html; httpd -p 8080; wget -qO- $(hostname -i):8080 >/dev/null && hostname -i; cat";
    let other = rig.start(script(serve)).await;
    let Some(Output::Data(Stream::Stdout, address)) = soon(other.output(0).next()).await.unwrap()
    else {
        panic!("the other job does not serve");
    };
    let other_job = format!("{}:8080", str::from_utf8(&address).unwrap().trim());
    let sandbox = rig.bare().await;
    let (own_gateway, other_gateway) =
        (serve_on_gateway(&sandbox).await, serve_on_gateway(&other).await);
    let [open, blocked] =
        [StandIn::OPEN, StandIn::BLOCKED].map(|address| format!("{address}:8080"));

    let try_all = format!(
        "for to in {open} {own_gateway}; do until wget -qO- $to; do sleep 0.1; done; done
        for to in {blocked} {other_job} {other_gateway}; do timeout 2 wget -qO- $to & done; wait"
    );
    sandbox.mount(WORKSPACE, &[]).await.unwrap();
    sandbox.start(script(&try_all)).await.unwrap();
    assert_eq!(finish(&sandbox).await.ok(), "reached\ngateway\n");
    // It is the firewall that stops the job: the address itself answers.
    soon(tokio::net::TcpStream::connect(blocked)).await.unwrap();
}

/// Listens where the ports of a job's containers are published, and returns the address.
async fn serve_on_gateway(sandbox: &Sandbox) -> std::net::SocketAddr {
    let docker = sandbox.sandboxes.docker().await.unwrap();
    let network =
        docker.inspect_network(&sandbox.container().unwrap().network, None).await.unwrap();
    let gateway = network.ipam.unwrap().config.unwrap().remove(0).gateway.unwrap();
    let listener = tokio::net::TcpListener::bind((gateway, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(async || "gateway\n")).into_future(),
    );
    address
}
