//! The caller's half of the sync conversation.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use blake3::Hash;
use testbed_protocol::Problem;

use super::cache::Scanned;
use super::snapshot::Snapshot;
use crate::git::{Blobs, Git};
use crate::message::{Commits, Need, Offer};
use crate::wire::{Wire, pump};

/// The history takes two turns at most, and each level of the listing and the contents one.
const TURNS: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Bytes so far, before compression.
    pub sent: u64,
    /// Unknown while git packs the history.
    pub total: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sent {
    /// As they went into the pipe, compressed.
    pub bytes: u64,
    /// How often the caller had something to say. The box waits for each.
    pub turns: u32,
}

struct Sender<'a, P, F> {
    snapshot: &'a Snapshot,
    wire: Wire<P>,
    progress: Progress,
    report: F,
}

impl Snapshot {
    /// Gives the box at the other end of `pipe` what it lacks. It verifies the tree after this returns.
    pub fn send(&self, pipe: impl Read + Write, progress: impl FnMut(Progress)) -> Result<Sent> {
        let start = Progress { sent: 0, total: None };
        let mut sender =
            Sender { snapshot: self, wire: Wire::new(pipe), progress: start, report: progress };
        sender.wire.send(&Offer {
            tree: self.id(),
            history: self.contents.refs.key()?,
            depth: self.contents.refs.depth,
            gifts: self.contents.gifts.clone(),
        })?;
        sender.wire.flush()?;
        for turns in 1..=TURNS {
            let last = match sender.wire.receive()? {
                Need::History(had) => {
                    sender.history(&had).context("sending the history").map(|()| false)?
                }
                Need::Objects { hashes, last: true } if hashes.is_empty() => {
                    return Ok(Sent { bytes: sender.wire.sent(), turns });
                }
                Need::Objects { hashes, last } => sender.objects(&hashes).map(|()| last)?,
            };
            sender.wire.flush()?;
            if last {
                return Ok(Sent { bytes: sender.wire.sent(), turns: turns + 1 });
            }
        }
        bail!("the box still asks for more after {TURNS} turns")
    }
}

impl<P: Read + Write, F: FnMut(Progress)> Sender<'_, P, F> {
    fn advance(&mut self, bytes: usize) {
        self.progress.sent += bytes as u64;
        (self.report)(self.progress);
    }

    fn history(&mut self, had: &Commits) -> Result<()> {
        let contents = &self.snapshot.contents;
        let mut scratch = tempfile::NamedTempFile::new()?;
        let (history, pack) = contents.refs.export(&contents.worktree, had, &mut scratch)?;
        self.wire.send(&history)?;
        if let Some(mut pack) = pack {
            while let piece @ [_, ..] = pack.stdout.fill_buf()? {
                let length = piece.len();
                self.wire.send_piece(piece)?;
                pack.stdout.consume(length);
                self.advance(length);
            }
            pack.output()?;
        }
        Ok(self.wire.send_piece(&[])?)
    }

    fn objects(&mut self, hashes: &[Hash]) -> Result<()> {
        let snapshot = self.snapshot;
        let mut files: HashMap<_, Option<&Scanned>> =
            hashes.iter().map(|hash| (hash, None)).collect();
        for file in &snapshot.contents.files {
            files.get_mut(&file.entry.hash).into_iter().for_each(|found| *found = Some(file));
        }
        let nodes: HashMap<_, _> =
            snapshot.root.nodes().into_iter().map(|node| (node.id, node)).collect();
        let asked = || hashes.iter().filter_map(|hash| files[hash]);
        self.progress.total =
            Some(self.progress.sent + asked().map(|file| file.entry.size).sum::<u64>());

        let in_git = asked().filter(|file| !file.frozen && file.entry.size > 0);
        let in_git: Vec<_> = in_git.map(|file| &file.blob).collect();
        let git = Git::at(&snapshot.contents.worktree);
        let mut blobs = (!in_git.is_empty()).then(|| Blobs::open(git, in_git)).transpose()?;
        for hash in hashes {
            match (files[hash], nodes.get(hash)) {
                (Some(file), _) => self
                    .file(file, &mut blobs)
                    .with_context(|| format!("sending {}", file.entry.path))?,
                (None, Some(node)) => self.wire.send_piece(&node.body.encode())?,
                (None, None) => bail!("the box asks for {hash}, which is not in the snapshot"),
            }
        }
        Ok(())
    }

    fn file(&mut self, file: &Scanned, blobs: &mut Option<Blobs>) -> Result<()> {
        let entry = &file.entry;
        self.wire.send_length(entry.size)?;
        let lost = || {
            Problem::new(
                "its content at the time of the call is no longer there",
                "run the command again",
            )
        };
        let copy = self.snapshot.frozen.path(&entry.hash);
        let mut send = |from: &mut dyn Read, size| {
            let each = |piece: &[u8]| -> io::Result<()> {
                self.advance(piece.len());
                self.wire.write_all(piece)
            };
            Ok(size == entry.size && pump(from, size, each)? == entry.hash)
        };
        let intact = match blobs {
            _ if entry.size == 0 => true,
            Some(blobs) if !file.frozen => blobs.next(send)?.unwrap_or(false),
            _ => {
                let mut frozen = File::open(&copy).with_context(lost)?;
                let size = frozen.metadata()?.len();
                let intact = send(&mut frozen, size)?;
                if !intact {
                    // A power cut can leave a copy short. The next scan makes it anew.
                    fs::remove_file(&copy)?;
                }
                intact
            }
        };
        ensure!(intact, lost());
        Ok(())
    }
}
