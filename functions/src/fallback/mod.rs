//! The `fallback` Lambda: runs a stranded job on GitHub's runners instead.
//!
//! What runs is read from GitHub, never from the request, so it is a preset of a pushed commit. The
//! job stays the control plane's own, with a deadline past which the scaler ends it as `lost`.

mod github;
mod recipe;
mod workflow;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use jiff::Timestamp;
use lambda_http::{Adapter, Service};
use lambda_runtime::LambdaEvent;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use testbed_protocol::api::Infisical;
use testbed_protocol::fallback::{Dispatch, Reconcile};
use testbed_protocol::{JobId, Outcome, Problem};

use self::github::{Repository, RunId, Session};
use self::recipe::{Images, Recipe};
use crate::Control;
use crate::api::{self, Caller};
use crate::aws::{self, Environment};
use crate::model::Stage;
use crate::table::{Record, Stored, Write};

/// How long GitHub may take to find a runner, and a runner to pull its images and report.
const RUNNER_OVERHEAD: Duration = Duration::from_mins(20);

/// What was sent to GitHub for a job.
#[derive(Clone, Serialize, Deserialize)]
struct Handover {
    job: JobId,
    commit: String,
    recipe: Recipe,
    /// Written once.
    run: Option<RunId>,
    kept_until: Timestamp,
}

impl Record for Handover {
    const PARTITION: &'static str = "handover";

    fn key(&self) -> String {
        self.job.to_string()
    }

    fn expires(&self) -> Option<Timestamp> {
        Some(self.kept_until)
    }
}

pub struct Fallback {
    control: Arc<Control>,
    repository: Repository,
    images: Images,
    /// With the identity that accepts the workflow's login, which is not the boxes'.
    infisical: Option<Infisical>,
    box_role: String,
}

impl Fallback {
    pub async fn new(environment: &Environment<impl Fn(&str) -> Option<String>>) -> Result<Self> {
        let control = Arc::new(environment.control().await?);
        let config = testbed_protocol::aws::config().await;
        let config = config.into_builder().timeout_config(aws::timeouts(4)).build();
        let identity = environment.optional("TESTBED_GITHUB_INFISICAL_IDENTITY");
        let url = control.secrets.as_ref().map(|secrets| secrets.url.clone());
        Ok(Self {
            repository: Repository::new(
                aws_sdk_ssm::Client::new(&config),
                environment
                    .optional("TESTBED_GITHUB_API")
                    .unwrap_or("https://api.github.com".into()),
                environment.required("TESTBED_GITHUB_REPOSITORY")?,
                environment.required("TESTBED_GITHUB_TOKEN_PARAMETER")?,
            )?,
            images: Images {
                job: environment.required("TESTBED_FALLBACK_IMAGE")?,
                postgres: environment.required("TESTBED_POSTGRES_IMAGE")?,
            },
            infisical: url.zip(identity).map(|(url, identity_id)| Infisical { url, identity_id }),
            box_role: environment.required("TESTBED_BOX_ROLE")?,
            control,
        })
    }

    /// Whoever invokes a function writes the whole event, so an event's identity counts only under
    /// the bare ARN. API Gateway has that, and GitHub has only an alias.
    pub async fn invoke(self: Arc<Self>, event: LambdaEvent<Value>) -> Result<Value> {
        let (payload, context) = event.into_parts();
        let function = context.invoked_function_arn.split_once(":function:");
        if function.is_none_or(|(_, name)| name.contains(':')) {
            return self.answer_workflow(payload).await;
        }
        // lambda_http reads its events only from text.
        let request =
            serde_json::from_str(&payload.to_string()).context("not an API Gateway event")?;
        let response =
            Adapter::from(self.service()).call(LambdaEvent::new(request, context)).await?;
        Ok(serde_json::to_value(response)?)
    }

    fn service(self: Arc<Self>) -> Router {
        let (dispatcher, reconciler) = (self.clone(), self.clone());
        let router = api::route_to(Router::new(), |_, call: Dispatch, caller: Caller| async move {
            dispatcher.dispatch(call, &caller).await
        });
        let router = api::route_to(router, |_, call: Reconcile, _: Caller| async move {
            reconciler.reconcile(&call.job).await
        });
        api::service(router, self.control.clone(), move |request| {
            aws::identify(request, &self.box_role)
        })
    }

