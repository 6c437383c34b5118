//! The API's routes. A handler's [`Problem`] is a refusal (4xx); any other error means "try again".

mod agent;
mod claim;
mod identity;
mod listings;
mod stop;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::map_request;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
pub use identity::{Caller, Identity};
use testbed_protocol::api::{Call, LOCAL_BOX_HEADER, VERSION_HEADER};
use testbed_protocol::{BoxId, Problem, VERSION, check_version};

use crate::Control;

/// A call that the control plane answers.
pub trait Handle: Call<Reply: Send> + Send + 'static {
    /// Who may make it: a [`Caller`], or a box.
    type From: TryFrom<Identity, Error = Problem> + Send + 'static;

    fn handle(
        self,
        control: &Control,
        from: Self::From,
    ) -> impl Future<Output = anyhow::Result<Self::Reply>> + Send;
}

/// The calls of callers and boxes.
pub fn routes() -> Router {
    use testbed_protocol::api::*;
    let routes = [
        route::<Claim>,
        route::<Poll>,
        route::<Cancel>,
        route::<Find>,
        route::<Jobs>,
        route::<Status>,
        route::<Unlock>,
        route::<Register>,
        route::<Heartbeat>,
        route::<Pull>,
        route::<Report>,
    ];
    routes.into_iter().fold(Router::new(), |router, add| add(router))
}

/// Serves `router` behind something that `identify` can ask who calls.
pub fn service(
    router: Router,
    control: Arc<Control>,
    identify: impl Fn(&Request) -> Option<Identity> + Clone + Send + Sync + 'static,
) -> Router {
    let unknown = || async {
        let hint = "check the endpoint, or upgrade the stack with `cargo xtask deploy`";
        refuse(StatusCode::NOT_FOUND, Problem::new("this fleet has no such call", hint))
    };
    router.fallback(unknown).layer(Extension(control)).layer(map_request(
        move |mut request: Request| {
            let identity = identify(&request);
            request.extensions_mut().insert(identity);
            async { request }
        },
    ))
}

/// The API for a socket that only `user` can reach. There an agent says which box it is.
pub fn local_service(control: Arc<Control>, user: String) -> Router {
    service(routes(), control, move |request| match request.headers().get(LOCAL_BOX_HEADER) {
        Some(id) => id.to_str().ok()?.parse::<BoxId>().ok().map(Identity::Box),
        None => Some(Identity::Caller(Caller(user.clone()))),
    })
}

fn route<C: Handle>(router: Router) -> Router {
    route_to(router, |control, call: C, from| async move { call.handle(&control, from).await })
}

/// Adds the route of `C`, which checks who calls and in which version before `handle` runs.
pub(crate) fn route_to<C, Who, Answer>(
    router: Router,
    handle: impl FnOnce(Arc<Control>, C, Who) -> Answer + Clone + Send + Sync + 'static,
) -> Router
where
    C: Call<Reply: Send> + Send + 'static,
    Who: TryFrom<Identity, Error = Problem> + Send + 'static,
    Answer: Future<Output = anyhow::Result<C::Reply>> + Send + 'static,
{
    let answer = |Extension(control), Extension(identity), headers: HeaderMap, body: Bytes| async move {
        let anonymous = || Problem::new("the call has no identity", "sign it with AWS credentials");
        let identity: Option<Identity> = identity;
        let who = match identity.ok_or_else(anonymous).and_then(Who::try_from) {
            Ok(who) => who,
            Err(problem) => return refuse(StatusCode::FORBIDDEN, problem),
        };
        respond::<C>(match decode(&headers, &body) {
            Ok(call) => handle(control, call, who).await,
            Err(problem) => Err(problem.into()),
        })
    };
    router.route(C::PATH, post(answer))
}

fn respond<C: Call>(reply: anyhow::Result<C::Reply>) -> Response {
    match reply.map_err(anyhow::Error::downcast::<Problem>) {
        Ok(reply) => Json(reply).into_response(),
        Err(Ok(problem)) => refuse(StatusCode::BAD_REQUEST, problem),
        Err(Err(error)) => {
            tracing::error!("{}: {error:#}", C::PATH);
            refuse(StatusCode::SERVICE_UNAVAILABLE, Problem::plain("try again"))
        }
    }
}

fn decode<C: Call>(headers: &HeaderMap, body: &[u8]) -> Result<C, Problem> {
    let version = headers.get(VERSION_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
    check_version(version.ok_or_else(|| {
        Problem::new(
            "the call names no protocol version",
            format!("send `{VERSION_HEADER}: {VERSION}`"),
        )
    })?)?;
    serde_json::from_slice(body).map_err(|error| Problem::plain(format!("bad request: {error}")))
}

fn refuse(status: StatusCode, problem: Problem) -> Response {
    (status, Json(problem)).into_response()
}
