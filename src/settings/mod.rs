//! What a run is asked to do: flags, then variables, then the manifest, then defaults.

mod manifest;
mod options;
mod presets;
mod request;
pub mod serving;
pub mod values;
pub mod yaml;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
pub use manifest::Manifest;
pub use options::ModelOptions;
pub use request::{Layers, Request};
use values::{ByteSize, Named, Switch, Time, on};

use crate::error::{Result, bail, error};
use crate::fsx::paths;
use crate::remote::RemoteSettings;
use crate::text;

/// Where the cache is. Every subcommand that opens it takes these.
#[derive(Clone, Debug, Default, Args)]
#[command(about = None, long_about = None)]
pub struct CacheFlags {
    /// A YAML manifest that describes the models
    #[arg(long, value_name = "FILE")]
    pub manifest: Option<PathBuf>,
    /// The plan cache [default: $STORAGE/engines, or the XDG cache folder]
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Args)]
#[command(about = None, long_about = None)]
pub struct RemoteFlags {
    /// A shared plan store: s3://, gs://, az://, file://, or read-only https:// and hf://
    #[arg(long = "remote", value_name = "URL", help_heading = "Remotes")]
    pub remotes: Vec<String>,
    /// How long a silent remote may delay a build [default: 10s]
    #[arg(long, value_name = "TIME", help_heading = "Remotes")]
    pub remote_timeout: Option<Time>,
    /// An Ed25519 private key (PEM) to sign pushed records with
    #[arg(long, value_name = "FILE", help_heading = "Remotes")]
    pub signing_key: Option<PathBuf>,
    /// An Ed25519 public key (PEM); with any, remote records must be signed by one
    #[arg(long = "trusted-key", value_name = "FILE", help_heading = "Remotes")]
    pub trusted_keys: Vec<PathBuf>,
}

/// Which models are meant, and what is asked of them.
#[derive(Clone, Debug, Default, Args)]
#[command(about = None, long_about = None)]
pub struct RequestFlags {
    #[command(flatten)]
    pub cache: CacheFlags,
    /// The Triton model repository
    #[arg(long, value_name = "DIR")]
    pub triton_repo: Option<PathBuf>,
    /// The model's name in Triton [default: the file name less .onnx]; with a manifest, selects models
    #[arg(long = "model", value_name = "NAME", help_heading = "Model")]
    pub models: Vec<String>,
    /// A folder for --find to search [default: $STORAGE/resources]
    #[arg(long, value_name = "DIR", help_heading = "Model")]
    pub resources: Vec<PathBuf>,
    #[command(flatten)]
    pub model: ModelOptions,
    #[command(flatten)]
    pub remote: RemoteFlags,
}

/// What only a provisioning run is asked.
#[derive(Clone, Debug, Default, Args)]
#[command(about = None, long_about = None)]
pub struct RunFlags {
    /// After a build, prune the cache down to this size, such as 50GiB
    #[arg(long, value_name = "SIZE", help_heading = "Cache")]
    pub cache_max_size: Option<ByteSize>,
    /// Upload each new plan to the first remote that can be written, and build once per fleet
    #[arg(long, help_heading = "Remotes")]
    pub push: Option<Switch>,
    /// How long the fleet waits for a builder that has stopped renewing its lease [default: 30s]
    #[arg(long, value_name = "TIME", help_heading = "Remotes")]
    pub lease_ttl: Option<Time>,
    /// Move the batch of ensembles, and of their other members, with that of the models provisioned
    #[arg(long, help_heading = "Publishing")]
    pub update_ensembles: Option<Switch>,
    /// Have the Triton at this URL load the new plans, and wait until it serves them
    #[arg(long, value_name = "URL", help_heading = "Publishing")]
    pub reload: Option<url::Url>,
    /// How long --reload waits for each model [default: 5m]
    #[arg(long, value_name = "TIME", help_heading = "Publishing")]
    pub reload_timeout: Option<Time>,
    /// Decide and report, but write nothing and start nothing
    #[arg(long)]
    pub dry_run: Option<Switch>,
}

pub struct Settings {
    pub repository: Option<PathBuf>,
    pub cache: PathBuf,
    pub cache_max_size: Option<u64>,
    pub remote: RemoteSettings,
    pub update_ensembles: bool,
    pub reload: Option<(url::Url, Duration)>,
    pub dry_run: bool,
    resources: Vec<PathBuf>,
    selected: Vec<String>,
    flags: ModelOptions,
    manifest: Option<Manifest>,
}

/// A model that was asked for: its name as far as it is known, and its request or what is wrong with that.
pub type Asked = (String, Result<Request>);