    /// All that can refuse the job is asked while it still has its place in the queue.
    async fn dispatch(&self, call: Dispatch, caller: &Caller) -> Result<()> {
        let is_hash = matches!(call.commit.len(), 40 | 64)
            && call.commit.bytes().all(|b| b.is_ascii_hexdigit());
        ensure!(is_hash, Problem::plain("the commit must be a whole hash"));
        let job = self.control.job(&call.job).await?;
        let github = self.repository.session().await?;
        let branch = github.workflow_branch().await?;
        let recipe = Recipe::new(
            &github.config(&call.commit).await?,
            &call.preset,
            &job.grants,
            &self.images,
        )?;
        ensure!(
            self.infisical.is_some() || recipe.steps.iter().all(|step| step.grants.is_empty()),
            Problem::new(
                "it needs secrets, and the stack has no GitHubInfisicalIdentity",
                "set that in stack.toml, and deploy"
            )
        );

        // Of repeated requests only one moves the job, and so only one starts a run.
        let now = self.control.now();
        if self.control.send_away(&call.job, caller, now + RUNNER_OVERHEAD).await?.is_none() {
            return Ok(());
        }
        let handover = Handover {
            job: call.job.clone(),
            commit: call.commit.clone(),
            recipe,
            run: None,
            kept_until: now + self.control.policy.history,
        };
        let started = self.start(&github, &branch, &call, handover).await;
        match started.context("cannot start the fallback workflow") {
            Err(refusal) if refusal.is::<Problem>() => {
                let problem = Problem::of(&refusal);
                self.control.end_away(&call.job, Outcome::Lost { problem }).await.map(drop)
            }
            // After any other error the run may have started. If not, the deadline ends the job.
            other => other,
        }
    }

    async fn start(
        &self,
        github: &Session<'_>,
        branch: &str,
        call: &Dispatch,
        handover: Handover,
    ) -> Result<()> {
        let table = &self.control.table;
        ensure!(
            table.commit(&[Write::create(&handover)]).await?.applied(),
            "the job was sent before"
        );
        let Some(run) = github.dispatch(branch, call).await? else {
            return Ok(());
        };
        let stored = table.get::<Handover>(&call.job).await?.context("the handover is gone")?;
        if self.bind(&stored, run).await? {
            // No sooner than the run's own `take` sets it, which may have come first.
            let deadline = self.control.now() + RUNNER_OVERHEAD + handover.recipe.longest();
            self.control.keep_away(&call.job, Some(self.repository.url(run)), deadline).await?;
        }
        Ok(())
    }

    /// Makes the job `run`'s, unless it is another's.
    async fn bind(&self, handover: &Stored<Handover>, run: RunId) -> Result<bool> {
        if handover.run.is_some() {
            return Ok(handover.run == Some(run));
        }
        let bound = Handover { run: Some(run), ..(**handover).clone() };
        if self.control.table.commit(&[handover.replace(&bound)]).await?.applied() {
            return Ok(true);
        }
        let winner = self.control.table.get::<Handover>(&handover.job).await?;
        Ok(winner.is_some_and(|winner| winner.run == Some(run)))
    }

    async fn reconcile(&self, job: &JobId) -> Result<()> {
        let Some(run) =
            self.control.table.get::<Handover>(job).await?.and_then(|handover| handover.run)
        else {
            return Ok(());
        };
        let github = self.repository.session().await?;
        if let Some(conclusion) = github.conclusion(run).await? {
            // A report comes before its run ends, so this changes nothing if there was one.
            let message = format!("the fallback workflow ended ({conclusion}) and never reported");
            let problem = Problem::new(message, format!("see {}", self.repository.url(run)));
            self.control.end_away(job, Outcome::Lost { problem }).await?;
        } else if let Stage::Ended { verdict, .. } = &self.control.job(job).await?.stage
            && matches!(verdict.outcome, Outcome::Cancelled | Outcome::Lost { .. })
        {
            github.cancel(run).await?;
        }
        Ok(())
    }
}
