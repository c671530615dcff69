//! Converts a graph to FP16 or BF16, leaving the types of its inputs and outputs as they are.
//!
//! Half precision *starts* only at heavy operators and embedding tables. A light operator *follows*,
//! if all its varying inputs are half already; mixed inputs are promoted to FP32. So whatever
//! is computed from shapes, ranges or masks stays exact without being recognised, and so does all
//! of a decomposed normalization, from its first reduction on.
//!
//! A constant beyond the half range, such as a mask's -3.4e38, makes everything computed from it
//! *wide*. Wide values stay FP32 until a softmax or the like bounds them, so no infinity, and no NaN,
//! is ever made, and no constant is altered.

use std::collections::{BTreeSet, HashMap, HashSet};

use half::{bf16, f16};

use super::KeepFp32;
use super::document::{Graph, Node};
use super::operators::{self, Class, Operands};
use super::weights::Tensor;
use crate::error::Result;
use crate::onnx::DataType;
use crate::recipe::Precision;

/// A smaller table is more likely a list of positions or anchors than an embedding.
const EMBEDDING_ELEMENTS: u64 = 1024;

pub struct Outcome {
    pub nodes: usize,
    pub converted: usize,
    /// Names in the keep list that matched nothing.
    pub unmatched: BTreeSet<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Type {
    Float,
    Other,
    #[default]
    Unknown,
}

impl From<DataType> for Type {
    fn from(data_type: DataType) -> Self {
        match data_type {
            DataType::FLOAT => Self::Float,
            DataType(0) => Self::Unknown,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Origin {
    /// It depends on a floating-point input or on learned weights.
    #[default]
    Data,
    /// It is computed from shapes, integers and constants alone.
    Index,
    Constant {
        elements: u64,
        is_matrix: bool,
        /// It would vanish in half precision, as an epsilon does.
        is_tiny: bool,
    },
}

/// What is known of one value, with its type in the original graph.
#[derive(Clone, Copy, Default)]
struct Facts {
    original: Type,
    origin: Origin,
    is_half: bool,
    is_wide: bool,
}

#[derive(Default)]
struct Scope {
    facts: HashMap<String, Facts>,
    /// The name under which a value can be had as half (true) or FP32 (false).
    forms: HashMap<(String, bool), String>,
    /// The values of this scope that something reads as FP32.
    read_as_float: HashSet<String>,
}

struct Converter<'a> {
    precision: Precision,
    half: DataType,
    keep: &'a KeepFp32,
    patterns: Vec<(&'a String, Option<glob::Pattern>)>,
    scopes: Vec<Scope>,
    taken_names: HashSet<String>,
    /// For each Cast to half that was added, the value that it reads, by its output.
    casts: HashMap<String, String>,
    outcome: Outcome,
}

pub fn convert(graph: &mut Graph, precision: Precision, keep: &KeepFp32) -> Result<Outcome> {
    let mut taken_names = graph.used_values();
    for graph in graph.with_nested() {
        taken_names
            .extend(graph.nodes.iter().flat_map(|node| node.outputs.iter().chain([&node.name])).cloned());
        taken_names.extend(
            graph
                .initializers
                .iter()
                .map(|it| &it.name)
                .chain(graph.inputs.iter().map(|it| &it.name))
                .cloned(),
        );
    }
    let mut converter = Converter {
        precision,
        half: if precision == Precision::Bf16 { DataType::BFLOAT16 } else { DataType::FLOAT16 },
        keep,
        patterns: keep.nodes.iter().map(|name| (name, glob::Pattern::new(name).ok())).collect(),
        scopes: Vec::new(),
        taken_names,
        casts: HashMap::new(),
        outcome: Outcome { nodes: 0, converted: 0, unmatched: keep.nodes.clone() },
    };
    converter.graph(graph)?;
    Ok(converter.outcome)
}

impl Converter<'_> {
    /// Returns the facts of the graph's outputs.
    fn graph(&mut self, graph: &mut Graph) -> Result<Vec<Facts>> {
        let mut scope = Scope::default();
        scope.facts.extend(
            graph
                .inputs
                .iter()
                .map(|it| (it.name.clone(), Facts { original: it.data_type.into(), ..Facts::default() })),
        );
        for (name, tensor) in graph.constants() {
            scope.facts.insert(name.to_owned(), self.constant(tensor)?);
        }
        let outputs: HashSet<String> = graph.outputs.iter().map(|it| it.name.clone()).collect();
        let declared: HashMap<String, Type> = graph
            .value_infos
            .iter()
            .chain(&graph.outputs)
            .map(|it| (it.name.clone(), it.data_type.into()))
            .collect();
        scope.read_as_float.extend(outputs.iter().cloned());
        self.scopes.push(scope);

        let mut nodes = Vec::with_capacity(graph.nodes.len());
        for node in std::mem::take(&mut graph.nodes) {
            self.node(node, &outputs, &declared, &mut nodes)?;
        }
        graph.nodes = nodes;
        let results =
            graph.outputs.iter().map(|output| Facts { is_half: false, ..self.facts(&output.name) }).collect();
        let scope = self.scopes.pop().unwrap_or_default();
        let halved = self.store_constants_as_half(graph, &scope);
        let is_half = |name: &String| {
            halved.contains(name)
                || (scope.facts.get(name).is_some_and(|it| it.is_half) && !outputs.contains(name))
        };
        graph
            .value_infos
            .iter_mut()
            .chain(&mut graph.inputs)
            .filter(|it| is_half(&it.name))
            .for_each(|it| it.set_type(self.half));
        Ok(results)
    }

    fn constant(&self, tensor: &Tensor) -> Result<Facts> {
        let largest = if tensor.data_type == DataType::FLOAT { tensor.largest()? } else { 0.0 };
        let least = if self.half == DataType::FLOAT16 {
            f16::MIN_POSITIVE.to_f32()
        } else {
            bf16::MIN_POSITIVE.to_f32()
        };
        let is_matrix = tensor.dims.iter().filter(|&&size| size > 1).count() >= 2;
        let origin = Origin::Constant {
            elements: tensor.elements(),
            is_matrix,
            is_tiny: 0.0 < largest && largest < least,
        };
        Ok(Facts {
            original: tensor.data_type.into(),
            origin,
            is_half: false,
            is_wide: self.is_wide(largest),
        })
    }

    fn is_wide(&self, value: f32) -> bool {
        value.is_nan()
            || value.abs()
                > if self.half == DataType::FLOAT16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() }
    }

    fn facts(&self, name: &str) -> Facts {
        self.scopes.iter().rev().find_map(|scope| scope.facts.get(name)).copied().unwrap_or_default()
    }

    fn node(
        &mut self,
        mut node: Node,
        graph_outputs: &HashSet<String>,
        declared: &HashMap<String, Type>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        if node.standard_op() == "Constant" && node.value().is_some() {
            nodes.push(node);
            return Ok(());
        }
        self.outcome.nodes += 1;
        let branches = node.graphs_mut().map(|graph| self.graph(graph)).collect::<Result<Vec<_>>>()?;
        let op = node.standard_op().to_owned();
        let description = operators::describe(&op);
        let operands = description.map_or(Operands::All, |it| it.1);
        let given = node
            .inputs
            .iter()
            .enumerate()
            .filter(|(index, name)| operands.contains(*index) && !name.is_empty());
        let inputs: Vec<Facts> = given.map(|(_, name)| self.facts(name)).collect();

        let mut result = self.result(&node, description.is_some(), &inputs)?;
        result.is_wide |= branches.iter().flatten().any(|it| it.is_wide);
        let is_kept = self.is_kept(&node);
        let half = description.is_some_and(|(class, _)| {
            !is_kept && result.original == Type::Float && self.runs_in_half(&node, class, &inputs)
        });
        if half {
            self.outcome.converted += 1;
            result.origin = Origin::Data;
        }
        for (index, input) in node.inputs.iter_mut().enumerate().filter(|(_, name)| !name.is_empty()) {
            let as_half = if operators::takes_any_float(&op) {
                self.facts(input).is_half
            } else {
                half && operands.contains(index)
            };
            *input = self.form(input, as_half, nodes);
        }

        let mut after = Vec::new();
        for (index, output) in node.outputs.iter_mut().enumerate().filter(|(_, name)| !name.is_empty()) {
            let original = match result.original {
                _ if operators::never_float(&op, index) => Type::Other,
                _ if op == "If" => branches
                    .iter()
                    .filter_map(|branch| branch.get(index))
                    .map(|it| it.original)
                    .find(|&it| it != Type::Unknown)
                    .unwrap_or_default(),
                known if index == 0 || op == "Split" => known,
                _ => Type::Unknown,
            };
            let original = if original == Type::Unknown {
                declared.get(output).copied().unwrap_or_default()
            } else {
                original
            };
            let facts = Facts {
                original,
                is_half: half && original == Type::Float,
                is_wide: result.is_wide && original != Type::Other,
                ..result
            };
            self.scope().facts.insert(output.clone(), facts);
            if facts.is_half && graph_outputs.contains(output) {
                let inner = self.fresh(&format!("{output}_{}", self.precision));
                after.push(Node::cast(
                    &inner,
                    output,
                    DataType::FLOAT,
                    self.fresh(&format!("{output}_cast")),
                ));
                self.scope().forms.extend([
                    ((output.clone(), true), inner.clone()),
                    ((output.clone(), false), output.clone()),
                ]);
                *output = inner;
            }
        }
        nodes.push(node);
        nodes.append(&mut after);
        Ok(())
    }

    /// The facts of a node's first output if it runs in FP32.
    fn result(&self, node: &Node, has_operand_type: bool, inputs: &[Facts]) -> Result<Facts> {
        let floats = || inputs.iter().filter(|it| it.original != Type::Other);
        let origin = if floats().any(|it| it.origin == Origin::Data) { Origin::Data } else { Origin::Index };
        let op = node.standard_op();
        let is_wide = match (op, inputs) {
            // A wide bound changes nothing, and dividing by a wide value is how a normalization ends.
            ("Clip", [first, ..]) => first.is_wide,
            ("Div", [_, divisor]) if divisor.is_wide && divisor.origin == Origin::Data => false,
            _ => !operators::is_bounded(op) && floats().any(|it| it.is_wide),
        };
        let computed = |original| Facts { original, origin, is_half: false, is_wide };
        Ok(match op {
            "Cast" => computed(DataType::from_wire(node.integer("to").unwrap_or(0) as u64).into()),
            "ConstantOfShape" => node.value().map_or(Ok(computed(Type::Float)), |value| {
                self.constant(value).map(|it| Facts { origin, ..it })
            })?,
            "Constant" => match node.attribute("value_float").or(node.attribute("value_floats")) {
                Some(value) => Facts {
                    is_wide: value.floats.iter().any(|&it| self.is_wide(it)),
                    ..computed(Type::Float)
                },
                None => computed(Type::Unknown),
            },
            "CastLike" => Facts {
                original: inputs.first().map(|it| it.original).unwrap_or_default(),
                is_half: false,
                ..self.facts(node.input(0))
            }
            .as_computed(),
            // Operands share one type, so any that is known tells the others'.
            _ if has_operand_type => computed(
                inputs.iter().map(|it| it.original).find(|&it| it != Type::Unknown).unwrap_or_default(),
            ),
            _ => Facts { origin: Origin::Data, ..computed(Type::Unknown) },
        })
    }

    fn runs_in_half(&self, node: &Node, class: Class, inputs: &[Facts]) -> bool {
        let follows = || {
            let fits =
                |it: &Facts| it.is_half || matches!(it.origin, Origin::Constant { is_tiny: false, .. });
            inputs.iter().any(|it| it.is_half) && inputs.iter().all(fits)
        };
        let is_weight = |it: &Facts, least| match it.origin {
            Origin::Constant { is_matrix, elements, .. } => is_matrix && elements >= least,
            _ => false,
        };
        match (class, node.op.as_str(), inputs) {
            _ if inputs.iter().any(|it| it.is_wide) => false,
            (Class::Fp32, ..) => false,
            // Positions times frequencies is a product too, but one of range arithmetic.
            (Class::Heavy, "MatMul" | "Einsum", _) => {
                inputs.iter().any(|it| it.origin == Origin::Data || is_weight(it, 0))
            }
            (Class::Heavy, ..) => true,
            (_, "Gather", [table]) if is_weight(table, EMBEDDING_ELEMENTS) => true,
            // A square is the start of a normalization, and a quotient can be any size.
            (_, "Mul", _) if node.input(0) == node.input(1) => false,
            (_, "Div", [_, divisor]) if !matches!(divisor.origin, Origin::Constant { .. }) => false,
            (Class::Spatial, ..) => self.half == DataType::FLOAT16 && follows(),
            (Class::Light, ..) => follows(),
        }
    }

    fn is_kept(&mut self, node: &Node) -> bool {
        let mut kept = self.keep.operators.iter().any(|op| op.eq_ignore_ascii_case(&node.op));
        for (text, pattern) in &self.patterns {
            if node
                .outputs
                .iter()
                .chain([&node.name])
                .any(|name| name == *text || pattern.as_ref().is_some_and(|it| it.matches(name)))
            {
                self.outcome.unmatched.remove(*text);
                kept = true;
            }
        }
        kept
    }

    fn scope(&mut self) -> &mut Scope {
        let innermost = self.scopes.len() - 1;
        &mut self.scopes[innermost]
    }

    fn fresh(&mut self, base: &str) -> String {
        let numbered = (2..).map(|number: u64| format!("{base}_{number}"));
        [base.to_owned()]
            .into_iter()
            .chain(numbered)
            .find(|name| self.taken_names.insert(name.clone()))
            .unwrap_or_default()
    }

    /// The name of a value in the precision wanted, after adding a Cast if there is none yet.
    fn form(&mut self, name: &str, as_half: bool, nodes: &mut Vec<Node>) -> String {
        let home = self.scopes.iter().rposition(|scope| scope.facts.contains_key(name)).unwrap_or(0);
        if !as_half {
            self.scopes[home].read_as_float.insert(name.to_owned());
        }
        let key = (name.to_owned(), as_half);
        if let Some(form) = self.scopes[home..].iter().rev().find_map(|scope| scope.forms.get(&key)) {
            return form.clone();
        }
        if self.facts(name).is_half == as_half {
            return key.0;
        }
        let (precision, data_type) =
            if as_half { (self.precision, self.half) } else { (Precision::Fp32, DataType::FLOAT) };
        let form = self.fresh(&format!("{name}_{precision}"));
        nodes.push(Node::cast(name, &form, data_type, self.fresh(&format!("{form}_cast"))));
        if as_half {
            self.casts.insert(form.clone(), name.to_owned());
        }
        self.scope().forms.insert(key, form.clone());
        form
    }

    /// A constant that is only ever cast to half is stored so, under its own name, and loses its Casts.
    fn store_constants_as_half(&mut self, graph: &mut Graph, scope: &Scope) -> HashSet<String> {
        let own = |name: &String| {
            scope.facts.get(name).is_some_and(|it| matches!(it.origin, Origin::Constant { .. }))
                && !scope.read_as_float.contains(name)
        };
        let mut needless = HashMap::new();
        for form in graph
            .with_nested()
            .into_iter()
            .flat_map(|graph| &graph.nodes)
            .filter_map(|node| node.outputs.first())
        {
            if self.casts.get(form).is_some_and(own) {
                needless.extend(self.casts.remove_entry(form));
            }
        }
        graph.each_graph_mut(&mut |graph| {
            graph
                .nodes
                .retain(|node| !node.outputs.first().is_some_and(|output| needless.contains_key(output)));
            for input in graph.nodes.iter_mut().flat_map(|node| &mut node.inputs) {
                needless.get(input).inspect(|constant| input.clone_from(constant));
            }
        });
        let halved: HashSet<String> = needless.into_values().collect();
        graph
            .constants_mut()
            .filter(|(name, _)| halved.contains(name))
            .for_each(|(_, tensor)| tensor.save_as = Some(self.half));
        halved
    }
}

impl Facts {
    /// A node's output is never a stored constant, even if its input was.
    fn as_computed(self) -> Self {
        Self { origin: if self.origin == Origin::Data { Origin::Data } else { Origin::Index }, ..self }
    }
}
