//! A type per id. Each is checked when it is parsed, so it is safe in a path, a key or a label.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not a {what}")]
pub struct BadId {
    what: &'static str,
    text: String,
}

macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident, $what:literal, $valid:path) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadId;

            fn try_from(text: String) -> Result<Self, BadId> {
                if $valid(&text) { Ok(Self(text)) } else { Err(BadId { what: $what, text }) }
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

text_id!(
    /// Chosen by the caller, so that a repeated claim is harmless.
    JobId, "job id", is_word
);
text_id!(
    /// The EC2 instance id, or the name of a local agent.
    BoxId, "box id", is_word
);
text_id!(SandboxId, "sandbox id", is_word);
text_id!(
    /// One checkout on one caller's machine: the unit of fairness in the queue.
    WorktreeId, "worktree id", is_word
);
text_id!(
    /// What jobs share content, layers and grants by. Free text: see [`Project::folder`].
    Project, "project name (1 to 200 bytes, no control characters)", is_name
);

fn is_word(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=64).contains(&text.len()) && text.bytes().all(allowed)
}

fn is_name(text: &str) -> bool {
    (1..=200).contains(&text.len()) && !text.contains(char::is_control)
}

fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    hex::encode(bytes)
}

impl JobId {
    pub fn random() -> Self {
        Self(random_hex::<8>())
    }
}

impl SandboxId {
    pub fn random() -> Self {
        Self(random_hex::<6>())
    }
}

impl Project {
    /// A name for this project that is safe as one component of a path.
    pub fn folder(&self) -> String {
        blake3::hash(self.0.as_bytes()).to_hex()[..24].to_owned()
    }
}

/// A slot's number on its box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SlotId(pub u8);

impl fmt::Display for SlotId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Counts the leases of a slot. It only rises, so it tells a late holder from the present one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Generation(pub u64);

/// Lets its bearer talk to a box about one job. A box keeps only its digest.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket(String);

impl Ticket {
    pub fn random() -> Self {
        Self(random_hex::<32>())
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.0.as_bytes())
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Ticket(..)")
    }
}

/// The BLAKE3 hash of a ticket or a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_leave_a_folder_or_split_a_key() {
        for text in ["", "..", "a/b", "a#b", "A", "a\n", &"a".repeat(65)] {
            assert!(text.parse::<JobId>().is_err(), "{text:?}");
            assert!(serde_json::from_value::<BoxId>(text.into()).is_err(), "{text:?}");
        }
        assert_eq!("i-0abc".parse::<BoxId>().unwrap().as_str(), "i-0abc");
    }

    #[test]
    fn a_project_is_any_printable_name() {
        let project: Project = "../github.com/açme/shop".parse().unwrap();
        assert!(is_word(&project.folder()));
        assert!("a\x1b[2J".parse::<Project>().is_err());
    }
}
