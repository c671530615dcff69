//! One pass over an ONNX file, in constant memory, that finds its signature and every external file.

use std::collections::{BTreeSet, HashSet};
use std::io::{Read, Seek};

use super::external::Reference;
use super::schema::{attribute, function, graph, model, node, opset, sparse_tensor, tensor, value_info};
use super::wire::{Reader, Span, Value};
use super::{Axis, DataType, Model, Tensor};
use crate::error::{Result, bail};
use crate::limits;
use crate::recipe::Precision;

/// Errors read as the rest of a sentence that starts with the file's name.
pub fn read(source: impl Read + Seek) -> Result<Model> {
    let mut reader = Reader::new(source)?;
    let mut message = reader.whole();
    refuse_impostors(&reader.bytes(Span { start: 0, end: message.end.min(256) })?)?;
    if message.len() > limits::ONNX_BYTES {
        bail!(Invalid, "is over 2 GiB, the limit of one ONNX file; save it with external data");
    }
    let mut scan = Scan { reader, model: Model::default(), seen: Seen::default() };
    let (mut graph, mut opsets) = (None, 0);
    while let Some(field) = scan.reader.next(&mut message)? {
        match (field.number, field.value) {
            (model::GRAPH, Value::Bytes(_)) if graph.is_some() => {
                bail!(
                    Invalid,
                    "holds two graphs, as when a download is appended to another; download it again"
                )
            }
            (model::GRAPH, Value::Bytes(span)) => graph = Some(span),
            (model::FUNCTIONS, Value::Bytes(span)) => scan.function(span)?,
            (model::OPSET_IMPORT, Value::Bytes(span)) => {
                opsets += 1;
                scan.model.opset = scan.model.opset.max(default_opset(&mut scan.reader, span)?);
            }
            _ => {}
        }
    }
    let Some(graph) = graph.filter(|_| opsets > 0) else {
        let missing = if graph.is_none() { "graph" } else { "opset" };
        bail!(Invalid, "has no {missing}: it is truncated or not an ONNX model; export or download it again");
    };
    scan.signature(graph)?;
    let heavy_in_functions = std::mem::take(&mut scan.seen.heavy_nodes);
    scan.graph(graph, 0)?;
    scan.model.weights.only_in_functions = heavy_in_functions && !scan.seen.heavy_nodes;
    Ok(scan.finish())
}

/// Names what a failed download usually leaves in place of a model.
fn refuse_impostors(head: &[u8]) -> Result<()> {
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    let what = match head {
        [] => "is empty (0 bytes); download or export it again",
        _ if text.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the model; run `git lfs pull`"
        }
        // A model starts with its IR version, and nothing below is a sound first field.
        [0x08, ..] => return Ok(()),
        _ if text.starts_with(b"<") => "is an HTML or XML page, probably a download error; download it again",
        _ if text.starts_with(b"{") => "is JSON text, probably a download error; download it again",
        [b'P', b'K', 3, 4, ..] => "is a ZIP archive, perhaps a PyTorch checkpoint; export it to ONNX",
        [0x1f, 0x8b, ..] => "is gzip-compressed; unpack it",
        [_, b't', b'r', b't', ..] => {
            "is a TensorRT plan, not an ONNX model; `cache import` adopts existing plans"
        }
        _ => return Ok(()),
    };
    bail!(Invalid, "{what}")
}

/// The version in an `opset_import`, or 0 if it is for another domain than ONNX's own.
fn default_opset(reader: &mut Reader<impl Read + Seek>, mut message: Span) -> Result<u64> {
    let (mut domain, mut version) = (String::new(), 0);
    while let Some(field) = reader.next(&mut message)? {
        match (field.number, field.value) {
            (opset::DOMAIN, Value::Bytes(span)) => domain = reader.string(span)?,
            (opset::VERSION, Value::Varint(number)) => version = number,
            _ => {}
        }
    }
    Ok(if matches!(domain.as_str(), "" | "ai.onnx") { version } else { 0 })
}

pub(super) fn check_depth(depth: usize) -> Result<()> {
    if depth > limits::ONNX_GRAPH_DEPTH {
        bail!(Invalid, "nests graphs deeper than the limit of {}", limits::ONNX_GRAPH_DEPTH);
    }
    Ok(())
}

/// Reads a `ValueInfoProto`.
pub(super) fn declared(reader: &mut Reader<impl Read + Seek>, mut message: Span) -> Result<Tensor> {
    let mut tensor = Tensor::default();
    while let Some(field) = reader.next(&mut message)? {
        match (field.number, field.value) {
            (value_info::NAME, Value::Bytes(span)) => tensor.name = reader.string(span)?,
            (value_info::TYPE, Value::Bytes(mut kinds)) => {
                while let Some(kind) = reader.next(&mut kinds)? {
                    if let (value_info::TENSOR_TYPE, Value::Bytes(span)) = (kind.number, kind.value) {
                        tensor_type(reader, span, &mut tensor)?;
                    }
                }
            }
            _ => {}
        }
    }
    Ok(tensor)
}

