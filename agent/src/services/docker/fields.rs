//! Reads a JSON object by taking the fields that are allowed, and refusing any other that is set.
//!
//! Only what was taken is sent on, under its exact name. So neither a field of a newer Docker nor
//! a spelling that only Go's parser would accept can get past.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::refusal::{Refusal, Result};

pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn of(value: Value) -> Result<Self> {
        match value {
            Value::Object(fields) => Ok(Self(fields)),
            Value::Null => Ok(Self(Map::new())),
            _ => Err(Refusal::invalid("expected an object")),
        }
    }

    pub fn take<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        let value = serde_json::from_value::<Option<T>>(self.0.remove(name).unwrap_or_default());
        Ok(value
            .map_err(|error| Refusal::invalid(format_args!("{name}: {error}")))?
            .unwrap_or_default())
    }

    pub fn nested(&mut self, name: &str) -> Result<Self> {
        Self::of(self.take(name)?)
    }

    /// Takes fields that are harmless whatever they hold, as an object.
    pub fn keep(&mut self, names: &[&str]) -> Value {
        names.iter().filter_map(|name| self.0.remove_entry(*name)).collect()
    }

    /// Drops fields that testbed sets itself, or that mean nothing to Docker.
    pub fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Drops a field if it asks for what it would get anyway.
    pub fn default_is(&mut self, name: &str, default: impl Into<Value>) {
        if self.0.get(name) == Some(&default.into()) {
            self.0.remove(name);
        }
    }

    /// The job's labels, with `ours`.
    pub fn labels(&mut self, ours: &BTreeMap<String, String>) -> Result<Value> {
        let theirs: BTreeMap<String, String> = self.take("Labels")?;
        let clash = theirs
            .iter()
            .find(|(key, value)| key.starts_with("testbed.") && ours.get(*key) != Some(value));
        if let Some((key, _)) = clash {
            return Err(Refusal::forbidden(
                format_args!("the label {key}"),
                "that prefix is testbed's",
            ));
        }
        Ok(theirs.into_iter().chain(ours.clone()).collect())
    }

    /// Clients send every field that they know, so those that are empty are not refused.
    pub fn finish(self) -> Result<()> {
        let Some((name, _)) = self.0.iter().find(|(_, value)| !is_empty(value)) else {
            return Ok(());
        };
        let why = match name.as_str() {
            "Privileged" | "CapAdd" | "SecurityOpt" | "Sysctls" => {
                "a job's containers get no extra privileges"
            }
            "PidMode" | "IpcMode" | "UTSMode" | "UsernsMode" | "CgroupnsMode" => {
                "a job's containers share no namespace"
            }
            "Devices" | "DeviceRequests" | "DeviceCgroupRules" => {
                "a job's containers get no devices"
            }
            "Driver" | "DriverOpts" | "DriverConfig" | "VolumeDriver" | "Options" => {
                "a job gets the default driver, without options"
            }
            _ => "a job's Docker socket does not offer this option",
        };
        Err(Refusal::forbidden(name, why))
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(set) => !set,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(fields) => fields.values().all(is_empty),
    }
}
