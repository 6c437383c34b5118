//! The control plane's edges on AWS, and its settings from a Lambda's environment.

pub(crate) mod bus;
pub(crate) mod groups;
mod trigger;

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::Request;
use jiff::Timestamp;
use lambda_http::request::RequestContext;
use serde_json::Value;
use tracing_subscriber::EnvFilter;
pub use trigger::on_trigger;

use crate::api::{self, Identity};
use crate::grants::Secrets;
use crate::table::Table;
use crate::{Control, Policy};

/// Looks a variable up. An empty one is not set, since a template cannot leave one out.
pub struct Environment<F>(pub F);

impl Environment<()> {
    pub fn of_process() -> Environment<impl Fn(&str) -> Option<String>> {
        Environment(|name: &str| std::env::var(name).ok())
    }
}

impl<F: Fn(&str) -> Option<String>> Environment<F> {
    pub fn optional(&self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.is_empty())
    }

    pub fn required(&self, name: &str) -> Result<String> {
        self.optional(name).with_context(|| format!("{name} is not set"))
    }

    pub fn policy(&self) -> Result<Policy> {
        let mut policy = serde_json::to_value(Policy::default())?;
        for (field, value) in policy.as_object_mut().into_iter().flatten() {
            let name = format!("TESTBED_{}", field.to_uppercase());
            if let Some(text) = self.optional(&name) {
                let bad = || format!("{name} cannot be {text:?}");
                *value = match value {
                    Value::Number(_) => text.parse::<u32>().with_context(bad)?.into(),
                    _ => testbed_protocol::duration::parse(&text)
                        .map(|_| text.as_str())
                        .with_context(bad)?
                        .into(),
                };
            }
        }
        Ok(serde_json::from_value(policy)?)
    }

    pub fn secrets(&self) -> Result<Option<Secrets>> {
        let Some(identity_id) = self.optional("TESTBED_INFISICAL_IDENTITY") else {
            return Ok(None);
        };
        let grants = self.optional("TESTBED_GRANTS").unwrap_or_else(|| "[]".into());
        let grants =
            serde_json::from_str(&grants).context("TESTBED_GRANTS is not a list of grants")?;
        Ok(Some(Secrets { url: self.required("TESTBED_INFISICAL_URL")?, identity_id, grants }))
    }

    /// Makes no call, so a cold start costs no round trip.
    pub async fn control(&self) -> Result<Control> {
        let config = testbed_protocol::aws::config().await;
        let region = config.region().context("AWS_REGION is not set")?;
        let names = [self.required("TESTBED_HEAVY_GROUP")?, self.required("TESTBED_LIGHT_GROUP")?];
        Ok(Control {
            table: Table::new((&config).into(), self.required("TESTBED_TABLE")?),
            groups: Arc::new(groups::AutoScaling::new(
                &config,
                names,
                self.optional("TESTBED_IMAGE_PARAMETER"),
            )),
            events: Arc::new(bus::Bus::new(&config, self.required("TESTBED_STACK")?)),
            clock: Box::new(Timestamp::now),
            policy: self.policy()?,
            secrets: self.secrets()?,
            bucket: format!("s3://{}/{region}", self.required("TESTBED_BUCKET")?),
        })
    }
}

/// Who API Gateway says has signed the request.
pub fn identify(request: &Request, box_role: &str) -> Option<Identity> {
    let RequestContext::ApiGatewayV2(context) = request.extensions().get()? else {
        return None;
    };
    let arn = context.authorizer.as_ref()?.iam.as_ref()?.user_arn.as_ref()?;
    Identity::from_arn(arn, box_role)
}

/// The API behind API Gateway.
pub fn api_service(control: Arc<Control>, box_role: String) -> Router {
    api::service(api::routes(), control, move |request| identify(request, &box_role))
}

/// JSON lines with no time, which CloudWatch adds.
pub fn init_logging() {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,testbed_functions=info".into());
    tracing_subscriber::fmt().json().without_time().with_env_filter(filter).init();
}

/// For the calls beside the table's: none may use up a Lambda's time.
pub(crate) fn timeouts(seconds: u64) -> aws_config::timeout::TimeoutConfig {
    let limit = std::time::Duration::from_secs(seconds);
    aws_config::timeout::TimeoutConfig::builder().operation_timeout(limit).build()
}
