//! Starts a step as a shell would: arguments as given, default signal handling, 126 or 127 if it cannot run.

use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use rustix::fs::{Mode, OFlags};
use rustix::process::{self, DumpableBehavior, Pid};

use super::streams::JobEnds;
use super::{Program, Report, Wiring};

pub fn spawn(program: &Program, streams: &mut JobEnds) -> Result<Pid, Report> {
    let name = program.argv.first().map_or(Path::new(""), Path::new);
    let shown = name.display();
    let cannot = |what: String, error| Report::Unrunnable {
        status: 126,
        message: format!("cannot {what}: {error}"),
    };
    // The caller may stand in a folder that is empty or ignored, and so in no snapshot.
    fs::create_dir_all(&program.cwd)
        .map_err(|error| cannot(format!("enter {}", program.cwd.display()), error))?;
    start(name, program, streams).map_err(|error| match error.kind() {
        // A search of PATH also ends in "denied" when it merely passed a folder that it may not read.
        ErrorKind::NotFound | ErrorKind::PermissionDenied if !exists(name, program) => {
            Report::Unrunnable { status: 127, message: format!("{shown}: command not found") }
        }
        ErrorKind::NotFound => {
            cannot(format!("run {shown}"), io::Error::other("its interpreter is missing"))
        }
        _ => cannot(format!("run {shown}"), error),
    })
}

fn start(name: &Path, program: &Program, streams: &mut JobEnds) -> io::Result<Pid> {
    let [stdin, stdout, stderr] = streams.wire(program.wiring)?;
    let mut command = Command::new(name);
    command.args(program.argv.iter().skip(1)).current_dir(&program.cwd);
    command.envs(program.env.iter().cloned()).env("PWD", &program.cwd);
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let terminal = program.wiring == Wiring::Terminal;
    // SAFETY: `prepare_child` makes only system calls, and does not allocate.
    unsafe { command.pre_exec(move || prepare_child(terminal)) };
    Ok(Pid::from_child(&command.spawn()?))
}

fn prepare_child(terminal: bool) -> io::Result<()> {
    process::setsid()?;
    if terminal {
        process::ioctl_tiocsctty(rustix::stdio::stdin())?;
    }
    // Whatever started the agent may have ignored some signals (`nohup`, a shell's `&`), and that is inherited.
    for signal in 1..32 {
        // SAFETY: installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // When memory runs out, the kernel must take the job's processes before the init that reports on them.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    if let Ok(score) = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())
    {
        rustix::io::write(score, b"1000").ok();
    }
    Ok(())
}

fn exists(name: &Path, program: &Program) -> bool {
    let cwd = Path::new(&program.cwd);
    if name.as_os_str().as_bytes().contains(&b'/') {
        return cwd.join(name).exists();
    }
    let given =
        program.env.iter().rfind(|(variable, _)| variable == "PATH").map(|(_, path)| path.clone());
    let path = given.or_else(|| env::var_os("PATH")).unwrap_or_default();
    env::split_paths(&path).any(|folder| cwd.join(folder).join(name).is_file())
}
