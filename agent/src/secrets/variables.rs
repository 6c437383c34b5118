//! Turns what Infisical lists into a job's variables.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use testbed_protocol::{Problem, limits};

/// These decide what runs and where, which is not for whoever can edit a secret to say.
const RESERVED: &[&str] = &[
    "BASH_ENV",
    "CI",
    "DOCKER_HOST",
    "ENV",
    "HOME",
    "IFS",
    "LOGNAME",
    "NODE_OPTIONS",
    "PATH",
    "PWD",
    "SHELL",
    "TERM",
    "TMPDIR",
    "USER",
];
const RESERVED_PREFIXES: &[&str] = &["LD_", "TESTBED_"];

/// A folder's own secrets, and those of the folders that it imports.
#[derive(Deserialize)]
pub struct Listing {
    secrets: Vec<Secret>,
    #[serde(default)]
    imports: Vec<Listing>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Secret {
    secret_key: String,
    secret_value: SecretString,
    /// The value is then a placeholder, which must not pass for the secret.
    #[serde(default)]
    secret_value_hidden: bool,
}

/// A later listing wins. Within one, its own secrets win, then the last import.
pub fn merge(listings: Vec<Listing>) -> Result<Vec<(String, SecretString)>> {
    let weakest_first = listings.into_iter().flat_map(|listing| {
        let imported = listing.imports.into_iter().flat_map(|import| import.secrets);
        imported.chain(listing.secrets)
    });
    let mut winners = BTreeMap::new();
    for secret in weakest_first.filter(|secret| !is_reserved(&secret.secret_key)) {
        winners.insert(secret.secret_key.clone(), secret);
    }

    let mut bytes = 0;
    for (name, secret) in &winners {
        let value = secret.secret_value.expose_secret();
        ensure!(
            !secret.secret_value_hidden,
            Problem::new(
                format!("Infisical hides the value of {name:?}"),
                "let the boxes' identity read values, not only describe secrets",
            )
        );
        ensure!(
            !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'),
            Problem::new(
                format!("the secret {name:?} cannot be a variable"),
                "remove `=` from its name, and NUL from its name and value",
            )
        );
        bytes += name.len() + value.len();
    }
    ensure!(
        bytes <= limits::SECRET_BYTES,
        Problem::new(
            format!(
                "the job's secrets are {bytes} bytes, and the limit is {}",
                limits::SECRET_BYTES
            ),
            "name fewer grants, or grants with narrower paths",
        )
    );
    Ok(winners.into_iter().map(|(name, secret)| (name, secret.secret_value)).collect())
}

fn is_reserved(name: &str) -> bool {
    RESERVED.contains(&name) || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A value of `?` is hidden.
    fn folder(secrets: &[(&str, &str)], imports: Vec<Listing>) -> Listing {
        let secret = |&(name, value): &(&str, &str)| Secret {
            secret_key: name.into(),
            secret_value: value.into(),
            secret_value_hidden: value == "?",
        };
        Listing { secrets: secrets.iter().map(secret).collect(), imports }
    }

    fn merged(listings: Vec<Listing>) -> String {
        match merge(listings) {
            Ok(variables) => variables
                .iter()
                .map(|(name, value)| format!("{name}={} ", value.expose_secret()))
                .collect(),
            Err(error) => error.to_string(),
        }
    }

    fn one(name: &str, value: &str) -> String {
        merged(vec![folder(&[(name, value)], vec![])])
    }

    #[test]
    fn the_later_grant_wins_then_its_own_secrets_then_its_last_import() {
        let imports = vec![
            folder(&[("A", "first"), ("B", "first"), ("C", "?")], vec![]),
            folder(&[("B", "last"), ("C", "last")], vec![]),
        ];
        let grants =
            vec![folder(&[("C", "own"), ("D", "own")], imports), folder(&[("D", "later")], vec![])];
        assert_eq!(merged(grants), "A=first B=last C=own D=later ");
    }

    #[test]
    fn reserved_names_are_left_out() {
        for name in ["PATH", "HOME", "LD_PRELOAD", "TESTBED_FLEET"] {
            assert_eq!(one(name, "x"), "");
        }
        assert_eq!(one("PATHS", "x"), "PATHS=x ");
    }

    #[test]
    fn what_cannot_be_handed_over_is_refused_by_name() {
        assert_eq!(one("A", "?"), r#"Infisical hides the value of "A""#);
        for (name, value) in [("A=B", "x"), ("", "x"), ("A\0", "x"), ("A", "x\0")] {
            assert_eq!(one(name, value), format!("the secret {name:?} cannot be a variable"));
        }
    }

    #[test]
    fn the_limit_counts_names_and_values() {
        let value = "x".repeat(limits::SECRET_BYTES - 2);
        assert!(one("AB", &value).starts_with("AB=x"));
        assert!(one("ABC", &value).contains("the limit is 262144"));
    }
}
