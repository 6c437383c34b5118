//! Replaces secrets in a stream with `***`.
//!
//! The result does not depend on how the stream is cut into writes. The only bytes held back are
//! those at its very end that could be the start of a secret.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use super::forms;

const MASK: &[u8] = b"***";

/// Encoders wrap base64 at 60, 64 or 76 columns.
const WRAPPED_LINE: usize = 60;

/// Masks one stream. Clone a fresh one for each further stream.
#[derive(Clone, Default)]
pub struct Masker {
    patterns: Option<Arc<Patterns>>,
    held: Unwrapped,
    /// How many of the held bytes belong to a secret that began before them.
    covered: usize,
    /// Whether the last thing written was a mask, so that secrets that touch share one.
    masking: bool,
}

impl Masker {
    pub fn new<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            patterns: Patterns::new(values.into_iter().flat_map(forms::of)).map(Arc::new),
            ..Self::default()
        }
    }

    /// Takes the next bytes of the stream and returns what is now safe to show.
    pub fn push<'a>(&mut self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(patterns) = &self.patterns else {
            return Cow::Borrowed(bytes);
        };
        self.held.extend(bytes);
        let decided = patterns.undecided_from(&self.held.text);
        Cow::Owned(self.release(decided))
    }

    /// Returns what was held back, at the end of the stream.
    pub fn finish(&mut self) -> Vec<u8> {
        self.release(self.held.text.len())
    }

    fn release(&mut self, end: usize) -> Vec<u8> {
        let mut hidden = vec![false; self.held.text.len()];
        hidden[..self.covered].fill(true);
        for found in self.patterns.iter().flat_map(|p| p.find(&self.held.text)) {
            hidden[found].fill(true);
        }

        let mut out = Vec::with_capacity(end);
        let mut from = 0;
        while let Some((at, byte)) = self.held.breaks.pop_front_if(|(at, _)| *at <= end) {
            self.write(from..at, &hidden, &mut out);
            out.push(byte);
            (from, self.masking) = (at, false);
        }
        self.write(from..end, &hidden, &mut out);

        self.covered = hidden[end..].iter().take_while(|hide| **hide).count();
        self.held.discard(end);
        out
    }

    fn write(&mut self, range: Range<usize>, hidden: &[bool], out: &mut Vec<u8>) {
        let mut at = range.start;
        for run in hidden[range].chunk_by(PartialEq::eq) {
            match (run[0], self.masking) {
                (false, _) => out.extend(&self.held.text[at..at + run.len()]),
                (true, false) => out.extend(MASK),
                (true, true) => {}
            }
            self.masking = run[0];
            at += run.len();
        }
    }
}

struct Patterns {
    matcher: AhoCorasick,
    sorted: Vec<Vec<u8>>,
    longest: usize,
}

impl Patterns {
    fn new(forms: impl Iterator<Item = String>) -> Option<Self> {
        let mut sorted: Vec<_> = forms
            .map(|form| {
                let mut unwrapped = Unwrapped::default();
                unwrapped.extend(form.as_bytes());
                unwrapped.text
            })
            .collect();
        sorted.sort();
        sorted.dedup();
        Some(Self {
            longest: sorted.iter().map(Vec::len).max()?,
            // A DFA would take a kilobyte for each byte of a pattern.
            matcher: AhoCorasick::builder()
                .kind(Some(AhoCorasickKind::ContiguousNFA))
                .build(&sorted)
                .expect("secrets are far smaller than 2 GB"),
            sorted,
        })
    }

    fn find(&self, text: &[u8]) -> impl Iterator<Item = Range<usize>> {
        (self.matcher.find_overlapping_iter(text)).map(|found| found.range())
    }

    /// Where the longest tail of `text` starts that more bytes could turn into a match.
    fn undecided_from(&self, text: &[u8]) -> usize {
        let could_grow = |start: &usize| {
            let tail = &text[*start..];
            let next = self.sorted.partition_point(|p| p.as_slice() <= tail);
            self.sorted.get(next).is_some_and(|p| p.starts_with(tail))
        };
        (text.len().saturating_sub(self.longest)..text.len()).find(could_grow).unwrap_or(text.len())
    }
}

/// Text with the line breaks of wrapped base64 set aside, so that a match can span them.
#[derive(Clone, Default)]
struct Unwrapped {
    text: Vec<u8>,
    /// Each break, with the index in `text` that it precedes.
    breaks: VecDeque<(usize, u8)>,
    /// The length of the run of base64 that ends the current line.
    run: usize,
    previous: u8,
}

