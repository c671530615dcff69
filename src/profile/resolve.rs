//! From what the user said about shapes, and the model's inputs, to profiles. No range is ever guessed.

use std::collections::{BTreeMap, BTreeSet};

use super::{Axes, AxisSpec, Profile, Range};
use crate::error::{Result, bail, error};
use crate::onnx::{Axis, Tensor};
use crate::{limits, text};

const DEFAULT_BATCH: u64 = 4;

/// What one source (the flags, a model's entry, a preset, `defaults`) says about shapes.
#[derive(Clone, Debug, Default)]
pub struct Layer {
    pub dims: Vec<(String, AxisSpec)>,
    /// A name may hold one `*`, as in trtexec.
    pub shapes: Vec<(String, Axes)>,
    /// The values of inputs that are shape tensors.
    pub shape_tensors: Vec<(String, Axes)>,
    /// Meant for several models, so names that this one lacks are no mistake.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BatchRequest {
    pub min: Option<u64>,
    pub opt: Option<u64>,
    pub max: Option<u64>,
    /// `max` was asked of this very model, which must therefore be able to meet it.
    pub explicit: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ProfileRequest {
    pub batch: BatchRequest,
    /// Highest precedence first.
    pub layers: Vec<Layer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shapes {
    pub profiles: Vec<Profile>,
    /// The `b<N>` of markers and plan names.
    pub batch: u64,
    pub shape_tensors: BTreeSet<String>,
}

impl Shapes {
    /// An input's ranges in one profile, static inputs included.
    pub fn ranges(profile: &Profile, input: &Tensor) -> Vec<Range> {
        let fixed = |axis: &Axis| Range::fixed(if let Axis::Fixed(size) = axis { *size } else { 0 });
        profile.get(&input.name).cloned().unwrap_or_else(|| input.axes().iter().map(fixed).collect())
    }
}

/// `config_batch` is the `max_batch_size` of a hand-written config, which counts when nothing else gives one.
pub fn resolve(inputs: &[Tensor], requests: &[ProfileRequest], config_batch: Option<u64>) -> Result<Shapes> {
    let mut shapes = Shapes { profiles: Vec::new(), batch: 0, shape_tensors: BTreeSet::new() };
    for (index, request) in requests.iter().enumerate() {
        let (profile, batch, shape_tensors) =
            resolve_one(inputs, request, config_batch).map_err(|error| {
                if requests.len() > 1 { error.about(format!("profile {index}")) } else { error }
            })?;
        if index > 0 && shape_tensors != shapes.shape_tensors {
            bail!(
                Invalid,
                "profile {index} names other shape tensors than profile 0; give values in every profile"
            );
        }
        if index > 0 && profile.is_empty() {
            bail!(Invalid, "the model is static, so it cannot have several profiles; remove `profiles`");
        }
        shapes.profiles.push(profile);
        shapes.batch = shapes.batch.max(batch);
        shapes.shape_tensors = shape_tensors;
    }
    Ok(shapes)
}

/// TensorRT makes axes of one name equal at run time, so they share a slot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slot<'a> {
    Named(&'a str),
    Unnamed(&'a str, usize),
}

impl<'a> Slot<'a> {
    fn of(input: &'a Tensor, index: usize) -> Option<Self> {
        match input.axes().get(index)? {
            Axis::Fixed(_) => None,
            Axis::Named(name) => Some(Self::Named(name)),
            Axis::Unnamed => Some(Self::Unnamed(&input.name, index)),
        }
    }
}

#[derive(Default)]
struct Given<'a> {
    axes: BTreeMap<Slot<'a>, AxisSpec>,
    shape_tensors: BTreeMap<&'a str, &'a Axes>,
}

fn resolve_one(
    inputs: &[Tensor],
    request: &ProfileRequest,
    config_batch: Option<u64>,
) -> Result<(Profile, u64, BTreeSet<String>)> {
    let mut given = Given::default();
    for layer in request.layers.iter().rev() {
        let Given { axes, shape_tensors } = read_layer(inputs, layer, request.batch)?;
        given.axes.extend(axes);
        given.shape_tensors.extend(shape_tensors);
    }
    for slot in inputs.iter().filter_map(|input| Slot::of(input, 0)) {
        given.axes.entry(slot).or_insert(AxisSpec::Batch(1));
    }
    require_complete(inputs, &given)?;

    let specs = |input: &Tensor| match given.shape_tensors.get(input.name.as_str()) {
        Some(values) => values.0.clone(),
        None => (input.axes().iter().enumerate())
            .filter_map(|(index, axis)| match axis {
                Axis::Fixed(size) => Some(AxisSpec::Sized(Range::fixed(*size))),
                _ => given.axes.get(&Slot::of(input, index)?).copied(),
            })
            .collect(),
    };
    let uses_batch = inputs.iter().flat_map(specs).any(|spec| matches!(spec, AxisSpec::Batch(_)));
    let batch = if uses_batch { batch_range(request.batch, config_batch)? } else { Range::fixed(1) };

    let mut profile = Profile::new();
    for input in inputs.iter().filter(|i| i.is_dynamic() || given.shape_tensors.contains_key(i.name.as_str()))
    {
        let range = |spec| match spec {
            AxisSpec::Batch(factor) => batch.map(|size| size.saturating_mul(factor)),
            AxisSpec::Sized(range) => range,
        };
        let ranges: Vec<Range> = specs(input).into_iter().map(range).collect();
        if ranges.iter().any(|range| range.max > limits::AXIS) {
            bail!(
                Invalid,
                "input {} would have an axis longer than {}; lower the batch",
                input.name,
                limits::AXIS
            );
        }
        profile.insert(input.name.clone(), ranges);
    }
    let batch = if uses_batch { batch.max } else { batch_without_n(inputs, &profile, request.batch)? };
    Ok((profile, batch, given.shape_tensors.into_keys().map(str::to_owned).collect()))
}

fn batch_range(request: BatchRequest, config_batch: Option<u64>) -> Result<Range> {
    let max = request.max.or(config_batch).unwrap_or(DEFAULT_BATCH);
    Range::new(request.min.unwrap_or(1), request.opt.unwrap_or(max), max)
        .map_err(|problem| error!(Other, "the batch {problem}; change --min-batch, --opt-batch or --batch"))
}

/// Where no axis follows `N`, the batch is axis 0 of the first input, and no other can be asked for.
fn batch_without_n(inputs: &[Tensor], profile: &Profile, request: BatchRequest) -> Result<u64> {
    let Some(first) = inputs.first() else { return Ok(1) };
    let batch = Shapes::ranges(profile, first).first().map_or(1, |range| range.max);
    match request.max.filter(|&asked| request.explicit && asked != batch) {
        None => Ok(batch),
        Some(asked) if Slot::of(first, 0).is_some() => bail!(
            Invalid,
            "batch {asked} was asked for, but the shapes given end axis 0 of input {} at {batch}; \
             write N there, or drop the batch",
            first.name
        ),
        Some(asked) => Err(fixed_batch(first, asked)),
    }
}

fn fixed_batch(input: &Tensor, asked: u64) -> crate::error::Error {
    let Tensor { name, .. } = input;
    error!(
        Invalid,
        "batch {asked} was asked for, but input {name} is {}, with a fixed axis 0; drop the batch, or re-export the \
         model with a dynamic one (in PyTorch: dynamic_axes={{{name:?}: {{0: \"batch\"}}}})",
        input.shape_text()
    )
}

fn read_layer<'a>(inputs: &'a [Tensor], layer: &'a Layer, batch: BatchRequest) -> Result<Given<'a>> {
    let mut given = Given::default();
    let mut assign = |slot: Slot<'a>, spec: AxisSpec| match (given.axes.insert(slot, spec), slot) {
        (_, Slot::Named(name) | Slot::Unnamed(name, _)) if matches!(spec, AxisSpec::Sized(range) if range.max == 0) =>
        {
            bail!(Invalid, "{name} is given the size 0, which Triton cannot serve; use 1 or more")
        }
        (Some(other), Slot::Named(name) | Slot::Unnamed(name, _)) if other != spec => bail!(
            Invalid,
            "{name} is given both {other} and {spec}, but TensorRT makes axes of one name equal; use one range"
        ),
        _ => Ok(()),
    };
    let axis_names: BTreeSet<&str> = (inputs.iter().flat_map(Tensor::axes))
        .filter_map(|axis| if let Axis::Named(name) = axis { Some(name.as_str()) } else { None })
        .collect();
    for (name, spec) in &layer.dims {
        if axis_names.contains(name.as_str()) {
            assign(Slot::Named(name), *spec)?;
        } else if !layer.shared {
            let names = if axis_names.is_empty() { "none".into() } else { text::join(&axis_names, ", ") };
            bail!(Invalid, "no input has an axis called {name}; the named axes are: {names}");
        }
    }
    let mut shape_tensors = BTreeMap::new();
    for (name, values) in &layer.shape_tensors {
        for input in select(inputs, name, layer)? {
            if !matches!(input.axes(), [Axis::Fixed(length)] if *length == values.0.len() as u64) {
                let (count, shape) = (values.0.len(), input.shape_text());
                bail!(
                    Invalid,
                    "{count} values are given for the shape tensor {name}, but it is {shape}, not [{count}]"
                );
            }
            shape_tensors.insert(input.name.as_str(), values);
        }
    }
    for (name, axes) in &layer.shapes {
        for input in select(inputs, name, layer)? {
            if is_shape_tensor_spec(input, axes) {
                shape_tensors.insert(input.name.as_str(), axes);
                continue;
            }
            if axes.0.len() != input.axes().len() {
                let (name, shape, rank) = (&input.name, input.shape_text(), input.axes().len());
                bail!(Invalid, "input {name} is {shape}, so its shape needs {rank} axes, not {axes}");
            }
            for (index, spec) in axes.0.iter().enumerate() {
                match Slot::of(input, index) {
                    Some(slot) => assign(slot, *spec)?,
                    None => check_fixed(input, index, *spec, batch)?,
                }
            }
        }
    }
    given.shape_tensors = shape_tensors;
    Ok(given)
}

/// trtexec takes a shape tensor's values in place of its shape. Several numbers for a short list of
/// integers cannot mean anything else.
fn is_shape_tensor_spec(input: &Tensor, axes: &Axes) -> bool {
    use crate::onnx::DataType;
    matches!(input.data_type, DataType::INT32 | DataType::INT64)
        && matches!(input.axes(), [Axis::Fixed(length)] if *length > 1 && *length == axes.0.len() as u64)
}

fn check_fixed(input: &Tensor, index: usize, spec: AxisSpec, batch: BatchRequest) -> Result<()> {
    let size = Shapes::ranges(&Profile::new(), input)[index];
    match (spec, batch.max.filter(|_| batch.explicit)) {
        (AxisSpec::Sized(range), _) if range == size => Ok(()),
        (AxisSpec::Batch(_), None) if index == 0 && !input.is_dynamic() => Ok(()),
        (AxisSpec::Batch(factor), Some(asked)) if asked.saturating_mul(factor) == size.max => Ok(()),
        (AxisSpec::Batch(_), Some(asked)) if index == 0 => Err(fixed_batch(input, asked)),
        _ => bail!(
            Invalid,
            "axis {index} of input {} {} is fixed at {size}, so it cannot be {spec}; write {size}, or re-export the \
             model with that axis dynamic",
            input.name,
            input.shape_text()
        ),
    }
}

/// The inputs that a name stands for. An exact name in the same layer beats a wildcard.
fn select<'a>(inputs: &'a [Tensor], name: &str, layer: &Layer) -> Result<Vec<&'a Tensor>> {
    let named_exactly = |input: &Tensor| layer.shapes.iter().any(|(name, _)| *name == input.name);
    let matches = |input: &&Tensor| {
        let wildcard =
            |(head, tail)| input.name.strip_prefix(head).is_some_and(|rest: &str| rest.ends_with(tail));
        input.name == name || (name.split_once('*').is_some_and(wildcard) && !named_exactly(input))
    };
    let selected: Vec<_> = inputs.iter().filter(matches).collect();
    if selected.is_empty() && !layer.shared {
        let names = text::join(inputs.iter().map(|input| &input.name), ", ");
        bail!(Invalid, "the model has no input called {name}; its inputs are: {names}");
    }
    Ok(selected)
}

