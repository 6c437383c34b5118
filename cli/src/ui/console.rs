//! The one thread that writes to stdout and stderr.
//!
//! A reader that stalls blocks this thread alone, so a job can still be cancelled. Whoever writes
//! in bulk waits for [`room`] first, which bounds the queue.

use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::sync::{LazyLock, mpsc};

use bytes::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};
use testbed_protocol::{Problem, Stream, limits};
use tokio::sync::watch;

use super::terminal;

const QUEUE_BYTES: usize = 4 * limits::MIB as usize;
/// What an item costs besides its bytes, so that many small ones are bounded too.
const ITEM_BYTES: usize = 256;

enum Item {
    Data(Stream, Bytes),
    Words(String),
    /// Replaces the line of progress on a terminal.
    Progress(Option<Progress>),
}

pub(super) struct Progress {
    pub words: String,
    /// Bytes done, and bytes in all.
    pub bytes: Option<(u64, u64)>,
}

#[derive(Default)]
struct State {
    queued: usize,
    failure: Option<Errno>,
}

static STATE: LazyLock<watch::Sender<State>> = LazyLock::new(watch::Sender::default);

static QUEUE: LazyLock<mpsc::Sender<Item>> = LazyLock::new(|| {
    let (queue, items) = mpsc::channel::<Item>();
    std::thread::spawn(move || {
        let mut writer = Writer::default();
        for item in items {
            let cost = item.cost();
            let failure = writer.handle(item).err();
            STATE.send_modify(|state| {
                state.queued -= cost;
                state.failure = state.failure.or(failure);
            });
        }
    });
    queue
});

impl Item {
    fn cost(&self) -> usize {
        match self {
            Self::Data(_, data) => ITEM_BYTES + data.len(),
            Self::Words(words) => ITEM_BYTES + words.len(),
            Self::Progress(_) => ITEM_BYTES,
        }
    }

    fn enqueue(self) {
        STATE.send_modify(|state| state.queued += self.cost());
        QUEUE.send(self).expect("the writer never ends");
    }
}

/// Writes these bytes exactly.
pub fn write(stream: Stream, data: Bytes) {
    Item::Data(stream, data).enqueue();
}

pub(super) fn say(words: String) {
    Item::Words(words).enqueue();
}

pub(super) fn show(progress: Option<Progress>) {
    Item::Progress(progress).enqueue();
}

async fn until(holds: impl FnMut(&State) -> bool) {
    let waited = STATE.subscribe().wait_for(holds).await.is_ok();
    assert!(waited, "the state is never dropped");
}

pub fn has_room() -> bool {
    STATE.borrow().queued < QUEUE_BYTES
}

pub async fn room() {
    until(|state| state.queued < QUEUE_BYTES).await;
}

/// Waits until all has been written.
pub async fn drained() {
    until(|state| state.queued == 0).await;
}

/// Whether an output has refused a write.
pub fn is_closed() -> bool {
    STATE.borrow().failure.is_some()
}

pub async fn closed() {
    until(|state| state.failure.is_some()).await;
}

/// Why output was lost, unless its reader chose to leave.
pub fn write_failure() -> Option<Problem> {
    let failure = STATE.borrow().failure.filter(|e| *e != Errno::PIPE)?;
    let failure = io::Error::from(failure);
    Some(Problem::plain(format!("cannot write the output: {failure}")))
}

#[derive(Default)]
struct Writer {
    bar: Option<ProgressBar>,
    /// The job's last write to each stream did not end its line.
    open_stdout: bool,
    open_stderr: bool,
}

impl Writer {
    fn handle(&mut self, item: Item) -> Result<(), Errno> {
        if !matches!(item, Item::Progress(Some(_)))
            && let Some(bar) = self.bar.take()
        {
            bar.finish_and_clear();
        }
        match item {
            Item::Data(Stream::Stdout, data) => {
                self.open_stdout = !data.ends_with(b"\n");
                write_all(stdout(), &data)?;
            }
            Item::Data(Stream::Stderr, data) => {
                self.open_stderr = !data.ends_with(b"\n");
                write_all(stderr(), &data)?;
            }
            Item::Words(words) => self.say(words),
            Item::Progress(Some(progress)) => self.draw(progress),
            Item::Progress(None) => {}
        }
        Ok(())
    }

    /// A job does not fail because nobody reads testbed's own words.
    fn say(&mut self, mut words: String) {
        if self.open_stderr || self.open_stdout && shares_stderr() {
            words.insert(0, '\n');
        }
        (self.open_stdout, self.open_stderr) = (false, false);
        if terminal::is_raw() && io::stderr().is_terminal() {
            words = words.replace('\n', "\r\n");
        }
        write_all(stderr(), words.as_bytes()).ok();
    }

    fn draw(&mut self, progress: Progress) {
        let bar = self.bar.get_or_insert_with(ProgressBar::no_length);
        let template = match progress.bytes {
            Some(_) => "testbed: {msg} [{wide_bar}] {bytes} of {total_bytes}",
            None => "testbed: {wide_msg}",
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        bar.set_style(style.progress_chars("=> "));
        if let Some((done, total)) = progress.bytes {
            bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
        }
        bar.set_message(progress.words);
    }
}

/// Whether stdout and stderr lead to the same terminal, pipe or file.
fn shares_stderr() -> bool {
    let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    identity(stdout()) == identity(stderr())
}

fn write_all(fd: BorrowedFd, mut data: &[u8]) -> Result<(), Errno> {
    while !data.is_empty() {
        match rustix::io::write(fd, data) {
            Ok(count) => data = &data[count..],
            Err(Errno::INTR) => {}
            // Node leaves the pipes that it shares with its children non-blocking.
            Err(Errno::AGAIN) => {
                rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None).ok();
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_notice_from_a_box_fills_the_queue_as_output_does() {
        assert!(Item::Words("x".repeat(QUEUE_BYTES)).cost() >= QUEUE_BYTES);
    }
}
