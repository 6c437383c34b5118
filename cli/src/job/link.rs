//! One connection to a box. Sending never blocks, so a cancel gets out whatever else has stalled.

use std::io;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use testbed_protocol::api::Lease;
use testbed_protocol::channel::{Codec, Hello, Role, ToBox, ToCaller};
use testbed_protocol::limits::{CHANNEL_PING, CHANNEL_SILENCE, CHUNK_BYTES};
use testbed_protocol::pipe::{Pipe, pipe};
use testbed_protocol::tls::{self, CallerStream, ConnectError};
use testbed_protocol::{Ticket, VERSION};
use tokio::io::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::time::{Instant, interval_at, timeout, timeout_at};
use tokio_util::codec::{FramedRead, FramedWrite};
use tokio_util::task::AbortOnDropHandle;

pub struct Link {
    frames: FramedRead<ReadHalf<CallerStream>, Codec<ToCaller>>,
    /// Unbounded, but only stdin comes in bulk this way, and its window bounds it.
    outbox: mpsc::UnboundedSender<ToBox>,
    writer: AbortOnDropHandle<io::Result<()>>,
    pipe: Option<Pipe>,
    to_pipe: mpsc::Sender<Bytes>,
    /// When the present wait for a frame began.
    waiting_since: Option<Instant>,
}

impl Link {
    /// Connects and says `Hello`.
    pub async fn open(
        lease: &Lease,
        ticket: &Ticket,
        role: Role,
        cursor: u64,
    ) -> Result<Self, ConnectError> {
        let (read, write) = tokio::io::split(tls::connect(lease.address, lease.certificate).await?);
        let (outbox, queued) = mpsc::unbounded_channel();
        let (pipe, ends) = pipe();
        let link = Self {
            frames: FramedRead::with_capacity(read, Codec::default(), CHUNK_BYTES),
            outbox,
            writer: AbortOnDropHandle::new(tokio::spawn(write_all(write, queued, ends.from_pipe))),
            pipe: Some(pipe),
            to_pipe: ends.to_pipe,
            waiting_since: None,
        };
        link.send(ToBox::Hello(Hello {
            version: VERSION,
            hold: lease.hold.clone(),
            ticket: ticket.clone(),
            role,
            cursor,
        }));
        Ok(link)
    }

    pub fn send(&self, frame: ToBox) {
        // If the connection has broken, the reading side says so.
        self.outbox.send(frame).ok();
    }

    /// The pipe for this connection's one sync.
    pub(super) fn take_pipe(&mut self) -> Option<Pipe> {
        self.pipe.take()
    }

    /// Passes a `Sync` frame on, unless the sync has ended.
    pub(super) async fn feed_pipe(&self, data: Bytes) {
        if self.pipe.is_none() {
            self.to_pipe.send(data).await.ok();
        }
    }

    /// The box's next frame. Cancel-safe.
    pub async fn next(&mut self) -> io::Result<ToCaller> {
        let deadline = *self.waiting_since.get_or_insert_with(Instant::now) + CHANNEL_SILENCE;
        let frame = timeout_at(deadline, self.frames.next()).await;
        self.waiting_since = None;
        match frame {
            Ok(Some(Err(error))) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            Ok(Some(Ok(frame))) => Ok(frame),
            Ok(_) => Err(io::Error::other("the box closed the connection")),
            Err(_) => Err(io::Error::other("the box fell silent")),
        }
    }

    /// Sends `last` and whatever is still queued, and closes.
    pub async fn close_with(self, last: ToBox) {
        self.send(last);
        drop(self.outbox);
        // A box that misses this only keeps the job's files a little longer.
        timeout(CHANNEL_PING, self.writer).await.ok();
    }
}

async fn write_all(
    socket: WriteHalf<CallerStream>,
    mut queued: mpsc::UnboundedReceiver<ToBox>,
    mut from_pipe: mpsc::Receiver<Bytes>,
) -> io::Result<()> {
    let mut socket = FramedWrite::new(socket, Codec::<ToCaller>::default());
    let mut pings = interval_at(Instant::now() + CHANNEL_PING, CHANNEL_PING);
    let mut cancelled = false;
    loop {
        let frame = tokio::select! {
            biased;
            frame = queued.recv() => match frame {
                Some(frame) => frame,
                None => return SinkExt::<ToBox>::close(&mut socket).await,
            },
            Some(data) = from_pipe.recv(), if !cancelled => ToBox::Sync(data),
            _ = pings.tick() => ToBox::Ping,
        };
        cancelled |= matches!(frame, ToBox::Cancel { .. });
        socket.feed(frame).await?;
        // What is ready together leaves in one packet.
        if queued.is_empty() {
            SinkExt::<ToBox>::flush(&mut socket).await?;
        }
    }
}
