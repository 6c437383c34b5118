//! The caller's stdin. What the job has not yet taken is kept, so a new connection loses none of it.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::stdio::stdin;
use testbed_protocol::channel::ToBox;
use testbed_protocol::limits::{CHUNK_BYTES, STDIN_WINDOW};
use tokio::sync::mpsc;

use crate::ui::terminal;

const READ_BYTES: usize = 64 * 1024;
const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

pub struct Input {
    source: Source,
    untaken: BytesMut,
    taken: u64,
}

enum Source {
    /// Nothing is read until a job has started, so a run that fails early leaves stdin alone.
    Untouched,
    Open(mpsc::Receiver<Bytes>),
    Ended,
}

impl Input {
    /// The caller's stdin if `forward`, else an empty one.
    pub fn new(forward: bool) -> Self {
        Self {
            source: if forward { Source::Untouched } else { Source::Ended },
            untaken: BytesMut::new(),
            taken: 0,
        }
    }

    /// Whether the job has taken any, which no later attempt could be given again.
    pub fn is_consumed(&self) -> bool {
        self.taken > 0
    }

    /// The job has taken this much in all.
    pub fn taken(&mut self, total: u64) {
        let more = total.saturating_sub(self.taken).min(self.untaken.len() as u64);
        self.untaken.advance(more as usize);
        self.taken += more;
    }

    /// What a new connection must send first.
    pub fn resume(&self) -> impl Iterator<Item = ToBox> {
        let data = self.untaken.chunks(CHUNK_BYTES);
        let end = matches!(self.source, Source::Ended).then_some(ToBox::CloseStdin);
        data.map(|data| ToBox::Stdin(Bytes::copy_from_slice(data))).chain(end)
    }

    /// The next frame to send. It waits while the window is full, and for ever after the end.
    pub async fn next(&mut self) -> ToBox {
        if let Source::Untouched = self.source {
            let (sender, chunks) = mpsc::channel(1);
            std::thread::spawn(move || {
                while read().is_some_and(|data| sender.blocking_send(data).is_ok()) {}
            });
            self.source = Source::Open(chunks);
        }
        let has_room = (self.untaken.len() + READ_BYTES) as u64 <= STDIN_WINDOW;
        let (Source::Open(chunks), true) = (&mut self.source, has_room) else {
            return std::future::pending().await;
        };
        match chunks.recv().await {
            Some(data) => {
                self.untaken.extend_from_slice(&data);
                ToBox::Stdin(data)
            }
            None => {
                self.source = Source::Ended;
                ToBox::CloseStdin
            }
        }
    }
}

/// The next bytes of stdin. One that cannot be read, as under `nohup`, has ended.
fn read() -> Option<Bytes> {
    let mut data = vec![0; READ_BYTES];
    loop {
        // Waiting here, and not in the read, lets us notice that we were put in the background.
        rustix::event::poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None).ok();
        if terminal::is_in_background() {
            std::thread::sleep(BACKGROUND_PAUSE);
            continue;
        }
        match rustix::io::read(stdin(), &mut data[..]) {
            Err(Errno::INTR | Errno::AGAIN) => {}
            Ok(0) | Err(_) => return None,
            Ok(count) => return Some(Bytes::copy_from_slice(&data[..count])),
        }
    }
}
