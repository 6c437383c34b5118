//! The box channel: the frames between a caller and an agent, inside pinned TLS.
//!
//! A frame is a 4-byte length, a tag, and then raw data or one JSON message.
//!
//! The job's owner sends `Hello`, `Start` and the sync's first turn without waiting. The box answers
//! `Welcome`, finishes the sync, and sends `Started`, the output, the results and `Ended`. The owner
//! answers `Bye` once it has it all. After a broken connection it says `Hello` again with its cursor
//! and repeats `Start` and the sync only if `Welcome` asks for them.

use std::io;
use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::codec::{Decoder, Encoder};

use crate::api::Hold;
use crate::{JobEnv, JobSpec, Output, Problem, Stream, TerminalSize, Ticket, Verdict, limits};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub hold: Hold,
    pub ticket: Ticket,
    pub role: Role,
    /// The [cursor](Output) at which output is to start.
    pub cursor: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Brings the job, feeds its stdin and takes its results. A later owner replaces an earlier one.
    Owner,
    /// Follows the output to `Ended`, and may cancel. Its leaving changes nothing.
    Watcher,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToBox {
    Hello(Hello),
    Start {
        spec: Box<JobSpec>,
        env: JobEnv,
    },
    /// The end of stdin.
    CloseStdin,
    Resize(TerminalSize),
    /// Output up to this cursor has been written out, and need not be kept.
    Acknowledge(u64),
    /// Sends this signal, and kills after the grace period.
    Cancel {
        signal: i32,
    },
    Ping,
    Bye,
    #[serde(skip)]
    Sync(Bytes),
    /// Continues at `Welcome::stdin`, at most `STDIN_WINDOW` ahead of the last `StdinRead`.
    #[serde(skip)]
    Stdin(Bytes),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToCaller {
    Welcome {
        /// The box has no tree for this job yet, and waits for `Start` and the sync.
        /// If it has one, it drops those frames.
        wants_start: bool,
        /// How much stdin the job has taken already.
        stdin: u64,
        /// The cursor at the end of the output so far.
        output: u64,
    },
    /// The box will not talk about this job: a wrong ticket or version, or a lease that is not its own.
    Rejected(Problem),
    /// The box has given the lease back, or lost it. The API says what became of the job.
    Released {
        reason: String,
    },
    /// The box has the whole tree.
    Synced,
    /// A line of testbed's own about the job's progress.
    Notice(String),
    /// The command, or what comes before it in the sandbox, has been started: stdin may flow.
    Started,
    /// How much stdin the job has taken.
    StdinRead(u64),
    Ended(Verdict),
    Ping,
    #[serde(skip)]
    Sync(Bytes),
    /// Set-up's output, which is outside the cursor's count.
    #[serde(skip)]
    SetupOutput(Bytes),
    #[serde(skip)]
    Output(Output),
    /// The packed results, from their start on each connection: after the output, before `Ended`.
    #[serde(skip)]
    Results(Bytes),
}

const JSON: u8 = 0;
const SYNC: u8 = 1;
const STDIN: u8 = 2;
const STDOUT: u8 = 3;
const STDERR: u8 = 4;
const CUT: u8 = 5;
const SETUP: u8 = 6;
const RESULTS: u8 = 7;

/// One direction of the channel. Bulk data travels raw, and all else as JSON.
pub trait Frame: Serialize + DeserializeOwned {
    fn to_raw(&self) -> Option<(u8, Bytes)>;
    fn from_raw(tag: u8, data: Bytes) -> Option<Self>;
}

impl Frame for ToBox {
    fn to_raw(&self) -> Option<(u8, Bytes)> {
        match self {
            Self::Sync(data) => Some((SYNC, data.clone())),
            Self::Stdin(data) => Some((STDIN, data.clone())),
            _ => None,
        }
    }

    fn from_raw(tag: u8, data: Bytes) -> Option<Self> {
        match tag {
            SYNC => Some(Self::Sync(data)),
            STDIN => Some(Self::Stdin(data)),
            _ => None,
        }
    }
}

impl Frame for ToCaller {
    fn to_raw(&self) -> Option<(u8, Bytes)> {
        Some(match self {
            Self::Sync(data) => (SYNC, data.clone()),
            Self::SetupOutput(data) => (SETUP, data.clone()),
            Self::Results(data) => (RESULTS, data.clone()),
            Self::Output(Output::Data(Stream::Stdout, data)) => (STDOUT, data.clone()),
            Self::Output(Output::Data(Stream::Stderr, data)) => (STDERR, data.clone()),
            Self::Output(Output::Cut(count)) => (CUT, count.to_be_bytes().to_vec().into()),
            _ => return None,
        })
    }

    fn from_raw(tag: u8, data: Bytes) -> Option<Self> {
        Some(match tag {
            SYNC => Self::Sync(data),
            SETUP => Self::SetupOutput(data),
            RESULTS => Self::Results(data),
            STDOUT => Self::Output(Output::Data(Stream::Stdout, data)),
            STDERR => Self::Output(Output::Data(Stream::Stderr, data)),
            CUT => Self::Output(Output::Cut(u64::from_be_bytes(data[..].try_into().ok()?))),
            _ => return None,
        })
    }
}

/// Reads frames of type `In`, and writes any. For `tokio_util::codec::Framed` and its halves.
pub struct Codec<In> {
    /// The longest frame that it will read.
    pub limit: usize,
    reads: PhantomData<fn() -> In>,
}

impl<In> Default for Codec<In> {
    fn default() -> Self {
        Self { limit: limits::FRAME_BYTES, reads: PhantomData }
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

fn check_length(length: usize, limit: usize) -> io::Result<()> {
    if length > limit {
        return Err(invalid(format!("a frame of {length} bytes is over the limit of {limit}")));
    }
    Ok(())
}

impl<In: Frame> Decoder for Codec<In> {
    type Item = In;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<In>> {
        let Some(&[a, b, c, d, tag]) = buffer.first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        check_length(length, self.limit)?;
        if buffer.len() < 5 + length {
            buffer.reserve(5 + length - buffer.len());
            return Ok(None);
        }
        buffer.advance(5);
        let data = buffer.split_to(length).freeze();
        let frame = match tag {
            // serde's own message would quote the frame, which may hold a variable.
            JSON => serde_json::from_slice(&data).ok(),
            _ => In::from_raw(tag, data),
        };
        frame.map(Some).ok_or_else(|| invalid(format!("a frame with tag {tag} is not understood")))
    }
}

impl<In, Out: Frame> Encoder<Out> for Codec<In> {
    type Error = io::Error;

    fn encode(&mut self, frame: Out, buffer: &mut BytesMut) -> io::Result<()> {
        let (tag, data) = match frame.to_raw() {
            Some(raw) => raw,
            None => (JSON, serde_json::to_vec(&frame)?.into()),
        };
        check_length(data.len(), limits::FRAME_BYTES)?;
        buffer.reserve(5 + data.len());
        buffer.put_u32(data.len() as u32);
        buffer.put_u8(tag);
        buffer.put_slice(&data);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
