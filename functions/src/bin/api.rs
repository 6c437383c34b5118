//! The `api` Lambda, behind API Gateway.

use std::sync::Arc;

use testbed_functions::aws::{self, Environment};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), lambda_http::Error> {
    aws::init_logging();
    let environment = Environment::of_process();
    let control = Arc::new(environment.control().await?);
    lambda_http::run(aws::api_service(control, environment.required("TESTBED_BOX_ROLE")?)).await
}
