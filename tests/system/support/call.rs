//! One call of a program: set it up, watch it while it runs, look at what it left.

use std::ffi::OsStr;
use std::fmt;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};

use super::{Terminal, poll};

/// A call that has not started. Its stdin is empty, and both of its outputs are collected.
#[must_use]
pub struct Call {
    command: Command,
    input: Option<Vec<u8>>,
}

impl Call {
    pub fn new(mut command: Command) -> Self {
        // A shell's background job ignores Ctrl-C, and the program would inherit that.
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        command.stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let input = None;
        Self { command, input }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn env_remove(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    pub fn cwd(mut self, folder: impl AsRef<Path>) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Pipes these bytes in, and then the end of input.
    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = Some(input.into());
        self.open_stdin()
    }

    /// Leaves stdin open, for [`Running::send`].
    pub fn open_stdin(mut self) -> Self {
        self.command.stdin(Stdio::piped());
        self
    }

    /// Sends stdout somewhere else instead of collecting it.
    pub fn stdout(mut self, to: impl Into<Stdio>) -> Self {
        self.command.stdout(to);
        self
    }

    pub fn into_command(self) -> Command {
        self.command
    }

    #[track_caller]
    pub fn spawn(mut self) -> Running {
        let mut child = self.command.spawn().expect("the program starts");
        let mut stdin = child.stdin.take();
        if let Some(input) = self.input {
            let mut pipe = stdin.take().unwrap();
            // A program may end without reading all of it.
            thread::spawn(move || pipe.write_all(&input));
        }
        Running {
            stdin,
            stdout: Collected::from(child.stdout.take()),
            stderr: Collected::from(child.stderr.take()),
            child,
        }
    }

    /// Starts it on a terminal: [`Running::send`] types, and stdout is all that the screen is sent.
    #[track_caller]
    pub fn spawn_on(mut self, terminal: &Terminal) -> Running {
        terminal.attach(&mut self.command);
        let mut running = self.spawn();
        running.stdin = Some(OwnedFd::from(terminal.user_side()).into());
        running.stdout = Collected::from(Some(terminal.user_side()));
        running
    }

    #[track_caller]
    pub fn output(self) -> Ran {
        self.spawn().finish()
    }
}

/// All that has come out of a pipe so far.
struct Collected {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Collected {
    fn from(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = bytes.clone();
        let reader = thread::spawn(move || {
            let Some(mut pipe) = pipe else { return };
            let mut chunk = vec![0; 64 * 1024];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                shared.lock().unwrap().extend_from_slice(&chunk[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}

/// A call in progress. Dropping it kills the program.
pub struct Running {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Collected,
    stderr: Collected,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    #[track_caller]
    pub fn wait_for_stdout(&mut self, text: &str) -> &mut Self {
        self.wait_for_text(text, Self::stdout)
    }

    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) -> &mut Self {
        self.wait_for_text(text, Self::stderr)
    }

    #[track_caller]
    fn wait_for_text(&mut self, text: &str, stream: fn(&Self) -> String) -> &mut Self {
        poll(|| (self.ended().is_some() || stream(self).contains(text)).then_some(()));
        assert!(stream(self).contains(text), "no {text:?} in:\n{self}");
        self
    }

    /// Writes to a stdin that [`Call::open_stdin`] left open.
    pub fn send(&mut self, input: impl AsRef<[u8]>) -> &mut Self {
        let stdin = self.stdin.as_mut().expect("stdin is open");
        stdin.write_all(input.as_ref()).unwrap();
        self
    }

    pub fn close_stdin(&mut self) -> &mut Self {
        self.stdin = None;
        self
    }

    pub fn signal(&mut self, signal: Signal) -> &mut Self {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// The status, once the program has ended and nothing holds its outputs open.
    fn ended(&mut self) -> Option<ExitStatus> {
        let drained = self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
        self.child.try_wait().unwrap().filter(|_| drained)
    }

    /// Waits for the end. An open stdin stays open meanwhile.
    #[track_caller]
    pub fn finish(&mut self) -> Ran {
        let Some(status) = poll(|| self.ended()) else {
            panic!("the program did not end, or left its output open:\n{self}");
        };
        Ran {
            code: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.stderr(),
            stdout_bytes: self.stdout.bytes.lock().unwrap().clone(),
            stderr_bytes: self.stderr.bytes.lock().unwrap().clone(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl fmt::Display for Running {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_streams(f, &self.stdout(), &self.stderr())
    }
}

/// A finished call. It displays as status and streams together, ready for a snapshot.
pub struct Ran {
    /// The exit status, or minus the signal that killed the program.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr_bytes: Vec<u8>,
}

impl Ran {
    /// Asserts success and returns stdout.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0).stdout.clone()
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == code, "expected exit {code}, got {self}");
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self}");
        self
    }

    /// What the user sees, with all that differs from run to run replaced by a name.
    pub fn seen(&self) -> String {
        let varying = [
            (r"\b[0-9a-f]{16}\b", "JOB"),
            (r"\b(heavy|light)-[0-9a-f]{6}\b", "BOX"),
            (r"\(1 of 1 heavy slots busy[^)]*\)", "(REASON)"),
            // Only a slow machine shows these.
            (r"testbed: (reading|sending) the worktree.*\n", ""),
            (r" \(git: .*", ""),
            (r"after [0-9][0-9.ms ]*s\b", "after TIME"),
            (r"127\.0\.0\.1:[0-9]+", "ADDRESS"),
            (r"/\S*/tb\w{6}", "WORLD"),
        ];
        varying.iter().fold(self.to_string(), |seen, (pattern, name)| {
            regex::Regex::new(pattern).unwrap().replace_all(&seen, *name).into_owned()
        })
    }

    /// Asserts success and parses stdout.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).expect("stdout is JSON")
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "exit {}", self.code)?;
        write_streams(f, &self.stdout, &self.stderr)
    }
}

/// Shows the end of each stream: some tests print hundreds of megabytes.
fn write_streams(f: &mut fmt::Formatter, stdout: &str, stderr: &str) -> fmt::Result {
    for (name, text) in [("stdout", stdout), ("stderr", stderr)] {
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(16 * 1024))..];
        if !tail.is_empty() {
            writeln!(f, "--- {name}\n{}", tail.trim_end_matches('\n'))?;
        }
    }
    Ok(())
}
