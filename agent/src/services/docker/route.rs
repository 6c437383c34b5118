//! The endpoints and query parameters of Docker's API that a job may use. All others are refused.

use std::collections::BTreeMap;

use http::{Method, Uri};

use super::refusal::{Refusal, Result};
use crate::sandbox::{is_image, is_name};

/// What a job can create and own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    Container,
    Network,
    Volume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Says nothing about any job.
    Pass,
    Info,
    Pull,
    Events,
    List,
    Create(Object),
    Inspect(Object),
    /// Takes no body, and is allowed on what the job owns.
    Use(Object),
    Attach,
    Upload,
    Rename,
    Remove,
    Connect,
    CreateExec,
    StartExec,
    UseExec,
}

#[rustfmt::skip]
const ENDPOINTS: &[(&str, &str, Action, &[&str])] = {
    use {Action::*, Object::*};
    &[
        ("GET", "/_ping", Pass, &[]),
        ("HEAD", "/_ping", Pass, &[]),
        ("GET", "/version", Pass, &[]),
        ("GET", "/info", Info, &[]),
        ("GET", "/events", Events, &["since", "until", "filters"]),
        ("GET", "/images/json", Pass, &["all", "digests", "filters"]),
        ("GET", "/images/{}/json", Pass, &[]),
        ("GET", "/images/{}/history", Pass, &[]),
        ("POST", "/images/create", Pull, &["fromImage", "tag"]),
        ("GET", "/containers/json", List, &["all", "limit", "size", "filters"]),
        ("POST", "/containers/create", Create(Container), &["name"]),
        ("GET", "/containers/{}/json", Inspect(Container), &["size"]),
        ("GET", "/containers/{}/logs", Use(Container), &["follow", "stdout", "stderr", "since", "until", "timestamps", "tail"]),
        ("GET", "/containers/{}/stats", Use(Container), &["stream", "one-shot"]),
        ("GET", "/containers/{}/changes", Use(Container), &[]),
        ("GET", "/containers/{}/top", Use(Container), &[]),
        ("GET", "/containers/{}/archive", Use(Container), &["path"]),
        ("HEAD", "/containers/{}/archive", Use(Container), &["path"]),
        ("PUT", "/containers/{}/archive", Upload, &["path", "noOverwriteDirNonDir", "copyUIDGID"]),
        ("POST", "/containers/{}/start", Use(Container), &[]),
        ("POST", "/containers/{}/stop", Use(Container), &["t", "signal"]),
        ("POST", "/containers/{}/restart", Use(Container), &["t", "signal"]),
        ("POST", "/containers/{}/kill", Use(Container), &["signal"]),
        ("POST", "/containers/{}/pause", Use(Container), &[]),
        ("POST", "/containers/{}/unpause", Use(Container), &[]),
        ("POST", "/containers/{}/wait", Use(Container), &["condition"]),
        ("POST", "/containers/{}/resize", Use(Container), &["h", "w"]),
        ("POST", "/containers/{}/rename", Rename, &["name"]),
        ("POST", "/containers/{}/attach", Attach, &["logs", "stream", "stdin", "stdout", "stderr", "detachKeys"]),
        ("DELETE", "/containers/{}", Remove, &["force"]),
        ("POST", "/containers/{}/exec", CreateExec, &[]),
        ("POST", "/exec/{}/start", StartExec, &[]),
        ("POST", "/exec/{}/resize", UseExec, &["h", "w"]),
        ("GET", "/exec/{}/json", UseExec, &[]),
        ("GET", "/networks", List, &["filters"]),
        ("POST", "/networks/create", Create(Network), &[]),
        ("GET", "/networks/{}", Inspect(Network), &[]),
        ("POST", "/networks/{}/connect", Connect, &[]),
        ("POST", "/networks/{}/disconnect", Connect, &[]),
        ("DELETE", "/networks/{}", Use(Network), &[]),
        ("GET", "/volumes", List, &["filters"]),
        ("POST", "/volumes/create", Create(Volume), &[]),
        ("GET", "/volumes/{}", Inspect(Volume), &[]),
        ("DELETE", "/volumes/{}", Use(Volume), &["force"]),
    ]
};

/// An allowed request, less its body. What goes to Docker is built from this alone.
#[derive(Debug)]
pub struct Route {
    pub method: Method,
    pub action: Action,
    /// What the path names, if anything.
    pub name: String,
    pub query: BTreeMap<&'static str, String>,
    version: String,
    pattern: &'static str,
}