fn tensor_type(reader: &mut Reader<impl Read + Seek>, mut message: Span, tensor: &mut Tensor) -> Result<()> {
    while let Some(field) = reader.next(&mut message)? {
        match (field.number, field.value) {
            (value_info::ELEM_TYPE, Value::Varint(number)) => tensor.data_type = DataType::from_wire(number),
            (value_info::SHAPE, Value::Bytes(mut dims)) => {
                let axes = tensor.shape.get_or_insert_default();
                while let Some(dim) = reader.next(&mut dims)? {
                    if let (value_info::DIM, Value::Bytes(span)) = (dim.number, dim.value) {
                        axes.push(axis(reader, span)?);
                    }
                    if axes.len() > limits::ONNX_RANK {
                        bail!(
                            Invalid,
                            "declares a tensor with more axes than the limit of {}",
                            limits::ONNX_RANK
                        );
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// As TensorRT reads it: a negative size is dynamic, and an empty name is a fixed zero.
fn axis(reader: &mut Reader<impl Read + Seek>, mut message: Span) -> Result<Axis> {
    let mut axis = Axis::Unnamed;
    while let Some(field) = reader.next(&mut message)? {
        axis = match (field.number, field.value) {
            (value_info::DIM_VALUE, Value::Varint(size)) if (size as i64) < 0 => Axis::Unnamed,
            (value_info::DIM_VALUE, Value::Varint(size)) => Axis::Fixed(size),
            (value_info::DIM_PARAM, Value::Bytes(span)) if span.is_empty() => Axis::Fixed(0),
            (value_info::DIM_PARAM, Value::Bytes(span)) => Axis::Named(reader.string(span)?),
            _ => axis,
        };
    }
    Ok(axis)
}

struct Scan<R> {
    reader: Reader<R>,
    model: Model,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    heavy_nodes: bool,
    quantize_nodes: bool,
    /// The narrow types that tensors and Q/DQ nodes name.
    narrow_types: BTreeSet<Precision>,
    fp32_elements: u64,
    fp16_elements: u64,
    bf16_elements: u64,
}

impl<R: Read + Seek> Scan<R> {
    fn signature(&mut self, mut message: Span) -> Result<()> {
        while let Some(field) = self.reader.next(&mut message)? {
            let (list, span) = match (field.number, field.value) {
                (graph::INPUT, Value::Bytes(span)) => (&mut self.model.inputs, span),
                (graph::OUTPUT, Value::Bytes(span)) => (&mut self.model.outputs, span),
                _ => continue,
            };
            if list.len() >= limits::ONNX_LIST_ITEMS {
                bail!(Invalid, "has more inputs or outputs than the limit of {}", limits::ONNX_LIST_ITEMS);
            }
            list.push(declared(&mut self.reader, span)?);
        }
        Ok(())
    }

    fn graph(&mut self, mut message: Span, depth: usize) -> Result<()> {
        check_depth(depth)?;
        let inputs = if depth == 0 { self.model.inputs.as_slice() } else { &[] };
        let mut true_inputs: HashSet<String> = inputs.iter().map(|input| input.name.clone()).collect();
        while let Some(field) = self.reader.next(&mut message)? {
            match (field.number, field.value) {
                (graph::NODE, Value::Bytes(span)) => self.node(span, depth)?,
                (graph::INITIALIZER, Value::Bytes(span)) => {
                    true_inputs.remove(&self.tensor(span)?);
                }
                (graph::SPARSE_INITIALIZER, Value::Bytes(span)) => {
                    true_inputs.remove(&self.sparse(span)?);
                }
                _ => {}
            }
        }
        if depth == 0 {
            self.model.inputs.retain(|input| true_inputs.contains(&input.name));
        }
        Ok(())
    }

    fn function(&mut self, mut message: Span) -> Result<()> {
        while let Some(field) = self.reader.next(&mut message)? {
            match (field.number, field.value) {
                (function::NODE, Value::Bytes(span)) => self.node(span, 0)?,
                (function::ATTRIBUTE_PROTO, Value::Bytes(span)) => self.attribute(span, 0)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn node(&mut self, mut message: Span, depth: usize) -> Result<()> {
        while let Some(field) = self.reader.next(&mut message)? {
            match (field.number, field.value) {
                (node::ATTRIBUTE, Value::Bytes(span)) => self.attribute(span, depth)?,
                (node::OP_TYPE, Value::Bytes(span)) => match self.reader.string(span)?.as_str() {
                    "MatMul" | "Gemm" | "Conv" | "ConvTranspose" | "Einsum" => self.seen.heavy_nodes = true,
                    "QuantizeLinear" | "DequantizeLinear" => self.seen.quantize_nodes = true,
                    "TRT_FP8QuantizeLinear" | "TRT_FP8DequantizeLinear" => {
                        self.model.weights.quantized.insert(Precision::Fp8);
                    }
                    "TRT_INT4QuantizeLinear" | "TRT_INT4DequantizeLinear" => {
                        self.model.weights.quantized.insert(Precision::Int4);
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        Ok(())
    }

    fn attribute(&mut self, mut message: Span, depth: usize) -> Result<()> {
        let (mut name, mut integer) = (String::new(), 0);
        while let Some(field) = self.reader.next(&mut message)? {
            match (field.number, field.value) {
                (attribute::NAME, Value::Bytes(span)) => name = self.reader.string(span)?,
                (attribute::INT, Value::Varint(number)) => integer = number,
                (attribute::TENSOR | attribute::TENSORS, Value::Bytes(span)) => drop(self.tensor(span)?),
                (attribute::SPARSE_TENSOR | attribute::SPARSE_TENSORS, Value::Bytes(span)) => {
                    drop(self.sparse(span)?)
                }
                (attribute::GRAPH | attribute::GRAPHS, Value::Bytes(span)) => self.graph(span, depth + 1)?,
                _ => {}
            }
        }
        if name == "output_dtype" {
            self.seen.narrow_types.extend(DataType::from_wire(integer).quantization());
        }
        Ok(())
    }

    /// Returns the tensor's name.
    fn sparse(&mut self, mut message: Span) -> Result<String> {
        let mut name = String::new();
        while let Some(field) = self.reader.next(&mut message)? {
            match (field.number, field.value) {
                (sparse_tensor::VALUES, Value::Bytes(span)) => name = self.tensor(span)?,
                (sparse_tensor::INDICES, Value::Bytes(span)) => drop(self.tensor(span)?),
                _ => {}
            }
        }
        Ok(name)
    }

    /// Returns the tensor's name.
    fn tensor(&mut self, mut message: Span) -> Result<String> {
        let (mut name, mut data_type, mut elements) = (String::new(), DataType::default(), 1u64);
        let (mut reference, mut external) = (Reference::default(), false);
        while let Some(field) = self.reader.next(&mut message)? {
            match (field.number, field.value) {
                (tensor::NAME, Value::Bytes(span)) => name = self.reader.string(span)?,
                (tensor::DATA_TYPE, Value::Varint(number)) => data_type = DataType::from_wire(number),
                (tensor::DATA_LOCATION, Value::Varint(number)) => external = number == tensor::EXTERNAL,
                (tensor::EXTERNAL_DATA, Value::Bytes(span)) => reference.add(&mut self.reader, span)?,
                (tensor::DIMS, dims) => self
                    .reader
                    .integers(dims, |size| elements = elements.saturating_mul(size.unsigned_abs()))?,
                _ => {}
            }
        }
        if external {
            let needed = self.model.external_files.entry(reference.file()?).or_default();
            *needed = reference.offset.saturating_add(reference.length).max(*needed);
            if self.model.external_files.len() > limits::ONNX_LIST_ITEMS {
                bail!(Invalid, "has more external-data files than the limit of {}", limits::ONNX_LIST_ITEMS);
            }
        }
        let count = |total: &mut u64| *total = total.saturating_add(elements);
        match data_type {
            DataType::FLOAT => count(&mut self.seen.fp32_elements),
            DataType::FLOAT16 => count(&mut self.seen.fp16_elements),
            DataType::BFLOAT16 => count(&mut self.seen.bf16_elements),
            other => self.seen.narrow_types.extend(other.quantization()),
        }
        Ok(name)
    }

    fn finish(self) -> Model {
        let Self { mut model, seen, .. } = self;
        if seen.quantize_nodes {
            // Q/DQ nodes take their type from a zero point or a weight. With neither, ONNX says 8-bit integers.
            model.weights.quantized.extend(&seen.narrow_types);
            if seen.narrow_types.is_empty() {
                model.weights.quantized.insert(Precision::Int8);
            }
        }
        let every_float_input = |half: DataType| {
            let has = |wanted: DataType| model.inputs.iter().any(|input| input.data_type == wanted);
            has(half) && !has(DataType::FLOAT) && seen.fp32_elements == 0
        };
        model.weights.half = [
            (Precision::Fp16, DataType::FLOAT16, seen.fp16_elements),
            (Precision::Bf16, DataType::BFLOAT16, seen.bf16_elements),
        ]
        .into_iter()
        .find(|&(_, data_type, elements)| elements > seen.fp32_elements || every_float_input(data_type))
        .map(|(precision, ..)| precision);
        model
    }
}
