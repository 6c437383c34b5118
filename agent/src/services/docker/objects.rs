//! Finds and creates a job's containers, networks and volumes. Another job's do not exist.

use http::Method;
use serde_json::{Value, json};
use testbed_protocol::limits;

use super::Proxy;
use super::engine;
use super::refusal::{Refusal, Result};
use super::route::{Object, Route};
use crate::sandbox::is_image;

impl Object {
    fn word(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Network => "network",
            Self::Volume => "volume",
        }
    }

    fn inspection(self, name: &str) -> String {
        let suffix = if self == Self::Container { "/json" } else { "" };
        format!("/{}s/{name}{suffix}", self.word())
    }
}

impl Proxy {
    /// The full id of what the job calls `name`, so that the name cannot come to mean another's.
    pub(super) async fn find(&self, object: Object, name: &str) -> Result<String> {
        let name = name.trim_start_matches('/');
        for candidate in [&self.policy.name(name)?, name] {
            let found = match self.engine.get(&object.inspection(candidate)).await {
                Err(refusal) if refusal.is_not_found() => continue,
                found => found?,
            };
            let (labels, id) = match object {
                Object::Container => (&found["Config"]["Labels"], &found["Id"]),
                Object::Network => (&found["Labels"], &found["Id"]),
                Object::Volume => (&found["Labels"], &found["Name"]),
            };
            if let Some(id) = id.as_str().filter(|_| self.policy.owns(labels)) {
                return Ok(id.to_owned());
            }
        }
        Err(Refusal::no_such(object.word(), name))
    }

    pub(super) async fn check_exec(&self, id: &str) -> Result<()> {
        let exec = self.engine.get(&format!("/exec/{id}/json")).await?;
        match self.find(Object::Container, exec["ContainerID"].as_str().unwrap_or_default()).await {
            Err(refusal) if refusal.is_not_found() => Err(Refusal::no_such("exec instance", id)),
            found => found.map(drop),
        }
    }

    pub(super) async fn create(
        &self,
        object: Object,
        route: Route,
        request: Value,
    ) -> Result<Value> {
        let body = match object {
            Object::Container => return self.create_container(route, request).await,
            Object::Network => self.policy.network(request)?,
            Object::Volume => self.policy.volume(request)?,
        };
        self.check_room(object).await?;
        engine::json(self.engine.request(Method::POST, &route.path()).json(&body)).await
    }

    async fn create_container(&self, route: Route, mut request: Value) -> Result<Value> {
        self.pulled.note_use(request["Image"].as_str().unwrap_or_default()).await;
        if request["HostConfig"]["PublishAllPorts"] == true {
            self.expose_image_ports(&mut request).await?;
        }
        let name = route.query.get("name").map(String::as_str).filter(|name| !name.is_empty());
        let new = self.policy.container(name, request)?;
        self.check_room(Object::Container).await?;
        let mut networks = Vec::new();
        for (network, endpoint) in new.networks {
            networks.push((self.find(Object::Network, &network).await?, endpoint));
        }
        for volume in new.volumes {
            if self.find(Object::Volume, &volume).await.is_err() {
                self.check_room(Object::Volume).await?;
                self.engine
                    .post("/volumes/create", &self.policy.volume(json!({ "Name": volume }))?)
                    .await?;
            }
        }

        let query = [("name", name.map(|name| self.policy.name(name)).transpose()?)];
        let created = engine::json(
            self.engine.request(Method::POST, &route.path()).query(&query).json(&new.body),
        )
        .await?;
        for (network, endpoint) in networks {
            let body = json!({ "Container": created["Id"], "EndpointConfig": endpoint });
            if let Err(refusal) =
                self.engine.post(&format!("/networks/{network}/connect"), &body).await
            {
                // The client never learns the id, and its next try would find the name taken.
                let path =
                    format!("/containers/{}?v=1", created["Id"].as_str().unwrap_or_default());
                engine::send(self.engine.request(Method::DELETE, &path)).await.ok();
                return Err(refusal);
            }
        }
        Ok(created)
    }

    /// Docker would publish these itself, but on every address of the box.
    async fn expose_image_ports(&self, request: &mut Value) -> Result<()> {
        let image = request["Image"].as_str().filter(|image| is_image(image));
        let image = image.ok_or_else(|| Refusal::invalid("Image is not valid"))?;
        let image = self.engine.get(&format!("/images/{image}/json")).await?;
        let lists = [&image["Config"]["ExposedPorts"], &request["ExposedPorts"]];
        request["ExposedPorts"] =
            lists.into_iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
        Ok(())
    }

    /// Networks above all come from a small pool that every job on the box draws on.
    async fn check_room(&self, object: Object) -> Result<()> {
        let (path, list, limit) = match object {
            Object::Container => ("/containers/json?all=1", "", limits::DOCKER_CONTAINERS),
            Object::Network => ("/networks", "", limits::DOCKER_NETWORKS),
            Object::Volume => ("/volumes", "/Volumes", limits::DOCKER_VOLUMES),
        };
        let request = self
            .engine
            .request(Method::GET, path)
            .query(&[("filters", self.policy.filters(None)?)]);
        let listing = engine::json(request).await?;
        if listing.pointer(list).and_then(Value::as_array).map_or(0, Vec::len) < limit {
            return Ok(());
        }
        Err(Refusal::forbidden(
            format_args!("another {}", object.word()),
            format_args!("a job may have {limit} at once"),
        ))
    }
}
