//! Answers one request of the job's.

use std::sync::Arc;

use futures::TryStreamExt;
use http::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use reqwest::{Body, RequestBuilder};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::fields::Fields;
use super::refusal::{Refusal, Result};
use super::route::{Action, Object, Route};
use super::{Proxy, engine, policy};

type Response = http::Response<Body>;

const BODY_BYTES: usize = 256 * 1024;
const REGISTRY_AUTH: &str = "x-registry-auth";

/// What clients need of `/info`. The rest counts other jobs' containers and describes the box.
#[rustfmt::skip]
const INFO: &[&str] = &[
    "Architecture", "CgroupDriver", "CgroupVersion", "Driver", "IndexServerAddress", "KernelVersion", "Labels", "NCPU",
    "OperatingSystem", "OSType", "Runtimes", "ServerVersion", "Swarm",
];

impl Proxy {
    /// `seat` is the connection's, and an upgraded stream keeps it.
    pub(super) async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        seat: Arc<OwnedSemaphorePermit>,
    ) -> Response {
        let answer = match self.admit(&request).await {
            Ok(route) => self.carry_out(route, request, seat).await,
            Err(refusal) => {
                // A client that is still sending would meet a broken pipe, and never read why.
                while let Some(Ok(_)) = request.frame().await {}
                Err(refusal)
            }
        };
        answer.unwrap_or_else(|refusal| {
            self.reply(refusal.status, &json!({ "message": refusal.message }))
        })
    }

    async fn admit(&self, request: &Request<Incoming>) -> Result<Route> {
        let mut route = Route::parse(request.method(), request.uri())?;
        self.confine(&mut route).await?;
        Ok(route)
    }

    async fn carry_out(
        self: &Arc<Self>,
        route: Route,
        mut request: Request<Incoming>,
        seat: Arc<OwnedSemaphorePermit>,
    ) -> Result<Response> {
        let onward = self.engine.request(route.method.clone(), &route.path()).query(&route.query);
        match route.action {
            Action::Pass | Action::Use(_) | Action::UseExec | Action::Rename | Action::Remove => {
                relay(onward).await
            }
            Action::List | Action::Inspect(_) => {
                Ok(self.reply(StatusCode::OK, &engine::json(onward).await?))
            }
            Action::Events => {
                // Docker writes each event whole.
                let (proxy, events) = (self.clone(), engine::send(onward).await?.bytes_stream());
                let events = events.map_ok(move |event| match str::from_utf8(&event) {
                    Ok(text) => proxy.policy.translate(text).into(),
                    Err(_) => event,
                });
                Ok(json_response(StatusCode::OK, Body::wrap_stream(events)))
            }
            Action::Info => {
                let mut info = Fields::of(engine::json(onward).await?)?.keep(INFO);
                info["MemTotal"] = self.policy.site.memory.into();
                Ok(self.reply(StatusCode::OK, &info))
            }
            Action::Pull => self.pull(&route, onward, &request).await,
            Action::Upload => {
                relay(
                    onward
                        .header(CONTENT_TYPE, "application/x-tar")
                        .body(Body::wrap(request.into_body())),
                )
                .await
            }
            Action::Create(object) => {
                let (proxy, body) = (self.clone(), read(&mut request).await?);
                let created =
                    self.gate.pass(async move { proxy.create(object, route, body).await });
                Ok(self.reply(StatusCode::CREATED, &created.await??))
            }
            Action::Connect => {
                let mut asked = Fields::of(read(&mut request).await?)?;
                let name: String = asked.take("Container")?;
                let mut body = asked.keep(&["Force"]);
                body["Container"] = self.find(Object::Container, &name).await?.into();
                // An id is too long for a host name.
                let alias = Some(name.as_str()).filter(|name| body["Container"] != *name);
                body["EndpointConfig"] = policy::endpoint(asked.take("EndpointConfig")?, alias)?;
                relay(onward.json(&body)).await
            }
            Action::CreateExec => {
                relay(onward.json(&policy::exec(read(&mut request).await?)?)).await
            }
            Action::StartExec => {
                let body = policy::exec(read(&mut request).await?)?;
                self.stream(onward.json(&body), request, seat).await
            }
            Action::Attach => self.stream(onward, request, seat).await,
        }
    }

    /// Makes the path and the query refer to nothing but the job's own.
    async fn confine(&self, route: &mut Route) -> Result<()> {
        let object = match route.action {
            Action::Pass | Action::Info | Action::Create(_) => return Ok(()),
            Action::StartExec | Action::UseExec => return self.check_exec(&route.name).await,
            Action::Pull => {
                let get = |key| route.query.get(key).map_or("", String::as_str);
                let (image, tag) = policy::pull(get("fromImage"), get("tag"))?;
                route.query = [("fromImage", image.into()), ("tag", tag.into())].into();
                return Ok(());
            }
            Action::List | Action::Events => {
                let filters =
                    self.policy.filters(route.query.get("filters").map(String::as_str))?;
                route.query.insert("filters", filters);
                return Ok(());
            }
            Action::Inspect(Object::Network) if route.name == "bridge" => {
                route.name.clone_from(&self.policy.site.network);
                return Ok(());
            }
            Action::Rename => {
                let name = route.query.entry("name").or_default();
                *name = self.policy.name(name)?;
                Object::Container
            }
            Action::Remove => {
                // An image's anonymous volumes carry no label, so they must go with their container.
                route.query.insert("v", "1".into());
                Object::Container
            }
            Action::Attach | Action::Upload | Action::CreateExec => Object::Container,
            Action::Connect => Object::Network,
            Action::Inspect(object) | Action::Use(object) => object,
        };
        route.name = self.find(object, &route.name).await?;
        Ok(())
    }

    /// Pulls only what the box lacks: to move a tag would change what other jobs run.
    async fn pull(
        &self,
        route: &Route,
        onward: RequestBuilder,
        request: &Request<Incoming>,
    ) -> Result<Response> {
        let (repository, tag) = (&route.query["fromImage"], &route.query["tag"]);
        let image = format!("{repository}{}{tag}", if tag.contains(':') { '@' } else { ':' });
        self.pulled.note_use(&image).await;
        match self.engine.get(&format!("/images/{image}/json")).await {
            Ok(_) => Ok(self.reply(
                StatusCode::OK,
                &json!({ "status": format!("Status: the box already has {image}") }),
            )),
            Err(refusal) if refusal.is_not_found() => {
                self.pulled.note_pull(&image);
                let credentials = request.headers().get(REGISTRY_AUTH).into_iter();
                relay(credentials.fold(onward, |onward, value| onward.header(REGISTRY_AUTH, value)))
                    .await
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// Joins the two connections, but only once Docker has stopped reading its end as HTTP.
    async fn stream(
        &self,
        onward: RequestBuilder,
        request: Request<Incoming>,
        seat: Arc<OwnedSemaphorePermit>,
    ) -> Result<Response> {
        if !request.headers().contains_key(UPGRADE) {
            return relay(onward).await;
        }
        let answer =
            engine::send(onward.header(CONNECTION, "Upgrade").header(UPGRADE, "tcp")).await?;
        if answer.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(answer.into());
        }
        let mut response = Response::default();
        (*response.status_mut(), *response.headers_mut()) =
            (answer.status(), answer.headers().clone());
        let mut docker = answer.upgrade().await?;
        self.gate.spawn(async move {
            let _seat = seat;
            if let Ok(job) = hyper::upgrade::on(request).await {
                splice(TokioIo::new(job), &mut docker).await;
            }
        });
        Ok(response)
    }

    fn reply(&self, status: StatusCode, body: &Value) -> Response {
        json_response(status, (self.policy.translate(&body.to_string()) + "\n").into())
    }
}

fn json_response(status: StatusCode, body: Body) -> Response {
    let response =
        http::Response::builder().status(status).header(CONTENT_TYPE, "application/json");
    response.body(body).expect("a valid response")
}

/// The output decides when it ends: a container may stop reading its input and still have more to say.
async fn splice(job: TokioIo<hyper::upgrade::Upgraded>, docker: &mut reqwest::Upgraded) {
    use tokio::io::{AsyncWriteExt, copy, split};

    let ((mut from_job, mut to_job), (mut from_docker, mut to_docker)) =
        (split(job), split(docker));
    let input = async {
        copy(&mut from_job, &mut to_docker).await.ok();
        to_docker.shutdown().await.ok();
        std::future::pending().await
    };
    tokio::select! {
        _ = copy(&mut from_docker, &mut to_job) => {}
        () = input => {}
    }
}

async fn relay(onward: RequestBuilder) -> Result<Response> {
    Ok(engine::send(onward).await?.into())
}

async fn read(request: &mut Request<Incoming>) -> Result<Value> {
    let body = Limited::new(request.body_mut(), BODY_BYTES)
        .collect()
        .await
        .map_err(Refusal::invalid)?
        .to_bytes();
    match body.is_empty() {
        true => Ok(Value::Null),
        false => serde_json::from_slice(&body).map_err(Refusal::invalid),
    }
}
