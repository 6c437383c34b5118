//! Which project and caller may read which secrets. It is deployed with the stack: a job can name
//! a grant, and can neither define nor widen one.

use globset::Glob;
use serde::{Deserialize, Serialize};
use testbed_protocol::Problem;
use testbed_protocol::api::{Claim, Grant, Infisical};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secrets {
    pub url: String,
    pub identity_id: String,
    #[serde(default)]
    pub grants: Vec<Rule>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: String,
    pub project_id: String,
    pub environment: String,
    pub path: String,
    /// The testbed projects that may name it.
    pub projects: Vec<Pattern>,
    /// The ARNs of the callers who may name it.
    pub callers: Vec<Pattern>,
}

/// A glob in which `*` also matches `/`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(Glob);

impl TryFrom<String> for Pattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Glob::new(&text).map(Self)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.0.to_string()
    }
}

impl Secrets {
    pub(crate) fn infisical(&self) -> Infisical {
        Infisical { url: self.url.clone(), identity_id: self.identity_id.clone() }
    }

    fn grant(&self, name: &str, project: &str, caller: &str) -> Result<Grant, Problem> {
        let any = |patterns: &[Pattern], text: &str| {
            patterns.iter().any(|pattern| pattern.0.compile_matcher().is_match(text))
        };
        let mut named = self.grants.iter().filter(|rule| rule.name == name).peekable();
        let message = match named.peek() {
            None => format!("this fleet has no grant named {name:?}"),
            Some(_) => {
                format!("the grant {name:?} is not for project {project} and caller {caller}")
            }
        };
        let rule = named.find(|rule| any(&rule.projects, project) && any(&rule.callers, caller));
        let hint = "grants are deployed with the stack: have its grants reviewed and changed";
        let rule = rule.ok_or_else(|| Problem::new(message, hint))?;
        Ok(Grant {
            name: rule.name.clone(),
            project_id: rule.project_id.clone(),
            environment: rule.environment.clone(),
            path: rule.path.clone(),
        })
    }
}

/// What the names in `claim` stand for, unless one of them is not for its project and `caller`.
pub(crate) fn resolve(
    secrets: Option<&Secrets>,
    claim: &Claim,
    caller: &str,
) -> Result<Vec<Grant>, Problem> {
    let mut grants = Vec::<Grant>::new();
    for name in &claim.grants {
        let secrets = secrets.ok_or_else(|| {
            Problem::new(
                format!("cannot serve the grant {name:?}: this fleet has no Infisical"),
                "pass the values with `-e NAME`, or give the stack (in local mode, \
                 local/settings.toml) an Infisical identity and grants",
            )
        })?;
        if grants.iter().all(|grant| grant.name != *name) {
            grants.push(secrets.grant(name, claim.project.as_str(), caller)?);
        }
    }
    Ok(grants)
}
