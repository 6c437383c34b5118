//! The calls to GitHub. Its 4xx answers are [`Problem`]s; after any other error, a call may or may
//! not have taken effect.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_sdk_ssm::operation::get_parameter::GetParameterError;
use reqwest::header::{ACCEPT, USER_AGENT};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use testbed_protocol::Problem;
use testbed_protocol::client::http_client;
use testbed_protocol::fallback::{Dispatch, WORKFLOW_FILE};

/// The first version whose answer to a dispatch names the run.
const API_VERSION: &str = "2026-03-10";
/// A dispatch makes three rounds of calls, and API Gateway allows 30 s in all.
const CALL_TIMEOUT: Duration = Duration::from_secs(6);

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
                bail!(Problem::plain(format!(
                    "the stack has no GitHub token in {}",
                    self.token_parameter
                )))
            }
            found => found.context("cannot read the GitHub token")?,
        };
        let token = found.parameter.and_then(|parameter| parameter.value).unwrap_or_default();
        Ok(Session { repository: self, token: token.trim().to_owned() })
    }
}

impl Session<'_> {
    /// GitHub has the file only if the commit was pushed.
    pub async fn config(&self, commit: &str) -> Result<String> {
        let request = self.request(Method::GET, "/contents/testbed.toml").query(&[("ref", commit)]);
        let request = request.header(ACCEPT, "application/vnd.github.raw+json");
        let missing = format!(
            "commit {commit:.12} is not pushed to {}, or has no testbed.toml",
            self.repository.name
        );
        Ok(send(request, &missing).await?.text().await?)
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
        let found: Found = send(self.request(Method::GET, ""), &unseen).await?.json().await?;
        let request = self.request(Method::GET, &format!("/actions/workflows/{WORKFLOW_FILE}"));
        let workflow: Workflow = send(request, &self.no_workflow()).await?.json().await?;
        ensure!(
            workflow.state == "active",
            Problem::plain(format!("{WORKFLOW_FILE} is disabled in {name}"))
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
        let response =
            send(request.json(&json!({ "ref": branch, "inputs": inputs })), &self.no_workflow())
                .await?;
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
        Ok(send(request, "GitHub has no such run").await?.json::<Run>().await?.conclusion)
    }

    pub async fn cancel(&self, run: RunId) -> Result<()> {
        let request = self.request(Method::POST, &format!("/actions/runs/{}/cancel", run.0));
        send(request, "GitHub has no such run").await.map(drop)
    }

    fn no_workflow(&self) -> String {
        format!("{} has no workflow {WORKFLOW_FILE} on its default branch", self.repository.name)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let Repository { http, api, name, .. } = self.repository;
        http.request(method, format!("{api}/repos/{name}{path}"))
            .bearer_auth(&self.token)
            .header(USER_AGENT, "testbed")
            .header("x-github-api-version", API_VERSION)
    }
}

/// `missing` says what a 404 means here.
async fn send(request: RequestBuilder, missing: &str) -> Result<Response> {
    let response = request.send().await.context("no answer from GitHub")?;
    match response.status() {
        status if status.is_success() => Ok(response),
        status if status.is_server_error() => bail!("GitHub answered {status}"),
        StatusCode::NOT_FOUND => bail!(Problem::plain(missing)),
        status => {
            let said = response.json::<Problem>().await.map(|said| said.message);
            bail!(Problem::plain(format!("GitHub answered {status}: {}", said.unwrap_or_default())))
        }
    }
}
