//! Runs git. Nothing here writes to the caller's repository or reaches a network.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::Digest;
use testbed_protocol::Problem;

use crate::path::printable;

/// Makes git stream large files instead of holding them.
const FRUGAL: [&str; 6] = [
    "-c",
    "core.bigFileThreshold=16m",
    "-c",
    "core.packedGitWindowSize=16m",
    "-c",
    "core.packedGitLimit=64m",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ObjectFormat {
    Sha1,
    Sha256,
}

impl ObjectFormat {
    pub fn hasher(self) -> Hasher {
        match self {
            Self::Sha1 => Hasher::Sha1(sha1::Sha1::new()),
            Self::Sha256 => Hasher::Sha256(sha2::Sha256::new()),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha1 => "sha1",
            Self::Sha256 => "sha256",
        }
    }
}

pub enum Hasher {
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha1(hasher) => hasher.update(bytes),
            Self::Sha256(hasher) => hasher.update(bytes),
        }
    }

    pub fn finish(self) -> Vec<u8> {
        match self {
            Self::Sha1(hasher) => hasher.finalize().to_vec(),
            Self::Sha256(hasher) => hasher.finalize().to_vec(),
        }
    }
}

/// The id of a git object, in hex.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct Oid(Bytes);

impl TryFrom<Bytes> for Oid {
    type Error = anyhow::Error;

    fn try_from(hex: Bytes) -> Result<Self> {
        // With no early exit: a branch on each digit would be mispredicted, twice for every file.
        let is_digit = |byte: u8| (byte.wrapping_sub(b'0') < 10) | (byte.wrapping_sub(b'a') < 6);
        let is_hex = hex.iter().fold(true, |all, &byte| all & is_digit(byte));
        let valid = is_hex && matches!(hex.len(), 40 | 64);
        ensure!(valid, "{:?} is no git object id", printable(&hex));
        Ok(Self(hex))
    }
}

impl Oid {
    pub fn from_raw(raw: &[u8]) -> Self {
        Self(hex::encode(raw).into())
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("hex is text")
    }

    pub fn format(&self) -> ObjectFormat {
        if self.0.len() == 40 { ObjectFormat::Sha1 } else { ObjectFormat::Sha256 }
    }

    /// One id a line.
    pub fn parse_lines(text: &Bytes) -> Result<Vec<Self>> {
        fields(text, b'\n').map(Self::try_from).collect()
    }

    /// One id a line, each behind `prefix`.
    pub fn lines<'a>(prefix: &str, oids: impl IntoIterator<Item = &'a Self>) -> String {
        oids.into_iter().map(|oid| format!("{prefix}{oid}\n")).collect()
    }
}

impl fmt::Display for Oid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The parts of `text` between separators, less the empty ones.
pub fn fields(text: &Bytes, separator: u8) -> impl Iterator<Item = Bytes> {
    let parts = text.split(move |&byte| byte == separator);
    parts.filter(|part| !part.is_empty()).map(|part| text.slice_ref(part))
}

pub struct Git(Command);

impl Git {
    /// In the caller's repository at `folder`, with the caller's configuration.
    pub fn at(folder: &Path) -> Self {
        let mut command = Command::new("git");
        command.arg("-C").arg(folder).args(FRUGAL);
        // A git hook runs with these set, and they would hold in submodules too.
        for name in [
            "GIT_DIR",
            "GIT_COMMON_DIR",
            "GIT_WORK_TREE",
            "GIT_INDEX_FILE",
            "GIT_LITERAL_PATHSPECS",
        ] {
            command.env_remove(name);
        }
        command.env("GIT_OPTIONAL_LOCKS", "0").env("GIT_FLUSH", "0");
        command.env("GIT_NO_REPLACE_OBJECTS", "1").env("GIT_NO_LAZY_FETCH", "1");
        Self(command)
    }

    /// In a repository of the box, with no configuration but its own.
    pub fn bare(repository: &Path) -> Self {
        let mut command = Command::new("git");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_DIR", repository);
        // What is stored does not outlast a reboot, so there is nothing to flush for.
        command.args(FRUGAL).args(["-c", "core.fsync=none"]);
        Self(command)
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Self {
        self.0.args(args);
        self
    }

    pub fn env(mut self, name: &str, path: &Path) -> Self {
        self.0.env(name, path);
        self
    }

    pub fn spawn(mut self) -> Result<Running> {
        let command = self.0.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            Problem::new(format!("cannot run git: {error}"), "install git and put it on PATH")
        })?;
        let mut stderr = child.stderr.take().expect("it is piped");
        let complaints = thread::spawn(move || {
            let mut kept = Vec::new();
            _ = (&mut stderr).take(2000).read_to_end(&mut kept);
            _ = io::copy(&mut stderr, &mut io::sink());
            kept
        });
        let stdout = BufReader::with_capacity(1 << 16, child.stdout.take().expect("it is piped"));
        Ok(Running { child, stdout, complaints: Some(complaints) })
    }

    /// Starts git with `input` as the whole of its stdin.
    pub fn feed(self, input: String) -> Result<Running> {
        let mut running = self.spawn()?;
        let mut stdin = running.stdin();
        // If git stops reading, its status says why.
        thread::spawn(move || stdin.write_all(input.as_bytes()));
        Ok(running)
    }

    pub fn output(self) -> Result<Bytes> {
        self.spawn()?.output()
    }
}

