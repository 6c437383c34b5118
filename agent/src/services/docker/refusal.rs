//! An answer other than success, in the form that Docker's clients show to their users.

use std::fmt::Display;

use http::StatusCode;

pub type Result<T> = std::result::Result<T, Refusal>;

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn forbidden(what: impl Display, why: impl Display) -> Self {
        Self { status: StatusCode::FORBIDDEN, message: format!("testbed refuses {what}: {why}") }
    }

    pub fn invalid(what: impl Display) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message: format!("testbed cannot read this request: {what}"),
        }
    }

    /// In Docker's own words, which clients look for.
    pub fn no_such(what: &str, name: &str) -> Self {
        Self { status: StatusCode::NOT_FOUND, message: format!("No such {what}: {name}") }
    }

    pub fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, message: format!("testbed: {error:#}") }
    }
}

impl From<reqwest::Error> for Refusal {
    fn from(error: reqwest::Error) -> Self {
        anyhow::Error::new(error.without_url()).context("Docker did not answer").into()
    }
}
