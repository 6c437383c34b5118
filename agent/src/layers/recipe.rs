//! How one layer is made, and the key that stands for all that could change the result.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use super::inputs::Inputs;
use super::shelf::Pin;
use super::{Request, host};
use crate::sandbox::{Role, Step, WORKSPACE};

pub type Env = Vec<(String, OsString)>;

pub fn variable(name: &str, value: impl AsRef<OsStr>) -> (String, OsString) {
    (name.to_owned(), value.as_ref().to_owned())
}

#[derive(Default)]
pub struct Recipe<'a> {
    /// Such as "installing Playwright's browsers".
    pub title: String,
    /// What to try if it fails.
    pub hint: String,
    pub script: &'a str,
    pub arguments: Vec<OsString>,
    /// All that its workspace holds.
    pub inputs: Option<&'a Inputs>,
    pub env: Env,
    /// The layers whose `HOME` it builds on, the topmost first.
    pub below: Vec<Pin>,
    /// The programs that it may run. On the host, they are in the key in place of an image.
    pub programs: Vec<&'a str>,
    pub uses_secrets: bool,
    /// Whether the script installs from the shared pnpm store, and fills it when given `fetch`.
    pub uses_store: bool,
}

impl Recipe<'_> {
    pub fn key(&self, request: &Request) -> String {
        let runtime = match request.sandbox.image_digest() {
            Some(digest) => digest.to_owned(),
            None => host::describe(&request.env.inherited, &self.programs),
        };
        let below: Vec<String> = self.below.iter().map(Pin::name).collect();
        // A job must not get from a layer what its own grants could not have fetched.
        let grants = self.uses_secrets.then_some(&request.spec.setup.secrets);
        let parts = serde_json::json!([
            request.project,
            runtime,
            request.sandbox.inside(WORKSPACE).as_os_str(),
            self.script,
            self.arguments,
            self.inputs.map(Inputs::digest),
            self.env,
            request.env.setup,
            grants,
            below,
        ]);
        name_for(&parts)
    }

    pub fn step(&self, request: &Request, role: Role) -> Step {
        let (name, arguments) = (self.title.clone(), self.arguments.clone());
        script_step(name, self.script, arguments, request.spec.setup.timeout, role)
    }
}

/// A folder's name that stands for `parts`.
pub fn name_for(parts: &serde_json::Value) -> String {
    blake3::hash(parts.to_string().as_bytes()).to_hex()[..32].to_owned()
}

/// Values reach `script` as its arguments, so no shell parses them.
pub fn script_step(
    name: String,
    script: &str,
    arguments: Vec<OsString>,
    timeout: Duration,
    role: Role,
) -> Step {
    let mut step = Step::shell(script, timeout, role);
    step.argv.extend(["sh".into()].into_iter().chain(arguments));
    Step { name, ..step }
}
