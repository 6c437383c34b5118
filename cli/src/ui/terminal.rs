//! The caller's terminal under `-t`. However the process ends, its settings are put back.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};
use testbed_protocol::TerminalSize;

static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

fn saved() -> MutexGuard<'static, Option<Termios>> {
    SAVED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While this lives, every key goes to the job as it is typed, Ctrl-C included.
pub struct Raw(());

impl Raw {
    /// `None` unless stdin is a terminal that is ours to use.
    pub fn enter() -> Option<Self> {
        let cooked = tcgetattr(stdin()).ok().filter(|_| !is_in_background())?;
        let mut raw = cooked.clone();
        raw.make_raw();
        *saved() = Some(cooked);
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok();
        Some(Self(()))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        restore();
    }
}

pub fn restore() {
    if let Some(cooked) = saved().take() {
        // This fails only if the terminal is gone.
        tcsetattr(stdin(), OptionalActions::Now, &cooked).ok();
    }
}

pub fn is_raw() -> bool {
    saved().is_some()
}

/// Whether stdin is a terminal that the shell has given to somebody else. Reading it would stop us.
pub fn is_in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// The terminal's size, or the traditional one if there is no terminal.
pub fn size() -> TerminalSize {
    let sizes = [stdout(), stderr(), stdin()].map(tcgetwinsize);
    let found = sizes.into_iter().flatten().find(|size| size.ws_col > 0);
    let (rows, columns) = found.map_or((24, 80), |size| (size.ws_row, size.ws_col));
    TerminalSize { rows, columns }
}
