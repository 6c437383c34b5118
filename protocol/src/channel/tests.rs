//! What a box decodes from callers, and what a caller decodes from boxes.

use std::ffi::OsString;
use std::fmt::Debug;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::{Generation, Outcome, SlotId};

fn data() -> impl Strategy<Value = Bytes> {
    any::<Vec<u8>>().prop_map(Bytes::from)
}

fn to_box() -> impl Strategy<Value = ToBox> {
    let hello = |(version, slot, generation, cursor)| {
        let (job, generation) = ("a1".parse().unwrap(), Generation(generation));
        let hold = Hold { job, slot: SlotId(slot), generation };
        ToBox::Hello(Hello { version, hold, ticket: Ticket::random(), role: Role::Owner, cursor })
    };
    let start = |(text, name, millis): (Vec<u8>, String, u32)| {
        let (text, timeout) = (OsString::from_vec(text), Duration::from_millis(millis.into()));
        let spec = Box::new(JobSpec { argv: vec![text.clone()], timeout, ..JobSpec::default() });
        ToBox::Start { spec, env: JobEnv { named: [(name, text)].into(), ..JobEnv::default() } }
    };
    prop_oneof![
        any::<(u32, u8, u64, u64)>().prop_map(hello),
        any::<(Vec<u8>, String, u32)>().prop_map(start),
        any::<[u16; 2]>().prop_map(|[rows, columns]| ToBox::Resize(TerminalSize { rows, columns })),
        any::<u64>().prop_map(ToBox::Acknowledge),
        any::<i32>().prop_map(|signal| ToBox::Cancel { signal }),
        data().prop_map(ToBox::Sync),
        data().prop_map(ToBox::Stdin),
        prop::sample::select(vec![ToBox::CloseStdin, ToBox::Ping, ToBox::Bye]),
    ]
}

fn to_caller() -> impl Strategy<Value = ToCaller> {
    let welcome = |(wants_start, stdin, output)| ToCaller::Welcome { wants_start, stdin, output };
    let outcome = prop_oneof![
        any::<u8>().prop_map(|code| Outcome::Exited { code }),
        any::<u32>().prop_map(|ms| Outcome::TimedOut { limit: Duration::from_millis(ms.into()) }),
        any::<String>().prop_map(|why| Outcome::Lost { problem: Problem::plain(why) }),
    ];
    prop_oneof![
        any::<(bool, u64, u64)>().prop_map(welcome),
        any::<String>().prop_map(|why| ToCaller::Rejected(Problem::new(why, "a hint"))),
        any::<String>().prop_map(|reason| ToCaller::Released { reason }),
        any::<String>().prop_map(ToCaller::Notice),
        any::<u64>().prop_map(ToCaller::StdinRead),
        outcome.prop_map(|outcome| ToCaller::Ended(outcome.into())),
        data().prop_map(ToCaller::Sync),
        data().prop_map(ToCaller::SetupOutput),
        data().prop_map(ToCaller::Results),
        data().prop_map(|data| ToCaller::Output(Output::Data(Stream::Stdout, data))),
        data().prop_map(|data| ToCaller::Output(Output::Data(Stream::Stderr, data))),
        any::<u64>().prop_map(|count| ToCaller::Output(Output::Cut(count))),
        prop::sample::select(vec![ToCaller::Synced, ToCaller::Started, ToCaller::Ping]),
    ]
}

fn encoded<F: Frame + Clone>(frames: &[F]) -> BytesMut {
    let mut wire = BytesMut::new();
    for frame in frames {
        Codec::<F>::default().encode(frame.clone(), &mut wire).unwrap();
    }
    wire
}

fn framed(length: usize, tag: u8, body: &[u8]) -> BytesMut {
    [&(length as u32).to_be_bytes()[..], &[tag], body].concat()[..].into()
}

