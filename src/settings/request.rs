//! Flags, a model's entry and `defaults`, merged into one request per model.

use std::path::PathBuf;
use std::time::Duration;

use super::options::{ModelOptions, ProfileOptions};
use super::presets::{self, Preset};
use super::values::{AdapterRequest, Named, Text, on};
use crate::builder::BuilderChoice;
use crate::discover::Locator;
use crate::error::{Result, bail, error};
use crate::onnx::rewrite::KeepFp32;
use crate::profile::{BatchRequest, Layer, ProfileRequest, TrtexecShapes};
use crate::recipe::{BuildOptions, DEFAULT_OPTIMIZATION_LEVEL, RecipeRequest, passthrough};
use crate::remote::Prebuilt;
use crate::target::TargetRequest;
use crate::triton::{Batching, ConfigMode, LinkMode, Serving};

#[derive(Clone, Debug)]
pub struct Request {
    /// `None` until the file is found, if the name is to come from it.
    pub name: Option<String>,
    pub label: String,
    pub locator: Locator,
    pub version: u64,
    pub profiles: Vec<ProfileRequest>,
    pub batching: Batching,
    pub recipe: RecipeRequest,
    pub target: TargetRequest,
    pub plugins: Vec<PathBuf>,
    pub calibration: Option<PathBuf>,
    pub adapters: Vec<AdapterRequest>,
    pub lora_map: Option<PathBuf>,
    pub builder: BuilderChoice,
    pub timeout: Option<Duration>,
    pub force: bool,
    pub exact_only: bool,
    pub no_build: bool,
    pub prebuilt: Option<Prebuilt>,
    pub link: LinkMode,
    pub link_onnx: bool,
    pub config: ConfigMode,
    pub serving: Serving,
}

/// The sources of one model's settings.
#[derive(Clone, Copy)]
pub struct Layers<'a> {
    /// Flags, and below them variables.
    pub flags: &'a ModelOptions,
    pub model: &'a ModelOptions,
    pub defaults: &'a ModelOptions,
    /// The flags reach several models, so each takes from them what applies to it.
    pub flags_are_shared: bool,
}

impl<'a> Layers<'a> {
    fn all(self) -> [&'a ModelOptions; 3] {
        [self.flags, self.model, self.defaults]
    }

    fn first<T: Clone>(self, field: impl Fn(&ModelOptions) -> &Option<T>) -> Option<T> {
        self.all().into_iter().find_map(|options| field(options).clone())
    }

    /// A list is taken whole from the highest layer that has one.
    fn list<T: Clone>(self, field: impl Fn(&ModelOptions) -> &Vec<T>) -> Vec<T> {
        self.all().into_iter().map(field).find(|list| !list.is_empty()).cloned().unwrap_or_default()
    }

    pub fn target(self) -> TargetRequest {
        TargetRequest {
            runtime: self.first(|it| &it.runtime).map(|it| it.0).unwrap_or_default(),
            library: self.first(|it| &it.tensorrt_lib),
            device: self.first(|it| &it.device).map_or(0, |it| it.0),
            stated_version: self.first(|it| &it.tensorrt_version).map(|it| it.0),
            stated_gpu: self.first(|it| &it.gpu).map(|it| it.0),
        }
    }

    pub fn builder(self) -> BuilderChoice {
        self.first(|it| &it.builder).map(|it| it.0).unwrap_or_default()
    }

