//! A real terminal for a program to run on.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

pub struct Terminal(OwnedFd);

impl Terminal {
    pub fn new(rows: u16, columns: u16) -> Self {
        let terminal = Self(openpt(Self::flags()).unwrap());
        unlockpt(&terminal.0).unwrap();
        terminal.resize(rows, columns);
        terminal
    }

    fn flags() -> OpenptFlags {
        OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.0, size).unwrap();
    }

    /// Whether it edits lines, echoes and turns Ctrl-C into a signal, as a shell expects.
    pub fn is_cooked(&self) -> bool {
        let cooked = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        tcgetattr(&self.0).unwrap().local_modes.contains(cooked)
    }

    /// Makes this the command's controlling terminal and all three of its streams.
    pub(super) fn attach(&self, command: &mut Command) {
        let side = || ioctl_tiocgptpeer(&self.0, Self::flags()).unwrap();
        command.stdin(side()).stdout(side()).stderr(side()).env("TERM", "xterm");
        let take_over = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: it makes two system calls, which are safe between fork and exec.
        unsafe { command.pre_exec(take_over) };
    }

    /// The keyboard, and the screen.
    pub(super) fn user_side(&self) -> File {
        self.0.try_clone().unwrap().into()
    }
}
