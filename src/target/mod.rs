//! Which TensorRT will load the plan, and on which GPU. Unknown is an error, never a wildcard.

mod gpu;
mod library;
pub mod probe;
mod version;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Mutex;

pub use gpu::{ComputeCapability, Device, Gpu};
pub use library::{Library, find_polygraphy};
use serde::{Deserialize, Serialize};
pub use version::Version;

use crate::cache::Memos;
use crate::error::{Result, bail};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Runtime {
    #[default]
    Tensorrt,
    TensorrtRtx,
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tensorrt => "TensorRT",
            Self::TensorrtRtx => "TensorRT-RTX",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TargetRequest {
    pub runtime: Runtime,
    pub library: Option<PathBuf>,
    pub device: u32,
    /// These two state a target for lookups, in place of a probe.
    pub stated_version: Option<Version>,
    pub stated_gpu: Option<Gpu>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub runtime: Runtime,
    pub version: Version,
    /// `None` for TensorRT-RTX, whose plans are portable.
    pub gpu: Option<Gpu>,
}

impl Target {
    /// Whether precision comes from the ONNX file alone.
    pub fn is_strongly_typed(&self) -> bool {
        self.at_least(11, 0)
    }

    /// Compares with a version of standard TensorRT. TensorRT-RTX counts as newer than any.
    pub fn at_least(&self, major: u32, minor: u32) -> bool {
        self.runtime == Runtime::TensorrtRtx || (self.version.major, self.version.minor) >= (major, minor)
    }

    /// Such as `TensorRT 10.3.0.26`.
    pub fn runtime_text(&self) -> String {
        format!("{} {}", self.runtime, self.version)
    }
}

/// What a build would really run on.
pub struct Machine {
    pub library: Library,
    pub device: Option<Device>,
}

type Answers<K, V> = Mutex<HashMap<K, Result<V>>>;

/// Asks each question once, however many models need the answer.
pub struct Prober<'a> {
    memos: &'a Memos,
    libraries: Answers<(Runtime, Option<PathBuf>), Library>,
    devices: Answers<u32, Device>,
}

impl<'a> Prober<'a> {
    pub fn new(memos: &'a Memos) -> Self {
        Self { memos, libraries: Mutex::default(), devices: Mutex::default() }
    }

    pub fn target(&self, request: &TargetRequest) -> Result<Target> {
        let version = match request.stated_version {
            Some(version)
                if version.build.is_none()
                    && (request.runtime == Runtime::TensorrtRtx || version.major >= 10) =>
            {
                bail!(
                    Other,
                    "--tensorrt-version {version} lacks its build number; all four parts must match, as in 10.3.0.26"
                )
            }
            // The libraries before 10.0 do not tell their build number, so no key holds it.
            Some(version) if request.runtime == Runtime::Tensorrt && version.major < 10 => {
                Version { build: None, ..version }
            }
            Some(version) => version,
            None => self.library(request)?.version,
        };
        let gpu = match (request.runtime, &request.stated_gpu) {
            (Runtime::TensorrtRtx, _) => None,
            (Runtime::Tensorrt, Some(gpu)) => Some(gpu.clone()),
            (Runtime::Tensorrt, None) => Some(self.device(request.device)?.gpu),
        };
        Ok(Target { runtime: request.runtime, version, gpu })
    }

    /// The machine, if it is the target: a stated target never labels a build that the probe contradicts.
    pub fn machine(&self, request: &TargetRequest, target: &Target) -> Result<Machine> {
        let library = self.library(request)?;
        if library.version != target.version {
            let (stated, found) = (target.version, library.version);
            bail!(
                Other,
                "--tensorrt-version says {stated}, but this machine has {found}; build where they agree"
            );
        }
        let Some(stated) = &target.gpu else { return Ok(Machine { library, device: None }) };
        let device = self.device(request.device)?;
        if device.gpu != *stated {
            bail!(Other, "--gpu says {stated}, but this machine has {}; build where they agree", device.gpu);
        }
        Ok(Machine { library, device: Some(device) })
    }

    pub fn library(&self, request: &TargetRequest) -> Result<Library> {
        once(&self.libraries, (request.runtime, request.library.clone()), || {
            library::identify(request.runtime, request.library.as_deref(), self.memos)
        })
    }

    pub fn device(&self, ordinal: u32) -> Result<Device> {
        once(&self.devices, ordinal, || gpu::identify(ordinal, self.memos))
    }
}

fn once<K: Eq + std::hash::Hash, V: Clone>(
    answers: &Answers<K, V>,
    question: K,
    ask: impl FnOnce() -> Result<V>,
) -> Result<V> {
    let mut answers = answers.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    answers.entry(question).or_insert_with(ask).clone()
}
