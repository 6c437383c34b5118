//! Frames between the agent, a supervisor and its init: a length, then JSON or raw bytes.
//!
//! JSON, because a supervisor outlives the agent that started it and may meet a newer one.

use std::io;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

/// Above the largest arguments and environment that the kernel takes, even with every byte escaped.
const MAX_FRAME: usize = 64 << 20;

pub struct Wire(Framed<UnixStream, LengthDelimitedCodec>);

impl Wire {
    pub fn new(stream: UnixStream) -> Self {
        Self(LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME).new_framed(stream))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_bytes(serde_json::to_vec(message)?.into()).await
    }

    pub async fn send_bytes(&mut self, bytes: Bytes) -> io::Result<()> {
        self.0.send(bytes).await
    }

    /// Cancel-safe. A closed connection is an error.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        // serde's own message may quote the frame, and frames carry secrets.
        serde_json::from_slice(&self.receive_bytes().await?)
            .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "malformed frame"))
    }

    pub async fn receive_bytes(&mut self) -> io::Result<Bytes> {
        Ok(self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??.freeze())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// Every string that arrives before the first error, when `bytes` are written `step` at a time.
    #[tokio::main(flavor = "current_thread")]
    async fn decode(bytes: &[u8], step: usize) -> (Vec<String>, io::Error) {
        let (mut near, far) = UnixStream::pair().unwrap();
        let write = async move {
            for piece in bytes.chunks(step) {
                near.write_all(piece).await.ok();
                tokio::task::yield_now().await;
            }
        };
        let read = async {
            let (mut wire, mut received) = (Wire::new(far), Vec::new());
            loop {
                match wire.receive().await {
                    Ok(message) => received.push(message),
                    Err(error) => return (received, error),
                }
            }
        };
        tokio::join!(write, read).1
    }

    fn frame(json: &[u8]) -> Vec<u8> {
        [&(json.len() as u32).to_be_bytes(), json].concat()
    }

    proptest! {
        #[test]
        fn a_torn_stream_gives_whole_frames_and_then_an_error(
            messages: Vec<String>, step in 64..512usize, missing in 0..5usize,
        ) {
            let bytes: Vec<u8> =
                messages.iter().flat_map(|text| frame(&serde_json::to_vec(text).unwrap())).collect();
            let (received, _) = decode(&bytes[..bytes.len().saturating_sub(missing)], step);
            prop_assert_eq!(received, &messages[..messages.len().saturating_sub(missing.min(1))]);
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_length() {
        assert_eq!(decode(&u32::MAX.to_be_bytes(), 4).1.kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn an_error_does_not_quote_the_frame() {
        assert_eq!(decode(&frame(b"12345678"), 4).1.to_string(), "malformed frame");
    }
}
