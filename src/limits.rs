//! Bounds on input, far above real use. Past them comes a quick refusal instead of a hang or a crash.

/// Protocol Buffers stop at 2 GiB; larger models keep their weights in external files.
pub const ONNX_BYTES: u64 = 1 << 31;
/// Graphs inside `If`, `Loop` and `Scan` nodes.
pub const ONNX_GRAPH_DEPTH: usize = 64;
/// One name or path inside an ONNX file.
pub const ONNX_STRING_BYTES: u64 = 64 << 10;
/// Inputs and outputs of a model, initializers listed as inputs included; also external-data files.
pub const ONNX_LIST_ITEMS: usize = 100_000;
/// Axes of one tensor as declared. TensorRT's own limit of 8 is checked later, with a better message.
pub const ONNX_RANK: usize = 64;
/// Nodes, attributes and tensors that the rewriter holds in memory.
pub const ONNX_REWRITE_ITEMS: usize = 5_000_000;

/// A manifest, a LoRA map or a config template.
pub const MANIFEST_BYTES: u64 = 1 << 20;
pub const MANIFEST_DEPTH: usize = 64;
/// Values in a manifest once its aliases are expanded.
pub const MANIFEST_VALUES: usize = 500_000;

pub const CONFIG_BYTES: u64 = 4 << 20;
pub const CONFIG_DEPTH: usize = 64;

/// A cache record, memo, remote index or lease.
pub const RECORD_BYTES: u64 = 16 << 20;
/// The longest axis, and so the largest batch. TensorRT before 10.12 has 32-bit dimensions.
pub const AXIS: u64 = i32::MAX as u64;
pub const TIMING_CACHE_BYTES: u64 = 1 << 30;
/// The JSON header of a safetensors file.
pub const ADAPTER_HEADER_BYTES: u64 = 64 << 20;
