//! Takes the Q/DQ nodes out of a graph, for a target that cannot run them. Activations pass straight
//! through, and quantized weights are worked out to the values that they stand for.

use std::collections::{HashMap, HashSet};

use super::document::{Graph, Node};
use super::weights::{self, Sink, Tensor};
use crate::error::{Result, bail, error};

/// Returns the number of nodes taken out.
pub fn run(graph: &mut Graph, scratch: &mut Sink) -> Result<usize> {
    rewrite(graph, &HashMap::new(), &mut HashSet::new(), scratch)
}

/// `unquantized` holds the values that were quantized and now are not.
fn rewrite(
    graph: &mut Graph,
    outer: &HashMap<String, Tensor>,
    unquantized: &mut HashSet<String>,
    scratch: &mut Sink,
) -> Result<usize> {
    let mut constants = outer.clone();
    constants.extend(graph.constants().map(|(name, tensor)| (name.to_owned(), tensor.clone())));
    let (mut count, mut parameters) = (0, HashSet::new());
    for mut node in std::mem::take(&mut graph.nodes) {
        for nested in node.graphs_mut() {
            count += rewrite(nested, &constants, unquantized, scratch)?;
        }
        let op = node.op.trim_start_matches("TRT_FP8").trim_start_matches("TRT_INT4");
        let (quantizes, passes_through) = (op == "QuantizeLinear", unquantized.contains(node.input(0)));
        if !quantizes && op != "DequantizeLinear" {
            if passes_through {
                unquantized.extend(node.outputs.iter().cloned());
            }
            graph.nodes.push(node);
            continue;
        }
        count += 1;
        parameters.extend(node.inputs.iter().cloned());
        if quantizes {
            unquantized.extend(node.outputs.iter().cloned());
        }
        if quantizes || passes_through {
            graph.nodes.push(Node {
                op: "Identity".into(),
                inputs: vec![node.input(0).into()],
                name: node.name,
                outputs: node.outputs,
                ..Node::default()
            });
        } else {
            graph.initializers.push(weight(&node, &constants, scratch)?);
        }
    }
    if let Some(output) = graph
        .outputs
        .iter()
        .find(|output| unquantized.contains(&output.name) && !weights::is_float(output.data_type))
    {
        bail!(
            Invalid,
            "the output {} is itself quantized, and this target cannot quantize; use a model without Q/DQ nodes",
            output.name
        );
    }
    // An old parser would stumble over a zero point's type even where nothing reads it.
    let used = graph.used_values();
    let is_dead = |name: &String| parameters.contains(name) && !used.contains(name);
    graph.initializers.retain(|tensor| !is_dead(&tensor.name));
    graph.inputs.retain(|input| !(is_dead(&input.name) && constants.contains_key(&input.name)));
    graph.nodes.retain(|node| !(node.op == "Constant" && node.outputs.iter().all(is_dead)));
    graph.value_infos.retain(|info| !unquantized.contains(&info.name) && !is_dead(&info.name));
    Ok(count)
}

/// `(x - zero_point) * scale`, per tensor, per axis or per block.
fn weight(node: &Node, constants: &HashMap<String, Tensor>, scratch: &mut Sink) -> Result<Tensor> {
    let stuck = || {
        error!(
            Invalid,
            "this target cannot run the node {}, nor can it be taken out; use a model without Q/DQ nodes",
            node.name
        )
    };
    let constant = |index| constants.get(node.input(index)).ok_or_else(stuck);
    let (quantized, scale) = (constant(0)?, constant(1)?);
    let scales = scale.values()?;
    let zeros = if node.input(2).is_empty() { vec![0.0; scales.len()] } else { constant(2)?.values()? };
    let axis = node.integer("axis").unwrap_or(1);
    let axis = usize::try_from(if axis < 0 { axis + quantized.dims.len() as i64 } else { axis })
        .unwrap_or(usize::MAX);
    let length = quantized.dims.get(axis).map_or(1, |&length| length.max(1));
    let inner = quantized
        .dims
        .iter()
        .skip(axis.saturating_add(1))
        .fold(1u64, |count, &size| count.saturating_mul(size))
        .max(1);
    let block = node.integer("block_size").and_then(|size| u64::try_from(size).ok()).unwrap_or(0);
    let parameter = |element: u64| match (scales.len(), element / inner % length) {
        (1, _) => 0,
        (_, along) if block == 0 => along,
        (_, along) => {
            (element / inner / length * length.div_ceil(block) + along / block) * inner + element % inner
        }
    };
    if !weights::is_float(scale.data_type) {
        return Err(stuck());
    }
    let mut elements = 0..;
    let span = scratch.append(|write| {
        quantized.each_values(1, |values| {
            for (value, element) in values.iter_mut().zip(&mut elements) {
                let index = parameter(element) as usize;
                let (zero, scale) = zeros.get(index).zip(scales.get(index)).ok_or_else(stuck)?;
                *value = (*value - zero) * scale;
            }
            write(&weights::encode(scale.data_type, values))
        })
    })?;
    let name = node.outputs.first().ok_or_else(stuck)?.clone();
    Ok(Tensor {
        name,
        dims: quantized.dims.clone(),
        data_type: scale.data_type,
        data: scratch.data(span),
        ..Tensor::default()
    })
}
