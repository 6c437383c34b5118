//! The supervisor's ends of the job's streams. Output is masked before anything else sees it.

use std::io;
use std::os::fd::OwnedFd;

use rustix::termios::{Winsize, tcsetwinsize};
use testbed_protocol::{Stream, TerminalSize, limits};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::sandbox::spool::Writer;
use crate::secrets::Masker;

/// More reads than empty any pipe or terminal. A process that keeps writing cannot prolong a drain.
const DRAIN_READS: usize = 64;
const END_OF_FILE_KEY: u8 = 4;

fn register(end: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(end, interest) }?)
}

pub struct Input {
    end: AsyncFd<OwnedFd>,
    terminal: bool,
}

impl Input {
    pub fn new(end: OwnedFd, terminal: bool) -> io::Result<Self> {
        Ok(Self { end: register(end, Interest::WRITABLE)?, terminal })
    }

    pub async fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.end.async_io(Interest::WRITABLE, |end| Ok(rustix::io::write(end, bytes)?)).await
    }

    /// A terminal cannot be half closed: it gets Ctrl-D, once to end an open line and once for the end.
    pub async fn close(self) {
        if self.terminal {
            self.write(&[END_OF_FILE_KEY; 2]).await.ok();
        }
    }
}

pub struct Source {
    stream: Stream,
    end: AsyncFd<OwnedFd>,
    masker: Masker,
    buffer: Vec<u8>,
}

impl Source {
    pub fn new(stream: Stream, end: OwnedFd, masker: Masker) -> io::Result<Self> {
        Ok(Self {
            stream,
            end: register(end, Interest::READABLE)?,
            masker,
            buffer: vec![0; limits::CHUNK_BYTES],
        })
    }

    /// Waits for output, and returns its length for [`Self::store`]. Cancel-safe; after the end, waits for ever.
    pub async fn read(&mut self) -> usize {
        let read = |end: &OwnedFd| Ok(rustix::io::read(end, &mut self.buffer[..])?);
        match self.end.async_io(Interest::READABLE, read).await {
            Ok(0) | Err(_) => std::future::pending().await,
            Ok(length) => length,
        }
    }

    pub fn store(&mut self, length: usize, spool: &mut Writer) -> io::Result<()> {
        spool.append(self.stream, &self.masker.push(&self.buffer[..length]))
    }

    /// Stores what has been written so far, even to a full spool.
    pub fn drain(&mut self, spool: &mut Writer) -> io::Result<()> {
        for _ in 0..DRAIN_READS {
            match rustix::io::read(&self.end, &mut self.buffer[..]) {
                Ok(0) | Err(_) => break,
                Ok(length) => self.store(length, spool)?,
            }
        }
        Ok(())
    }

    /// Stores the last of the output, with what the masker held back.
    pub fn finish(&mut self, spool: &mut Writer) -> io::Result<()> {
        self.drain(spool)?;
        spool.append(self.stream, &self.masker.finish())
    }

    /// Does nothing to a pipe.
    pub fn resize(&self, size: TerminalSize) {
        tcsetwinsize(
            &self.end,
            Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .ok();
    }
}
