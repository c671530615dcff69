//! What Triton and its TensorRT backend demand of a config, checked before any plan is built.
//! Several of these rules Triton itself checks only when a request fails.

use std::collections::{BTreeMap, BTreeSet};

use super::config::{self, Config, TensorConfig};
use super::engine::{Engine, Port};
use super::pbtxt::Message;
use crate::text;

/// Every problem found. `names_our_plan` tells that `default_model_filename` will not be `model.plan`.
pub fn check(config: &Config, name: &str, engine: &Engine, names_our_plan: bool) -> Vec<String> {
    let mut rules = Rules { config, engine, batch: config.max_batch_size(), problems: Vec::new() };
    rules.identity(name, names_our_plan);
    let selected = rules.profiles();
    rules.tensors("input", &engine.inputs, &selected);
    rules.tensors("output", &engine.outputs, &selected);
    rules.named_batches();
    config.graph_specs().for_each(|spec| rules.graph_spec(spec));
    config.root.messages("model_warmup").for_each(|sample| rules.warmup(sample, &selected));
    rules.problems
}

struct Rules<'a> {
    config: &'a Config,
    engine: &'a Engine,
    batch: u64,
    problems: Vec<String>,
}

macro_rules! problem {
    ($rules:expr, $($text:tt)+) => {
        $rules.problems.push(format!($($text)+))
    };
}

