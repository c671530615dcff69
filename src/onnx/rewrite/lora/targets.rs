//! Finds the weight that each of an adapter's modules belongs to.
//!
//! A weight may be named after its layer (`encoder.layer.0.query.weight`). PyTorch exports those of
//! linear layers transposed and anonymous (`onnx::MatMul_787`), and then only the node's path tells
//! (`/encoder/layer.0/query/MatMul`). Both are reduced to kohya's spelling, with `_` between all parts.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Adapter, Module};
use crate::error::{Result, bail, error};
use crate::onnx::rewrite::document::{Graph, Node};
use crate::onnx::rewrite::weights::{self, Tensor};
use crate::text;

/// What trainers put before a layer's path.
const PREFIXES: [&str; 10] = [
    "base_model_model_",
    "lora_unet_",
    "lora_te_",
    "lora_te1_",
    "lora_te2_",
    "unet_",
    "text_encoder_2_",
    "text_encoder_",
    "transformer_",
    "diffusion_model_",
];

/// A weight and the modules that change it.
pub struct Target {
    /// It is stored inputs × outputs, the other way round than LoRA's matrices multiply out.
    pub is_transposed: bool,
    pub modules: Vec<Module>,
}

/// A MatMul, Gemm or Conv with a constant weight.
struct Site<'a> {
    node: &'a Node,
    weight: &'a str,
    tensor: &'a Tensor,
    is_transposed: bool,
    /// The layer, and the weight's own name.
    names: [String; 2],
}

fn flatten(path: &str) -> String {
    path.replace(['.', '/'], "_")
}

/// The layer in a node's path. PyTorch repeats a container's name before an index: `/layer1/layer1.0/conv1/Conv`.
fn layer_of(node: &str) -> String {
    let parts: Vec<&str> = node.split('/').filter(|part| !part.is_empty()).collect();
    let parts = &parts[..parts.len().saturating_sub(1)];
    let repeats = |index: usize| {
        parts
            .get(index + 1)
            .and_then(|next| next.strip_prefix(parts[index]))
            .is_some_and(|rest| rest.starts_with('.'))
    };
    flatten(&text::join((0..parts.len()).filter(|&index| !repeats(index)).map(|index| parts[index]), "_"))
}

fn sites<'a>(graph: &'a Graph) -> Vec<Site<'a>> {
    let graphs = graph.with_nested();
    let nodes = || graphs.iter().flat_map(|graph| &graph.nodes);
    let constants: HashMap<&str, &Tensor> = graphs.iter().flat_map(|graph| graph.constants()).collect();
    let producers: HashMap<&str, &Node> =
        nodes().filter_map(|node| Some((node.outputs.first()?.as_str(), node))).collect();
    let site = |node: &'a Node, input: usize, mut is_transposed: bool| {
        let mut name = node.input(input);
        for _ in 0..8 {
            if let Some((&weight, &tensor)) = constants.get_key_value(name) {
                let names = [layer_of(&node.name), flatten(weight.trim_end_matches(".weight"))];
                return Some(Site { node, weight, tensor, is_transposed, names });
            }
            let producer = producers.get(name)?;
            match (producer.standard_op(), producer.attribute("perm").map(|perm| perm.integers.as_slice())) {
                ("Transpose", None | Some([1, 0])) => is_transposed = !is_transposed,
                ("Identity" | "Cast", _) => {}
                _ => return None,
            }
            name = producer.input(0);
        }
        None
    };
    let unscaled = |node: &Node| node.attribute("alpha").is_none_or(|alpha| alpha.floats == [1.0]);
    let of = |node: &'a Node| match node.standard_op() {
        "MatMul" => site(node, 1, true).or_else(|| site(node, 0, false)),
        "Gemm" if unscaled(node) => site(node, 1, node.integer("transB").unwrap_or(0) == 0),
        "Conv" => site(node, 1, false),
        _ => None,
    };
    nodes().filter_map(of).collect()
}

/// The sites that a module's name means, by the first rule that finds any.
fn find<'a, 'g>(sites: &'a [Site<'g>], module: &Module) -> Vec<&'a Site<'g>> {
    if let Some(mapped) = &module.mapped {
        return sites.iter().filter(|site| site.weight == mapped || site.node.name == *mapped).collect();
    }
    let full = flatten(&module.name);
    let bare = PREFIXES.iter().find_map(|prefix| full.strip_prefix(prefix)).unwrap_or(&full);
    // The adapter was trained on a wrapper, such as `bert.` in a classifier, that the export lacks.
    let inner = module
        .name
        .strip_prefix("base_model.model.")
        .and_then(|path| path.split_once('.'))
        // These are halves of a model rather than wrappers, and the export may be the other half.
        .filter(|(outer, _)| {
            !["encoder", "decoder", "text", "vision", "audio"].iter().any(|half| outer.contains(half))
        })
        .map(|(_, inner)| flatten(inner));
    let rules: [&dyn Fn(&str) -> bool; 3] = [
        &|name| name == full || name == bare,
        // The export has a wrapper that the adapter lacks.
        &|name| name.strip_suffix(bare).is_some_and(|wrapper| wrapper.ends_with('_')),
        &|name| inner.as_deref() == Some(name),
    ];
    let by = |rule: &&dyn Fn(&str) -> bool| {
        sites.iter().filter(|site| site.names.iter().any(|name| rule(name))).collect::<Vec<_>>()
    };
    rules.iter().map(by).find(|found| !found.is_empty()).unwrap_or_default()
}

