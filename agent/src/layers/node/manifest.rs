//! A package of the project, as its `package.json` describes it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use serde_json::value::RawValue;
use testbed_protocol::Problem;

use crate::layers::inputs::{Reader, join};

pub const FILE: &str = "package.json";

#[derive(Debug)]
pub struct Manifest {
    pub folder: PathBuf,
    pub json: Value,
    /// The file less its scripts. Set-up gets this one, so it runs none of the project's own, and
    /// an edit to a script keeps the layer.
    pub scriptless: Vec<u8>,
}

impl Manifest {
    pub fn read(reader: &mut Reader, folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let Some(bytes) = reader.read(&path)? else {
            return Ok(None);
        };
        let manifest = Self::parse(folder, &bytes).map_err(|error| unreadable(&path, error))?;
        Ok(Some(manifest))
    }

    pub fn parse(folder: &Path, bytes: &[u8]) -> serde_json::Result<Self> {
        let bytes = without_bom(bytes);
        // Raw values keep the order of nested keys, which `overrides` and `exports` depend on.
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(bytes)?;
        fields.remove("scripts");
        Ok(Self {
            folder: folder.to_owned(),
            json: serde_json::from_slice(bytes)?,
            scriptless: serde_json::to_vec_pretty(&fields)?,
        })
    }

    /// The text at a JSON pointer.
    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.json.pointer(pointer)?.as_str()
    }

    /// The programs that the package gives to those who depend on it.
    pub fn bins(&self) -> impl Iterator<Item = PathBuf> {
        texts(&self.json["bin"]).filter_map(|bin| join(&self.folder, bin))
    }

    pub fn dependencies(&self) -> impl Iterator<Item = &str> {
        let groups = ["dependencies", "devDependencies", "optionalDependencies"].into_iter();
        let groups = groups.filter_map(|group| self.json[group].as_object());
        groups.flat_map(|group| group.keys().map(String::as_str))
    }
}

/// The texts of a setting that may be one text, a list of them or a table of them.
pub fn texts(setting: &Value) -> impl Iterator<Item = &str> {
    let items = setting.as_array().into_iter().flatten();
    let values = setting.as_object().into_iter().flat_map(|table| table.values());
    (std::iter::once(setting).chain(items).chain(values)).filter_map(Value::as_str)
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

pub fn unreadable(path: &Path, error: impl std::fmt::Display) -> Problem {
    Problem::new(
        format!("cannot install dependencies: {}: {error}", path.display()),
        "mend the file, or run without dependencies: `testbed run --no-setup`",
    )
}
