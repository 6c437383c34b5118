//! The helper processes: this same binary, run again with a hidden first argument.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};

use super::{init, supervisor};

pub const SUPERVISOR: &str = "__supervisor";
pub const INIT: &str = "__init";
pub const PROBE: &str = "__probe";

/// Runs a helper if this process was started as one. Call it first in `main`, before any thread exists.
pub fn helper_main() -> Option<ExitCode> {
    let mut args = std::env::args_os().skip(1);
    let helper = args.next()?;
    let result = match helper.to_str()? {
        SUPERVISOR => supervisor::main(),
        INIT => init::main(args.next().map(Into::into)),
        PROBE => init::isolate(args.next()?.as_ref()),
        _ => return None,
    };
    Some(result.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

/// A helper with no environment and no input. It starts even if an upgrade has replaced the binary's file.
pub fn helper(name: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("testbed").arg(name).env_clear().stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// Kills and reaps all descendants. The caller must be an init or a subreaper, so that orphans come to it.
/// Nothing else may reap meanwhile, so it must block the runtime's only thread.
pub fn kill_descendants() {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => continue,
            Ok(None) => {}
            Err(_) => return,
        }
        if getpid().is_init() {
            // SAFETY: takes no pointers. From the init of a PID namespace, -1 means that namespace alone.
            unsafe { libc::kill(-1, libc::SIGKILL) };
        } else {
            for child in children() {
                kill_process(child, Signal::KILL).ok();
            }
        }
        wait(WaitOptions::empty()).ok();
    }
}

/// These ids cannot be reused until this process reaps them.
fn children() -> impl Iterator<Item = Pid> {
    let me = format!("\nPPid:\t{}\n", std::process::id());
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read(entry.path().join("status")).ok()?;
        String::from_utf8_lossy(&status).contains(&me).then_some(pid)
    })
}

/// Runs a system tool, and fails with what it printed.
pub async fn run(command: &mut tokio::process::Command) -> Result<()> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let output = command.output().await.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", complaint.lines().next().unwrap_or("failed"));
    Ok(())
}