/// A git process. It is killed if dropped early.
pub struct Running {
    child: Child,
    pub stdout: BufReader<ChildStdout>,
    complaints: Option<JoinHandle<Vec<u8>>>,
}

impl Running {
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("stdin is taken once")
    }

    /// The rest of stdout, if git succeeds.
    pub fn output(mut self) -> Result<Bytes> {
        drop(self.child.stdin.take());
        let mut output = Vec::new();
        self.stdout.read_to_end(&mut output)?;
        let status = self.child.wait()?;
        if status.success() {
            return Ok(output.into());
        }
        let complaints = self.complaints.take().and_then(|thread| thread.join().ok());
        let complaints = Bytes::from(complaints.unwrap_or_default());
        let lines: Vec<_> =
            fields(&complaints, b'\n').map(|line| printable(line.trim_ascii())).collect();
        match lines[..] {
            [] => bail!("git failed with {status}"),
            _ => bail!("git: {}", lines.join(" ")),
        }
    }

    /// Like [`output`](Self::output), but git is killed at `deadline`.
    pub fn output_by(self, deadline: Instant) -> Result<Bytes> {
        let patience = deadline.saturating_duration_since(Instant::now());
        let pid = rustix::process::Pid::from_child(&self.child);
        let (done, waiting) = std::sync::mpsc::channel();
        thread::spawn(move || done.send(self.output()));
        waiting.recv_timeout(patience).unwrap_or_else(|_| {
            _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
            Err(anyhow!("git did not finish in time"))
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// The contents of blobs, in the order in which they were named.
pub struct Blobs(Running);

impl Blobs {
    pub fn open<'a>(git: Git, oids: impl IntoIterator<Item = &'a Oid>) -> Result<Self> {
        git.args(["cat-file", "--batch", "--buffer"]).feed(Oid::lines("", oids)).map(Self)
    }

    /// Has `consume` read all of the next blob, given with its size. `None` if git lacks it.
    pub fn next<T>(
        &mut self,
        consume: impl FnOnce(&mut dyn Read, u64) -> Result<T>,
    ) -> Result<Option<T>> {
        let stdout = &mut self.0.stdout;
        let mut header = String::new();
        stdout.read_line(&mut header)?;
        let size = match header.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "missing"] => return Ok(None),
            [_, "blob", size] => size.parse().context("git gave a bad size")?,
            _ => bail!("git did not give a blob that it was asked for"),
        };
        let result = consume(&mut stdout.take(size), size)?;
        stdout.read_exact(&mut [0])?;
        Ok(Some(result))
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Pid, test_kill_process};

    use super::*;

    #[test]
    fn an_object_id_is_40_or_64_lowercase_hex_digits() {
        let parse = |text: String| Oid::try_from(Bytes::from(text)).ok().map(|oid| oid.format());
        for last in (0..128).map(char::from) {
            let is_digit = "0123456789abcdef".contains(last);
            assert_eq!(parse(format!("{:039}{last}", 0)).is_some(), is_digit, "{last:?}");
        }
        assert_eq!(parse("x".repeat(40)), None);
        let formats = [0, 39, 40, 41, 64].map(|length| parse("a".repeat(length)));
        assert_eq!(
            formats,
            [None, None, Some(ObjectFormat::Sha1), None, Some(ObjectFormat::Sha256)]
        );
    }

    fn git(arguments: &[&str]) -> Running {
        Git::bare(Path::new("/nonexistent")).args(arguments).spawn().unwrap()
    }

    #[test]
    fn a_failure_gives_gits_words_or_else_its_status() {
        let error = |arguments| git(arguments).output().unwrap_err().to_string();
        assert!(error(&["log"]).starts_with("git: fatal: not a git repository"));
        assert_eq!(error(&["check-ref-format", ".."]), "git failed with exit status: 1");
    }

    #[test]
    fn git_ends_when_it_is_dropped_or_late() {
        // It reads for as long as its stdin is open.
        let [mut dropped, mut late] = [(); 2].map(|()| git(&["stripspace"]));
        let (_open, pid) = ([dropped.stdin(), late.stdin()], Pid::from_child(&dropped.child));
        drop(dropped);
        assert!(test_kill_process(pid).is_err());
        assert_eq!(
            late.output_by(Instant::now()).unwrap_err().to_string(),
            "git did not finish in time"
        );
    }
}
