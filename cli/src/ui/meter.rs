//! Progress: a line that redraws itself on a terminal, and a few plain lines anywhere else.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use super::console::{self, Progress};
use super::text;

const REDRAW: Duration = Duration::from_millis(100);
const BETWEEN_LINES: Duration = Duration::from_secs(30);

pub struct Meter {
    on_terminal: bool,
    /// Nothing is shown before this.
    next: Instant,
    shown: Option<String>,
}

impl Meter {
    /// A meter that stays silent about work that takes less than `delay`.
    pub fn after(delay: Duration) -> Self {
        let is_dumb = std::env::var_os("TERM").is_none_or(|term| term == "dumb");
        Self {
            on_terminal: std::io::stderr().is_terminal() && !is_dumb,
            next: Instant::now() + delay,
            shown: None,
        }
    }

    /// `bytes` is how many are done, and how many there are in all.
    pub fn show(&mut self, words: &str, bytes: Option<(u64, u64)>) {
        let now = Instant::now();
        if super::is_quiet() || now < self.next {
            return;
        }
        if self.on_terminal {
            let words = text::printable(words);
            console::show(Some(Progress { words, bytes }));
            self.next = now + REDRAW;
        } else if self.shown.as_deref() != Some(words) {
            match bytes {
                Some((_, total)) => super::note(format!("{words} ({})", text::bytes(total))),
                None => super::note(words),
            }
            self.next = now + BETWEEN_LINES;
        }
        self.shown = Some(words.to_owned());
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.on_terminal && self.shown.is_some() {
            console::show(None);
        }
    }
}
