//! The `scaler` Lambda, invoked by EventBridge.

use lambda_runtime::{Error, LambdaEvent, service_fn};
use serde_json::Value;
use testbed_functions::aws::{self, Environment};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    aws::init_logging();
    let environment = Environment::of_process();
    let (control, stack) = (&environment.control().await?, &environment.required("TESTBED_STACK")?);
    lambda_runtime::run(service_fn(|event: LambdaEvent<Value>| async move {
        let metrics = aws::on_trigger(control, &event.payload).await;
        if let Some(metrics) = metrics.map_err(|error| format!("{error:#}"))? {
            println!("{}", metrics.embedded(stack));
        }
        Ok::<_, Error>(())
    }))
    .await
}
