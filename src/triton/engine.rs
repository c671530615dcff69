//! The inputs and outputs of the engine that a recipe builds, which are not quite the ONNX file's.

use super::Batching;
use super::config::{Config, TensorConfig};
use crate::error::{Result, bail, error};
use crate::onnx::{Axis, DataType, Model, Tensor};
use crate::profile::{Range, Shapes};
use crate::target::{ComputeCapability, Target};

const MAX_RANK: usize = 8;

#[derive(Clone, Debug)]
pub struct Port {
    pub tensor: Tensor,
    pub data_type: &'static str,
    pub is_shape_tensor: bool,
    /// For an input, the ranges of its axes (or a shape tensor's values) in each profile.
    pub ranges: Vec<Vec<Range>>,
}

#[derive(Clone, Debug)]
pub struct Engine {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub profile_count: usize,
    /// Of the GPU that will load it, where that is known.
    pub capability: Option<ComputeCapability>,
}

/// The model's inputs under their names in the engine. Refuses a signature that no TensorRT could serve.
pub fn inputs(model: &Model) -> Result<Vec<Tensor>> {
    for (kind, tensors) in [("input", &model.inputs), ("output", &model.outputs)] {
        if tensors.is_empty() {
            bail!(Invalid, "the model has no {kind}s, so Triton cannot serve it; export it again");
        }
        for tensor in tensors {
            let (name, rank) = (&tensor.name, tensor.axes().len());
            let problem = match tensor.shape {
                None if kind == "output" => continue,
                None => {
                    "declares no shape, so TensorRT takes it for rank 0, which Triton cannot \
                     serve; re-export it with a shape"
                }
                _ if rank == 0 => "has rank 0, which Triton cannot serve; re-export it with the shape [1]",
                _ if rank > MAX_RANK => {
                    "has more than the 8 axes that TensorRT allows; re-export it with fewer"
                }
                _ if kind == "input" && tensor.axes().contains(&Axis::Fixed(0)) => {
                    "has an axis fixed at 0, which Triton cannot serve; re-export it with a name or a size there"
                }
                _ => continue,
            };
            bail!(Invalid, "{kind} {name} {problem}");
        }
    }
    let outputs: std::collections::HashSet<&str> =
        model.outputs.iter().map(|output| output.name.as_str()).collect();
    let rename = |input: &Tensor| match outputs.contains(input.name.as_str()) {
        true => Tensor { name: format!("__{}", input.name), ..input.clone() },
        false => input.clone(),
    };
    Ok(model.inputs.iter().map(rename).collect())
}

fn triton_type(tensor: &Tensor, is_input: bool, target: &Target) -> Result<&'static str> {
    let modern = target.at_least(10, 0);
    Ok(match tensor.data_type {
        DataType::FLOAT | DataType::DOUBLE => "TYPE_FP32",
        DataType::FLOAT16 => "TYPE_FP16",
        DataType::BFLOAT16 if modern => "TYPE_BF16",
        DataType::INT64 if target.at_least(9, 0) => "TYPE_INT64",
        DataType::INT64 | DataType::INT32 => "TYPE_INT32",
        DataType::BOOL => "TYPE_BOOL",
        DataType::UINT8 => "TYPE_UINT8",
        // Under TensorRT 8, trtexec makes such an input FP32 and Polygraphy does not, so no one config would be right.
        DataType::INT8 if modern || !is_input => "TYPE_INT8",
        other => bail!(
            Invalid,
            "{} is {other}, which Triton cannot serve from {}; re-export it as a float or a 32-bit integer",
            tensor.name,
            target.runtime_text()
        ),
    })
}

impl Engine {
    pub fn new(inputs: Vec<Tensor>, outputs: &[Tensor], shapes: &Shapes, target: &Target) -> Result<Self> {
        let input = |tensor: Tensor| {
            Ok(Port {
                data_type: triton_type(&tensor, true, target)?,
                is_shape_tensor: shapes.shape_tensors.contains(&tensor.name),
                ranges: shapes.profiles.iter().map(|profile| Shapes::ranges(profile, &tensor)).collect(),
                tensor,
            })
        };
        let output = |tensor: &Tensor| {
            Ok(Port {
                data_type: triton_type(tensor, false, target)?,
                is_shape_tensor: false,
                ranges: Vec::new(),
                tensor: tensor.clone(),
            })
        };
        Ok(Self {
            inputs: inputs.into_iter().map(input).collect::<Result<_>>()?,
            outputs: outputs.iter().map(output).collect::<Result<_>>()?,
            profile_count: shapes.profiles.len(),
            capability: target.gpu.as_ref().map(|gpu| gpu.compute_capability),
        })
    }

    /// The batches that every input accepts in one profile.
    pub fn batch_range(&self, profile: usize) -> Range {
        let firsts = || self.inputs.iter().filter_map(|input| input.ranges.get(profile)?.first());
        let (min, max) =
            (firsts().map(|it| it.min).max().unwrap_or(1), firsts().map(|it| it.max).min().unwrap_or(1));
        Range { min, opt: firsts().next().map_or(max, |it| it.opt.min(max)), max }
    }

