//! Everything but shapes that decides whether a plan is right and loadable.
//!
//! The family is the digest of this struct's JSON, so its fields, their order and their spelling are
//! frozen for key version 1. A new build option goes into `options`, and only when it is set, which
//! leaves every existing key as it is.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Precision;
use crate::fsx::digest::Digest;
use crate::onnx::rewrite::REWRITER_OPTION;
use crate::report::{Reason, ReasonCode};
use crate::target::{Runtime, Version};
use crate::text;

pub const KEY_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub key_version: u32,
    pub onnx: Digest,
    /// In the order of their names, which the ONNX file holds.
    pub external_data: Vec<Digest>,
    pub runtime: Runtime,
    pub runtime_version: Version,
    /// The GPU, the hardware-compatibility level, or TensorRT-RTX's target list.
    pub hardware: String,
    pub platform: String,
    pub precision: Precision,
    pub precision_method: String,
    pub options: BTreeMap<String, String>,
}

impl Identity {
    pub fn family(&self) -> Digest {
        Digest::of_json(self)
    }

    pub fn runtime_text(&self) -> String {
        format!("{} {}", self.runtime, self.runtime_version)
    }

    /// One reason for each part that differs from `before`.
    pub fn changes_since(&self, before: &Self) -> Vec<Reason> {
        let mut reasons = Vec::new();
        if self.onnx != before.onnx {
            let text = format!("the ONNX file was {} and is now {}", before.onnx.short(), self.onnx.short());
            reasons.push(Reason::new(ReasonCode::ModelChanged, text));
        } else if self.external_data != before.external_data {
            reasons.push(Reason::new(ReasonCode::ModelChanged, "its external weights differ"));
        }
        let mut compare = |code, describe: fn(&Self) -> String| {
            let (was, now) = (describe(before), describe(self));
            if was != now {
                reasons.push(Reason::new(code, format!("was {was}, now {now}")));
            }
        };
        compare(ReasonCode::TensorrtChanged, Self::runtime_text);
        compare(ReasonCode::GpuChanged, |it| format!("{} on {}", it.hardware, it.platform));
        compare(ReasonCode::PrecisionChanged, |it| format!("{} ({})", it.precision, it.precision_method));
        let names: BTreeSet<&String> = self.options.keys().chain(before.options.keys()).collect();
        let differs = |name: &&String| match (self.options.get(*name), before.options.get(*name)) {
            // The rewriter comes and goes with the precision or the adapters, which are named themselves.
            (None, _) | (_, None) if *name == REWRITER_OPTION => false,
            (now, was) => now != was,
        };
        let changed: Vec<_> = names.into_iter().filter(differs).collect();
        if !changed.is_empty() {
            reasons.push(Reason::new(
                ReasonCode::OptionsChanged,
                format!("these differ: {}", text::join(changed, ", ")),
            ));
        }
        reasons
    }
}
