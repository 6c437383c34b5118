//! The calls to GitHub. Its refusals are [`Problem`]s with a next step; after any other error, a call
//! may or may not have taken effect.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_sdk_ssm::operation::get_parameter::GetParameterError;
use reqwest::header::{ACCEPT, HeaderMap, RETRY_AFTER, USER_AGENT};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use testbed_protocol::Problem;
use testbed_protocol::client::http_client;
use testbed_protocol::fallback::{Dispatch, WORKFLOW_FILE};

/// The first version whose answer to a dispatch names the run.
const API_VERSION: &str = "2026-03-10";
/// A dispatch reads the token and makes four calls, all within the function's 28 s.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunId(pub u64);

pub struct Repository {
    http: reqwest::Client,
    ssm: aws_sdk_ssm::Client,
    api: String,
    /// `OWNER/NAME`.
    name: String,
    token_parameter: String,
}

/// A repository with its token, which is read anew for each request so that it can be rotated.
pub struct Session<'a> {
    repository: &'a Repository,
    token: String,
}

impl Repository {
    pub fn new(
        ssm: aws_sdk_ssm::Client,
        api: String,
        name: String,
        token_parameter: String,
    ) -> Result<Self> {
        let http = http_client().timeout(CALL_TIMEOUT).build()?;
        Ok(Self { http, ssm, api, name, token_parameter })
    }

    pub fn url(&self, run: RunId) -> String {
        format!("https://github.com/{}/actions/runs/{}", self.name, run.0)
    }

    pub async fn session(&self) -> Result<Session<'_>> {
        let request = self.ssm.get_parameter().name(&self.token_parameter).with_decryption(true);
        let found = match request.send().await.map_err(|error| error.into_service_error()) {
            Err(GetParameterError::ParameterNotFound(_)) => {
                bail!(Problem::new("the stack has no GitHub token", self.token_hint()))
            }
            found => found.context("cannot read the GitHub token")?,
        };
        let token = found.parameter.and_then(|parameter| parameter.value).unwrap_or_default();
        Ok(Session { repository: self, token: token.trim().to_owned() })
    }

    fn token_hint(&self) -> String {
        let Self { name, token_parameter, .. } = self;
        format!(
            "store a token with Actions (read and write) and Contents (read) on {name} \
             in the SSM parameter {token_parameter}"
        )
    }

    /// What to do about a refusal other than a 404.
    fn next_step(&self, status: StatusCode, headers: &HeaderMap) -> String {
        // GitHub answers 403 both for a right that is missing and for a limit that is used up.
        let limited = status == StatusCode::TOO_MANY_REQUESTS
            || headers.contains_key(RETRY_AFTER)
            || headers.get("x-ratelimit-remaining").is_some_and(|left| left == "0");
        if limited {
            "the stack's token has used up its calls to GitHub: try again later".into()
        } else if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            self.token_hint()
        } else if status.is_redirection() {
            "set GitHubRepository to the repository's new name, and deploy".into()
        } else {
            format!(
                "delete {WORKFLOW_FILE}, run `testbed init --fallback`, and push what it writes"
            )
        }
    }
}

