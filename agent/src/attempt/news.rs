//! What an attempt has to say before its command starts.

use std::collections::VecDeque;

use bytes::Bytes;
use parking_lot::Mutex;
use testbed_protocol::channel::ToCaller;
use tokio::sync::broadcast;

/// A caller this far behind misses some: set-up, which other jobs wait for, is never held back.
const FRAMES_KEPT: usize = 64;
const TAIL_BYTES: usize = 256 << 10;

pub struct News {
    live: broadcast::Sender<ToCaller>,
    tail: Mutex<VecDeque<u8>>,
}

impl Default for News {
    fn default() -> Self {
        Self { live: broadcast::Sender::new(FRAMES_KEPT), tail: Mutex::default() }
    }
}

impl News {
    pub fn subscribe(&self) -> broadcast::Receiver<ToCaller> {
        self.live.subscribe()
    }

    pub fn notice(&self, text: impl Into<String>) {
        self.live.send(ToCaller::Notice(text.into())).ok();
    }

    pub fn setup_output(&self, bytes: Bytes) {
        let mut tail = self.tail.lock();
        tail.extend(&bytes);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
        self.live.send(ToCaller::SetupOutput(bytes)).ok();
    }

    /// The end of set-up's output: the log of a job that got no further.
    pub fn setup_tail(&self) -> Bytes {
        self.tail.lock().iter().copied().collect()
    }
}
