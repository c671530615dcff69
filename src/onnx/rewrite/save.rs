//! Writes a model with all but its smallest tensors in one external file, so that size is no limit.

use std::path::{Path, PathBuf};

use super::document::{Attribute, Child, Declared, Document, Function, Graph, Node, Sparse};
use super::weights::{self, Data, Sink, Tensor};
use crate::error::Result;
use crate::fsx;
use crate::onnx::schema::{entry, function, graph, model, node, tensor};
use crate::onnx::wire::Message;

const MODEL_FILE: &str = "model.onnx";
const WEIGHTS_FILE: &str = "weights.bin";
/// Shapes, axes and scalars stay in the graph, where shape inference can see them.
const INLINE_BYTES: u64 = 1024;

struct Saver(Sink);

pub fn save(document: &Document, folder: &Path) -> Result<PathBuf> {
    let mut saver = Saver(Sink::create(&folder.join(WEIGHTS_FILE))?);
    let message = Message(document.rest.clone())
        .bytes(model::GRAPH, saver.graph(&document.graph)?)
        .each(model::FUNCTIONS, saver.all(&document.functions, Saver::function)?);
    let path = folder.join(MODEL_FILE);
    fsx::write_all(&fsx::create_new(&path, fsx::PUBLIC_FILE)?, &path, &message.0)?;
    Ok(path)
}

impl Saver {
    fn all<T>(&mut self, items: &[T], save: fn(&mut Self, &T) -> Result<Message>) -> Result<Vec<Message>> {
        items.iter().map(|item| save(self, item)).collect()
    }

    fn function(&mut self, it: &Function) -> Result<Message> {
        Ok(Message(it.rest.clone())
            .each(function::NODE, self.all(&it.nodes, Self::node)?)
            .each(function::ATTRIBUTE_PROTO, self.all(&it.defaults, Self::attribute)?))
    }

    fn graph(&mut self, it: &Graph) -> Result<Message> {
        fn encoded(list: &[Declared]) -> impl Iterator<Item = &[u8]> {
            list.iter().map(|declared| declared.encoded.as_slice())
        }
        Ok(Message(it.rest.clone())
            .each(graph::NODE, self.all(&it.nodes, Self::node)?)
            .each(graph::INITIALIZER, self.all(&it.initializers, Self::tensor)?)
            .each(graph::SPARSE_INITIALIZER, self.all(&it.sparse_initializers, Self::sparse)?)
            .each(graph::INPUT, encoded(&it.inputs))
            .each(graph::OUTPUT, encoded(&it.outputs))
            .each(graph::VALUE_INFO, encoded(&it.value_infos)))
    }

    fn node(&mut self, it: &Node) -> Result<Message> {
        Ok(Message(it.rest.clone())
            .each(node::INPUT, &it.inputs)
            .each(node::OUTPUT, &it.outputs)
            .each(node::NAME, unless_empty(&it.name))
            .bytes(node::OP_TYPE, &it.op)
            .each(node::DOMAIN, unless_empty(&it.domain))
            .each(node::ATTRIBUTE, self.all(&it.attributes, Self::attribute)?))
    }

    fn attribute(&mut self, it: &Attribute) -> Result<Message> {
        it.children.iter().try_fold(Message(it.rest.clone()), |message, (field, child)| {
            let child = match child {
                Child::Tensor(tensor) => self.tensor(tensor)?,
                Child::Sparse(sparse) => self.sparse(sparse)?,
                Child::Graph(graph) => self.graph(graph)?,
            };
            Ok(message.bytes(*field, child))
        })
    }

    fn sparse(&mut self, it: &Sparse) -> Result<Message> {
        it.parts.iter().try_fold(Message(it.rest.clone()), |message, (field, part)| {
            Ok(message.bytes(*field, self.tensor(part)?))
        })
    }

    fn tensor(&mut self, it: &Tensor) -> Result<Message> {
        let message = it
            .dims
            .iter()
            .fold(Message(it.rest.clone()), |message, &size| message.integer(tensor::DIMS, size as i64));
        let message = message
            .integer(tensor::DATA_TYPE, it.save_as.unwrap_or(it.data_type).0.into())
            .each(tensor::NAME, unless_empty(&it.name));
        let fill = |write: &mut dyn FnMut(&[u8]) -> Result<()>| match it.save_as {
            Some(data_type) => it.each_values(1, |values| write(&weights::encode(data_type, values))),
            None => it.data.each_piece(1 << 20, write),
        };
        if matches!(it.data, Data::Opaque) {
            return Ok(message);
        }
        if it.data.len() < INLINE_BYTES {
            let mut bytes = Vec::new();
            fill(&mut |piece| {
                bytes.extend_from_slice(piece);
                Ok(())
            })?;
            return Ok(message.bytes(tensor::RAW_DATA, bytes));
        }
        let span = self.0.append(fill)?;
        let entries = [
            ("location", WEIGHTS_FILE.to_owned()),
            ("offset", span.start.to_string()),
            ("length", span.len().to_string()),
        ];
        let entries =
            entries.map(|(key, value)| Message::default().bytes(entry::KEY, key).bytes(entry::VALUE, value));
        Ok(message
            .each(tensor::EXTERNAL_DATA, entries)
            .integer(tensor::DATA_LOCATION, tensor::EXTERNAL as i64))
    }
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
