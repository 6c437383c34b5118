//! Appends to a spool, and removes from its middle what nobody needs.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use testbed_protocol::{Stream, limits};

use super::{Bounds, encode_header, segment_path};

pub struct Writer {
    spool: PathBuf,
    bounds: Bounds,
    /// The segment being written, and its first cursor.
    open: Option<(File, u64)>,
    /// Whole segments past the head, the oldest first.
    middle: VecDeque<Range<u64>>,
    written: u64,
    /// `None` if nobody will acknowledge anything.
    acknowledged: Option<u64>,
}

impl Writer {
    pub fn new(spool: PathBuf, bounds: Bounds, attached: bool) -> Self {
        Self {
            spool,
            bounds,
            open: None,
            middle: VecDeque::new(),
            written: 0,
            acknowledged: attached.then_some(0),
        }
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// Whether the job should be held back until its caller catches up.
    pub fn is_full(&self) -> bool {
        self.acknowledged.is_some_and(|cursor| self.written - cursor >= self.bounds.window)
    }

    /// After an error the spool may end in a torn record, and must not be appended to again.
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        for record in bytes.chunks(limits::CHUNK_BYTES) {
            let (mut file, start) = match self.open.take() {
                Some(open) => open,
                None => (File::create_new(segment_path(&self.spool, self.written))?, self.written),
            };
            file.write_all(&encode_header(stream, record.len()))?;
            file.write_all(record)?;
            self.written += record.len() as u64;
            if self.written - start < self.bounds.segment {
                self.open = Some((file, start));
            } else if start >= self.bounds.head {
                self.middle.push_back(start..self.written);
            }
        }
        self.trim()
    }

    pub fn acknowledge(&mut self, cursor: u64) -> io::Result<()> {
        self.acknowledged = self.acknowledged.map(|before| cursor.clamp(before, self.written));
        self.trim()
    }

    fn trim(&mut self) -> io::Result<()> {
        let needed_from = self
            .written
            .saturating_sub(self.bounds.tail)
            .min(self.acknowledged.unwrap_or(u64::MAX));
        while let Some(segment) = self.middle.pop_front_if(|segment| segment.end <= needed_from) {
            fs::remove_file(segment_path(&self.spool, segment.start))?;
        }
        Ok(())
    }
}