impl Rules<'_> {
    fn identity(&mut self, name: &str, names_our_plan: bool) {
        let root = &self.config.root;
        let (named, platform, backend) =
            (root.string("name"), root.string("platform"), root.string("backend"));
        if !named.is_empty() && named != name {
            problem!(self, "name is {named:?}, but must be that of its folder, {name:?}");
        }
        if !matches!(platform, "" | "tensorrt_plan")
            || !(backend.is_empty() || backend.starts_with("tensorrt"))
        {
            problem!(
                self,
                "it is for {}, not TensorRT: write platform: \"tensorrt_plan\"",
                [platform, backend].join(" ").trim()
            );
        } else if platform.is_empty() && backend.is_empty() && names_our_plan {
            problem!(
                self,
                "it names no backend, and Triton guesses one only for a file called model.plan: \
                 add platform: \"tensorrt_plan\""
            );
        }
        if root.integer("max_batch_size") < 0 {
            problem!(self, "max_batch_size is negative");
        }
        let overrides = config::string_map(root, "cc_model_filenames");
        let applies =
            |capability: &&str| self.engine.capability.is_none_or(|own| own.to_string() == *capability);
        if let Some((capability, file)) =
            overrides.iter().find(|(key, file)| applies(key) && **file != config::DEFAULT_PLAN)
        {
            problem!(
                self,
                "cc_model_filenames makes Triton load {file} on compute capability \
                 {capability}, not this plan: remove that entry"
            );
        }
        if !names_our_plan && self.config.plan_file() != config::DEFAULT_PLAN {
            let file = self.config.plan_file();
            problem!(
                self,
                "default_model_filename pins {file}, and `keep` swaps only model.plan: remove \
                 that line, or use --config edit"
            );
        }
    }

    /// Returns the profiles that any instance uses.
    fn profiles(&mut self) -> BTreeSet<usize> {
        let mut groups: Vec<Vec<&str>> = self
            .config
            .root
            .messages("instance_group")
            .map(|group| group.strings("profile").collect())
            .collect();
        if groups.is_empty() {
            groups.push(Vec::new());
        }
        let mut all = BTreeSet::new();
        for listed in groups {
            let mut selected = BTreeSet::from_iter(listed.is_empty().then_some(0));
            for profile in listed {
                match profile.parse().ok().filter(|&index: &usize| index < self.engine.profile_count) {
                    Some(index) => drop(selected.insert(index)),
                    None => problem!(
                        self,
                        "instance_group uses profile {profile:?}, but the plan has only {}",
                        self.engine.profile_count
                    ),
                }
            }
            let limit = self.engine.batch_limit(selected.iter().copied());
            if self.batch > limit && !selected.is_empty() && !self.config.is_ragged() {
                let cure = if self.engine.profile_count > 1 {
                    "list more under instance_group.profile"
                } else {
                    "ask for that batch, or lower it"
                };
                problem!(
                    self,
                    "max_batch_size is {}, but profile {} serves batches up to {limit}: {cure}",
                    self.batch,
                    text::join(&selected, " with ")
                );
            }
            all.extend(selected);
        }
        all
    }

    /// Engine tensors that a scheduler feeds or keeps, and so are not listed with the others.
    fn scheduler_tensors(&self, list: &str) -> BTreeSet<&str> {
        let root = &self.config.root;
        let sequences =
            |field| root.messages("sequence_batching").flat_map(move |sequences| sequences.messages(field));
        if list == "output" {
            return sequences("state").map(|state| state.string("output_name")).collect();
        }
        let batch_inputs = root.messages("batch_input").flat_map(|input| input.strings("target_name"));
        let controls = sequences("control_input").map(|control| control.string("name"));
        sequences("state")
            .map(|state| state.string("input_name"))
            .chain(controls)
            .chain(batch_inputs)
            .collect()
    }

    fn tensors(&mut self, list: &'static str, ports: &[Port], selected: &BTreeSet<usize>) {
        let listed: Vec<TensorConfig<'_>> = self.config.tensors(list).collect();
        let mut unlisted: BTreeMap<&str, &Port> =
            ports.iter().map(|port| (port.tensor.name.as_str(), port)).collect();
        for tensor in &listed {
            match unlisted.remove(tensor.name) {
                Some(port) => self.tensor(list, tensor, port, selected),
                None if ports.iter().any(|port| port.tensor.name == tensor.name) => {
                    problem!(self, "{list} {} is listed twice", tensor.name)
                }
                None => {
                    let names = text::join(ports.iter().take(50).map(|port| &port.tensor.name), ", ");
                    problem!(self, "the model has no {list} {}, only {names}", tensor.name);
                }
            }
        }
        // Auto-complete fills an empty list, but never adds to one.
        let from_scheduler = self.scheduler_tensors(list);
        unlisted.retain(|name, _| !listed.is_empty() && !from_scheduler.contains(name));
        if !unlisted.is_empty() {
            problem!(self, "Triton needs every {list} listed: add {}", text::join(unlisted.keys(), ", "));
        }
    }

    fn tensor(&mut self, list: &str, tensor: &TensorConfig<'_>, port: &Port, selected: &BTreeSet<usize>) {
        let name = tensor.name;
        if let Some(data_type) = tensor.data_type.filter(|&data_type| data_type != port.data_type) {
            problem!(
                self,
                "{list} {name} is {data_type}, but the engine's is {0}: write {0}",
                port.data_type
            );
        }
        if tensor.is_shape_tensor && !port.is_shape_tensor {
            if list == "input" {
                problem!(
                    self,
                    "input {name} is marked as a shape tensor: give its values with --shape-tensor"
                );
            }
            return;
        }
        if tensor.dims.iter().any(|&size| size == 0 || size < -1) {
            return problem!(self, "the dims of {list} {name} must each be -1 or at least 1");
        }
        let given = tensor.reshape.as_ref().unwrap_or(&tensor.dims);
        let Some(full) = port.dims(false).filter(|_| !tensor.dims.is_empty() && !self.config.is_ragged())
        else {
            return;
        };
        // With max_batch_size unset and dims one short, auto-complete turns batching on.
        let implied = self.batch == 0
            && given.len() + 1 == full.len()
            && self.engine.batch_limit(selected.iter().copied()) > 0;
        let batched = self.batch > 0 || implied;
        let wanted = port.dims(batched).unwrap_or_default();
        if given.len() != wanted.len()
            || given.iter().zip(&wanted).any(|(&a, &b)| a != b && a != -1 && b != -1)
        {
            let cure = if wanted.is_empty() {
                "dims: [ 1 ] and reshape: { shape: [ ] }".into()
            } else {
                format!("dims: {wanted:?}")
            };
            let shape = port.tensor.shape_text();
            return problem!(
                self,
                "{list} {name} has {given:?}, but is {shape} in the model: with max_batch_size {}, write {cure}",
                self.batch
            );
        }
        for (index, &size) in given.iter().enumerate() {
            let ranges =
                port.ranges_at(index, batched).enumerate().filter(|(profile, _)| selected.contains(profile));
            if let Some((_, range)) = ranges
                .into_iter()
                .find(|(_, range)| size > 0 && !(range.min..=range.max).contains(&size.unsigned_abs()))
            {
                problem!(
                    self,
                    "input {name} has {size} in {given:?}, outside the range {range} asked for: \
                     change one, or write -1"
                );
            }
        }
    }

    fn named_batches(&mut self) {
        for (field, size) in self.config.named_batches() {
            let allowed = match field {
                "graph_spec.batch_size" if self.batch == 0 => 0..=0,
                "model_warmup.batch_size" => 0..=self.batch.max(1),
                _ => 1..=self.batch,
            };
            if !u64::try_from(size).is_ok_and(|size| allowed.contains(&size)) {
                problem!(
                    self,
                    "{field} {size} does not fit max_batch_size {}: change one of them",
                    self.batch
                );
            }
        }
    }

    fn graph_spec(&mut self, spec: &Message) {
        let shapes = |message: &'_ Message| -> BTreeMap<String, Vec<i64>> {
            let dims = |entry: &Message| {
                entry.message("value").map(|value| value.integers("dim")).unwrap_or_default()
            };
            message.messages("input").map(|entry| (entry.string("key").to_owned(), dims(entry))).collect()
        };
        let inputs = shapes(spec);
        let names: BTreeSet<&String> = self.engine.inputs.iter().map(|port| &port.tensor.name).collect();
        if !inputs.is_empty() && !inputs.keys().eq(names.iter().copied()) {
            problem!(self, "a graph_spec must name exactly the inputs {}", text::join(names, ", "));
        }
        let every_profile = (0..self.engine.profile_count).collect();
        for (name, dims) in &inputs {
            self.concrete_shape("graph_spec", name, dims, &every_profile);
        }
        if let Some(bound) = spec.message("graph_lower_bound") {
            let lower = shapes(bound);
            let within =
                |(a, b): (&Vec<i64>, &Vec<i64>)| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a <= b);
            let sound = lower.keys().eq(inputs.keys()) && lower.values().zip(inputs.values()).all(within);
            if !sound || bound.integer("batch_size") > spec.integer("batch_size") {
                problem!(
                    self,
                    "a graph_lower_bound must name the inputs of its graph_spec and not exceed it"
                );
            }
        }
    }

    fn warmup(&mut self, sample: &Message, selected: &BTreeSet<usize>) {
        for entry in sample.messages("inputs") {
            let (name, Some(value)) = (entry.string("key"), entry.message("value")) else { continue };
            let Some(port) = self.engine.inputs.iter().find(|port| port.tensor.name == name) else {
                problem!(self, "model_warmup names the input {name}, which the model lacks");
                continue;
            };
            if config::data_type(value) != Some(port.data_type) {
                problem!(self, "model_warmup must give input {name} as {}", port.data_type);
            }
            if self
                .config
                .tensors("input")
                .any(|input| input.name == name && input.reshape.is_none() && !input.is_ragged)
            {
                self.concrete_shape("model_warmup", name, &value.integers("dims"), selected);
            }
        }
    }

    /// Checks that one of `profiles` accepts a shape that is written without the batch.
    fn concrete_shape(&mut self, field: &str, name: &str, dims: &[i64], profiles: &BTreeSet<usize>) {
        let Some(port) =
            self.engine.inputs.iter().find(|port| port.tensor.name == name && !port.is_shape_tensor)
        else {
            return;
        };
        let accepts = |&profile: &usize| {
            let ranges = &port.ranges[profile];
            let ranges = &ranges[ranges.len().saturating_sub(dims.len()).min(1)..];
            ranges.len() == dims.len()
                && ranges
                    .iter()
                    .zip(dims)
                    .all(|(range, &size)| size >= 0 && (range.min..=range.max).contains(&size.unsigned_abs()))
        };
        if !profiles.is_empty() && !profiles.iter().any(accepts) {
            problem!(
                self,
                "{field} gives input {name} the shape {dims:?}, which is outside the ranges asked for"
            );
        }
    }
}
