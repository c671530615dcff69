//! The one explicit recipe that follows from request, model and target. A builder carries it out
//! exactly or refuses. Nothing here does I/O.

mod identity;
pub mod passthrough;
mod precision;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub use identity::Identity;
pub use precision::{Choice, Precision};
use serde::{Deserialize, Serialize};

use crate::error::{Result, bail};
use crate::fsx::digest::Digest;
use crate::onnx::rewrite::{self, KeepFp32};
use crate::profile::Shapes;
use crate::sources::Sources;
use crate::target::{ComputeCapability, Runtime, Target};
use crate::text;

/// The GPUs that TensorRT-RTX builds for. Unless told, it leaves out the first, Turing.
const RTX_TARGETS: [(u32, u32); 6] = [(7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)];
const AMPERE: ComputeCapability = ComputeCapability(8, 0);
pub const DEFAULT_OPTIMIZATION_LEVEL: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum HardwareCompatibility {
    #[default]
    None,
    #[value(name = "ampere+", alias = "ampere-plus")]
    AmperePlus,
    #[value(alias = "sameComputeCapability")]
    SameComputeCapability,
}

/// The options that reach the plan, whichever builder runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BuildOptions {
    pub workspace_mib: Option<u64>,
    pub optimization_level: u32,
    pub sparsity: bool,
    pub tf32: bool,
    pub refit: bool,
    pub version_compatible: bool,
    pub hardware_compatibility: HardwareCompatibility,
    pub compute_capabilities: BTreeSet<ComputeCapability>,
    /// From [`passthrough::normalise`].
    pub builder_args: Vec<Vec<String>>,
}

#[derive(Clone, Debug, Default)]
pub struct RecipeRequest {
    pub precision: Precision,
    pub strict_precision: bool,
    pub keep_fp32: KeepFp32,
    pub options: BuildOptions,
}

#[derive(Clone, Debug)]
pub struct Recipe {
    pub identity: Identity,
    pub family: Digest,
    pub target: Target,
    pub shapes: Shapes,
    pub precision: Choice,
    pub options: BuildOptions,
    pub plugins: Vec<PathBuf>,
    pub calibration: Option<PathBuf>,
    /// What is done to the ONNX before the builder sees it.
    pub rewrite: Option<rewrite::Steps>,
}

impl Recipe {
    pub fn new(request: &RecipeRequest, sources: &Sources, target: Target, shapes: Shapes) -> Result<Self> {
        let options = request.options.clone();
        let (hardware, capability) = hardware(&target, &options)?;
        check_runtime(&target, &options, &shapes)?;
        let has_calibration = sources.calibration.is_some();
        let given =
            precision::Circumstances { model: &sources.model, target: &target, capability, has_calibration };
        let precision = precision::choose(request.precision, &given);
        if let Some(reason) = precision.reason.as_ref().filter(|_| request.strict_precision) {
            let (requested, effective) = (request.precision, precision.effective);
            bail!(
                Invalid,
                "cannot build {requested}: {reason}; ask for {effective}, or drop --strict-precision"
            );
        }
        let calibration = sources.calibration.as_ref().filter(|_| precision.calibrated);
        let steps = rewrite::Steps {
            adapters: sources.adapters.clone(),
            dequantize: precision.dequantize,
            convert: precision.convert.map(|half| (half, request.keep_fp32.clone())),
        };
        let rewrite = Some(steps).filter(|steps| !steps.is_empty());

        let digests = |files: &[crate::sources::SourceFile]| {
            let digests: BTreeSet<&Digest> = files.iter().map(|file| &file.digest).collect();
            (!digests.is_empty()).then(|| text::join(digests, " "))
        };
        let on = |set: bool| set.then(|| "on".to_owned());
        let keyed = [
            ("workspace", options.workspace_mib.map(|mib| mib.to_string())),
            (
                "optimization_level",
                (options.optimization_level != DEFAULT_OPTIMIZATION_LEVEL)
                    .then(|| options.optimization_level.to_string()),
            ),
            ("sparsity", on(options.sparsity)),
            ("tf32", (!options.tf32).then(|| "off".to_owned())),
            ("refit", on(options.refit)),
            ("version_compatible", on(options.version_compatible)),
            (
                "builder_args",
                (!options.builder_args.is_empty())
                    .then(|| serde_json::json!(options.builder_args).to_string()),
            ),
            (
                "builder_arg_files",
                (!sources.argument_files.is_empty())
                    .then(|| text::join(sources.argument_files.iter().map(|file| &file.digest), " ")),
            ),
            ("plugins", digests(&sources.plugins)),
            ("calibration", calibration.map(|file| file.digest.to_string())),
        ];
        let mut keyed: BTreeMap<String, String> =
            keyed.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        keyed.extend(rewrite.iter().flat_map(rewrite::Steps::key_parts));

        let identity = Identity {
            key_version: identity::KEY_VERSION,
            onnx: sources.onnx.digest.clone(),
            external_data: sources.external_data.iter().map(|file| file.digest.clone()).collect(),
            runtime: target.runtime,
            runtime_version: target.version,
            hardware,
            platform: format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
            precision: precision.effective,
            precision_method: precision.method(),
            options: keyed,
        };
        Ok(Self {
            family: identity.family(),
            identity,
            target,
            shapes,
            precision,
            options,
            plugins: sources.plugins.iter().map(|file| file.path.clone()).collect(),
            calibration: calibration.map(|file| file.path.clone()),
            rewrite,
        })
    }

