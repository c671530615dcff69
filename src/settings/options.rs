//! The settings of one model. Each field is a flag and a manifest key at once, so the two cannot drift.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use super::serving::{CudaGraphs, DynamicBatching, InstanceGroup, Warmup};
use super::values::{
    AdapterRequest, Batch, Count, DimRange, List, Mebibytes, Named, Number, OneOf, Short, Switch, Text, Time,
    entries, list,
};
use crate::builder::BuilderChoice;
use crate::fsx::paths;
use crate::profile::{Axes, TrtexecShapes};
use crate::recipe::{HardwareCompatibility, Precision};
use crate::remote::Prebuilt;
use crate::target::{ComputeCapability, Gpu, Runtime, Version};
use crate::triton::{Batching, ConfigMode, LinkMode};

const MODEL: &str = "Model";
const SHAPES: &str = "Shapes";
const PRECISION: &str = "Precision and adapters";
const BUILD: &str = "Build";
const TARGET: &str = "Target";
const CACHE: &str = "Cache";
const PUBLISH: &str = "Publishing";

#[derive(Clone, Debug, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct ModelOptions {
    /// The model file
    #[arg(long, value_name = "PATH", help_heading = MODEL, conflicts_with = "find")]
    pub onnx: Option<PathBuf>,
    /// Use the one file under the resource folders that matches; with no `/`, match the file name
    #[arg(long, value_name = "GLOB", help_heading = MODEL)]
    pub find: Option<String>,
    /// The label in RESOLVE lines [default: the model name, or onnx]
    #[arg(long, value_name = "TEXT", help_heading = MODEL)]
    pub label: Option<String>,
    /// The version folder to publish into [default: 1]
    #[arg(long, value_name = "N", help_heading = MODEL)]
    pub model_version: Option<Count>,

    /// Serve batches of 1 to N, tuned for N [default: a hand-written config's max_batch_size, or 4]
    #[arg(long, value_name = "N", help_heading = SHAPES, allow_negative_numbers = true)]
    pub batch: Option<Short<Batch>>,
    /// The smallest batch [default: 1]
    #[arg(long, value_name = "N", help_heading = SHAPES, allow_negative_numbers = true)]
    pub min_batch: Option<Count>,
    /// The batch to tune for [default: the largest]
    #[arg(long, value_name = "N", help_heading = SHAPES, allow_negative_numbers = true)]
    pub opt_batch: Option<Count>,
    /// The range of every axis that the ONNX calls NAME: 256, or min:opt:max
    #[arg(long = "dim", value_name = "NAME=RANGE", help_heading = SHAPES)]
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, DimRange>")]
    pub dims: Vec<Named<DimRange>>,
    /// One input in full, such as N,3,544,960 or 2N,1:128:256, where N is the batch
    #[arg(long = "shape", value_name = "INPUT=AXES", help_heading = SHAPES)]
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Text<Axes>>")]
    pub shapes: Vec<Named<Text<Axes>>>,
    /// The values of an input that is a shape tensor, written like the axes of a shape
    #[arg(long = "shape-tensor", value_name = "INPUT=VALUES", help_heading = SHAPES)]
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Text<Axes>>")]
    pub shape_tensors: Vec<Named<Text<Axes>>>,
    /// The smallest shapes, as typed for trtexec: name:1x3x224x224,...
    #[arg(long = "minShapes", alias = "min-shapes", value_name = "SPEC", help_heading = SHAPES)]
    pub min_shapes: Option<Text<TrtexecShapes>>,
    /// The shapes to tune for, as typed for trtexec
    #[arg(long = "optShapes", alias = "opt-shapes", value_name = "SPEC", help_heading = SHAPES)]
    pub opt_shapes: Option<Text<TrtexecShapes>>,
    /// The largest shapes, as typed for trtexec
    #[arg(long = "maxShapes", alias = "max-shapes", value_name = "SPEC", help_heading = SHAPES)]
    pub max_shapes: Option<Text<TrtexecShapes>>,
    /// Named shapes: text-encoder, image, sd15-unet, sd21-unet, sdxl-unet, each also with -static, or the manifest's own
    #[arg(long, value_name = "NAME", help_heading = SHAPES)]
    pub preset: Option<String>,
    /// A parameter of the preset, such as height=512:768:1024 in pixels or tokens=150
    #[arg(long = "preset-param", value_name = "NAME=RANGE", help_heading = SHAPES)]
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Text<crate::profile::Range>>")]
    pub preset_params: Vec<Named<Text<crate::profile::Range>>>,
    /// Several optimization profiles, each with its own batch and shapes
    #[arg(skip)]
    pub profiles: Vec<ProfileOptions>,
    /// Whether Triton batches the model [default: auto]
    #[arg(long, value_name = "MODE", help_heading = SHAPES, ignore_case = true)]
    pub batching: Option<OneOf<Batching>>,

    /// The precision to build in [default: fp16]
    #[arg(long, value_name = "P", help_heading = PRECISION, ignore_case = true)]
    pub precision: Option<OneOf<Precision>>,
    /// Fail instead of falling back to another precision
    #[arg(long, help_heading = PRECISION)]
    pub strict_precision: Option<Switch>,
    /// An INT8 calibration cache [default: <name>.calibration beside the model]
    #[arg(long, value_name = "FILE", help_heading = PRECISION)]
    pub calibration: Option<PathBuf>,
    /// Nodes to leave in FP32 when the graph is converted; `*` is a wildcard
    #[arg(long, value_name = "NODE", help_heading = PRECISION)]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<String>")]
    pub keep_fp32: Vec<String>,
    /// Operator types to leave in FP32 when the graph is converted
    #[arg(long = "keep-fp32-op", value_name = "TYPE", help_heading = PRECISION)]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<String>")]
    pub keep_fp32_ops: Vec<String>,
    /// A PEFT or kohya LoRA to fuse into the weights
    #[arg(long = "lora", value_name = "FILE[:SCALE]", help_heading = PRECISION)]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Short<AdapterRequest>>")]
    pub adapters: Vec<Short<AdapterRequest>>,
    /// A YAML file that maps adapter modules to weights or nodes of the model
    #[arg(long, value_name = "FILE", help_heading = PRECISION)]
    pub lora_map: Option<PathBuf>,

    /// What builds the plan [default: auto, the first of these that serves the runtime]
    #[arg(long, value_name = "NAME", help_heading = BUILD, ignore_case = true)]
    pub builder: Option<OneOf<BuilderChoice>>,
    /// The longest that one build or one wait may take, such as 45m [default: no limit]
    #[arg(long, value_name = "TIME", help_heading = BUILD)]
    pub timeout: Option<Time>,
    /// The builder's workspace limit, such as 4GiB; a bare number is MiB
    #[arg(long, value_name = "SIZE", help_heading = BUILD)]
    pub workspace: Option<Mebibytes>,
    /// From 0, the quickest build, to 5, the quickest plan [default: 3]
    #[arg(long, value_name = "N", help_heading = BUILD)]
    pub optimization_level: Option<Number>,
    /// Use sparse kernels for weights with 2:4 sparsity
    #[arg(long, help_heading = BUILD)]
    pub sparsity: Option<Switch>,
    /// Allow TF32 for FP32 math; --tf32=false forbids it [default: true]
    #[arg(long, help_heading = BUILD)]
    pub tf32: Option<Switch>,
    /// Build a plan whose weights can be refitted
    #[arg(long, help_heading = BUILD)]
    pub refit: Option<Switch>,
    /// A plugin library that the model needs; Triton must load it too
    #[arg(long = "plugin", value_name = "FILE", help_heading = BUILD)]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<PathBuf>")]
    pub plugins: Vec<PathBuf>,
    /// Build one plan for a whole class of GPUs [default: none]
    #[arg(long, value_name = "LEVEL", help_heading = BUILD, ignore_case = true)]
    pub hardware_compatibility: Option<OneOf<HardwareCompatibility>>,
    /// Build a plan that newer TensorRT versions can load too
    #[arg(long, help_heading = BUILD)]
    pub version_compatible: Option<Switch>,
    /// One more argument for the builder, as typed; it is part of the key
    #[arg(long = "builder-arg", value_name = "ARG", help_heading = BUILD, allow_hyphen_values = true)]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Text<String>>")]
    pub builder_args: Vec<String>,

    /// The runtime that will load the plan; Triton's stock backend needs tensorrt [default: tensorrt]
    #[arg(long, value_name = "NAME", help_heading = TARGET, ignore_case = true)]
    pub runtime: Option<OneOf<Runtime>>,
    /// The TensorRT library, or its folder [default: what the loader finds, else Polygraphy's]
    #[arg(long, value_name = "PATH", help_heading = TARGET)]
    pub tensorrt_lib: Option<PathBuf>,
    /// The CUDA ordinal of the GPU [default: 0]
    #[arg(long, value_name = "N", help_heading = TARGET)]
    pub device: Option<Number>,
    /// Look plans up for this GPU instead of probing, such as "NVIDIA L4:8.9:58"
    #[arg(long, value_name = "NAME:CC:SMS", help_heading = TARGET)]
    pub gpu: Option<Text<Gpu>>,
    /// Look plans up for this TensorRT instead of probing, such as 10.3.0.26
    #[arg(long, value_name = "VERSION", help_heading = TARGET)]
    pub tensorrt_version: Option<Text<Version>>,
    /// A GPU generation that a TensorRT-RTX plan is for, such as 8.9 [default: Ampere and later]
    #[arg(long = "compute-capability", value_name = "CC", help_heading = TARGET)]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Text<ComputeCapability>>")]
    pub compute_capabilities: Vec<Text<ComputeCapability>>,

    /// Build even if a plan is cached
    #[arg(long, help_heading = CACHE)]
    pub force: Option<Switch>,
    /// Accept no compatible plan, only an exact one
    #[arg(long, help_heading = CACHE)]
    pub exact_only: Option<Switch>,
    /// Never build: a miss is exit status 5
    #[arg(long, help_heading = CACHE)]
    pub no_build: Option<Switch>,
    /// The URL of an engine that somebody else built, to try before building
    #[arg(skip)]
    pub prebuilt: Option<Short<Prebuilt>>,

    /// How the repository refers to the cached plan [default: absolute]
    #[arg(long, value_name = "MODE", help_heading = PUBLISH, ignore_case = true)]
    pub link: Option<OneOf<LinkMode>>,
    /// Also link the ONNX file as model.onnx in the version folder
    #[arg(long, help_heading = PUBLISH)]
    pub link_onnx: Option<Switch>,
    /// What may be done to config.pbtxt [default: auto, which generates its own and edits a person's]
    #[arg(long, value_name = "MODE", help_heading = PUBLISH, ignore_case = true)]
    pub config: Option<OneOf<ConfigMode>>,
    /// A Jinja template to generate the config from
    #[arg(long, value_name = "FILE", help_heading = PUBLISH)]
    pub template: Option<PathBuf>,
    /// The instance groups of a generated config
    #[arg(skip)]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<InstanceGroup>")]
    pub instance_groups: Vec<InstanceGroup>,
    /// The dynamic batcher of a generated config
    #[arg(skip)]
    pub dynamic_batching: Option<Short<DynamicBatching>>,
    /// CUDA graphs in a generated config
    #[arg(skip)]
    pub cuda_graphs: Option<Short<CudaGraphs>>,
    /// Warm-up requests in a generated config
    #[arg(skip)]
    pub warmup: Option<Short<Warmup>>,
    /// The `parameters` of a generated config
    #[arg(skip)]
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Text<String>>")]
    pub parameters: Vec<Named<String>>,
    /// Text to append to a generated config as it is
    #[arg(skip)]
    pub extra_config: Option<String>,
}