impl Route {
    pub fn parse(method: &Method, uri: &Uri) -> Result<Self> {
        let (version, path) = split_version(uri.path());
        let found = ENDPOINTS.iter().find_map(|&(verb, pattern, action, parameters)| {
            let name = capture(pattern, path).filter(|_| method == verb)?;
            Some((name, pattern, action, parameters))
        });
        let (name, pattern, action, parameters) = found.ok_or_else(|| unsupported(method, path))?;

        let mut url = reqwest::Url::parse("http://docker").expect("a valid URL");
        url.set_query(uri.query());
        let query = url.query_pairs().filter_map(|(key, value)| {
            Some((*parameters.iter().find(|known| **known == key)?, value.into_owned()))
        });
        Ok(Self {
            method: method.clone(),
            action,
            name,
            query: query.collect(),
            version: version.into(),
            pattern,
        })
    }

    /// The path for Docker, in the client's version of the API.
    pub fn path(&self) -> String {
        format!("{}{}", self.version, self.pattern.replace("{}", &self.name))
    }
}

fn split_version(path: &str) -> (&str, &str) {
    match path.strip_prefix("/v1.") {
        Some(rest) => {
            path.split_at(path.len() - rest.trim_start_matches(|c: char| c.is_ascii_digit()).len())
        }
        None => ("", path),
    }
}

fn capture(pattern: &str, path: &str) -> Option<String> {
    let Some((before, after)) = pattern.split_once("{}") else {
        return (pattern == path).then(String::new);
    };
    let name = path.strip_prefix(before)?.strip_suffix(after)?;
    if before == "/images/" {
        let name = name.replace("%2F", "/").replace("%3A", ":").replace("%40", "@");
        return is_image(&name).then_some(name);
    }
    // Docker itself puts a slash before a container's name.
    let name = name.trim_start_matches('/');
    is_name(name).then(|| name.to_owned())
}

pub const SHARED_IMAGES: &str = "the box's images are shared, so a job may only pull and run them";

fn unsupported(method: &Method, path: &str) -> Refusal {
    let why = match path.split('/').nth(1) {
        Some("build" | "commit" | "grpc" | "images" | "session") => SHARED_IMAGES,
        // `docker inspect` tries every kind of object, and stops at any answer but this.
        Some("plugins") if method == Method::GET => return Refusal::no_such("plugin", path),
        _ => "a job's Docker socket does not offer it",
    };
    Refusal::forbidden(format_args!("{method} {path}"), why)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(request: &str) -> Result<Route> {
        let (method, uri) = request.split_once(' ').unwrap();
        Route::parse(&method.parse().unwrap(), &uri.parse().unwrap())
    }

    #[test]
    fn only_known_parameters_are_kept() {
        let route = parse("GET /v1.41/containers/db/logs?tail=1&details=1&since=a%26b").unwrap();
        assert_eq!(route.path(), "/v1.41/containers/db/logs");
        assert_eq!(Vec::from_iter(route.query), [("since", "a&b".into()), ("tail", "1".into())]);
    }

    #[test]
    fn an_image_name_may_hold_a_registry_and_a_digest() {
        let route = parse("GET /images/host:5000/a/b%40sha256:12/json").unwrap();
        assert_eq!(route.path(), "/images/host:5000/a/b@sha256:12/json");
    }

    #[test]
    fn changes_to_images_are_refused_with_the_reason() {
        for request in [
            "POST /build",
            "POST /commit",
            "POST /images/load",
            "POST /images/a/tag",
            "POST /images/a/push",
            "DELETE /images/a",
        ] {
            assert_eq!(
                parse(request).unwrap_err().message,
                format!("testbed refuses {request}: {SHARED_IMAGES}")
            );
        }
    }

    #[test]
    fn everything_else_is_refused() {
        for request in [
            "POST /containers/prune",
            "POST /containers/a/update",
            "POST /swarm/init",
            "POST /plugins/pull",
            "GET /system/df",
            "GET /containers/../json",
            "GET /containers/a%2F..%2Fb/json",
            "GET /images/../containers/json",
            "GET /images/a/%2e%2e/%2e%2e/containers/json",
            "GET /v1.41/../info",
            "GET /networks/",
        ] {
            assert_eq!(parse(request).unwrap_err().status, 403, "{request}");
        }
    }
}