    /// Names the timing cache. Timings hold for one GPU model and one TensorRT, whatever the model.
    pub fn timing_key(&self) -> Digest {
        Digest::of_json(&(
            self.target.runtime,
            self.target.version,
            &self.target.gpu,
            &self.identity.platform,
        ))
    }
}

/// The hardware as the key holds it, and the lowest compute capability that it includes.
fn hardware(target: &Target, options: &BuildOptions) -> Result<(String, ComputeCapability)> {
    let Some(gpu) = &target.gpu else {
        let supported = RTX_TARGETS.map(|(major, minor)| ComputeCapability(major, minor));
        if let Some(other) = options.compute_capabilities.iter().find(|&asked| !supported.contains(asked)) {
            bail!(
                Invalid,
                "TensorRT-RTX has no compute capability {other}; choose from {}",
                text::join(supported, ", ")
            );
        }
        return Ok(match options.compute_capabilities.first() {
            Some(&lowest) => (format!("RTX {}", text::join(&options.compute_capabilities, ",")), lowest),
            None => ("RTX default".into(), AMPERE),
        });
    };
    let own = gpu.compute_capability;
    let (name, level, (major, minor), lowest) = match options.hardware_compatibility {
        HardwareCompatibility::None => return Ok((gpu.to_string(), own)),
        HardwareCompatibility::AmperePlus => ("ampere+".to_owned(), AMPERE, (8, 6), AMPERE),
        HardwareCompatibility::SameComputeCapability => {
            (format!("compute capability {own}"), own, (10, 9), ComputeCapability(7, 5))
        }
    };
    if own < lowest || !target.at_least(major, minor) {
        bail!(
            Invalid,
            "that hardware compatibility needs compute capability {lowest} and TensorRT {major}.{minor}, \
             not {own} and {}; drop --hardware-compatibility",
            target.version
        );
    }
    Ok((name, level))
}

fn check_runtime(target: &Target, options: &BuildOptions, shapes: &Shapes) -> Result<()> {
    let rtx = target.runtime == Runtime::TensorrtRtx;
    let refusal = if !target.at_least(8, 6) {
        "is older than 8.6, the first that is supported; upgrade it"
    } else if shapes.profiles.len() > 1 && !target.at_least(10, 0) {
        "builds one profile only; merge `profiles` into one, or upgrade to TensorRT 10"
    } else if rtx && options.hardware_compatibility != HardwareCompatibility::None {
        "has no hardware-compatibility level; choose its GPUs with --compute-capability"
    } else if !rtx && !options.compute_capabilities.is_empty() {
        "builds for the GPU at hand; --compute-capability is for --runtime tensorrt-rtx"
    } else {
        return Ok(());
    };
    bail!(Invalid, "{} {refusal}", target.runtime_text())
}
