//! Copies of this program that outlive the one that starts them.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

/// This program, in a session of its own, with `home` as its state folder.
///
/// It holds nothing of its starter's open: whoever reads a pipe waits for every copy to close.
pub fn command(home: &Path) -> io::Result<Command> {
    // On Linux this path stays good when the binary is replaced by an upgrade.
    #[cfg(target_os = "linux")]
    let mut command = Command::new("/proc/self/exe");
    #[cfg(not(target_os = "linux"))]
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("testbed").env("TESTBED_HOME", home);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure only makes system calls, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            close_inherited_on_exec();
            Ok(rustix::process::setsid().map(drop)?)
        });
    }
    Ok(command)
}

fn close_inherited_on_exec() {
    #[cfg(target_os = "linux")]
    // SAFETY: it only sets a flag on descriptors.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) } == 0
    {
        return;
    }
    // macOS and older kernels have no such call, and shells hand out only low numbers.
    for fd in 3..1024 {
        // SAFETY: it only sets a flag, and fails for a descriptor that is not open.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}
