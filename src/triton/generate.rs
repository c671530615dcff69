//! Renders a config from a template.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde::Serialize;

use super::config::DEFAULT_PLAN;
use super::engine::{Engine, Port};
use super::pbtxt;
use crate::error::{Result, Status, bail, error};
use crate::settings::serving::{CudaGraphs, DynamicBatching, InstanceGroup, Warmup};
use crate::settings::values::Number;
use crate::{fsx, limits};

/// What the user wants in a generated config.
#[derive(Clone, Debug, Default)]
pub struct Serving {
    pub template: Option<PathBuf>,
    pub instance_groups: Vec<InstanceGroup>,
    pub dynamic_batching: Option<DynamicBatching>,
    pub cuda_graphs: Option<CudaGraphs>,
    pub warmup: Option<Warmup>,
    pub parameters: BTreeMap<String, String>,
    pub extra_config: Option<String>,
}

impl Serving {
    pub fn is_empty(&self) -> bool {
        self.template.is_none() && self.dynamic_batching.is_none() && !self.has_tuning()
    }

    fn has_tuning(&self) -> bool {
        let blocks = self.cuda_graphs.is_some() || self.warmup.is_some() || self.extra_config.is_some();
        blocks || !self.instance_groups.is_empty() || !self.parameters.is_empty()
    }
}

/// What a template sees. These names are public.
#[derive(Serialize)]
struct Context<'a> {
    name: &'a str,
    /// A placeholder: the name of the real plan is edited in once it is known.
    plan_file: &'static str,
    max_batch_size: u64,
    tuned_batch: u64,
    inputs: Vec<TensorContext<'a>>,
    outputs: Vec<TensorContext<'a>>,
    dynamic_batching: Option<DynamicBatching>,
    /// Whether any of the following is set.
    tuning: bool,
    instance_groups: Vec<InstanceGroup>,
    cuda_graphs: &'a Option<CudaGraphs>,
    warmup: &'a Option<Warmup>,
    parameters: &'a BTreeMap<String, String>,
    extra_config: &'a Option<String>,
}

#[derive(Serialize)]
struct TensorContext<'a> {
    name: &'a str,
    data_type: &'static str,
    /// Empty for an output of unknown rank, which auto-complete fills in.
    dims: Vec<i64>,
    /// The engine's tensor has only the batch axis, so `dims` is `[1]` and must be reshaped to nothing.
    reshape: bool,
    is_shape_tensor: bool,
    /// An input's `opt` shape in profile 0, without the batch.
    tuned_dims: Vec<u64>,
}

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    if let Ok(syntax) = SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build() {
        environment.set_syntax(syntax);
    }
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    // Bounds a template that loops without end.
    environment.set_fuel(Some(20_000_000));
    environment.add_filter("quote", |text: &str| pbtxt::quote(text));
    // Loaded on demand, so that a plain config does not pay for compiling the tuning.
    environment.set_loader(|name: &str| {
        Ok(match name {
            "config" => Some(include_str!("../../templates/config.pbtxt.j2").to_owned()),
            "tuning" => Some(include_str!("../../templates/tuning.pbtxt.j2").to_owned()),
            _ => None,
        })
    });
    environment
});

pub fn render(name: &str, engine: &Engine, max_batch_size: u64, serving: &Serving) -> Result<Vec<u8>> {
    let batched = max_batch_size > 0;
    if serving.warmup.is_some() && engine.inputs.iter().any(|input| input.is_shape_tensor) {
        bail!(
            Invalid,
            "`warmup` cannot make up the values of a shape tensor; write model_warmup in `extra_config`"
        );
    }
    let instance_groups = instance_groups(serving, engine.profile_count);
    let context = Serde(Context {
        name,
        plan_file: DEFAULT_PLAN,
        max_batch_size,
        tuned_batch: engine.batch_range(0).opt.min(max_batch_size).max(1),
        inputs: engine.inputs.iter().map(|port| tensor(port, batched)).collect(),
        outputs: engine.outputs.iter().map(|port| tensor(port, batched)).collect(),
        dynamic_batching: dynamic_batching(serving).filter(|_| batched),
        tuning: serving.has_tuning() || !instance_groups.is_empty(),
        instance_groups,
        cuda_graphs: &serving.cuda_graphs,
        warmup: &serving.warmup,
        parameters: &serving.parameters,
        extra_config: &serving.extra_config,
    });
    let rendered = match &serving.template {
        None => ENVIRONMENT.get_template("config").and_then(|template| template.render(context)),
        Some(path) => {
            let source = fsx::read(path, limits::MANIFEST_BYTES)
                .map_err(|error| crate::error::Error::from(error).with_status(Status::Invalid))?;
            let source = String::from_utf8_lossy(&source);
            ENVIRONMENT.render_named_str(
                &path.to_string_lossy(),
                source.trim_start_matches('\u{feff}'),
                context,
            )
        }
    };
    rendered
        .map(String::into_bytes)
        .map_err(|problem| error!(Invalid, "cannot render the config template: {problem}"))
}

/// On unless it is turned off, or the extra text brings a scheduler of its own.
fn dynamic_batching(serving: &Serving) -> Option<DynamicBatching> {
    let extra =
        serving.extra_config.as_ref().and_then(|text| pbtxt::parse(text.as_bytes()).ok()).unwrap_or_default();
    let has_scheduler = extra.message("dynamic_batching").or(extra.message("sequence_batching")).is_some();
    serving
        .dynamic_batching
        .clone()
        .or((!has_scheduler).then(DynamicBatching::default))
        .filter(|block| !block.off)
}

/// Triton uses only profile 0 unless told, so with several, every group that lists none gets all.
fn instance_groups(serving: &Serving, profile_count: usize) -> Vec<InstanceGroup> {
    let mut groups = serving.instance_groups.clone();
    if profile_count > 1 {
        if groups.is_empty() {
            groups.push(InstanceGroup::default());
        }
        for group in groups.iter_mut().filter(|group| group.profiles.is_empty()) {
            group.profiles = (0..).map(Number).take(profile_count).collect();
        }
    }
    groups
}

fn tensor(port: &Port, batched: bool) -> TensorContext<'_> {
    let engine_dims = port.dims(batched);
    let reshape = engine_dims.as_ref().is_some_and(Vec::is_empty);
    let (mut dims, mut tuned_dims) = (engine_dims.unwrap_or_default(), Vec::new());
    for (index, size) in dims.iter_mut().enumerate() {
        let ranges: Vec<_> = port.ranges_at(index, batched).collect();
        tuned_dims.push(ranges.first().map_or(size.unsigned_abs(), |range| range.opt));
        // An axis that was asked for at one size is stated, so that Triton itself refuses any other.
        if let Some(only) = ranges
            .first()
            .and_then(|range| range.as_fixed())
            .filter(|_| ranges.iter().all(|range| *range == ranges[0]))
        {
            *size = only as i64;
        }
    }
    if reshape {
        dims.push(1);
    }
    TensorContext {
        name: &port.tensor.name,
        data_type: port.data_type,
        dims,
        reshape,
        is_shape_tensor: port.is_shape_tensor,
        tuned_dims,
    }
}
