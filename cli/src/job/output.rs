//! A job's output on its way to the caller: unchanged, or in whole lines behind a shard's prefix.

use bytes::Bytes;
use testbed_protocol::{Output, Stream};

use super::plan::Part;
use crate::{interrupt, ui};

/// A shard's line that grows past this is broken, rather than held without bound.
const LONGEST_LINE: usize = 64 * 1024;

pub struct Sink {
    /// How much of the attempt's output has been passed on: where a new connection resumes.
    pub cursor: u64,
    lines: Option<[Lines; 2]>,
}

impl Sink {
    pub fn new(part: &Part) -> Self {
        let lines =
            |shard| [Stream::Stdout, Stream::Stderr].map(|stream| Lines::new(stream, shard));
        Self { cursor: 0, lines: part.shard.map(lines) }
    }

    /// Waits until more may be written. After a signal nothing waits for a reader any more.
    pub async fn ready() {
        interrupt::unless_signalled(ui::room()).await;
    }

    /// Passes on the piece that follows the cursor.
    pub fn push(&mut self, piece: Output) {
        self.cursor = self.cursor.saturating_add(piece.len());
        match piece {
            Output::Data(stream, data) => self.write(stream, data),
            Output::Cut(count) => {
                self.flush();
                let count = ui::text::bytes(count);
                ui::warn(format!("{count} of output are cut here: the log passed its cap"));
            }
        }
    }

    /// Passes on bytes that the cursor does not count.
    pub fn write(&mut self, stream: Stream, data: Bytes) {
        if interrupt::signal().is_some() && !ui::has_room() {
            return;
        }
        let data = match &mut self.lines {
            Some(lines) => lines[usize::from(stream == Stream::Stderr)].take(&data),
            None => data,
        };
        if !data.is_empty() {
            ui::write(stream, data);
        }
    }

    /// Ends a shard's unfinished lines.
    pub fn flush(&mut self) {
        for lines in self.lines.iter_mut().flatten() {
            if !lines.unfinished.is_empty() {
                ui::write(lines.stream, lines.take(b"\n"));
            }
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.flush();
    }
}

struct Lines {
    stream: Stream,
    prefix: String,
    unfinished: Vec<u8>,
}

impl Lines {
    fn new(stream: Stream, shard: u32) -> Self {
        Self { stream, prefix: format!("[{shard}] "), unfinished: Vec::new() }
    }

    /// The lines that `data` completes, each behind the prefix.
    fn take(&mut self, data: &[u8]) -> Bytes {
        let mut whole = Vec::new();
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished.extend_from_slice(piece);
            if !piece.ends_with(b"\n") && self.unfinished.len() > LONGEST_LINE {
                self.unfinished.push(b'\n');
            }
            if self.unfinished.ends_with(b"\n") {
                whole.extend_from_slice(self.prefix.as_bytes());
                whole.append(&mut self.unfinished);
            }
        }
        whole.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_held_until_it_is_whole_or_too_long() {
        let mut lines = Lines::new(Stream::Stdout, 2);
        assert_eq!(lines.take(b"one\ntw"), "[2] one\n");
        assert_eq!(lines.take(b"o\n\nthr"), "[2] two\n[2] \n");
        let long = lines.take(&[b'e'; LONGEST_LINE]);
        assert!(long.starts_with(b"[2] three") && long.ends_with(b"e\n"));
        assert!(lines.unfinished.is_empty());
    }
}