    pub fn request(
        self,
        name: Option<&str>,
        resources: &[PathBuf],
        presets: &[Named<Preset>],
    ) -> Result<Request> {
        let (force, no_build) = (on(self.first(|it| &it.force)), on(self.first(|it| &it.no_build)));
        if force && no_build {
            bail!(Other, "--force (FORCE_ENGINE_REBUILD) and --no-build contradict each other; drop one");
        }
        Ok(Request {
            name: name.map(str::to_owned),
            label: self.first(|it| &it.label).unwrap_or_else(|| name.unwrap_or("onnx").to_owned()),
            locator: self.locator(resources)?,
            version: self.first(|it| &it.model_version).map_or(1, |it| it.0),
            profiles: self.profiles(presets)?,
            batching: self.first(|it| &it.batching).map(|it| it.0).unwrap_or_default(),
            recipe: self.recipe()?,
            target: self.target(),
            plugins: self.list(|it| &it.plugins),
            calibration: self.first(|it| &it.calibration),
            adapters: self.list(|it| &it.adapters).into_iter().map(|it| it.0).collect(),
            lora_map: self.first(|it| &it.lora_map),
            builder: self.builder(),
            timeout: self.first(|it| &it.timeout).map(|it| it.0).filter(|time| !time.is_zero()),
            force,
            exact_only: on(self.first(|it| &it.exact_only)),
            no_build,
            prebuilt: self.prebuilt(),
            link: self.first(|it| &it.link).map(|it| it.0).unwrap_or_default(),
            link_onnx: on(self.first(|it| &it.link_onnx)),
            config: self.first(|it| &it.config).map(|it| it.0).unwrap_or_default(),
            serving: self.serving(),
        })
    }

    /// The manifest vouches for its own request, not for one that flags have changed in ways the URL does not follow.
    fn prebuilt(self) -> Option<Prebuilt> {
        let (prebuilt, flags) = (self.first(|it| &it.prebuilt)?.0, self.flags);
        let unsaid = |given: bool, placeholder: &str| given && !prebuilt.url.contains(placeholder);
        let changes = [
            flags.onnx.is_some() || flags.find.is_some() || !self.list(|it| &it.adapters).is_empty(),
            !flags.dims.is_empty() || !flags.shapes.is_empty() || !flags.shape_tensors.is_empty(),
            flags.opt_shapes.is_some() || flags.preset.is_some() || !flags.preset_params.is_empty(),
            flags.min_batch.is_some() || unsaid(flags.batch.is_some(), "{batch}"),
            unsaid(flags.precision.is_some(), "{precision}"),
        ];
        (!changes.contains(&true)).then_some(prebuilt)
    }

    fn locator(self, resources: &[PathBuf]) -> Result<Locator> {
        match self
            .all()
            .into_iter()
            .map(|it| (&it.onnx, &it.find))
            .find(|(onnx, find)| onnx.is_some() || find.is_some())
        {
            Some((Some(path), _)) => Ok(Locator::Path(path.clone())),
            Some((_, Some(_))) if resources.is_empty() => {
                bail!(Other, "there is no folder to search; give --resources, or set RESOURCES or STORAGE")
            }
            Some((_, Some(glob))) => Ok(Locator::Find { glob: glob.clone(), folders: resources.to_vec() }),
            _ => bail!(Invalid, "its entry in the manifest names no model file; add `onnx` or `find`"),
        }
    }

    fn recipe(self) -> Result<RecipeRequest> {
        let optimization_level =
            self.first(|it| &it.optimization_level).map_or(DEFAULT_OPTIMIZATION_LEVEL, |it| it.0);
        if optimization_level > 5 {
            bail!(Other, "there is no optimization level {optimization_level}; choose from 0 to 5");
        }
        Ok(RecipeRequest {
            precision: self.first(|it| &it.precision).map(|it| it.0).unwrap_or_default(),
            strict_precision: on(self.first(|it| &it.strict_precision)),
            keep_fp32: KeepFp32 {
                nodes: self.list(|it| &it.keep_fp32).into_iter().collect(),
                operators: self.list(|it| &it.keep_fp32_ops).into_iter().collect(),
            },
            options: BuildOptions {
                workspace_mib: self.first(|it| &it.workspace).map(|it| it.0),
                optimization_level,
                sparsity: on(self.first(|it| &it.sparsity)),
                tf32: self.first(|it| &it.tf32).is_none_or(|it| it.0),
                refit: on(self.first(|it| &it.refit)),
                version_compatible: on(self.first(|it| &it.version_compatible)),
                hardware_compatibility: self
                    .first(|it| &it.hardware_compatibility)
                    .map(|it| it.0)
                    .unwrap_or_default(),
                compute_capabilities: self
                    .list(|it| &it.compute_capabilities)
                    .into_iter()
                    .map(|it| it.0)
                    .collect(),
                builder_args: passthrough::normalise(&self.list(|it| &it.builder_args))?,
            },
        })
    }

