//! Which precision a build really gets, and how it is reached.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::onnx::Model;
use crate::target::{ComputeCapability, Target};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Fp32,
    #[default]
    Fp16,
    Bf16,
    Int8,
    Fp8,
    Int4,
}

impl Precision {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Fp16 => "fp16",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
            Self::Int4 => "int4",
        }
    }

    fn is_quantized(self) -> bool {
        self >= Self::Int8
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub effective: Precision,
    /// Why `effective` is not what was asked for.
    pub reason: Option<String>,
    /// The builder's precision switches, on a runtime that has them.
    pub flags: BTreeSet<Precision>,
    /// The graph's own types decide, on a runtime where that is optional.
    pub strongly_typed: bool,
    /// The graph is first converted to this half-precision type.
    pub convert: Option<Precision>,
    /// The graph's Q/DQ nodes are first taken out, since the target cannot run them.
    pub dequantize: bool,
    pub calibrated: bool,
}

impl Choice {
    /// How the precision is reached, as the key holds it.
    pub fn method(&self) -> String {
        let steps = [
            self.dequantize.then(|| "dequantize".to_owned()),
            self.convert.map(|half| format!("convert:{half}")),
            (!self.flags.is_empty()).then(|| format!("flags:{}", crate::text::join(&self.flags, "+"))),
            self.calibrated.then(|| "calibrated".to_owned()),
            self.strongly_typed.then(|| "strongly-typed".to_owned()),
        ];
        let steps: Vec<String> = steps.into_iter().flatten().collect();
        if steps.is_empty() { "as-is".into() } else { steps.join(" ") }
    }
}

pub struct Circumstances<'a> {
    pub model: &'a Model,
    pub target: &'a Target,
    /// Of the oldest GPU that the plan must run on.
    pub capability: ComputeCapability,
    pub has_calibration: bool,
}

pub fn choose(requested: Precision, given: &Circumstances<'_>) -> Choice {
    let quantized = &given.model.weights.quantized;
    let mut obstacles = Vec::new();
    let mut choice = match quantized.iter().find_map(|&kind| given.unsupported(kind)) {
        None if !quantized.is_empty() => given.quantized(requested, &mut obstacles),
        None => given.step_down(requested, &mut obstacles),
        Some(obstacle) => {
            obstacles.push(format!("{obstacle}, so the model's Q/DQ nodes are taken out"));
            let start = if requested.is_quantized() { Precision::Fp16 } else { requested };
            Choice { dequantize: true, ..given.step_down(start, &mut obstacles) }
        }
    };
    choice.reason = (choice.effective != requested).then(|| obstacles.join("; "));
    choice
}

