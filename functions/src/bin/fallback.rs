//! The `fallback` Lambda, behind API Gateway for callers and invoked directly by the workflow.

use std::sync::Arc;

use lambda_runtime::{Error, service_fn};
use testbed_functions::aws::{self, Environment};
use testbed_functions::fallback::Fallback;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    aws::init_logging();
    let fallback = &Arc::new(Fallback::new(&Environment::of_process()).await?);
    lambda_runtime::run(service_fn(|event| async move {
        let answer = fallback.clone().invoke(event).await;
        answer.map_err(|error| Error::from(format!("{error:#}")))
    }))
    .await
}