impl Session<'_> {
    /// GitHub has the file only if the commit was pushed.
    pub async fn config(&self, commit: &str) -> Result<String> {
        let request = self.request(Method::GET, "/contents/testbed.toml").query(&[("ref", commit)]);
        let request = request.header(ACCEPT, "application/vnd.github.raw+json");
        let name = &self.repository.name;
        let missing =
            format!("commit {commit:.12} is not pushed to {name}, or has no testbed.toml");
        Ok(self
            .send(request, Problem::new(missing, "push it while the job waits"))
            .await?
            .text()
            .await?)
    }

    /// The branch from which the workflow can be dispatched.
    pub async fn workflow_branch(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Found {
            default_branch: String,
        }
        #[derive(Deserialize)]
        struct Workflow {
            state: String,
        }

        let name = &self.repository.name;
        let unseen = format!("the stack's GitHub token cannot see {name}");
        let unseen = Problem::new(unseen, self.repository.token_hint());
        let found: Found = self.send(self.request(Method::GET, ""), unseen).await?.json().await?;
        let request = self.request(Method::GET, &format!("/actions/workflows/{WORKFLOW_FILE}"));
        let workflow: Workflow = self.send(request, self.no_workflow()).await?.json().await?;
        ensure!(
            workflow.state == "active",
            Problem::new(
                format!("{WORKFLOW_FILE} is disabled in {name}"),
                "enable it in the repository's Actions tab"
            )
        );
        Ok(found.default_branch)
    }

    /// Starts a run every time that it is called. An older server does not say which.
    pub async fn dispatch(&self, branch: &str, call: &Dispatch) -> Result<Option<RunId>> {
        #[derive(Deserialize)]
        struct Started {
            workflow_run_id: RunId,
        }

        // A dispatch takes a branch, not a commit, so the commit goes as an input.
        let request =
            self.request(Method::POST, &format!("/actions/workflows/{WORKFLOW_FILE}/dispatches"));
        let inputs = json!({ "job": call.job, "preset": call.preset, "commit": call.commit });
        let request = request.json(&json!({ "ref": branch, "inputs": inputs }));
        let response = self.send(request, self.no_workflow()).await?;
        if response.status() == StatusCode::NO_CONTENT {
            return Ok(None);
        }
        Ok(Some(response.json::<Started>().await?.workflow_run_id))
    }

    /// How the run ended, if it has.
    pub async fn conclusion(&self, run: RunId) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Run {
            conclusion: Option<String>,
        }

        let request = self.request(Method::GET, &format!("/actions/runs/{}", run.0));
        Ok(self.send(request, no_run(run)).await?.json::<Run>().await?.conclusion)
    }

    pub async fn cancel(&self, run: RunId) -> Result<()> {
        let request = self.request(Method::POST, &format!("/actions/runs/{}/cancel", run.0));
        self.send(request, no_run(run)).await.map(drop)
    }

    fn no_workflow(&self) -> Problem {
        let name = &self.repository.name;
        Problem::new(
            format!("{name} has no workflow {WORKFLOW_FILE} on its default branch"),
            "run `testbed init --fallback`, and push what it writes",
        )
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let Repository { http, api, name, .. } = self.repository;
        http.request(method, format!("{api}/repos/{name}{path}"))
            .bearer_auth(&self.token)
            .header(USER_AGENT, "testbed")
            .header("x-github-api-version", API_VERSION)
    }

    /// `missing` says what a 404 means here.
    async fn send(&self, request: RequestBuilder, missing: Problem) -> Result<Response> {
        let response = request.send().await.context("no answer from GitHub")?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status if status.is_server_error() => bail!("GitHub answered {status}"),
            StatusCode::NOT_FOUND => bail!(missing),
            status => {
                let hint = self.repository.next_step(status, response.headers());
                let said = response.json::<Problem>().await.map(|said| format!(": {said}"));
                let message = format!("GitHub answered {status}{}", said.unwrap_or_default());
                bail!(Problem::new(message, hint))
            }
        }
    }
}

fn no_run(run: RunId) -> Problem {
    Problem::plain(format!("GitHub has no run {}", run.0))
}

#[cfg(test)]
mod tests {
    use aws_sdk_ssm::config::{BehaviorVersion, Config};
    use aws_smithy_runtime_api::client::http::http_client_fn;

    use super::*;

    #[test]
    fn each_refusal_has_its_own_next_step() {
        let ssm = Config::builder().behavior_version(BehaviorVersion::latest());
        let ssm = ssm.http_client(http_client_fn(|_, _| unreachable!("it makes no call")));
        let ssm = aws_sdk_ssm::Client::from_conf(ssm.build());
        let repository =
            Repository::new(ssm, String::new(), "a/b".into(), "/token".into()).unwrap();
        for (status, (name, value), says) in [
            (401, ("x-ratelimit-remaining", "59"), "on a/b in the SSM parameter /token"),
            (403, ("x-ratelimit-remaining", "4999"), "Actions (read and write)"),
            (403, ("x-ratelimit-remaining", "0"), "again later"),
            (403, ("retry-after", "60"), "again later"),
            (429, ("server", "github.com"), "again later"),
            (301, ("location", "/repositories/1"), "new name"),
            (422, ("server", "github.com"), "testbed init --fallback"),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            let hint = repository.next_step(StatusCode::from_u16(status).unwrap(), &headers);
            assert!(hint.contains(says), "{status}: {hint}");
        }
    }
}
