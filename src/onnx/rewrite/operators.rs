//! What conversion needs to know of each ONNX operator. One that is not here stays in FP32.

/// Which inputs share the floating-point type of the first output.
#[derive(Clone, Copy, PartialEq)]
pub enum Operands {
    All,
    Only(&'static [usize]),
}

impl Operands {
    pub fn contains(self, index: usize) -> bool {
        match self {
            Self::All => true,
            Self::Only(indices) => indices.contains(&index),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// Matrix products and convolutions: what half precision is for.
    Heavy,
    /// As safe in half precision as its inputs are, so it follows them.
    Light,
    /// Like `Light`, but TensorRT has no BF16 kernel for it.
    Spatial,
    /// Overflows, or must stay exact.
    Fp32,
}

const FIRST: Operands = Operands::Only(&[0]);

/// For operators whose first output has the type of their operands.
pub fn describe(op: &str) -> Option<(Class, Operands)> {
    Some(match op {
        "MatMul" | "Gemm" | "Conv" | "ConvTranspose" | "Einsum" => (Class::Heavy, Operands::All),

        "Add" | "Sub" | "Mul" | "Div" | "Max" | "Min" | "Neg" | "Abs" | "Clip" | "Concat" | "Relu"
        | "LeakyRelu" | "PRelu" | "Sigmoid" | "HardSigmoid" | "HardSwish" | "Tanh" | "Erf" | "Gelu"
        | "Elu" | "Selu" => (Class::Light, Operands::All),
        "Identity" | "Reshape" | "Transpose" | "Flatten" | "Squeeze" | "Unsqueeze" | "Slice" | "Split"
        | "Expand" | "Tile" | "Gather" | "GatherElements" | "GatherND" | "DepthToSpace" | "SpaceToDepth"
        | "Dropout" => (Class::Light, FIRST),
        "Where" => (Class::Light, Operands::Only(&[1, 2])),
        "Pad" => (Class::Light, Operands::Only(&[0, 2])),

        // The scales of a Resize are not among its operands, and so stay FP32.
        "MaxPool" | "AveragePool" | "Resize" => (Class::Spatial, FIRST),

        "BatchNormalization"
        | "InstanceNormalization"
        | "LayerNormalization"
        | "GroupNormalization"
        | "RMSNormalization"
        | "LpNormalization"
        | "MeanVarianceNormalization"
        | "LRN"
        | "Softmax"
        | "LogSoftmax"
        | "Softplus"
        | "Softsign"
        | "Mish"
        | "ReduceMean"
        | "ReduceSum"
        | "ReduceSumSquare"
        | "ReduceProd"
        | "ReduceMax"
        | "ReduceMin"
        | "ReduceL1"
        | "ReduceL2"
        | "ReduceLogSum"
        | "ReduceLogSumExp"
        | "GlobalAveragePool"
        | "GlobalMaxPool"
        | "CumSum"
        | "Pow"
        | "Sqrt"
        | "Exp"
        | "Log"
        | "Reciprocal"
        | "Sin"
        | "Cos"
        | "Tan"
        | "Atan"
        | "Floor"
        | "Ceil"
        | "Round"
        | "Sign"
        | "Mod"
        | "Range"
        | "TopK"
        | "Trilu"
        | "Upsample"
        | "GridSample"
        | "RoiAlign"
        | "LSTM"
        | "GRU"
        | "RNN" => (Class::Fp32, FIRST),
        "Sum" | "Mean" => (Class::Fp32, Operands::All),
        "ScatterND" | "ScatterElements" => (Class::Fp32, Operands::Only(&[0, 2])),
        "CastLike" => (Class::Fp32, Operands::Only(&[1])),
        _ => return None,
    })
}

/// Whether this output is of integers or booleans, whatever goes in.
pub fn never_float(op: &str, output: usize) -> bool {
    match op {
        "MaxPool" | "TopK" | "Dropout" => output > 0,
        "Shape" | "Size" | "NonZero" | "ArgMax" | "ArgMin" | "NonMaxSuppression" | "Equal" | "Less"
        | "LessOrEqual" | "Greater" | "GreaterOrEqual" | "Not" | "And" | "Or" | "Xor" | "IsNaN" | "IsInf" => {
            true
        }
        _ => false,
    }
}

/// Whether the result is small however large the input.
pub fn is_bounded(op: &str) -> bool {
    matches!(op, "Softmax" | "Sigmoid" | "HardSigmoid" | "Tanh" | "Erf" | "Sin" | "Cos" | "Sign")
        || op.ends_with("Normalization")
}

/// Whether it takes any floating-point type with the same result.
pub fn takes_any_float(op: &str) -> bool {
    matches!(op, "Shape" | "Size" | "Cast")
}
