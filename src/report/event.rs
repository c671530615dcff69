//! Everything that a program can learn from a run. Text markers and JSON are two renderings of it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::recipe::Precision;

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    ResolveOk {
        label: &'a str,
        #[serde(serialize_with = "lossy")]
        path: &'a Path,
    },
    ResolveMiss {
        label: &'a str,
    },
    ResolveAmbiguous {
        label: &'a str,
        #[serde(serialize_with = "all_lossy")]
        candidates: &'a [PathBuf],
    },
    Wait {
        model: &'a str,
        text: &'a str,
    },
    Decision {
        model: &'a str,
        decision: Decision,
        #[serde(serialize_with = "lossy")]
        stem: &'a OsStr,
        batch: u64,
        /// The batch of the plan, which a compatible hit may have larger.
        plan_batch: u64,
        #[serde(serialize_with = "lossy")]
        plan: &'a Path,
    },
    Reason {
        model: &'a str,
        code: &'static str,
        text: &'a str,
    },
    Precision {
        model: &'a str,
        requested: Precision,
        effective: Precision,
        text: &'a str,
    },
    Ready {
        model: &'a str,
        #[serde(serialize_with = "lossy")]
        plan: &'a Path,
    },
    Live {
        model: &'a str,
        #[serde(serialize_with = "lossy")]
        plan: &'a Path,
    },
    Failed {
        model: &'a str,
        status: u8,
        text: &'a str,
    },
}

fn lossy<S: Serializer>(text: &impl AsRef<OsStr>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&text.as_ref().to_string_lossy())
}

fn all_lossy<S: Serializer>(paths: &&[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Decision {
    HitExact,
    HitCompat,
    Miss,
    Force,
}

/// Why a lookup missed, or where a hit came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    pub code: ReasonCode,
    pub text: String,
}

impl Reason {
    pub fn new(code: ReasonCode, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasonCode {
    NoEntry,
    ModelChanged,
    TensorrtChanged,
    GpuChanged,
    PrecisionChanged,
    OptionsChanged,
    ProfileNotCovered,
    ExactOnly,
    Corrupt,
    Remote,
    BuiltByPeer,
}

impl ReasonCode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoEntry => "no-entry",
            Self::ModelChanged => "model-changed",
            Self::TensorrtChanged => "tensorrt-changed",
            Self::GpuChanged => "gpu-changed",
            Self::PrecisionChanged => "precision-changed",
            Self::OptionsChanged => "options-changed",
            Self::ProfileNotCovered => "profile-not-covered",
            Self::ExactOnly => "exact-only",
            Self::Corrupt => "corrupt",
            Self::Remote => "remote",
            Self::BuiltByPeer => "built-by-peer",
        }
    }
}
