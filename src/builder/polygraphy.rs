//! NVIDIA's Polygraphy, for a TensorRT that was installed with pip and so has no trtexec.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Build, Builder, command_with, corners, select_device};
use crate::error::Result;
use crate::recipe::{HardwareCompatibility, Precision, Recipe};
use crate::target::{Library, Runtime, find_polygraphy};
use crate::text;

struct Polygraphy {
    program: PathBuf,
}

pub fn find(_: Runtime, _: &Library) -> Result<Box<dyn Builder>, String> {
    Ok(Box::new(Polygraphy { program: find_polygraphy().ok_or("not found")? }))
}

impl Builder for Polygraphy {
    fn name(&self) -> &'static str {
        "polygraphy"
    }

    fn program(&self) -> &Path {
        &self.program
    }

    fn refusal(&self, recipe: &Recipe) -> Option<String> {
        let mut inputs = recipe.shapes.profiles.iter().flat_map(|profile| profile.keys());
        if let Some(name) = inputs.find(|name| name.starts_with('-') || name.contains(['[', '*', '?', '\0']))
        {
            Some(format!("its shape flags cannot spell the input {name}"))
        } else if recipe.precision.flags.contains(&Precision::Int4) {
            Some("it has no switch for INT4".into())
        } else if recipe.target.runtime == Runtime::TensorrtRtx && !recipe.options.tf32 {
            Some("it cannot turn TF32 off under TensorRT-RTX".into())
        } else {
            None
        }
    }

    fn command(&self, build: &Build<'_>) -> Result<Command> {
        let Recipe { options, precision, shapes, plugins, target, .. } = build.recipe;
        let rtx = target.runtime == Runtime::TensorrtRtx;
        let mut command = command_with(&self.program, &build.machine.library);
        command.env("POLYGRAPHY_USE_TENSORRT_RTX", if rtx { "1" } else { "0" }).env("PYTHONUNBUFFERED", "1");
        select_device(&mut command, build.machine);
        command
            .arg("convert")
            .arg(build.onnx)
            .args(["--model-type", "onnx", "--convert-to", "trt", "-o"])
            .arg(build.plan);

        for profile in shapes.profiles.iter().filter(|profile| !profile.is_empty()) {
            for (flag, inputs) in ["min", "opt", "max"].into_iter().zip(corners(profile)) {
                command.arg(format!("--trt-{flag}-shapes"));
                command
                    .args(inputs.iter().map(|(name, sizes)| format!("{name}:[{}]", text::join(sizes, ","))));
            }
        }
        command.args(precision.flags.iter().map(|flag| format!("--{flag}")));
        if let Some(path) = build.calibration {
            command.arg("--calibration-cache").arg(path);
        }
        // Unlike TensorRT itself, Polygraphy has TF32 off unless asked.
        let switches = [
            (precision.strongly_typed || target.is_strongly_typed(), "--strongly-typed"),
            (options.tf32 && !rtx, "--tf32"),
            (options.sparsity, "--sparse-weights"),
            (options.refit, "--refittable"),
            (options.version_compatible, "--version-compatible"),
        ];
        command.args(switches.into_iter().filter_map(|(on, switch)| on.then_some(switch)));
        command.args(match options.hardware_compatibility {
            HardwareCompatibility::None => None,
            HardwareCompatibility::AmperePlus => Some("--hardware-compatibility-level=ampere_plus"),
            HardwareCompatibility::SameComputeCapability => {
                Some("--hardware-compatibility-level=same_compute_capability")
            }
        });
        if !options.compute_capabilities.is_empty() {
            command
                .arg("--compute-capabilities")
                .args(options.compute_capabilities.iter().map(ToString::to_string));
        }
        command.args(options.workspace_mib.map(|mib| format!("--pool-limit=workspace:{}", mib << 20)));
        command.arg(format!("--builder-optimization-level={}", options.optimization_level));
        if !plugins.is_empty() {
            command.arg("--plugins").args(plugins);
        }
        // TensorRT-RTX times nothing while it builds.
        if !rtx {
            command
                .arg("--load-timing-cache")
                .arg(build.timing_cache)
                .arg("--save-timing-cache")
                .arg(build.timing_cache);
        }
        // TensorRT's own default, which Polygraphy would raise to DETAILED.
        command.arg("--profiling-verbosity=layer_names_only");
        command.args(["--log-format", "no-colors"]).args(options.builder_args.iter().flatten());
        Ok(command)
    }

    fn made_up_shape(&self) -> Option<&'static str> {
        Some("provided; Will use")
    }
}
