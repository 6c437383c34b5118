//! The host runtime's private process tree and fixed path. The network and all other files stay the caller's.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Returns as PID 1 of new namespaces, in which the current folder also appears at `fixed_path`.
/// The original process stays outside, waits, and exits. There must be only one thread.
pub fn isolate(fixed_path: &Path) -> Result<()> {
    let (uid, gid) = (process::geteuid(), process::getegid());
    let mut flags = UnshareFlags::NEWNS | UnshareFlags::NEWPID;
    flags.set(UnshareFlags::NEWUSER, !uid.is_root());
    // SAFETY: the table of descriptors is not among the flags.
    unsafe { unshare_unsafe(flags) }.context("cannot make namespaces")?;
    if !uid.is_root() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
    }
    continue_in_child()?;

    // Mounts that the agent makes later come in, and none goes out.
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("proc", "/proc", "proc", flags, None).context("cannot mount /proc")?;
    mount::mount_bind_recursive(".", fixed_path)
        .with_context(|| format!("cannot mount {}", fixed_path.display()))
}

/// Only the children of the process that made a PID namespace are in it.
fn continue_in_child() -> Result<()> {
    // SAFETY: with one thread, the child inherits no lock that is held.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error().into());
    }
    let Some(child) = Pid::from_raw(forked) else {
        return Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
    };
    let ended = process::waitpid(Some(child), WaitOptions::empty())?;
    std::process::exit(ended.and_then(|(_, status)| status.exit_status()).unwrap_or(1))
}
