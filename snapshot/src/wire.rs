//! Compressed blocks over a byte stream, and the messages inside them.
//!
//! A block is a length and one zstd frame that may not grow past `BLOCK_BYTES`, so no input makes a
//! reader hold more. A reader takes whole blocks only, and so never reads past its peer's last byte.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use testbed_protocol::limits::FILES;

const BLOCK_BYTES: usize = 1 << 20;
const MESSAGE_BYTES: u64 = 40 * FILES;
const LEVEL: i32 = 1;

// A box may ask for every file of the largest tree at once.
const _: () = assert!(MESSAGE_BYTES > blake3::OUT_LEN as u64 * FILES);

pub struct Wire<P> {
    pipe: P,
    unsent: Vec<u8>,
    unread: io::Cursor<Vec<u8>>,
    sent: u64,
}

impl<P> Wire<P> {
    pub fn new(pipe: P) -> Self {
        Self { pipe, unsent: Vec::new(), unread: io::Cursor::default(), sent: 0 }
    }

    /// Bytes written to the pipe so far.
    pub fn sent(&self) -> u64 {
        self.sent
    }
}

impl<P: Write> Wire<P> {
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.send_piece(&postcard::to_stdvec(message)?)?)
    }

    /// Writes `bytes` behind their length.
    pub fn send_piece(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.send_length(bytes.len() as u64)?;
        self.write_all(bytes)
    }

    pub fn send_length(&mut self, length: u64) -> io::Result<()> {
        self.write_all(&length.to_le_bytes())
    }

    fn send_block(&mut self) -> io::Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        let block = zstd::bulk::compress(&self.unsent, LEVEL)?;
        self.unsent.clear();
        let length = (block.len() as u32).to_le_bytes();
        self.sent += (length.len() + block.len()) as u64;
        self.pipe.write_all(&length)?;
        self.pipe.write_all(&block)
    }
}

impl<P: Write> Write for Wire<P> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == BLOCK_BYTES {
            self.send_block()?;
        }
        let count = bytes.len().min(BLOCK_BYTES - self.unsent.len());
        self.unsent.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send_block()?;
        self.pipe.flush()
    }
}

impl<P: Read> Wire<P> {
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive_within(MESSAGE_BYTES)
    }

    pub fn receive_within<T: DeserializeOwned>(&mut self, most: u64) -> Result<T> {
        postcard::from_bytes(&self.receive_piece(most)?).context("a message is malformed")
    }

    pub fn receive_piece(&mut self, most: u64) -> Result<Vec<u8>> {
        let length = self.receive_length()?;
        ensure!(length <= most, "a message passes the limit of {most} bytes");
        let mut bytes = Vec::new();
        self.take(length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn receive_length(&mut self) -> io::Result<u64> {
        let mut length = [0; 8];
        self.read_exact(&mut length)?;
        Ok(u64::from_le_bytes(length))
    }

    fn receive_block(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        self.pipe.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        let malformed = || io::Error::other("a compressed block is malformed or too large");
        if length > zstd::zstd_safe::compress_bound(BLOCK_BYTES) {
            return Err(malformed());
        }
        let mut block = vec![0; length];
        self.pipe.read_exact(&mut block)?;
        let bytes = zstd::bulk::decompress(&block, BLOCK_BYTES).ok();
        bytes.filter(|bytes| !bytes.is_empty()).ok_or_else(malformed)
    }
}

/// The stream has no end of its own: to read past the peer's last block is an error.
impl<P: Read> Read for Wire<P> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !buffer.is_empty() && self.unread.fill_buf()?.is_empty() {
            self.unread = io::Cursor::new(self.receive_block()?);
        }
        self.unread.read(buffer)
    }
}

/// Hands exactly `size` bytes of `from` to `each`, and returns their hash.
pub fn pump(
    mut from: impl Read,
    size: u64,
    mut each: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<blake3::Hash> {
    const PIECE_BYTES: u64 = 256 << 10;
    let mut buffer = vec![0; size.min(PIECE_BYTES) as usize];
    let mut hasher = blake3::Hasher::new();
    let mut left = size;
    while left > 0 {
        let piece = &mut buffer[..left.min(PIECE_BYTES) as usize];
        from.read_exact(piece)?;
        hasher.update(piece);
        each(piece)?;
        left -= piece.len() as u64;
    }
    Ok(hasher.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_piece_crosses_blocks_and_every_byte_is_counted() {
        let (piece, mut pipe) = (vec![7; 2 * BLOCK_BYTES], Vec::new());
        let mut wire = Wire::new(&mut pipe);
        wire.send_piece(&piece).unwrap();
        wire.flush().unwrap();
        assert_eq!(wire.sent(), pipe.len() as u64);

        let mut wire = Wire::new(&pipe[..]);
        assert!(wire.receive_piece(piece.len() as u64).unwrap() == piece);
        assert_eq!(wire.read(&mut []).unwrap(), 0);
        assert_eq!(wire.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert!(Wire::new(&pipe[..]).receive_piece(piece.len() as u64 - 1).is_err());
    }

    #[test]
    fn a_block_longer_than_zstd_makes_is_not_waited_for() {
        let error = |length: usize| {
            Wire::new(&(length as u32).to_le_bytes()[..]).receive_block().unwrap_err().kind()
        };
        let longest = zstd::zstd_safe::compress_bound(BLOCK_BYTES);
        assert_eq!(
            [error(longest), error(longest + 1)],
            [io::ErrorKind::UnexpectedEof, io::ErrorKind::Other]
        );
    }
}