fn require_complete(inputs: &[Tensor], given: &Given<'_>) -> Result<()> {
    let (mut lacking, mut flags) = (Vec::new(), Vec::new());
    for input in inputs {
        let slots = || (0..input.axes().len()).map(|index| Slot::of(input, index));
        let missing: Vec<Slot<'_>> =
            slots().flatten().filter(|slot| !given.axes.contains_key(slot)).collect();
        if !missing.is_empty() {
            lacking.push(format!("{} {}", input.name, input.shape_text()));
        }
        for slot in missing {
            let (flag, value) = match slot {
                Slot::Named(name) => ("--dim", format!("{name}=MIN:OPT:MAX")),
                Slot::Unnamed(name, _) => {
                    let axis = |(slot, axis): (Option<Slot<'_>>, &Axis)| match slot {
                        None => axis.to_string(),
                        Some(slot) => given.axes.get(&slot).map_or("MIN:OPT:MAX".into(), AxisSpec::to_string),
                    };
                    ("--shape", format!("{name}={}", text::join(slots().zip(input.axes()).map(axis), ",")))
                }
            };
            let flag = format!("{flag} {}", text::shell_word(&value));
            if !flags.contains(&flag) {
                flags.push(flag);
            }
        }
    }
    if flags.is_empty() {
        return Ok(());
    }
    bail!(
        Invalid,
        "dynamic axes have no range in {}; add {} (a single size works too; in a manifest, `dims` and `shapes`)",
        lacking.join(", "),
        flags.join(" ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::DataType;

    fn input(name: &str, shape: &str) -> Tensor {
        let axis = |text: &str| match text {
            "?" => Axis::Unnamed,
            _ => text.parse().map_or(Axis::Named(text.into()), Axis::Fixed),
        };
        Tensor {
            name: name.into(),
            data_type: DataType::INT64,
            shape: Some(shape.split(',').map(axis).collect()),
        }
    }

    fn layer(dims: &[(&str, &str)], shapes: &[(&str, &str)]) -> Layer {
        Layer {
            dims: dims.iter().map(|(name, spec)| (name.to_string(), spec.parse().unwrap())).collect(),
            shapes: shapes.iter().map(|(name, axes)| (name.to_string(), axes.parse().unwrap())).collect(),
            ..Layer::default()
        }
    }

    fn run(inputs: &[Tensor], layers: Vec<Layer>) -> String {
        match resolve(inputs, &[ProfileRequest { layers, ..ProfileRequest::default() }], None) {
            Ok(shapes) => format!("b{} {}", shapes.batch, crate::profile::describe(&shapes.profiles)),
            Err(error) => error.message,
        }
    }

    #[test]
    fn a_shape_also_sizes_the_same_named_axis_of_other_inputs() {
        let inputs = [input("ids", "b,s"), input("mask", "b,s")];
        assert_eq!(run(&inputs, vec![layer(&[], &[("ids", "2N,77")])]), "b4 ids=2:8:8,77 mask=2:8:8,77");
    }

    #[test]
    fn a_higher_layer_wins_but_one_layer_may_not_contradict_itself() {
        let inputs = [input("ids", "b,s")];
        let (dim, shape) = ([("s", "64")], [("ids", "N,128")]);
        assert_eq!(run(&inputs, vec![layer(&dim, &[]), layer(&[], &shape)]), "b4 ids=1:4:4,64");
        assert!(run(&inputs, vec![layer(&dim, &shape)]).starts_with("s is given both 64 and 128"));
    }

    #[test]
    fn shared_layers_may_name_what_a_model_lacks() {
        let inputs = [input("x", "b,3")];
        let unrelated = layer(&[("height", "64")], &[("ids", "N,8")]);
        assert_eq!(run(&inputs, vec![Layer { shared: true, ..unrelated.clone() }]), "b4 x=1:4:4,3");
        assert_eq!(
            run(&inputs, vec![unrelated]),
            "no input has an axis called height; the named axes are: b"
        );
    }

    #[test]
    fn missing_ranges_come_with_the_flags_to_add() {
        let message = run(&[input("x", "b,H,W,3"), input("y", "b,?,4")], vec![]);
        assert!(
            message.contains("add --dim H=MIN:OPT:MAX --dim W=MIN:OPT:MAX --shape y=N,MIN:OPT:MAX,4"),
            "{message}"
        );
    }

    #[test]
    fn wildcards_yield_to_exact_names_and_lists_of_integers_take_values() {
        let inputs = [input("in_a", "?,?"), input("in_b", "?,?"), input("size", "2")];
        let shapes = [("in_*", "N,8"), ("in_b", "N,9"), ("size", "N,0:5:7")];
        assert_eq!(run(&inputs, vec![layer(&[], &shapes)]), "b4 in_a=1:4:4,8 in_b=1:4:4,9 size=1:4:4,0:5:7");
    }
}
