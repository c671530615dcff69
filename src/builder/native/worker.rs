//! The body of `internal build`: the only code that calls TensorRT's builder.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;

use trtx::interfaces::MonitorProgress;
use trtx::trtx_sys::{self, Dims64};
use trtx::{
    BuilderConfig, BuilderFlag, HardwareCompatibilityLevel, LogHandler, Logger, MemoryPoolType, OnnxParser,
    OptProfileSelector, Severity,
};

use super::Order;
use crate::builder::corners;
use crate::builder::supervise::{PHASE_PREFIX, Phase};
use crate::error::{Error, Result, bail, error};
use crate::recipe::{BuildOptions, HardwareCompatibility};
use crate::target::probe;
use crate::{fsx, limits};

impl From<trtx::Error> for Error {
    fn from(problem: trtx::Error) -> Self {
        error!(BuildFailed, "{problem}")
    }
}

/// The major and minor version of the headers that the bindings were made from.
#[allow(unsafe_code)]
pub(super) fn bindings_version() -> (u32, u32) {
    // SAFETY: both are compiled into this binary, take nothing and return a constant.
    unsafe { (trtx_sys::get_tensorrt_major_version(), trtx_sys::get_tensorrt_minor_version()) }
}

fn say(line: &str) {
    let _ = std::io::stdout().write_all(format!("{line}\n").as_bytes());
}

struct Reporter;

impl LogHandler for Reporter {
    fn log(&self, severity: Severity, message: &str) {
        match severity {
            Severity::InternalError | Severity::Error => say(&format!("[E] {message}")),
            Severity::Warning => say(&format!("[W] {message}")),
            Severity::Info => say(&format!("[I] {message}")),
            Severity::Verbose => {}
        }
    }
}

impl Reporter {
    fn phase(phase: &Phase) {
        say(&format!("{PHASE_PREFIX}{}", serde_json::to_string(phase).unwrap_or_default()));
    }
}

impl MonitorProgress for Reporter {
    /// Phases nest in the order in which they start, so the parent's name is not needed.
    fn phase_start(&self, name: &str, _parent: Option<&str>, steps: i32) {
        Self::phase(&Phase::Start { name: name.into(), steps: steps.unsigned_abs().into() });
    }

    fn step_complete(&self, name: &str, step: i32) -> ControlFlow<()> {
        Self::phase(&Phase::Advance { name: name.into(), steps_done: u64::from(step.unsigned_abs()) + 1 });
        ControlFlow::Continue(())
    }

    fn phase_finish(&self, name: &str) {
        Self::phase(&Phase::Finish { name: name.into() });
    }
}

pub fn run(order: &Path) -> Result<()> {
    let order: Order = serde_json::from_slice(&fsx::read(order, limits::RECORD_BYTES)?)?;
    trtx::dynamically_load_tensorrt(Some(order.library.as_os_str()))?;
    trtx::dynamically_load_tensorrt_onnxparser(Some(order.parser.as_os_str()))?;
    for plugin in &order.plugins {
        // A plugin registers itself as it loads, and must stay loaded.
        std::mem::forget(
            probe::load(plugin.as_os_str())
                .map_err(|problem| error!(BuildFailed, "cannot load a plugin: {problem}"))?,
        );
    }
    let logger = Logger::new(Reporter)?;
    let mut builder = trtx::Builder::new(&logger)?;
    // No flag is needed: on both runtimes that these bindings serve, every network is strongly typed.
    let mut parser = OnnxParser::new(builder.create_network(0)?, &logger)?;
    parser.parse_from_file(&order.onnx.to_string_lossy(), Severity::Warning as i32)?;

    let mut config = builder.create_builder_config()?;
    configure(&mut config, &order.options)?;
    config.set_progress_monitor(Box::new(Reporter))?;
    for wanted in order.profiles.iter().filter(|profile| !profile.is_empty()) {
        let mut profile = builder.creata_optimization_profile()?;
        let selectors = [OptProfileSelector::kMIN, OptProfileSelector::kOPT, OptProfileSelector::kMAX];
        for (selector, inputs) in selectors.into_iter().zip(corners(wanted)) {
            for (name, sizes) in inputs {
                let sizes: Vec<i64> = sizes.into_iter().map(|size| size as i64).collect();
                if order.shape_tensors.iter().any(|tensor| tensor == name) {
                    profile.set_shape_values_v2(name, selector, &sizes)?;
                } else {
                    profile.set_dimensions(name, selector, &Dims64::from_slice(&sizes))?;
                }
            }
        }
        config.add_optimization_profile(&mut profile)?;
    }
    let plan = builder.build_serialized_network(parser.network_mut(), &mut config)?;
    if plan.is_empty() {
        bail!(BuildFailed, "TensorRT returned an empty plan");
    }
    fsx::create_new(&order.plan, fsx::PUBLIC_FILE)?.write_all(&plan)?;
    Ok(())
}

fn configure(config: &mut BuilderConfig<'_>, options: &BuildOptions) -> Result<()> {
    let flags = [
        (BuilderFlag::kTF32, options.tf32),
        (BuilderFlag::kSPARSE_WEIGHTS, options.sparsity),
        (BuilderFlag::kREFIT, options.refit),
        (BuilderFlag::kVERSION_COMPATIBLE, options.version_compatible),
    ];
    for (flag, on) in flags {
        if on { config.set_flag(flag) } else { config.clear_flag(flag) }
    }
    config.set_builder_optimization_level(options.optimization_level as i32);
    if let Some(mib) = options.workspace_mib {
        config.set_memory_pool_limit(MemoryPoolType::kWORKSPACE, (mib << 20) as usize);
    }
    match options.hardware_compatibility {
        HardwareCompatibility::None => {}
        HardwareCompatibility::AmperePlus => {
            config.set_hardware_compatibility_level(HardwareCompatibilityLevel::kAMPERE_PLUS)
        }
        HardwareCompatibility::SameComputeCapability => {
            config.set_hardware_compatibility_level(HardwareCompatibilityLevel::kSAME_COMPUTE_CAPABILITY);
        }
    }
    #[cfg(not(feature = "native-tensorrt"))]
    if !options.compute_capabilities.is_empty() {
        use trtx::ComputeCapability as Target;
        config.set_nb_compute_capabilities(options.compute_capabilities.len() as i32)?;
        for (capability, index) in options.compute_capabilities.iter().zip(0..) {
            let target = match (capability.0, capability.1) {
                (7, 5) => Target::kSM75,
                (8, 0) => Target::kSM80,
                (8, 6) => Target::kSM86,
                (8, 9) => Target::kSM89,
                (12, 0) => Target::kSM120,
                (12, 1) => Target::kSM121,
                _ => bail!(BuildFailed, "these bindings have no compute capability {capability}"),
            };
            config.set_compute_capability(target, index)?;
        }
    }
    Ok(())
}
