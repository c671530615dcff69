//! ONNX files: what a model looks like from outside, and rewrites of its graph.

mod external;
pub mod rewrite;
mod scan;
pub mod schema;
pub mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

pub use external::external_path;
pub use scan::read;
use serde::{Deserialize, Serialize};

use crate::recipe::Precision;
use crate::text;

/// All that a decision needs to know of a model. It follows from the bytes of the ONNX file alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// Without the initializers that are listed as inputs.
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub opset: u64,
    /// Each external-data file, with the size that it must have at least.
    pub external_files: BTreeMap<String, u64>,
    pub weights: Weights,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Weights {
    /// The types that its Q/DQ nodes quantize to.
    pub quantized: BTreeSet<Precision>,
    /// The half-precision type that most of its floating-point weights have, if any.
    pub half: Option<Precision>,
    /// All its matrix products and convolutions are inside local functions, out of the rewriter's reach.
    pub only_in_functions: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    pub name: String,
    pub data_type: DataType,
    /// `None` where the file does not say.
    pub shape: Option<Vec<Axis>>,
}

impl Tensor {
    pub fn axes(&self) -> &[Axis] {
        self.shape.as_deref().unwrap_or_default()
    }

    pub fn is_dynamic(&self) -> bool {
        self.axes().iter().any(|axis| !matches!(axis, Axis::Fixed(_)))
    }

    /// Such as `[batch,3,?,224]`.
    pub fn shape_text(&self) -> String {
        self.shape
            .as_ref()
            .map_or("(shape not declared)".into(), |axes| format!("[{}]", text::join(axes, ",")))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Axis {
    Fixed(u64),
    Named(String),
    Unnamed,
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => name.fmt(f),
            Self::Unnamed => f.write_str("?"),
        }
    }
}

/// `TensorProto.DataType`. Zero stands for anything that is not a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataType(pub u32);

impl DataType {
    pub const FLOAT: Self = Self(1);
    pub const UINT8: Self = Self(2);
    pub const INT8: Self = Self(3);
    pub const INT32: Self = Self(6);
    pub const INT64: Self = Self(7);
    pub const BOOL: Self = Self(9);
    pub const FLOAT16: Self = Self(10);
    pub const DOUBLE: Self = Self(11);
    pub const BFLOAT16: Self = Self(16);
    pub const FLOAT8E4M3FN: Self = Self(17);
    pub const UINT4: Self = Self(21);
    pub const INT4: Self = Self(22);

    pub fn from_wire(number: u64) -> Self {
        Self(u32::try_from(number).unwrap_or(0))
    }

    /// The precision that a model quantized to this type has.
    fn quantization(self) -> Option<Precision> {
        match self {
            Self::INT8 | Self::UINT8 => Some(Precision::Int8),
            Self::FLOAT8E4M3FN => Some(Precision::Fp8),
            Self::INT4 | Self::UINT4 => Some(Precision::Int4),
            _ => None,
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: &str = "non-tensor FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 \
            UINT64 COMPLEX64 COMPLEX128 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ UINT4 INT4";
        match NAMES.split_whitespace().nth(self.0 as usize) {
            Some(name) => f.pad(name),
            None => write!(f, "type {}", self.0),
        }
    }
}