impl ModelOptions {
    /// Makes every path absolute, against the folder where it was written.
    pub fn anchor(&mut self, base: &Path) {
        let single = [
            &mut self.onnx,
            &mut self.calibration,
            &mut self.lora_map,
            &mut self.tensorrt_lib,
            &mut self.template,
        ];
        let adapters = self.adapters.iter_mut().map(|adapter| &mut adapter.0.file);
        for path in single.into_iter().flatten().chain(&mut self.plugins).chain(adapters) {
            *path = paths::absolute(base, path);
        }
    }

    /// The part that describes one optimization profile.
    pub fn profile(&self) -> ProfileOptions {
        ProfileOptions {
            batch: self.batch.clone(),
            min_batch: self.min_batch,
            opt_batch: self.opt_batch,
            dims: self.dims.clone(),
            shapes: self.shapes.clone(),
            shape_tensors: self.shape_tensors.clone(),
            min_shapes: self.min_shapes.clone(),
            opt_shapes: self.opt_shapes.clone(),
            max_shapes: self.max_shapes.clone(),
            preset_params: self.preset_params.clone(),
        }
    }
}

/// One optimization profile. The keys mean what they do for a model.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProfileOptions {
    pub batch: Option<Short<Batch>>,
    pub min_batch: Option<Count>,
    pub opt_batch: Option<Count>,
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, DimRange>")]
    pub dims: Vec<Named<DimRange>>,
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Text<Axes>>")]
    pub shapes: Vec<Named<Text<Axes>>>,
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Text<Axes>>")]
    pub shape_tensors: Vec<Named<Text<Axes>>>,
    pub min_shapes: Option<Text<TrtexecShapes>>,
    pub opt_shapes: Option<Text<TrtexecShapes>>,
    pub max_shapes: Option<Text<TrtexecShapes>>,
    #[serde(deserialize_with = "entries")]
    #[schemars(with = "BTreeMap<String, Text<crate::profile::Range>>")]
    pub preset_params: Vec<Named<Text<crate::profile::Range>>>,
}
