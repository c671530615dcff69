//! Reads a model's structure, noting where each weight lies instead of loading it.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::rc::Rc;

use super::document::{Attribute, Child, Declared, Document, Function, Graph, Node, Sparse};
use super::weights::{self, Data, Source, Tensor};
use crate::error::{Result, Status, bail, error};
use crate::onnx::external::Reference;
use crate::onnx::schema::{attribute, function, graph, model, node, sparse_tensor, tensor};
use crate::onnx::wire::{Field, Reader, Span, Value};
use crate::onnx::{DataType, external_path, scan};
use crate::{fsx, limits};

struct Loader {
    reader: Reader<File>,
    model: Rc<Source>,
    external: HashMap<String, Rc<Source>>,
    items: usize,
}

fn open(path: &Path) -> Result<Rc<Source>> {
    Ok(Rc::new(Source { file: fsx::open(path)?, path: path.to_owned() }))
}

/// Errors read as the rest of a sentence that starts with the file's name.
pub fn load(path: &Path) -> Result<Document> {
    let model = open(path)?;
    let mut loader =
        Loader { reader: Reader::new(model.file.try_clone()?)?, model, external: HashMap::new(), items: 0 };
    let mut document = Document::default();
    document.rest = loader.fields(loader.reader.whole(), |loader, field| {
        match (field.number, field.value) {
            (model::GRAPH, Value::Bytes(span)) => document.graph = loader.graph(span, 0)?,
            (model::FUNCTIONS, Value::Bytes(span)) => document.functions.push(loader.function(span)?),
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok(document)
}

impl Loader {
    /// Offers each field of a message to `take`, and returns those that it left, still encoded.
    fn fields(
        &mut self,
        mut message: Span,
        mut take: impl FnMut(&mut Self, &Field) -> Result<bool>,
    ) -> Result<Vec<u8>> {
        self.items += 1;
        if self.items > limits::ONNX_REWRITE_ITEMS {
            bail!(
                Invalid,
                "has more nodes and tensors than the {} that can be rewritten",
                limits::ONNX_REWRITE_ITEMS
            );
        }
        let mut rest = Vec::new();
        while let Some(field) = self.reader.next(&mut message)? {
            if !take(self, &field)? {
                rest.extend(self.reader.bytes(field.span)?);
            }
        }
        Ok(rest)
    }

    fn function(&mut self, message: Span) -> Result<Function> {
        let mut function = Function::default();
        function.rest = self.fields(message, |loader, field| {
            match (field.number, field.value) {
                (function::NODE, Value::Bytes(span)) => function.nodes.push(loader.node(span, 0)?),
                (function::ATTRIBUTE_PROTO, Value::Bytes(span)) => {
                    function.defaults.push(loader.attribute(span, 0)?)
                }
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        Ok(function)
    }

    fn graph(&mut self, message: Span, depth: usize) -> Result<Graph> {
        scan::check_depth(depth)?;
        let mut graph = Graph::default();
        graph.rest = self.fields(message, |loader, field| {
            match (field.number, field.value) {
                (graph::NODE, Value::Bytes(span)) => graph.nodes.push(loader.node(span, depth)?),
                (graph::INITIALIZER, Value::Bytes(span)) => graph.initializers.push(loader.tensor(span)?),
                (graph::SPARSE_INITIALIZER, Value::Bytes(span)) => {
                    graph.sparse_initializers.push(loader.sparse(span)?)
                }
                (graph::INPUT, Value::Bytes(span)) => graph.inputs.push(loader.declared(span)?),
                (graph::OUTPUT, Value::Bytes(span)) => graph.outputs.push(loader.declared(span)?),
                (graph::VALUE_INFO, Value::Bytes(span)) => graph.value_infos.push(loader.declared(span)?),
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        Ok(graph)
    }

    fn declared(&mut self, message: Span) -> Result<Declared> {
        let tensor = scan::declared(&mut self.reader, message)?;
        Ok(Declared {
            name: tensor.name,
            data_type: tensor.data_type,
            encoded: self.fields(message, |_, _| Ok(false))?,
        })
    }

    fn node(&mut self, message: Span, depth: usize) -> Result<Node> {
        let mut node = Node::default();
        node.rest = self.fields(message, |loader, field| {
            match (field.number, field.value) {
                (node::INPUT, Value::Bytes(span)) => node.inputs.push(loader.reader.string(span)?),
                (node::OUTPUT, Value::Bytes(span)) => node.outputs.push(loader.reader.string(span)?),
                (node::NAME, Value::Bytes(span)) => node.name = loader.reader.string(span)?,
                (node::OP_TYPE, Value::Bytes(span)) => node.op = loader.reader.string(span)?,
                (node::DOMAIN, Value::Bytes(span)) => node.domain = loader.reader.string(span)?,
                (node::ATTRIBUTE, Value::Bytes(span)) => node.attributes.push(loader.attribute(span, depth)?),
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        Ok(node)
    }

    fn attribute(&mut self, message: Span, depth: usize) -> Result<Attribute> {
        let mut it = Attribute::default();
        it.rest = self.fields(message, |loader, field| {
            let child = match (field.number, field.value) {
                (attribute::TENSOR | attribute::TENSORS, Value::Bytes(span)) => {
                    Child::Tensor(loader.tensor(span)?)
                }
                (attribute::SPARSE_TENSOR | attribute::SPARSE_TENSORS, Value::Bytes(span)) => {
                    Child::Sparse(loader.sparse(span)?)
                }
                (attribute::GRAPH | attribute::GRAPHS, Value::Bytes(span)) => {
                    Child::Graph(loader.graph(span, depth + 1)?)
                }
                (number, value) => {
                    match (number, value) {
                        (attribute::NAME, Value::Bytes(span)) => it.name = loader.reader.string(span)?,
                        (attribute::INT | attribute::INTS, _) => it.integers.extend(loader.integers(value)?),
                        (attribute::FLOAT | attribute::FLOATS, _) => {
                            it.floats.extend(
                                loader
                                    .floats(value)?
                                    .as_chunks()
                                    .0
                                    .iter()
                                    .map(|&bytes| f32::from_le_bytes(bytes)),
                            );
                        }
                        _ => {}
                    }
                    return Ok(false);
                }
            };
            it.children.push((field.number, child));
            Ok(true)
        })?;
        Ok(it)
    }

    fn sparse(&mut self, message: Span) -> Result<Sparse> {
        let mut parts = Vec::new();
        let rest = self.fields(message, |loader, field| match (field.number, field.value) {
            (sparse_tensor::VALUES | sparse_tensor::INDICES, Value::Bytes(span)) => {
                parts.push((field.number, loader.tensor(span)?));
                Ok(true)
            }
            _ => Ok(false),
        })?;
        Ok(Sparse { parts, rest })
    }

    fn integers(&mut self, value: Value) -> Result<Vec<i64>> {
        let mut numbers = Vec::new();
        self.reader.integers(value, |number| numbers.push(number))?;
        Ok(numbers)
    }

    /// The bytes of a repeated float field, packed or not.
    fn floats(&mut self, value: Value) -> Result<Vec<u8>> {
        match value {
            Value::Bytes(span) => self.reader.bytes(span),
            Value::Fixed32(bits) => Ok(bits.to_le_bytes().into()),
            Value::Varint(_) | Value::Fixed64 => Ok(Vec::new()),
        }
    }

    fn tensor(&mut self, message: Span) -> Result<Tensor> {
        let (mut it, mut reference, mut external) = (Tensor::default(), Reference::default(), false);
        let (mut floats, mut integers) = (Vec::new(), Vec::new());
        it.rest = self.fields(message, |loader, field| {
            match (field.number, field.value) {
                (tensor::NAME, Value::Bytes(span)) => it.name = loader.reader.string(span)?,
                (tensor::DIMS, dims) => {
                    it.dims.extend(loader.integers(dims)?.into_iter().map(|size| size as u64))
                }
                (tensor::DATA_TYPE, Value::Varint(number)) => it.data_type = DataType::from_wire(number),
                (tensor::RAW_DATA, Value::Bytes(span)) => {
                    it.data = Data::File(Rc::clone(&loader.model), span)
                }
                (tensor::FLOAT_DATA, value) => floats.push(value),
                (tensor::INT32_DATA, value) => integers.push((value, field.span)),
                (tensor::DATA_LOCATION, Value::Varint(number)) => external = number == tensor::EXTERNAL,
                (tensor::EXTERNAL_DATA, Value::Bytes(span)) => reference.add(&mut loader.reader, span)?,
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        match (&floats[..], weights::bits(it.data_type)) {
            _ if external => it.data = self.external(&reference)?,
            // Packed floats are laid out like raw data.
            (&[Value::Bytes(span)], _) => it.data = Data::File(Rc::clone(&self.model), span),
            ([_, ..], _) => {
                it.data = Data::Memory(
                    floats.into_iter().map(|value| self.floats(value)).collect::<Result<Vec<_>>>()?.concat(),
                )
            }
            // Each number holds one element, or two of four bits.
            ([], Some(bits @ ..=32)) if !integers.is_empty() => {
                let mut bytes = Vec::new();
                for (value, _) in integers {
                    self.reader.integers(value, |number| {
                        bytes.extend(&number.to_le_bytes()[..bits.div_ceil(8) as usize])
                    })?;
                }
                it.data = Data::Memory(bytes);
            }
            ([], _) => {
                for (_, field) in integers {
                    it.rest.extend(self.reader.bytes(field)?);
                }
            }
        }
        Ok(it)
    }

    fn external(&mut self, reference: &Reference) -> Result<Data> {
        let name = reference.file()?;
        let source = match self.external.get(&name) {
            Some(source) => Rc::clone(source),
            None => open(&external_path(&self.model.path, &name))
                .map_err(|error| error.about("needs external data").with_status(Status::Invalid))?,
        };
        self.external.insert(name.clone(), Rc::clone(&source));
        let size = source.file.metadata()?.len();
        let end = reference
            .offset
            .checked_add(if reference.length == 0 { size } else { reference.length })
            .filter(|&end| end <= size);
        let end = end.ok_or_else(|| {
            error!(Invalid, "has a tensor beyond the end of {name}; download or export it again")
        })?;
        Ok(Data::File(source, Span { start: reference.offset, end }))
    }
}
