//! The manifest: a whole repository in one YAML file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::options::ModelOptions;
use super::presets::Preset;
use super::values::{ByteSize, Count, List, Named, Switch, Time, entries, list};
use super::yaml;
use crate::error::{Result, bail, error};
use crate::fsx::{self, paths};
use crate::limits;

/// A triton-provision manifest. Relative paths start at its folder, and `${VAR}` or `${VAR:-default}` may stand in any value.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("patternProperties" = { "^x-": {} }))]
pub struct Manifest {
    /// The manifest format, which is 1
    pub version: Option<Count>,
    /// The Triton model repository
    pub repository: Option<PathBuf>,
    /// The plan cache
    pub cache: Option<PathBuf>,
    /// After a build, prune the cache down to this size
    pub cache_max_size: Option<ByteSize>,
    /// The folders that `find` searches
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<PathBuf>")]
    pub resources: Vec<PathBuf>,
    /// Shared plan stores, tried in order
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<String>")]
    pub remotes: Vec<String>,
    /// Upload each new plan to the first remote that can be written
    pub push: Option<Switch>,
    /// How long a silent remote may delay a build
    pub remote_timeout: Option<Time>,
    /// How long the fleet waits for a builder that has stopped renewing its lease
    pub lease_ttl: Option<Time>,
    /// The Ed25519 private key that signs pushed records
    pub signing_key: Option<PathBuf>,
    /// Ed25519 public keys, one of which must have signed any remote record that is used
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<PathBuf>")]
    pub trusted_keys: Vec<PathBuf>,
    /// Move the batch of ensembles, and of their other members, with that of the models provisioned
    pub update_ensembles: Option<Switch>,
    /// Presets of your own, by name
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Preset>")]
    pub presets: Vec<Named<Preset>>,
    /// Settings for every model that does not give its own
    pub defaults: ModelOptions,
    /// The models, by their names in Triton
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, ModelOptions>")]
    pub models: Vec<Named<ModelOptions>>,
}

impl Manifest {
    /// `path` must be absolute.
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = fsx::read(path, limits::MANIFEST_BYTES).map_err(|problem| match problem.kind() {
            std::io::ErrorKind::FileTooLarge => error!(Invalid, "{problem}; split the manifest"),
            _ => error!(Other, "{problem}; check --manifest and TRITON_PROVISION_MANIFEST"),
        })?;
        Self::parse(&bytes, paths::parent(path)).map_err(|error| error.about(path.display()))
    }

    pub fn parse(bytes: &[u8], folder: &Path) -> Result<Self> {
        let mut manifest: Self = yaml::parse(bytes, &|name| std::env::var(name).ok())
            .map_err(|problem| error!(Invalid, "{problem}"))?;
        if let Some(Count(version @ 2..)) = manifest.version {
            bail!(Invalid, "this release reads manifest version 1, not {version}; upgrade triton-provision");
        }
        if manifest.defaults.onnx.is_some() || manifest.defaults.find.is_some() {
            bail!(Invalid, "`onnx` and `find` describe one model; move them from `defaults` to the model");
        }
        if let Some(Named(name, _)) =
            manifest.models.iter().find(|Named(_, model)| model.onnx.is_some() && model.find.is_some())
        {
            bail!(Invalid, "models.{name} has both `onnx` and `find`; keep one");
        }
        let single = [&mut manifest.repository, &mut manifest.cache, &mut manifest.signing_key];
        for path in
            single.into_iter().flatten().chain(&mut manifest.resources).chain(&mut manifest.trusted_keys)
        {
            *path = paths::absolute(folder, path);
        }
        manifest.defaults.anchor(folder);
        manifest.models.iter_mut().for_each(|Named(_, model)| model.anchor(folder));
        Ok(manifest)
    }

    pub fn json_schema() -> serde_json::Value {
        schemars::schema_for!(Self).to_value()
    }
}