impl Settings {
    pub fn new(flags: RequestFlags, run: RunFlags) -> Result<Self> {
        // With no working folder, absolute paths still work and relative ones are not found.
        let here = std::env::current_dir().unwrap_or_default();
        let absolute = |path: &PathBuf| paths::absolute(&here, path);
        let manifest =
            flags.cache.manifest.as_ref().map(|path| Manifest::load(&absolute(path))).transpose()?;
        let none = Manifest::default();
        let file = manifest.as_ref().unwrap_or(&none);
        let path =
            |flag: &Option<PathBuf>, key: &Option<PathBuf>| flag.as_ref().or(key.as_ref()).map(absolute);
        let paths = |flag: &[PathBuf], key: &[PathBuf]| -> Vec<_> {
            if flag.is_empty() { key } else { flag }.iter().map(absolute).collect()
        };
        let time = |given: Option<Time>, default| given.map_or(Duration::from_secs(default), |time| time.0);

        let storage = || {
            paths::from_env("STORAGE")
                .or_else(|| Some(PathBuf::from("/opt/storage")).filter(|path| path.is_dir()))
        };
        let xdg = || {
            paths::from_env("XDG_CACHE_HOME")
                .filter(|path| path.is_absolute())
                .or_else(|| Some(paths::from_env("HOME")?.join(".cache")))
        };
        let cache = path(&flags.cache.cache_dir, &file.cache)
            .or_else(|| Some(absolute(&storage()?.join("engines"))))
            .or_else(|| Some(absolute(&xdg()?.join("triton-provision"))))
            .ok_or_else(|| {
                error!(
                    Other,
                    "there is no place for the cache; give --cache-dir, or set ENGINE_CACHE_DIR or STORAGE"
                )
            })?;
        let mut resources = paths(&flags.resources, &file.resources);
        if resources.is_empty() {
            resources.extend(storage().map(|storage| absolute(&storage.join("resources"))));
        }
        let mut model = flags.model;
        model.anchor(&here);
        Ok(Self {
            repository: path(&flags.triton_repo, &file.repository),
            cache,
            cache_max_size: run.cache_max_size.or(file.cache_max_size).map(|size| size.0),
            remote: RemoteSettings {
                urls: if flags.remote.remotes.is_empty() {
                    file.remotes.clone()
                } else {
                    flags.remote.remotes
                },
                push: on(run.push.or(file.push)),
                timeout: time(flags.remote.remote_timeout.or(file.remote_timeout), 10),
                lease_ttl: time(run.lease_ttl.or(file.lease_ttl), 30).max(Duration::from_secs(1)),
                signing_key: path(&flags.remote.signing_key, &file.signing_key),
                trusted_keys: paths(&flags.remote.trusted_keys, &file.trusted_keys),
            },
            update_ensembles: on(run.update_ensembles.or(file.update_ensembles)),
            reload: run.reload.map(|url| (url, time(run.reload_timeout, 300))),
            dry_run: on(run.dry_run),
            resources,
            selected: flags.models,
            flags: model,
            manifest,
        })
    }

    /// For subcommands that need no model.
    pub fn without_models(cache: CacheFlags, remote: RemoteFlags) -> Result<Self> {
        Self::new(RequestFlags { cache, remote, ..RequestFlags::default() }, RunFlags::default())
    }

    pub fn names_models(&self) -> bool {
        self.manifest.is_some() || self.flags.onnx.is_some() || self.flags.find.is_some()
    }

    /// The flags and `defaults`, with no model's own settings between them.
    pub fn with_common<T>(&self, read: impl FnOnce(Layers<'_>) -> T) -> T {
        let none = ModelOptions::default();
        let defaults = self.manifest.as_ref().map_or(&none, |manifest| &manifest.defaults);
        read(Layers { flags: &self.flags, model: &none, defaults, flags_are_shared: false })
    }

    pub fn repository(&self) -> Result<&Path> {
        self.repository.as_deref().ok_or_else(|| {
            error!(
                Other,
                "no model repository is named; \
                 give --triton-repo, set TRITON_REPO, or add `repository` to the manifest"
            )
        })
    }

    /// In the order of the manifest.
    pub fn requests(&self) -> Result<Vec<Asked>> {
        let Some(manifest) = &self.manifest else {
            if !self.names_models() {
                bail!(Other, "no model is named; give --onnx, --find or --manifest (see --help)");
            }
            if self.selected.len() > 1 {
                bail!(
                    Other,
                    "--model is given {} times, but without --manifest there is one model",
                    self.selected.len()
                );
            }
            let name = self.selected.first().map(String::as_str);
            let request = self.with_common(|layers| layers.request(name, &self.resources, &[]))?;
            return Ok(vec![(request.label.clone(), Ok(request))]);
        };
        let names = || manifest.models.iter().map(|Named(name, _)| name);
        if let Some(unknown) = self.selected.iter().find(|&name| !names().any(|known| known == name)) {
            bail!(Other, "the manifest has no model {unknown}; it has {}", text::join(names(), ", "));
        }
        let models: Vec<_> = manifest
            .models
            .iter()
            .filter(|Named(name, _)| self.selected.is_empty() || self.selected.contains(name))
            .collect();
        if models.is_empty() {
            bail!(Invalid, "the manifest has no models; add one under `models`");
        }
        let flags_are_shared = models.len() > 1;
        if let Some(flag) = self.flag_for_one_model().filter(|_| flags_are_shared) {
            bail!(
                Other,
                "{flag} describes one model, but {} are selected; choose one with --model",
                models.len()
            );
        }
        let request = |Named(name, model): &Named<ModelOptions>| {
            let layers = Layers { flags: &self.flags, model, defaults: &manifest.defaults, flags_are_shared };
            (name.clone(), layers.request(Some(name), &self.resources, &manifest.presets))
        };
        Ok(models.into_iter().map(request).collect())
    }

    fn flag_for_one_model(&self) -> Option<&'static str> {
        let flags = &self.flags;
        let given = [
            ("--onnx", flags.onnx.is_some()),
            ("--find", flags.find.is_some()),
            ("--label", flags.label.is_some()),
            ("--shape", !flags.shapes.is_empty()),
            ("--shape-tensor", !flags.shape_tensors.is_empty()),
            ("--optShapes", flags.opt_shapes.is_some()),
            ("--calibration", flags.calibration.is_some()),
            ("--lora", !flags.adapters.is_empty()),
        ];
        given.into_iter().find_map(|(flag, given)| given.then_some(flag))
    }
}
