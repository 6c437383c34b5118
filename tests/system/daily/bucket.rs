//! The bucket may fail for a while, or be slow, and a log still comes through it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;

use crate::lifecycle::probe::one_box;
use crate::support::gateway::Gateway;
use crate::support::{World, wait_until};

#[test]
fn a_box_stores_the_log_once_the_bucket_takes_it() {
    let world = World::new();
    let host = one_box(&world, &[]);
    let mut running = world.shell(&[], "echo logged; cat").open_stdin().spawn();
    running.wait_for_stdout("logged");
    let jobs = world.testbed(&["jobs", "--json"]).output().json();
    let job = jobs[0]["job"].as_str().unwrap();
    // A folder in the log's place fails a write, and reads as nothing.
    let obstacle = world.home().join(format!("local/bucket/jobs/{job}/log.v1"));
    fs::create_dir_all(&obstacle).unwrap();
    running.close_stdin().finish().ok();

    let mut reader = world.testbed(&["logs"]).spawn();
    wait_until("the upload to fail", || {
        fs::read_to_string(host.0.join("agent.log")).unwrap().contains("cannot store the log")
    });
    fs::remove_dir(obstacle).unwrap();
    assert_eq!(reader.finish().ok(), "logged\n");
}

/// Reads a job's log from an S3 that gives each of `statuses` once, with `pause` before each byte.
fn logs_from_s3(statuses: &'static [u16], pause: Duration) -> String {
    const LOG: &[u8] = b"\0\0\0\x07\x03stored\n";
    let s3 = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", s3.local_addr().unwrap());
    std::thread::spawn(move || {
        for (status, stream) in statuses.iter().zip(s3.incoming()) {
            let mut stream = stream.unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            let body = if *status == 200 { LOG } else { b"" };
            let headers = format!("connection: close\r\ncontent-length: {}", body.len());
            write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\n\r\n").unwrap();
            for byte in body {
                std::thread::sleep(pause);
                stream.write_all(&[*byte]).unwrap();
            }
        }
    });

    let world = World::new();
    let gateway = Gateway::before(&world);
    gateway.route(world.shell(&[], "true")).output().ok();
    world.wait_until_idle();
    gateway.conditions().edit =
        Some(Box::new(|_, job| job["bucket"] = "s3://logs/eu-west-1".into()));
    let logs = gateway.route(world.testbed(&["logs"]));
    logs.env("AWS_ENDPOINT_URL", endpoint).env("AWS_ALLOW_HTTP", "true").output().ok()
}

#[test]
fn a_reader_waits_out_throttling_and_a_late_upload() {
    assert_eq!(logs_from_s3(&[503, 404, 500, 200], Duration::ZERO), "stored\n");
}

#[test]
#[ignore = "takes 36 s: cargo xtask test-full"]
fn a_slow_download_is_not_cut_short() {
    assert_eq!(logs_from_s3(&[200], Duration::from_secs(3)), "stored\n");
}
