//! A slow link between the CLI and the local fleet, made of delaying proxies.
//!
//! The CLI gets a home whose API socket is a proxy. That proxy changes each box's address in the
//! replies to another loopback address, where a second proxy listens. A new connection also waits for
//! the handshakes that loopback spares it: TCP's for a box, and TCP's and TLS's for the API.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::Result;

pub const ROUND_TRIP: Duration = Duration::from_millis(80);
const SOCKET: &str = "local/api.sock";
const NEAR: &[u8] = b"127.0.0.1:";
const FAR: &[u8] = b"127.0.0.2:";

/// Returns a home from which the fleet of `home` is far away. The proxies last as long as the process.
pub fn open(home: &Path) -> Result<PathBuf> {
    let far_home = home.with_file_name("far");
    fs::create_dir_all(far_home.join("local"))?;
    let (listener, api) = (UnixListener::bind(far_home.join(SOCKET))?, home.join(SOCKET));
    spawn(move || {
        for caller in listener.incoming().flatten() {
            if let Ok(api) = UnixStream::connect(&api) {
                join(caller.into(), api.into(), 2, redirect);
            }
        }
    });
    Ok(far_home)
}

fn redirect(reply: &mut [u8]) {
    while let Some(at) = reply.windows(NEAR.len()).position(|window| window == NEAR) {
        let (host, rest) = reply[at..].split_at_mut(NEAR.len());
        host.copy_from_slice(FAR);
        let port: String = rest
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .map(|&digit| digit as char)
            .collect();
        // It fails where an earlier reply has started the proxy.
        let Ok(listener) = TcpListener::bind(format!("127.0.0.2:{port}")) else {
            continue;
        };
        spawn(move || {
            for caller in listener.incoming().flatten() {
                if let Ok(agent) = TcpStream::connect(format!("127.0.0.1:{port}")) {
                    _ = (caller.set_nodelay(true), agent.set_nodelay(true));
                    join(caller.into(), agent.into(), 1, |_| {});
                }
            }
        });
    }
}

fn join(caller: OwnedFd, server: OwnedFd, handshakes: u32, edit_reply: fn(&mut [u8])) {
    let connected = Instant::now() + ROUND_TRIP * handshakes;
    let twin = |socket: &OwnedFd| socket.as_fd().try_clone_to_owned();
    if let (Ok(to_server), Ok(to_caller)) = (twin(&server), twin(&caller)) {
        // Reading, writing and shutting down are the same calls for both kinds of socket.
        delay(caller.into(), to_server.into(), connected, |_| {});
        delay(server.into(), to_caller.into(), connected, edit_reply);
    }
}

/// Each piece arrives half a round trip after it was sent, and none is sent before `connected`.
fn delay(mut from: UnixStream, mut to: UnixStream, connected: Instant, edit: fn(&mut [u8])) {
    let (in_flight, arriving) = mpsc::sync_channel::<(Instant, Vec<u8>)>(1024);
    spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            edit(&mut buffer[..length]);
            let due = Instant::now().max(connected) + ROUND_TRIP / 2;
            _ = in_flight.send((due, buffer[..length].to_vec()));
        }
    });
    spawn(move || {
        for (due, piece) in arriving {
            sleep(due.saturating_duration_since(Instant::now()));
            _ = to.write_all(&piece);
        }
        _ = to.shutdown(Shutdown::Write);
    });
}
