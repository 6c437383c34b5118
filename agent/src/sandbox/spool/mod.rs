//! A job's output on disk: one writer, any number of readers, and a bounded size.
//!
//! The spool is a folder of segments, each named by the cursor of its first byte. A segment is a run of
//! records: the stream (1 or 2), a 4-byte length, and that many bytes. Segments are only appended to and
//! removed whole. A reader gets exact bytes in order, and is told the size of whatever is gone.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::path::{Path, PathBuf};

use testbed_protocol::{Stream, limits};

pub use self::reader::{Reader, end_of};
pub use self::writer::Writer;

const HEADER_BYTES: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The start and the end of the output are always kept.
    pub head: u64,
    pub tail: u64,
    /// So much may wait for an acknowledgement.
    pub window: u64,
    pub segment: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            head: limits::LOG_HEAD_BYTES,
            tail: limits::LOG_TAIL_BYTES,
            window: limits::SPOOL_BYTES,
            segment: 4 * limits::MIB,
        }
    }
}

fn segment_path(spool: &Path, start: u64) -> PathBuf {
    spool.join(start.to_string())
}

fn encode_header(stream: Stream, length: usize) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [if stream == Stream::Stdout { 1 } else { 2 }, a, b, c, d]
}

fn decode_header([stream, length @ ..]: [u8; HEADER_BYTES]) -> Option<(Stream, u64)> {
    let stream = match stream {
        1 => Stream::Stdout,
        2 => Stream::Stderr,
        _ => return None,
    };
    let length = u32::from_be_bytes(length) as usize;
    (1..=limits::CHUNK_BYTES).contains(&length).then_some((stream, length as u64))
}