    /// The largest batch such that some of these profiles accepts it and every smaller one.
    pub fn batch_limit(&self, profiles: impl Iterator<Item = usize>) -> u64 {
        let mut ranges: Vec<Range> = profiles.map(|profile| self.batch_range(profile)).collect();
        ranges.sort();
        ranges.iter().fold(0, |limit, range| {
            if range.min <= limit + 1 && range.min <= range.max { limit.max(range.max) } else { limit }
        })
    }

    /// The `max_batch_size` to publish, and perhaps a warning. `person` is a hand-written config that stays in use.
    pub fn max_batch_size(&self, asked: Batching, person: Option<&Config>) -> Result<(u64, Option<String>)> {
        let limit = self.batch_limit(0..self.profile_count);
        let batched = || {
            let Some(input) = self
                .inputs
                .iter()
                .max_by_key(|input| input.ranges[0].first().map(|it| it.min))
                .filter(|_| limit == 0)
            else {
                return Ok((limit, None));
            };
            Err(error!(
                Invalid,
                "Triton can batch only a model that accepts a batch of 1, but axis 0 of input {} is {}; \
                 start that axis at 1, or serve the model with max_batch_size 0",
                input.tensor.name,
                input.ranges[0][0]
            ))
        };
        match (asked, person.map(Config::max_batch_size)) {
            (Batching::On, Some(0)) | (Batching::Off, Some(1..)) => bail!(
                Invalid,
                "--batching contradicts the hand-written config, and an edit never moves max_batch_size \
                 between 0 and N, since every `dims` would change meaning; change the config, or use --config generate"
            ),
            (_, Some(size @ 1..)) if person.is_some_and(Config::is_ragged) => Ok((size, None)),
            (_, Some(1..)) | (Batching::On, None) => batched(),
            (_, Some(0)) | (Batching::Off, None) => Ok((0, None)),
            (Batching::Auto, None) if limit == 0 || !self.inputs.iter().any(Port::has_dynamic_batch) => {
                Ok((0, None))
            }
            (Batching::Auto, None) => Ok(match self.odd_one_out() {
                None => (limit, None),
                Some(Port { tensor, .. }) => {
                    let warning = format!(
                        "max_batch_size is 0, because axis 0 of {} {} is not named like that of the \
                         other tensors, and Triton would split it between clients; pass --batching on \
                         if it is the batch, or --batching off to say it is not",
                        tensor.name,
                        tensor.shape_text()
                    );
                    (0, Some(warning))
                }
            }),
        }
    }

    /// With `max_batch_size` unset and no input's dims at full rank, auto-complete batches all that the engine can.
    pub fn effective_batch(&self, config: &Config) -> u64 {
        let at_full_rank = |port: &Port| {
            let rank = |it: &TensorConfig<'_>| it.reshape.as_ref().unwrap_or(&it.dims).len();
            config
                .tensors("input")
                .any(|it| it.name == port.tensor.name && rank(&it) == port.tensor.axes().len())
        };
        match config.max_batch_size() {
            0 if self.inputs.iter().all(|port| port.has_dynamic_batch() && !at_full_rank(port)) => {
                self.batch_limit(0..1)
            }
            size => size,
        }
    }

    /// The first tensor that is not known to carry the batch.
    fn odd_one_out(&self) -> Option<&Port> {
        let reference = self.inputs.iter().find(|input| !input.is_shape_tensor && input.has_dynamic_batch());
        let carries_batch = |port: &&Port| match (port.is_shape_tensor, reference) {
            (true, Some(reference)) => {
                port.ranges.iter().zip(&reference.ranges).all(|(a, b)| a.first() == b.first())
            }
            (false, Some(reference)) => {
                let axis = port.tensor.axes().first();
                matches!(axis, Some(Axis::Named(_))) && axis == reference.tensor.axes().first()
            }
            (_, None) => false,
        };
        self.inputs.iter().chain(&self.outputs).find(|port| !carries_batch(port))
    }
}

impl Port {
    fn has_dynamic_batch(&self) -> bool {
        matches!(self.tensor.axes().first(), Some(Axis::Named(_) | Axis::Unnamed))
    }

    /// The engine's dims as Triton compares them, -1 where dynamic. `None` if even the rank is unknown.
    pub fn dims(&self, batched: bool) -> Option<Vec<i64>> {
        let size = |axis: &Axis| {
            if let Axis::Fixed(size @ 1..) = axis { i64::try_from(*size).unwrap_or(-1) } else { -1 }
        };
        let dims = self.tensor.shape.as_ref()?.iter().map(size);
        Some(match (batched, self.is_shape_tensor) {
            // A shape tensor holds the batch as its first value, which the config leaves out.
            (true, true) => dims.map(|length| length - 1).filter(|&length| length > 0).collect(),
            (true, false) => dims.skip(1).collect(),
            (false, _) => dims.collect(),
        })
    }

    /// The range, in each profile, of what [`Port::dims`] has at `index`.
    pub fn ranges_at(&self, index: usize, batched: bool) -> impl Iterator<Item = Range> {
        self.ranges
            .iter()
            .filter(|_| !self.is_shape_tensor)
            .filter_map(move |axes| axes.get(index + usize::from(batched)).copied())
    }
}
