use std::fs;
use std::path::Path;

use futures::FutureExt;
use proptest::prelude::*;
use testbed_protocol::{Outcome, Output, Stream};
use tokio::sync::watch;

use super::*;
use crate::sandbox::folder::{Phase, Status};

const SMALL: Bounds = Bounds { head: 40, tail: 60, window: 100, segment: 25 };
const LONGEST_WRITE: usize = 30;

/// Each byte of output with its stream; `None` where it was cut.
type Seen = Vec<Option<(Stream, u8)>>;

#[derive(Clone, Debug)]
enum Event {
    Write(Stream, Vec<u8>),
    Read,
    Acknowledge,
}

fn write() -> impl Strategy<Value = (Stream, Vec<u8>)> {
    let stream = prop_oneof![Just(Stream::Stdout), Just(Stream::Stderr)];
    (stream, prop::collection::vec(any::<u8>(), 0..=LONGEST_WRITE))
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let write = write().prop_map(|(stream, bytes)| Event::Write(stream, bytes));
    prop::collection::vec(
        prop_oneof![3 => write, 2 => Just(Event::Read), 1 => Just(Event::Acknowledge)],
        0..100,
    )
}

fn ended_at(written: u64) -> Status {
    Status {
        phase: Phase::Ended { started: true, ended: Outcome::Cancelled.into() },
        written,
        stdin: 0,
    }
}

/// Adds the next piece to `seen`, if there is one now.
fn read_one(reader: &mut Reader, seen: &mut Seen) -> anyhow::Result<bool> {
    match reader.next().now_or_never().transpose()?.flatten() {
        Some(Output::Data(stream, bytes)) => {
            seen.extend(bytes.iter().map(|&byte| Some((stream, byte))))
        }
        Some(Output::Cut(count)) => seen.extend((0..count).map(|_| None)),
        None => return Ok(false),
    }
    Ok(true)
}

fn read_all(spool: &Path, from: u64, written: u64) -> anyhow::Result<Seen> {
    let (mut reader, mut seen) =
        (Reader::new(spool.into(), watch::channel(ended_at(written)).1, from), Seen::new());
    while read_one(&mut reader, &mut seen)? {}
    Ok(seen)
}

fn append(writer: &mut Writer, all: &mut Seen, stream: Stream, bytes: &[u8]) {
    writer.append(stream, bytes).unwrap();
    all.extend(bytes.iter().map(|&byte| Some((stream, byte))));
}

fn is_cut_of(seen: &[Option<(Stream, u8)>], all: &[Option<(Stream, u8)>]) -> bool {
    seen.len() == all.len()
        && seen.iter().zip(all).all(|(seen, written)| seen.is_none() || seen == written)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    #[test]
    fn readers_get_exact_bytes_from_a_bounded_spool(events in events(), attached: bool, from: prop::sample::Index) {
        let spool = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(spool.path().into(), SMALL, attached);
        let (status, watched) = watch::channel(Status::default());
        let mut follower = Reader::new(spool.path().into(), watched, 0);
        let (mut all, mut followed, mut acknowledged) = (Seen::new(), Seen::new(), 0);
        for event in events {
            prop_assert_eq!(writer.is_full(), attached && writer.written() - acknowledged >= SMALL.window);
            match event {
                Event::Write(..) if writer.is_full() => {}
                Event::Write(stream, bytes) => append(&mut writer, &mut all, stream, &bytes),
                Event::Read => drop(read_one(&mut follower, &mut followed).unwrap()),
                Event::Acknowledge => {
                    acknowledged = follower.cursor();
                    writer.acknowledge(acknowledged).unwrap();
                }
            }
            status.send_modify(|status| status.written = writer.written());
        }
        while read_one(&mut follower, &mut followed).unwrap() {}
        prop_assert!(is_cut_of(&followed, &all));
        prop_assert!(!attached || followed == all, "an attached caller lost output");

        let stored = read_all(spool.path(), 0, writer.written()).unwrap();
        prop_assert!(is_cut_of(&stored, &all));
        let (head, tail) = (stored.iter().take(SMALL.head as usize), stored.iter().rev().take(SMALL.tail as usize));
        prop_assert!(head.chain(tail).all(Option::is_some));
        let end = if attached { SMALL.window + LONGEST_WRITE as u64 } else { SMALL.tail };
        let most = SMALL.head + end + 2 * (SMALL.segment + LONGEST_WRITE as u64);
        prop_assert!(stored.iter().flatten().count() as u64 <= most);

        let from = from.index(all.len() + 1);
        prop_assert_eq!(read_all(spool.path(), from as u64, writer.written()).unwrap(), &stored[from..]);
    }

    #[test]
    fn a_spool_torn_anywhere_gives_its_whole_records(writes in prop::collection::vec(write(), 0..6), tear: prop::sample::Index) {
        let spool = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(spool.path().into(), Bounds::default(), false);
        let (segment, mut all) = (segment_path(spool.path(), 0), Seen::new());
        let mut ends = vec![(0, 0)];
        for (stream, bytes) in [(Stream::Stdout, vec![1])].into_iter().chain(writes) {
            append(&mut writer, &mut all, stream, &bytes);
            ends.push((segment.metadata().unwrap().len(), writer.written()));
        }
        let tear = tear.index(segment.metadata().unwrap().len() as usize + 1) as u64;
        fs::File::options().write(true).open(&segment).unwrap().set_len(tear).unwrap();

        let whole = ends.iter().rfind(|(size, _)| *size <= tear).unwrap().1;
        prop_assert_eq!(end_of(spool.path()), whole);
        prop_assert_eq!(read_all(spool.path(), 0, whole).unwrap(), &all[..whole as usize]);
        prop_assert!(whole == writer.written() || read_all(spool.path(), 0, writer.written()).is_err());
    }

    #[test]
    fn noise_is_read_or_refused(noise in prop::collection::vec(0..4u8, 0..40), from in 0..40u64) {
        let spool = tempfile::tempdir().unwrap();
        fs::write(segment_path(spool.path(), 0), &noise).unwrap();
        prop_assert!(end_of(spool.path()) <= noise.len() as u64);
        prop_assert!(read_all(spool.path(), from, 40).is_err());
    }
}

#[test]
fn an_acknowledgement_neither_goes_back_nor_runs_ahead() {
    let spool = tempfile::tempdir().unwrap();
    let mut writer = Writer::new(spool.path().into(), SMALL, true);
    writer.append(Stream::Stdout, &[0; 100]).unwrap();
    writer.acknowledge(u64::MAX).unwrap();
    writer.acknowledge(0).unwrap();
    assert!(!writer.is_full());
    writer.append(Stream::Stdout, &[0; 100]).unwrap();
    assert!(writer.is_full());
}
