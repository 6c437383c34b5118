//! What a lockfile says about the rest of the tree.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::layers::inputs::join;

#[derive(Debug, Default, PartialEq)]
pub struct Locked {
    /// The folders of the project's own packages.
    pub members: BTreeSet<PathBuf>,
    /// Folders that `node_modules` links to.
    pub linked: BTreeSet<PathBuf>,
    /// Folders and archives that are copied into `node_modules`.
    pub copied: BTreeSet<PathBuf>,
    /// The name and version of each package from a registry.
    packages: BTreeSet<(String, String)>,
}

impl Locked {
    pub fn versions(&self, package: &str) -> impl Iterator<Item = &str> {
        let found = self.packages.iter().filter(move |(name, _)| name == package);
        found.map(|(_, version)| version.as_str())
    }

    /// Adds a `pnpm-lock.yaml` that lies in `folder`. It may hold several documents.
    pub fn add_pnpm(&mut self, folder: &Path, yaml: &[u8]) -> serde_yaml_ng::Result<()> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Document {
            importers: BTreeMap<String, Value>,
            packages: BTreeMap<String, Package>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Package {
            resolution: Value,
        }

        for document in serde_yaml_ng::Deserializer::from_slice(yaml) {
            let document = Option::<Document>::deserialize(document)?.unwrap_or_default();
            for (importer, groups) in &document.importers {
                let Some(member) = join(folder, importer) else {
                    continue;
                };
                let dependencies = values(groups).flat_map(values);
                let links =
                    dependencies.filter_map(|it| it["version"].as_str()?.strip_prefix("link:"));
                self.linked.extend(links.filter_map(|link| join(&member, link)));
                self.members.insert(member);
            }
            for (id, Package { resolution }) in &document.packages {
                let archive =
                    resolution["tarball"].as_str().and_then(|url| url.strip_prefix("file:"));
                if let Some(local) = archive.or(resolution["directory"].as_str()) {
                    self.copied.extend(join(folder, local));
                } else {
                    // Before version 9 of the format, an id is `/name@version(peers)`.
                    let id = id.trim_start_matches('/').split('(').next();
                    let package = id.and_then(|id| id.rsplit_once('@'));
                    (self.packages)
                        .extend(package.map(|(name, version)| (name.into(), version.into())));
                }
            }
        }
        Ok(())
    }

    pub fn add_npm(&mut self, json: &[u8]) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        struct Document {
            #[serde(default)]
            packages: BTreeMap<String, Package>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Package {
            version: String,
            resolved: Value,
            link: bool,
        }

        let root = Path::new("");
        for (place, package) in serde_json::from_slice::<Document>(json)?.packages {
            let resolved = package.resolved.as_str().unwrap_or_default();
            match place.rsplit_once("node_modules/") {
                // npm runs the scripts of a linked folder as it does a workspace's.
                None => self.members.extend(join(root, &place)),
                Some(_) if package.link => self.linked.extend(join(root, resolved)),
                Some((_, name)) => match resolved.strip_prefix("file:") {
                    Some(local) => self.copied.extend(join(root, local)),
                    None => drop(self.packages.insert((name.into(), package.version))),
                },
            }
        }
        Ok(())
    }
}

fn values(table: &Value) -> impl Iterator<Item = &Value> {
    table.as_object().into_iter().flat_map(|table| table.values())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(paths: &[&str]) -> BTreeSet<PathBuf> {
        paths.iter().map(PathBuf::from).collect()
    }

    #[test]
    fn a_pnpm_lockfile_of_two_documents() {
        let yaml = "\
---
lockfileVersion: '9.0'
importers:
  .:
    configDependencies: {}
---
lockfileVersion: '9.0'
importers:
  apps/web:
    dependencies:
      ui: {specifier: 'workspace:*', version: 'link:../../libs/ui'}
      away: {specifier: 'link:../../../away', version: 'link:../../../away'}
  libs/ui: {}
packages:
  '@shop/copy@file:vendor/copy':
    resolution: {directory: vendor/copy, type: directory}
  old@file:vendor/old.tgz:
    resolution: {integrity: sha512-x, tarball: 'file:vendor/old.tgz'}
  playwright-core@1.60.0:
    resolution: {integrity: sha512-y}
  /playwright-core@1.40.1(peer@2.0.0):
    resolution: {integrity: sha512-z}
";
        let mut locked = Locked::default();
        locked.add_pnpm(Path::new(""), yaml.as_bytes()).unwrap();
        assert_eq!(locked.members, paths(&["", "apps/web", "libs/ui"]));
        assert_eq!(locked.linked, paths(&["libs/ui"]));
        assert_eq!(locked.copied, paths(&["vendor/copy", "vendor/old.tgz"]));
        let playwright: Vec<_> = locked.versions("playwright-core").collect();
        assert_eq!(playwright, ["1.40.1", "1.60.0"]);
    }

    #[test]
    fn an_npm_lockfile() {
        let json = r#"{"lockfileVersion": 3, "packages": {
            "": {"name": "shop"},
            "libs/ui": {"version": "1.0.0"},
            "node_modules/ui": {"resolved": "libs/ui", "link": true},
            "node_modules/old": {"version": "2.0.0", "resolved": "file:vendor/old.tgz"},
            "libs/ui/node_modules/@prisma/client": {"version": "6.1.0"}
        }}"#;
        let mut locked = Locked::default();
        locked.add_npm(json.as_bytes()).unwrap();
        assert_eq!(locked.members, paths(&["", "libs/ui"]));
        assert_eq!(locked.linked, paths(&["libs/ui"]));
        assert_eq!(locked.copied, paths(&["vendor/old.tgz"]));
        assert_eq!(locked.versions("@prisma/client").next(), Some("6.1.0"));
    }
}