    fn serving(self) -> Serving {
        let parameters = self.all().into_iter().rev().flat_map(|it| &it.parameters);
        Serving {
            template: self.first(|it| &it.template),
            instance_groups: self.list(|it| &it.instance_groups),
            dynamic_batching: self.first(|it| &it.dynamic_batching).map(|it| it.0),
            cuda_graphs: self.first(|it| &it.cuda_graphs).map(|it| it.0).filter(|it| !it.off),
            warmup: self.first(|it| &it.warmup).map(|it| it.0).filter(|it| !it.off),
            parameters: parameters.map(|Named(name, value)| (name.clone(), value.clone())).collect(),
            extra_config: self.first(|it| &it.extra_config),
        }
    }

    /// For each profile: flags, the profile's entry, the model's, the preset, then `defaults`.
    fn profiles(self, presets: &[Named<Preset>]) -> Result<Vec<ProfileRequest>> {
        let preset = self
            .first(|it| &it.preset)
            .map(|name| presets::find(&name, presets).map(|preset| (name, preset)))
            .transpose()?;
        let mut entries = self.list(|it| &it.profiles);
        if entries.is_empty() {
            entries.push(ProfileOptions::default());
        }
        let [flags, model, defaults] = self.all().map(ModelOptions::profile);
        let one = |entry: &ProfileOptions| {
            let entry_is_shared = self.model.profiles.is_empty();
            let sources = [
                (&flags, self.flags_are_shared),
                (entry, entry_is_shared),
                (&model, false),
                (&defaults, true),
            ];
            let mut layers = sources
                .iter()
                .map(|&(options, shared)| layer(options, shared))
                .collect::<Result<Vec<_>>>()?;
            let params = |takes: &dyn Fn(&str) -> bool| -> Vec<_> {
                let given = sources.iter().rev().flat_map(|&(options, shared)| {
                    options.preset_params.iter().map(move |param| (param, shared))
                });
                given.filter(|(param, shared)| !shared || takes(&param.0)).map(|(param, _)| param).collect()
            };
            if let Some((name, preset)) = &preset {
                let expanded = preset.expand(params(&|param| preset.takes(param)).into_iter());
                layers.insert(
                    layers.len() - 1,
                    expanded.map_err(|error| error.about(format!("preset {name}")))?,
                );
            } else if let Some(Named(param, _)) = params(&|_| false).first() {
                bail!(Invalid, "the preset parameter {param} is given without a preset; add one");
            }
            Ok(ProfileRequest { batch: batch(&sources), layers })
        };
        entries.iter().map(one).collect()
    }
}

/// The highest `batch` decides, refined by any `min_batch` or `opt_batch` at its level or above.
fn batch(sources: &[(&ProfileOptions, bool)]) -> BatchRequest {
    let mut request = BatchRequest::default();
    for &(options, shared) in sources {
        let batch = options.batch.as_ref().map(|it| it.0);
        request.min = request.min.or(options.min_batch.or(batch.and_then(|it| it.min)).map(|it| it.0));
        request.opt = request.opt.or(options.opt_batch.or(batch.and_then(|it| it.opt)).map(|it| it.0));
        if let Some(batch) = batch {
            return BatchRequest { max: Some(batch.max.0), explicit: !shared, ..request };
        }
    }
    request
}

fn layer(options: &ProfileOptions, shared: bool) -> Result<Layer> {
    fn pairs<T: Clone>(list: &[Named<Text<T>>]) -> Vec<(String, T)> {
        list.iter().map(|Named(name, value)| (name.clone(), value.0.clone())).collect()
    }
    let [min, opt, max] =
        [&options.min_shapes, &options.opt_shapes, &options.max_shapes].map(|it| it.as_ref().map(|it| &it.0));
    let mut shapes = pairs(&options.shapes);
    shapes.extend(TrtexecShapes::combine(min, opt, max).map_err(|problem| error!(Invalid, "{problem}"))?);
    Ok(Layer { dims: pairs(&options.dims), shapes, shape_tensors: pairs(&options.shape_tensors), shared })
}
