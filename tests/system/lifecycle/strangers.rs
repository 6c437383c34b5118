//! What a box does with connections that have no right to it, and with a job that floods it.

use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;

use futures::{SinkExt, StreamExt};
use testbed_protocol::api::{Claim, Find, JobState, Lease};
use testbed_protocol::channel::{Codec, Hello, Role, ToBox, ToCaller};
use testbed_protocol::client::Client;
use testbed_protocol::{JobId, Kind, Ticket, VERSION, tls};
use tokio_util::codec::Framed;

use super::probe::{memory_kib, one_box};
use crate::support::World;

async fn answer(lease: &Lease, version: u32, ticket: Ticket) -> Option<ToCaller> {
    let stream = tls::connect(lease.address, lease.certificate).await.unwrap();
    let mut frames = Framed::new(stream, Codec::<ToCaller>::default());
    let hello = Hello { version, hold: lease.hold.clone(), ticket, role: Role::Owner, cursor: 0 };
    frames.send(ToBox::Hello(hello)).await.unwrap();
    frames.next().await.and_then(Result::ok)
}

#[tokio::test]
async fn only_the_jobs_ticket_opens_the_door_even_after_many_wrong_ones() {
    let world = World::new();
    let host = one_box(world.settings("[policy]\nheartbeat = '1s'"), &[]);
    let client = Client::local(&world.home().join("local/api.sock"), None).unwrap();
    let claim = serde_json::json!({
        "job": JobId::random(), "kind": Kind::Light, "project": "shop", "worktree": "w",
        "command": "true", "detached": false,
    });
    let claim: Claim = serde_json::from_value(claim).unwrap();
    let JobState::Leased(lease) = client.call(&claim).await.unwrap().state else {
        panic!("no lease")
    };
    let ticket = lease.ticket.clone().unwrap();

    let newer = answer(&lease, VERSION + 1, ticket.clone()).await;
    assert!(
        matches!(newer, Some(ToCaller::Rejected(problem)) if problem.hint.as_ref().unwrap().contains("upgrade the stack"))
    );
    for _ in 0..8 {
        assert!(matches!(
            answer(&lease, VERSION, Ticket::random()).await,
            Some(ToCaller::Rejected(_))
        ));
    }
    assert!(host.journal("SELECT job FROM attempts").is_empty());
    let view = client.call(&Find { prefix: claim.job.to_string() }).await.unwrap();
    assert_eq!(view.attempts, 0);

    assert!(matches!(
        answer(&lease, VERSION, ticket).await,
        Some(ToCaller::Welcome { wants_start: true, .. })
    ));
    assert!(matches!(answer(&lease, VERSION, Ticket::random()).await, Some(ToCaller::Rejected(_))));
}

#[test]
fn idle_connections_do_not_stop_a_box() {
    let world = World::new();
    let host = one_box(&world, &[]);
    let address: SocketAddr =
        world.status()["boxes"][0]["address"].as_str().unwrap().parse().unwrap();
    let idle: Vec<_> = (0..400).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert_eq!(world.sh("echo served").ok(), "served\n");
    let open = std::fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().count();
    assert!(open < 320, "{open} open files for {} idle connections", idle.len());
}

#[test]
#[ignore = "prints 2 GB: cargo xtask test-full"]
fn the_agent_stays_small_while_a_job_prints_gigabytes() {
    let world = World::in_lab();
    let host = one_box(&world, &[]);
    let mut count =
        world.program("wc").args(["-c"]).into_command().stdin(Stdio::piped()).spawn().unwrap();
    let flood = world.shell(&["-q"], "head -c 2000000000 /dev/zero");
    let mut run = flood.stdout(count.stdin.take().unwrap()).spawn();
    let mut peak = 0;
    while run.is_running() {
        // Not the pages of the program itself, which in a debug build are many.
        peak = peak.max(memory_kib(host.pid(), "RssAnon"));
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    run.finish().exits(0);
    assert_eq!(count.wait_with_output().unwrap().stdout, b"2000000000\n");
    assert!(peak < 35 << 10, "{peak} KiB");
}