/// By the name of the weight.
pub fn match_targets(graph: &Graph, adapters: &[Adapter]) -> Result<BTreeMap<String, Target>> {
    let sites = sites(graph);
    let mut targets: BTreeMap<String, Target> = BTreeMap::new();
    for adapter in adapters {
        let about = |error: crate::error::Error| {
            error.about(format!("the adapter {}", adapter.weights.path.display()))
        };
        let (mut taken, mut unmatched) = (HashMap::new(), Vec::new());
        for module in adapter.modules()? {
            let found = find(&sites, &module);
            let Some(site) = found.first() else {
                unmatched.push(module.name);
                continue;
            };
            let weights: BTreeSet<&str> = found.iter().map(|site| site.weight).collect();
            if weights.len() > 1 {
                return Err(about(error!(
                    Invalid,
                    "{} could mean any of {}; choose with --lora-map",
                    module.name,
                    text::join(weights, ", ")
                )));
            }
            if let Some(other) = taken.insert(site.weight, module.name.clone()) {
                return Err(about(error!(
                    Invalid,
                    "{other} and {} both match {}; map one to `skip` with --lora-map",
                    module.name,
                    site.weight
                )));
            }
            check_fit(site, &module).and_then(|()| check_unshared(graph, site)).map_err(about)?;
            targets
                .entry(site.weight.to_owned())
                .or_insert(Target { is_transposed: site.is_transposed, modules: Vec::new() })
                .modules
                .push(module);
        }
        if let Some(first) = unmatched.first() {
            let more = if unmatched.len() > 1 {
                format!(" and {} more modules match", unmatched.len() - 1)
            } else {
                " matches".into()
            };
            return Err(about(error!(
                Invalid,
                "{first}{more} no MatMul, Gemm or Conv weight; \
                 check that it was trained for this model, or give each a weight, a node or `skip` with --lora-map"
            )));
        }
    }
    Ok(targets)
}

fn check_fit(site: &Site<'_>, module: &Module) -> Result<()> {
    let Site { weight, tensor, .. } = site;
    let fits = match (tensor.dims.as_slice(), site.is_transposed) {
        (&[inputs, outputs], true) | (&[outputs, inputs], false) => {
            (outputs, inputs) == (module.outputs, module.inputs)
        }
        ([outputs, kernel @ ..], false) if site.node.op == "Conv" => {
            let pointwise =
                kernel.first() == Some(&module.inputs) && kernel.iter().skip(1).all(|&size| size == 1);
            *outputs == module.outputs && (pointwise || kernel == &module.down.dims[1..])
        }
        _ => false,
    };
    if !fits {
        let Module { name, inputs, outputs, .. } = module;
        bail!(
            Invalid,
            "{name} maps {inputs} features to {outputs}, but its weight {weight} is {:?}; \
             it was trained for another model",
            tensor.dims
        );
    }
    if !weights::is_float(tensor.data_type) {
        bail!(
            Invalid,
            "the weight {weight} is {}; fuse the adapter into the model before quantizing",
            tensor.data_type
        );
    }
    Ok(())
}

/// Changing a tied weight would also change the layer that it is tied to.
fn check_unshared(graph: &Graph, site: &Site<'_>) -> Result<()> {
    // PyTorch numbers further calls of one layer: `/query/MatMul`, `/query_1/MatMul`.
    fn layer(node: &Node) -> &str {
        let path = node.name.rsplit_once('/').map_or(node.name.as_str(), |(path, _)| path);
        path.rsplit_once('_').filter(|(_, call)| call.parse::<u32>().is_ok()).map_or(path, |(path, _)| path)
    }
    let mut aliases = BTreeSet::from([site.weight]);
    for node in graph.with_nested().into_iter().flat_map(|graph| &graph.nodes) {
        match node.standard_op() {
            _ if !node.inputs.iter().any(|input| aliases.contains(input.as_str())) => {}
            "Transpose" | "Identity" | "Cast" => aliases.extend(node.outputs.iter().map(String::as_str)),
            "Shape" => {}
            op if op == site.node.op && layer(node) == layer(site.node) => {}
            _ => bail!(
                Invalid,
                "the weight {} is tied to the node {}; export the model with untied weights",
                site.weight,
                node.name
            ),
        }
    }
    Ok(())
}
