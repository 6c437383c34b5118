//! All that the user sees.
//!
//! A job's bytes pass through unchanged. testbed's own words go to stderr, on lines of their own,
//! with control characters spelled out. Both take one queue, so their order is kept.

mod console;
mod meter;
pub mod terminal;
pub mod text;

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
pub use console::{closed, drained, has_room, is_closed, room, write, write_failure};
pub use meter::Meter;
use serde::Serialize;
use testbed_protocol::{Problem, Stream};

static QUIET: AtomicBool = AtomicBool::new(false);

/// From now on, only errors and warnings are shown.
pub fn set_quiet(quiet: bool) {
    QUIET.store(quiet, Ordering::Relaxed);
}

fn is_quiet() -> bool {
    QUIET.load(Ordering::Relaxed)
}

fn say(label: &str, words: impl Display) {
    let words = words.to_string();
    let lines: Vec<String> = words.trim_end().lines().map(text::printable).collect();
    console::say(format!("{label}: {}\n", lines.join("\n")));
}

/// What testbed is doing or has done.
pub fn note(words: impl Display) {
    if !is_quiet() {
        say("testbed", words);
    }
}

/// The next thing to type, after a [`note`].
pub fn hint(words: impl Display) {
    if !is_quiet() {
        say("hint", words);
    }
}

/// Something that the user asked for and did not get.
pub fn warn(words: impl Display) {
    say("warning", words);
}

pub fn error(problem: &Problem) {
    say("error", &problem.message);
    if let Some(hint) = &problem.hint {
        say("hint", hint);
    }
}

/// A verb's answer, on stdout.
pub fn print(answer: impl Display) {
    write(Stream::Stdout, format!("{answer}\n").into());
}

pub fn print_json(answer: &impl Serialize) -> Result<()> {
    print(text::inert_json(&serde_json::to_string_pretty(answer)?));
    Ok(())
}
