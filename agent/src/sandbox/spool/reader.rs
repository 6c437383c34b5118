//! Follows a spool from any cursor. It reads only up to what the supervisor has announced, so it never meets
//! a record that is half written, and it needs no supervisor once the job has ended.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use testbed_protocol::{Output, Stream, limits};
use tokio::sync::watch;

use super::{HEADER_BYTES, decode_header, segment_path};
use crate::sandbox::folder::Status;

pub struct Reader {
    spool: PathBuf,
    status: watch::Receiver<Status>,
    cursor: u64,
    segment: Option<Segment>,
}

impl Reader {
    pub(in crate::sandbox) fn new(
        spool: PathBuf,
        status: watch::Receiver<Status>,
        cursor: u64,
    ) -> Self {
        Self { spool, status, cursor, segment: None }
    }

    /// Where the next piece starts.
    #[cfg(test)]
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// The next piece, or `None` once the job has ended and all is read. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Output>> {
        let more = |status: &Status| status.written > self.cursor || status.phase.ended().is_some();
        let written = self.status.wait_for(more).await?.written;
        if written <= self.cursor {
            return Ok(None);
        }
        // Recent output is in the page cache: a blocking thread would cost more than the read.
        let piece = self.read(written).context("cannot read the job's output")?;
        self.cursor += piece.len();
        Ok(Some(piece))
    }

    fn read(&mut self, written: u64) -> io::Result<Output> {
        let limit = (written - self.cursor).min(limits::CHUNK_BYTES as u64);
        if let Some(piece) =
            self.segment.as_mut().map(|segment| segment.read(limit)).transpose()?.flatten()
        {
            return Ok(piece);
        }
        let starts = segment_starts(&self.spool)?;
        self.segment = match starts.iter().rfind(|&&start| start <= self.cursor) {
            Some(&start) => Segment::open_at(&self.spool, start, self.cursor)?,
            None => None,
        };
        if let Some(segment) = &mut self.segment {
            return segment.read(limit)?.ok_or(ErrorKind::UnexpectedEof.into());
        }
        // The last segment is never removed, so bytes with none after them were lost, not cut.
        let next = starts
            .into_iter()
            .find(|&start| start > self.cursor)
            .ok_or(ErrorKind::UnexpectedEof)?;
        Ok(Output::Cut(next - self.cursor))
    }
}

struct Segment {
    file: BufReader<File>,
    /// The current record, and how much of it is left.
    stream: Stream,
    left: u64,
}

impl Segment {
    fn open(spool: &Path, start: u64) -> io::Result<Self> {
        Ok(Self {
            file: BufReader::new(File::open(segment_path(spool, start))?),
            stream: Stream::Stdout,
            left: 0,
        })
    }

    /// `None` if the segment has been removed, or ends before `cursor`.
    fn open_at(spool: &Path, start: u64, cursor: u64) -> io::Result<Option<Self>> {
        let mut segment = match Self::open(spool, start) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut ahead = cursor - start;
        while segment.has_more()? {
            if ahead == 0 {
                return Ok(Some(segment));
            }
            let skipped = ahead.min(segment.left);
            segment.file.seek_relative(skipped as i64)?;
            segment.left -= skipped;
            ahead -= skipped;
        }
        Ok(None)
    }

    /// Moves to the next record if the current one is used up.
    fn has_more(&mut self) -> io::Result<bool> {
        if self.left == 0 {
            let mut header = [0; HEADER_BYTES];
            match self.file.read_exact(&mut header) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(false),
                read => read?,
            }
            (self.stream, self.left) = decode_header(header).ok_or(ErrorKind::InvalidData)?;
        }
        Ok(true)
    }

    /// Up to `limit` bytes of one stream, joined across records.
    fn read(&mut self, limit: u64) -> io::Result<Option<Output>> {
        if !self.has_more()? {
            return Ok(None);
        }
        let (stream, mut bytes) = (self.stream, Vec::new());
        while (bytes.len() as u64) < limit && self.has_more()? && self.stream == stream {
            let wanted = self.left.min(limit - bytes.len() as u64);
            bytes.reserve(wanted as usize);
            if self.file.by_ref().take(wanted).read_to_end(&mut bytes)? as u64 != wanted {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            self.left -= wanted;
        }
        Ok(Some(Output::Data(stream, bytes.into())))
    }
}

fn segment_starts(spool: &Path) -> io::Result<Vec<u64>> {
    let mut starts = Vec::new();
    for entry in fs::read_dir(spool)? {
        starts.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    starts.sort_unstable();
    Ok(starts)
}

/// How far a spool can be read when its writer died without saying.
pub fn end_of(spool: &Path) -> u64 {
    let Some(mut end) = segment_starts(spool).unwrap_or_default().pop() else {
        return 0;
    };
    if let Ok(mut segment) = Segment::open(spool, end) {
        while let Ok(Some(piece)) = segment.has_more().and_then(|_| segment.read(segment.left)) {
            end += piece.len();
        }
    }
    end
}