impl Circumstances<'_> {
    /// Why the GPU or the runtime cannot compute in this precision.
    fn unsupported(&self, precision: Precision) -> Option<String> {
        let (capability, (major, minor)) = match precision {
            Precision::Fp32 => return None,
            Precision::Int8 => (ComputeCapability(6, 1), (8, 0)),
            Precision::Fp16 => (ComputeCapability(7, 0), (8, 0)),
            Precision::Bf16 => (ComputeCapability(8, 0), (9, 0)),
            Precision::Fp8 => (ComputeCapability(8, 9), (8, 6)),
            Precision::Int4 => (ComputeCapability(8, 9), (10, 1)),
        };
        if !self.target.at_least(major, minor) {
            Some(format!("{precision} needs TensorRT {major}.{minor}, not {}", self.target.version))
        } else if self.capability < capability {
            Some(format!(
                "{precision} needs compute capability {capability}, and the plan must run on {}",
                self.capability
            ))
        } else {
            None
        }
    }

    /// A model with Q/DQ nodes has its precision, whatever is asked.
    fn quantized(&self, requested: Precision, obstacles: &mut Vec<String>) -> Choice {
        let kinds = &self.model.weights.quantized;
        let effective = kinds.get(&requested).or(kinds.last()).copied().unwrap_or(requested);
        obstacles.push(format!("the model is already quantized to {effective} by its Q/DQ nodes"));
        let mut choice = Choice { effective, ..Choice::default() };
        if self.target.is_strongly_typed() {
            return choice;
        }
        // TensorRT refuses the switches for FP8 and INT8 together.
        if kinds.len() > 1 && self.target.at_least(10, 0) {
            choice.strongly_typed = true;
        } else {
            choice.flags = self.with_half(kinds.clone(), requested);
        }
        choice
    }

    /// Layers that are not quantized may run in FP16, unless FP32 was asked for.
    fn with_half(&self, mut flags: BTreeSet<Precision>, requested: Precision) -> BTreeSet<Precision> {
        if requested != Precision::Fp32 && self.unsupported(Precision::Fp16).is_none() {
            flags.insert(Precision::Fp16);
        }
        flags
    }

    /// The first of the requested precision, FP16 and FP32 that a model without Q/DQ nodes can have.
    fn step_down(&self, requested: Precision, obstacles: &mut Vec<String>) -> Choice {
        let ladder =
            if requested > Precision::Fp16 { vec![requested, Precision::Fp16] } else { vec![requested] };
        for precision in ladder {
            match self.unsupported(precision).or_else(|| self.unreachable(precision)) {
                Some(obstacle) => obstacles.push(obstacle),
                None => return self.reach(precision),
            }
        }
        self.reach(self.model.weights.half.unwrap_or(Precision::Fp32))
    }

    fn unreachable(&self, precision: Precision) -> Option<String> {
        let (strong, weights) = (self.target.is_strongly_typed(), &self.model.weights);
        match (precision, weights.half) {
            (Precision::Int8, _) if self.has_calibration && !strong => None,
            (Precision::Int8, _) if strong => Some(format!(
                "int8 needs Q/DQ nodes in the model, as {} takes no calibration cache",
                self.target.runtime_text()
            )),
            (Precision::Int8, _) => Some("int8 needs Q/DQ nodes in the model or a calibration cache".into()),
            (Precision::Fp8 | Precision::Int4, _) => {
                Some(format!("{precision} needs Q/DQ nodes in the model"))
            }
            (_, Some(half)) => (half != precision).then(|| format!("the model is already {half}")),
            (Precision::Fp16 | Precision::Bf16, None) if strong && weights.only_in_functions => Some(
                "the model's layers are inside ONNX functions, which are not converted; inline them".into(),
            ),
            (Precision::Fp16 | Precision::Bf16, None) if strong && self.model.opset < 7 => {
                Some(format!("opset {} is too old to convert; export at opset 7 or later", self.model.opset))
            }
            (_, None) => None,
        }
    }

    fn reach(&self, effective: Precision) -> Choice {
        let plain = Choice { effective, ..Choice::default() };
        match (effective, self.target.is_strongly_typed()) {
            (Precision::Fp32, _) => plain,
            (_, true) => {
                Choice { convert: Some(effective).filter(|_| self.model.weights.half.is_none()), ..plain }
            }
            (Precision::Int8, false) => {
                Choice { flags: self.with_half([effective].into(), effective), calibrated: true, ..plain }
            }
            (_, false) => Choice { flags: [effective].into(), ..plain },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Precision::*;
    use super::*;
    use crate::onnx::Weights;
    use crate::target::Runtime;

    #[test]
    fn each_request_gets_the_best_precision_that_is_real() {
        let plain = Weights::default;
        let quantized =
            |kinds: &[Precision]| Weights { quantized: kinds.iter().copied().collect(), ..plain() };
        let half = || Weights { half: Some(Fp16), ..plain() };
        #[rustfmt::skip]
        let table = [
            (Fp16, plain(), "10.3.0.26", "8.9", false, "fp16 flags:fp16"),
            (Fp16, plain(), "11.1.0.106", "8.9", false, "fp16 convert:fp16"),
            (Fp16, plain(), "10.3.0.26", "6.1", false, "fp32 as-is"),
            (Fp32, plain(), "11.1.0.106", "8.9", false, "fp32 as-is"),
            (Bf16, plain(), "8.6.1", "8.9", false, "fp16 flags:fp16"),
            (Bf16, plain(), "11.1.0.106", "7.5", false, "fp16 convert:fp16"),
            (Bf16, plain(), "11.1.0.106", "8.0", false, "bf16 convert:bf16"),
            (Int8, plain(), "10.3.0.26", "8.9", false, "fp16 flags:fp16"),
            (Int8, plain(), "10.3.0.26", "8.9", true, "int8 flags:fp16+int8 calibrated"),
            (Int8, plain(), "11.1.0.106", "8.9", true, "fp16 convert:fp16"),
            (Fp8, plain(), "10.3.0.26", "9.0", false, "fp16 flags:fp16"),
            (Fp16, half(), "11.1.0.106", "8.9", false, "fp16 as-is"),
            (Fp32, half(), "11.1.0.106", "8.9", false, "fp16 as-is"),
            (Bf16, half(), "10.3.0.26", "8.9", false, "fp16 flags:fp16"),
            (Fp16, quantized(&[Int8]), "10.3.0.26", "8.9", false, "int8 flags:fp16+int8"),
            (Fp32, quantized(&[Int8]), "8.6.1", "8.9", false, "int8 flags:int8"),
            (Fp8, quantized(&[Fp8]), "11.1.0.106", "8.9", false, "fp8 as-is"),
            (Fp8, quantized(&[Fp8]), "11.1.0.106", "8.6", false, "fp16 dequantize convert:fp16"),
            (Int4, quantized(&[Int4]), "10.0.1.6", "8.9", false, "fp16 dequantize flags:fp16"),
            (Fp8, quantized(&[Int8, Fp8]), "10.3.0.26", "9.0", false, "fp8 strongly-typed"),
            (Fp16, Weights { only_in_functions: true, ..plain() }, "11.1.0.106", "8.9", false, "fp32 as-is"),
        ];
        for (requested, weights, version, capability, has_calibration, expected) in table {
            let model = Model { weights, opset: 17, ..Model::default() };
            let target = Target { runtime: Runtime::Tensorrt, version: version.parse().unwrap(), gpu: None };
            let given = Circumstances {
                model: &model,
                target: &target,
                capability: capability.parse().unwrap(),
                has_calibration,
            };
            let choice = choose(requested, &given);
            assert_eq!(
                format!("{} {}", choice.effective, choice.method()),
                expected,
                "{requested} on {version}, {capability}"
            );
            assert_eq!(choice.reason.is_some_and(|reason| !reason.is_empty()), choice.effective != requested);
        }
    }
}
