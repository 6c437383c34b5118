//! An error that a person can act on, in a form that crosses the network.

use serde::{Deserialize, Serialize};

/// What went wrong, and the next step if there is one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Problem {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: Some(hint.into()) }
    }

    pub fn plain(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None }
    }

    /// The whole chain of `error` as one message, with the hint of a `Problem` inside it.
    pub fn of(error: &anyhow::Error) -> Self {
        let inner = error.downcast_ref::<Self>();
        let inner = inner.or_else(|| error.chain().find_map(|cause| cause.downcast_ref()));
        Self { message: format!("{error:#}"), hint: inner.and_then(|inner| inner.hint.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_keeps_the_hint() {
        let error = anyhow::Error::new(Problem::new("no room", "free some")).context("syncing");
        assert_eq!(Problem::of(&error), Problem::new("syncing: no room", "free some"));
    }
}