fn survives_a_split<F: Frame + Clone + PartialEq + Debug>(sent: &[F], step: usize) {
    let (mut codec, mut buffer, mut received) = (Codec::<F>::default(), BytesMut::new(), vec![]);
    for piece in encoded(sent).chunks(step) {
        buffer.put_slice(piece);
        received.extend(std::iter::from_fn(|| codec.decode(&mut buffer).unwrap()));
    }
    assert_eq!(received, sent);
}

/// `takes` says whether any data of that length makes a frame under `tag`.
fn meets_noise<F: Frame>(length: usize, tag: u8, noise: &[u8], takes: bool) {
    let mut buffer = framed(length, tag, noise);
    match (Codec::<F> { limit: 100, ..Codec::default() }).decode(&mut buffer) {
        Ok(None) => assert!(noise.len() < length && length <= 100),
        Ok(Some(_)) => {
            assert!(length <= 100 && (takes || tag == JSON));
            assert_eq!(buffer.len(), noise.len() - length);
        }
        Err(_) => assert!(length > 100 || !takes),
    }
}

/// Noise seldom gets past JSON's first byte, and a good frame with a wrong byte does.
fn meets_damage<F: Frame + Clone + PartialEq + Debug>(frame: F, at: Index, byte: u8) {
    let mut wire = encoded(&[frame.clone(), frame.clone()]);
    let tag_and_body = 4..wire.len() / 2;
    wire[tag_and_body.start + at.index(tag_and_body.len())] = byte;
    let (mut codec, tag) = (Codec::<F>::default(), wire[4]);
    match codec.decode(&mut wire) {
        Ok(damaged) => assert!(damaged.is_some()),
        // Nothing of the frame is quoted: it may hold a variable.
        Err(error) => {
            assert_eq!(error.to_string(), format!("a frame with tag {tag} is not understood"))
        }
    }
    assert_eq!(codec.decode(&mut wire).unwrap(), Some(frame));
}

proptest! {
    #[test]
    fn frames_survive_any_split(up in vec(to_box(), 0..6), down in vec(to_caller(), 0..6), step in 1..64usize) {
        survives_a_split(&up, step);
        survives_a_split(&down, step);
    }

    #[test]
    fn noise_is_decoded_or_refused_within_the_limit(length in 0..200usize, tag in 0..10u8, noise: Vec<u8>) {
        meets_noise::<ToBox>(length, tag, &noise, [SYNC, STDIN].contains(&tag));
        let is_data = [SYNC, STDOUT, STDERR, SETUP, RESULTS].contains(&tag);
        meets_noise::<ToCaller>(length, tag, &noise, is_data || (tag, length) == (CUT, 8));
    }

    #[test]
    fn damage_stays_in_its_frame(up in to_box(), down in to_caller(), at: Index, byte: u8) {
        meets_damage(up, at, byte);
        meets_damage(down, at, byte);
    }
}

#[test]
fn a_frame_over_the_limit_is_neither_sent_nor_waited_for() {
    let (mut codec, length) = (Codec::<ToBox>::default(), limits::FRAME_BYTES + 1);
    let sent = codec.encode(ToBox::Stdin(vec![0; length].into()), &mut BytesMut::new());
    let mut header = framed(length, STDIN, b"");
    for error in [sent.unwrap_err(), codec.decode(&mut header).unwrap_err()] {
        assert_eq!(error.to_string(), "a frame of 8388609 bytes is over the limit of 8388608");
    }
    assert!(header.capacity() < length);
}

#[test]
fn a_duration_that_overflows_is_refused() {
    let json = format!(r#"{{"start":{{"spec":{{"timeout":"{}s 1000ms"}},"env":{{}}}}}}"#, u64::MAX);
    let mut wire = framed(json.len(), JSON, json.as_bytes());
    assert!(Codec::<ToBox>::default().decode(&mut wire).is_err());
}

#[test]
fn an_added_field_is_no_mismatch() {
    let json = br#"{"cancel":{"signal":2,"added":true}}"#;
    let frame = Codec::<ToBox>::default().decode(&mut framed(json.len(), JSON, json)).unwrap();
    assert_eq!(frame, Some(ToBox::Cancel { signal: 2 }));
}
