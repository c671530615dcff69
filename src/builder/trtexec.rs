//! NVIDIA's `trtexec`, from 8.6 to 11.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{Build, Builder, command_with, corners};
use crate::error::Result;
use crate::fsx::paths;
use crate::recipe::{HardwareCompatibility, Precision, Recipe};
use crate::target::{Library, Runtime, Version};
use crate::text;

struct Trtexec {
    program: PathBuf,
    /// Decides its flags. The library that it loads may be another release of the same major version.
    version: Version,
}

pub fn find(runtime: Runtime, library: &Library) -> Result<Box<dyn Builder>, String> {
    if runtime != Runtime::Tensorrt {
        return Err(format!("does not serve {runtime}"));
    }
    let usual = ["/usr/src/tensorrt/bin", "/opt/tensorrt/bin", "/usr/bin"].map(PathBuf::from);
    let program = paths::find_program("trtexec", &usual).ok_or("not found")?;
    // There is no --version, but --help prints the banner before any CUDA call.
    let help = command_with(&program, library).arg("--help").stdin(Stdio::null()).output();
    let help = help.map_err(|problem| format!("{} cannot be started: {problem}", program.display()))?;
    let version = banner_version(&String::from_utf8_lossy(&help.stdout)).ok_or_else(|| {
        format!("{} printed no version: {}", program.display(), String::from_utf8_lossy(&help.stderr).trim())
    })?;
    if version.major != library.version.major {
        return Err(format!(
            "{} is version {version}, but the library is {}",
            program.display(),
            library.version
        ));
    }
    Ok(Box::new(Trtexec { program, version }))
}

fn banner_version(output: &str) -> Option<Version> {
    let banner = output.lines().find(|line| line.starts_with("&&&& RUNNING"))?;
    Some(Version::decode(banner.split_once("[TensorRT v")?.1.split_once(']')?.0.parse().ok()?))
}

impl Builder for Trtexec {
    fn name(&self) -> &'static str {
        "trtexec"
    }

    fn program(&self) -> &Path {
        &self.program
    }

    fn refusal(&self, recipe: &Recipe) -> Option<String> {
        let needs = |major, minor, what: &str| {
            ((self.version.major, self.version.minor) < (major, minor))
                .then(|| format!("version {} has no {what}", self.version))
        };
        let unwritable = recipe
            .shapes
            .profiles
            .iter()
            .flat_map(|profile| profile.keys())
            .find(|name| name.contains([',', '\'', '\0']));
        let same_capability =
            recipe.options.hardware_compatibility == HardwareCompatibility::SameComputeCapability;
        (unwritable.map(|name| format!("its shape flags cannot spell the input {name}")))
            .or_else(|| needs(8, 6, "--skipInference"))
            .or_else(|| needs(10, 1, "--int4").filter(|_| recipe.precision.flags.contains(&Precision::Int4)))
            .or_else(|| needs(10, 9, "sameComputeCapability").filter(|_| same_capability))
    }

    fn command(&self, build: &Build<'_>) -> Result<Command> {
        let Recipe { options, precision, shapes, plugins, .. } = build.recipe;
        let with_path = |flag: &str, path: &Path| {
            [flag.as_ref(), "=".as_ref(), path.as_os_str()].into_iter().collect::<OsString>()
        };
        let mut command = command_with(&self.program, &build.machine.library);
        command
            .arg(with_path("--onnx", build.onnx))
            .arg(with_path("--saveEngine", build.plan))
            .arg("--skipInference");

        // A static model takes no shape flags at all, and nothing may come between a --profile and its three.
        for (index, profile) in shapes.profiles.iter().enumerate().filter(|(_, profile)| !profile.is_empty())
        {
            command.args((shapes.profiles.len() > 1).then(|| format!("--profile={index}")));
            for (flag, inputs) in ["min", "opt", "max"].into_iter().zip(corners(profile)) {
                let specs = inputs.iter().map(|(name, sizes)| format!("{name}:{}", text::join(sizes, "x")));
                command.arg(format!("--{flag}Shapes={}", text::join(specs, ",")));
            }
        }
        command.args(precision.flags.iter().map(|flag| format!("--{flag}")));
        command.args(build.calibration.map(|path| with_path("--calib", path)));
        let switches = [
            (precision.strongly_typed, "--stronglyTyped"),
            (!options.tf32, "--noTF32"),
            (options.sparsity, "--sparsity=enable"),
            (options.refit, "--refit"),
            (options.version_compatible, "--versionCompatible"),
        ];
        command.args(switches.into_iter().filter_map(|(on, switch)| on.then_some(switch)));
        command.args(match options.hardware_compatibility {
            HardwareCompatibility::None => None,
            HardwareCompatibility::AmperePlus => Some("--hardwareCompatibilityLevel=ampere+"),
            HardwareCompatibility::SameComputeCapability => {
                Some("--hardwareCompatibilityLevel=sameComputeCapability")
            }
        });
        // A bare number of MiB is the only spelling that every version reads alike.
        command.args(options.workspace_mib.map(|mib| format!("--memPoolSize=workspace:{mib}")));
        command.arg(format!("--builderOptimizationLevel={}", options.optimization_level));
        command.args(plugins.iter().map(|path| with_path("--staticPlugins", path)));
        command.arg(with_path("--timingCacheFile", build.timing_cache));
        command.args(build.machine.device.as_ref().map(|device| format!("--device={}", device.ordinal)));
        command.args(options.builder_args.iter().flatten());
        Ok(command)
    }

    fn made_up_shape(&self) -> Option<&'static str> {
        Some("Automatically overriding shape to")
    }
}
