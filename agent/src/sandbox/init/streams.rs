//! The job's pipes and terminal. The init makes them and passes the far ends out, so that they belong to the
//! job's user and its `/dev/pts`: otherwise `> /dev/stderr` and `tty` would fail.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use testbed_protocol::limits::CHUNK_BYTES;
use tokio::io::Interest;

use super::Wiring;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

pub struct JobEnds {
    /// Given away, so that writing to a command that has closed its input fails rather than waits.
    stdin: Option<OwnedFd>,
    stdout: OwnedFd,
    stderr: OwnedFd,
    terminal: Option<OwnedFd>,
}

/// All are non-blocking.
pub struct SupervisorEnds {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// Missing where the system has no terminal to give.
    pub terminal: Option<OwnedFd>,
}

impl JobEnds {
    pub fn open(supervisor: impl AsFd) -> io::Result<Self> {
        let (stdin, far_stdin) = pipe_with(PipeFlags::CLOEXEC)?;
        let (far_stdout, stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (far_stderr, stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        let (far_terminal, terminal) = open_terminal().ok().unzip();
        // Only for speed, and refused to a user with many pipes.
        fcntl_setpipe_size(&stdout, CHUNK_BYTES).ok();

        let far: Vec<_> = [&far_stdin, &far_stdout, &far_stderr]
            .into_iter()
            .chain(&far_terminal)
            .map(AsFd::as_fd)
            .collect();
        for end in &far {
            rustix::io::ioctl_fionbio(end, true)?;
        }
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&far));
        sendmsg(supervisor, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(Self { stdin: Some(stdin), stdout, stderr, terminal })
    }

    /// A step's stdin, stdout and stderr.
    pub fn wire(&mut self, wiring: Wiring) -> io::Result<[Stdio; 3]> {
        let share = |end: &OwnedFd| end.try_clone().map(Stdio::from);
        Ok(match wiring {
            Wiring::Aside => [Stdio::null(), share(&self.stderr)?, share(&self.stderr)?],
            Wiring::Pipes => [
                self.stdin.take().map_or_else(Stdio::null, Stdio::from),
                share(&self.stdout)?,
                share(&self.stderr)?,
            ],
            Wiring::Terminal => {
                let terminal = self.terminal.as_ref().ok_or(io::ErrorKind::Unsupported)?;
                [share(terminal)?, share(terminal)?, share(terminal)?]
            }
        })
    }
}

fn open_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let far = openpt(flags)?;
    unlockpt(&far)?;
    let near = ioctl_tiocgptpeer(&far, flags)?;
    Ok((far, near))
}

impl SupervisorEnds {
    pub async fn receive(init: &tokio::net::UnixStream) -> io::Result<Self> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            Ok(recvmsg(
                init,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )?)
        };
        init.async_io(Interest::READABLE, receive).await?;
        let Some(RecvAncillaryMessage::ScmRights(mut ends)) = control.drain().next() else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        let mut next = || ends.next().ok_or(io::ErrorKind::UnexpectedEof);
        Ok(Self { stdin: next()?, stdout: next()?, stderr: next()?, terminal: next().ok() })
    }
}