impl Unwrapped {
    fn extend(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let is_break = byte == b'\n' || (byte == b'\r' && self.previous != b'\r');
            if is_break && self.run >= WRAPPED_LINE {
                self.breaks.push_back((self.text.len(), byte));
            } else {
                self.text.push(byte);
            }
            self.run = match byte {
                b'A'..=b'Z' | b'a'..=b'z' | b'0'..=b'9' | b'+' | b'/' => self.run + 1,
                b'\r' if is_break => self.run,
                _ => 0,
            };
            self.previous = byte;
        }
    }

    fn discard(&mut self, count: usize) {
        self.text.drain(..count);
        self.breaks.iter_mut().for_each(|(at, _)| *at -= count);
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::{STANDARD, URL_SAFE};
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const SECRET: &str = "hunter2-s3cr3t?>>";

    fn masked<'a>(masker: &Masker, writes: impl IntoIterator<Item = &'a [u8]>) -> String {
        let mut masker = masker.clone();
        let mut out = Vec::new();
        for write in writes {
            out.extend(masker.push(write).iter());
        }
        out.extend(masker.finish());
        String::from_utf8(out).unwrap()
    }

    /// Masks `text` whole, in two writes at every split point, and byte by byte.
    fn mask(secrets: &[&str], text: &str) -> String {
        let (masker, text) = (Masker::new(secrets.iter().copied()), text.as_bytes());
        let whole = masked(&masker, text.chunks(1));
        for at in 0..=text.len() {
            assert_eq!(masked(&masker, [&text[..at], &text[at..]]), whole, "{at}");
        }
        whole
    }

    #[test]
    fn without_secrets_bytes_pass_uncopied() {
        assert!(matches!(Masker::new([]).push(b"\xff"), Cow::Borrowed(b"\xff")));
    }

    #[test]
    fn a_secret_is_masked_at_every_split_point() {
        assert_eq!(mask(&[SECRET], &format!("a {SECRET} b {SECRET}")), "a *** b ***");
    }

    #[test]
    fn only_the_possible_start_of_a_secret_is_held_back() {
        let mut masker = Masker::new([SECRET]);
        assert_eq!(&*masker.push(b"continue? "), b"continue? ");
        assert_eq!(&*masker.push(b"to hunt"), b"to ");
        assert_eq!(&*masker.push(b"\n"), b"hunt\n");
        assert_eq!(&*masker.push(SECRET.as_bytes()), b"***");
        assert_eq!(&*masker.push(b" hunter"), b" ");
        assert_eq!(masker.finish(), b"hunter");
    }

    #[test]
    fn a_secret_of_many_lines_is_masked_however_they_are_printed() {
        let secret = ["first line\n7\nlast line\n"];
        assert_eq!(mask(&secret, "<first line\n7\nlast line>"), "<***>");
        assert_eq!(mask(&secret, "<first line\r\n7\r\nlast line>"), "<***>");
        assert_eq!(mask(&secret, r#""first line\n7\nlast line""#), r#""***""#);
        assert_eq!(mask(&secret, "> first line\n> last line"), "> ***\n> ***");
    }

    #[test]
    fn short_lines_and_values_do_not_shred_the_log() {
        let secrets = ["{\n  \"key\": 12345\n}", "1", "", "yes", "four"];
        assert_eq!(mask(&secrets, "{ 1 } yes four"), "{ 1 } yes ***");
    }

    #[test]
    fn a_secret_in_a_url_is_masked() {
        assert_eq!(mask(&["p@ss w/rd!"], "db://u:p%40ss%20w%2Frd!@h"), "db://u:***@h");
    }

    #[test]
    fn overlapping_secrets_leave_no_part_of_either() {
        assert_eq!(mask(&["abcdef", "defghi", "abcd"], "<abcdefghi> abcde"), "<***> ***e");
    }

    #[test]
    fn base64_is_masked_at_all_three_alignments() {
        for engine in [STANDARD, URL_SAFE] {
            let shown = ["", "u", "u:"]
                .map(|before| mask(&[SECRET], &engine.encode(format!("{before}{SECRET}\n"))));
            assert_eq!(shown, ["***4K", "dW***Cg==", "dTp***go="]);
        }
    }

    #[test]
    fn wrapped_base64_is_masked_and_keeps_its_lines() {
        let encoded = STANDARD.encode(format!("{}{SECRET}\n", "\0".repeat(36)));
        for end in ["\n", "\r\n"] {
            let wrapped = format!("{}{end}{}", &encoded[..60], &encoded[60..]);
            assert_eq!(mask(&[SECRET], &wrapped), format!("{}***{end}***4K", "A".repeat(48)));
        }
    }

    #[test]
    fn carriage_returns_after_base64_are_not_held_without_end() {
        let mut masker = Masker::new([SECRET]);
        let text = format!("{}h\r\r\r", "A".repeat(60));
        assert_eq!(&*masker.push(text.as_bytes()), text.as_bytes());
        assert_eq!(&*masker.push(b"h\n"), b"h\n");
    }

    #[test]
    fn a_private_key_is_masked() {
        let (one, two) = ("M".repeat(64), "N".repeat(64));
        let key = format!("-----BEGIN-----\n{one}\n{two}\nx=\n-----END-----");
        assert_eq!(mask(&[&key], &key), "***\n***\n***");
    }

    proptest! {
        /// A tiny alphabet makes overlaps and near misses common.
        #[test]
        fn any_cuts_give_what_a_plain_search_gives(
            secrets in vec("[ab]{4,7}", 1..4),
            writes in vec("[ab\n ]{0,9}", 0..7),
        ) {
            let text = writes.concat();
            let is_secret = |at: usize| {
                secrets.iter().any(|secret| {
                    (0..=at).any(|from| at < from + secret.len() && text[from..].starts_with(secret))
                })
            };
            let expected: String = (0..text.len())
                .map(|at| match is_secret(at) {
                    false => &text[at..=at],
                    true if at > 0 && is_secret(at - 1) => "",
                    true => "***",
                })
                .collect();
            let masker = Masker::new(secrets.iter().map(String::as_str));
            prop_assert_eq!(masked(&masker, writes.iter().map(String::as_bytes)), expected);
        }

        #[test]
        fn other_output_is_unchanged(writes in vec("([a-z]{55,80}|[\r\nhé ]){0,3}", 0..8)) {
            prop_assert_eq!(masked(&Masker::new([SECRET]), writes.iter().map(String::as_bytes)), writes.concat());
        }
    }
}
