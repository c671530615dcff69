//! A model's structure in memory. Each `rest` holds, still encoded, the fields that no step changes.

use std::collections::HashSet;

use super::weights::Tensor;
use crate::onnx::DataType;
use crate::onnx::schema::{attribute, value_info};
use crate::onnx::wire::{Message, Reader, Value};

#[derive(Default)]
pub struct Document {
    pub graph: Graph,
    pub functions: Vec<Function>,
    pub rest: Vec<u8>,
}

/// Read only so that its external tensors can be carried along.
#[derive(Default)]
pub struct Function {
    pub nodes: Vec<Node>,
    pub defaults: Vec<Attribute>,
    pub rest: Vec<u8>,
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub initializers: Vec<Tensor>,
    pub sparse_initializers: Vec<Sparse>,
    pub inputs: Vec<Declared>,
    pub outputs: Vec<Declared>,
    pub value_infos: Vec<Declared>,
    pub rest: Vec<u8>,
}

#[derive(Default)]
pub struct Sparse {
    /// By field number.
    pub parts: Vec<(u32, Tensor)>,
    pub rest: Vec<u8>,
}

/// A `ValueInfoProto`.
pub struct Declared {
    pub name: String,
    pub data_type: DataType,
    pub encoded: Vec<u8>,
}

#[derive(Default)]
pub struct Node {
    pub name: String,
    pub op: String,
    pub domain: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<Attribute>,
    pub rest: Vec<u8>,
}

/// `name` and the numbers are copies for reading; `rest` still holds them.
#[derive(Default)]
pub struct Attribute {
    pub name: String,
    pub integers: Vec<i64>,
    pub floats: Vec<f32>,
    /// By field number.
    pub children: Vec<(u32, Child)>,
    pub rest: Vec<u8>,
}

pub enum Child {
    Tensor(Tensor),
    Sparse(Sparse),
    Graph(Graph),
}

impl Declared {
    pub fn set_type(&mut self, data_type: DataType) {
        /// Sets the number at the end of a path of nested fields.
        fn patched(encoded: &[u8], path: &[u32], number: i64) -> Option<Message> {
            let mut reader = Reader::new(std::io::Cursor::new(encoded)).ok()?;
            let (mut message, mut result) = (reader.whole(), Message::default());
            while let Some(field) = reader.next(&mut message).ok()? {
                result = match (path, field.value) {
                    (&[last], _) if last == field.number => result.integer(last, number),
                    (&[first, ref below @ ..], Value::Bytes(span)) if first == field.number => {
                        result.bytes(first, patched(&reader.bytes(span).ok()?, below, number)?)
                    }
                    _ => result.raw(reader.bytes(field.span).ok()?),
                };
            }
            Some(result)
        }
        let path = [value_info::TYPE, value_info::TENSOR_TYPE, value_info::ELEM_TYPE];
        // It was parsed once already, so it parses.
        if let Some(message) = patched(&self.encoded, &path, data_type.0.into()) {
            (self.data_type, self.encoded) = (data_type, message.0);
        }
    }
}

impl Node {
    pub fn cast(from: &str, to: &str, data_type: DataType, name: String) -> Self {
        let number = i64::from(data_type.0);
        let rest = Message::default()
            .bytes(attribute::NAME, "to")
            .integer(attribute::INT, number)
            .integer(attribute::TYPE, attribute::TYPE_INT)
            .0;
        let attribute = Attribute { name: "to".into(), integers: vec![number], rest, ..Attribute::default() };
        Self {
            name,
            op: "Cast".into(),
            inputs: vec![from.into()],
            outputs: vec![to.into()],
            attributes: vec![attribute],
            ..Self::default()
        }
    }

    /// The operator, if it is one of ONNX's own.
    pub fn standard_op(&self) -> &str {
        if matches!(self.domain.as_str(), "" | "ai.onnx") { &self.op } else { "" }
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    pub fn integer(&self, name: &str) -> Option<i64> {
        self.attribute(name)?.integers.first().copied()
    }

    /// An input's name; empty if it is left out.
    pub fn input(&self, index: usize) -> &str {
        self.inputs.get(index).map_or("", String::as_str)
    }

    /// The `value` of a `Constant` or a `ConstantOfShape`.
    pub fn value(&self) -> Option<&Tensor> {
        self.attribute("value")?
            .children
            .iter()
            .find_map(|(_, child)| if let Child::Tensor(tensor) = child { Some(tensor) } else { None })
    }

    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        let children = self.attributes.iter().flat_map(|attribute| &attribute.children);
        children.filter_map(|(_, child)| if let Child::Graph(graph) = child { Some(graph) } else { None })
    }

    fn children_mut(&mut self) -> impl Iterator<Item = &mut Child> {
        self.attributes.iter_mut().flat_map(|attribute| &mut attribute.children).map(|(_, child)| child)
    }

    pub fn graphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.children_mut()
            .filter_map(|child| if let Child::Graph(graph) = child { Some(graph) } else { None })
    }
}

impl Graph {
    /// This graph and every graph nested in it.
    pub fn with_nested(&self) -> Vec<&Graph> {
        [self]
            .into_iter()
            .chain(self.nodes.iter().flat_map(Node::graphs).flat_map(Graph::with_nested))
            .collect()
    }

    pub fn each_graph_mut(&mut self, visit: &mut impl FnMut(&mut Graph)) {
        visit(self);
        self.nodes.iter_mut().flat_map(Node::graphs_mut).for_each(|graph| graph.each_graph_mut(visit));
    }

    /// This graph's initializers and `Constant` nodes, by the name of their value.
    pub fn constants(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let nodes = self.nodes.iter().filter(|node| node.standard_op() == "Constant");
        let nodes = nodes.filter_map(|node| Some((node.outputs.first()?.as_str(), node.value()?)));
        self.initializers.iter().map(|tensor| (tensor.name.as_str(), tensor)).chain(nodes)
    }

    pub fn constants_mut(&mut self) -> impl Iterator<Item = (String, &mut Tensor)> {
        let nodes =
            self.nodes.iter_mut().filter(|node| node.standard_op() == "Constant").filter_map(|node| {
                let name = node.outputs.first()?.clone();
                node.children_mut().find_map(|child| {
                    if let Child::Tensor(tensor) = child { Some((name.clone(), tensor)) } else { None }
                })
            });
        self.initializers.iter_mut().map(|tensor| (tensor.name.clone(), tensor)).chain(nodes)
    }

    /// Every value that a node reads or a graph returns, here or in a nested graph.
    pub fn used_values(&self) -> HashSet<String> {
        let used = |graph: &'_ Graph| -> Vec<String> {
            graph
                .nodes
                .iter()
                .flat_map(|node| &node.inputs)
                .chain(graph.outputs.iter().map(|output| &output.name))
                .cloned()
                .collect()
        };
        self.with_nested().into_iter().flat_map(used).collect()
    }
}
