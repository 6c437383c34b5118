//! Lets the blocking sync code talk through the channel's `Sync` frames.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes, BytesMut};
use tokio::sync::mpsc;

use crate::limits::CHUNK_BYTES;

const FRAMES_IN_FLIGHT: usize = 4;

/// The blocking end, for a thread of its own. `flush` sends what was written.
pub struct Pipe {
    incoming: mpsc::Receiver<Bytes>,
    outgoing: mpsc::Sender<Bytes>,
    unread: Bytes,
    unsent: BytesMut,
}

/// The connection's end. Dropping it makes the pipe's reads and writes fail.
pub struct Frames {
    pub to_pipe: mpsc::Sender<Bytes>,
    pub from_pipe: mpsc::Receiver<Bytes>,
}

pub fn pipe() -> (Pipe, Frames) {
    let (to_pipe, incoming) = mpsc::channel(FRAMES_IN_FLIGHT);
    let (outgoing, from_pipe) = mpsc::channel(FRAMES_IN_FLIGHT);
    let pipe = Pipe { incoming, outgoing, unread: Bytes::new(), unsent: BytesMut::new() };
    (pipe, Frames { to_pipe, from_pipe })
}

impl Pipe {
    /// Whether the connection has ended, which then explains any failure of the sync.
    pub fn is_broken(&self) -> bool {
        self.outgoing.is_closed() || self.incoming.is_closed()
    }
}

fn broken() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the connection ended during the sync")
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !buffer.is_empty() {
            self.unread = self.incoming.blocking_recv().ok_or_else(broken)?;
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

impl Write for Pipe {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == CHUNK_BYTES {
            self.flush()?;
        }
        let count = data.len().min(CHUNK_BYTES - self.unsent.len());
        self.unsent.extend_from_slice(&data[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        self.outgoing.blocking_send(self.unsent.split().freeze()).map_err(|_| broken())
    }
}
