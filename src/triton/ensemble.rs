//! Keeps ensembles loadable while their members change. Triton answers 200 to a member reloaded with
//! too small a batch, and takes the ensemble down.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::config::{self, Config};
use crate::error::{Error, Result, error};
use crate::fsx;

/// The configs of a repository's ensembles and their members, apart from the models being provisioned.
pub struct Neighbours(pub BTreeMap<String, Config>);

/// A model that is being provisioned, as it will be.
pub struct Member<'a> {
    pub config: &'a Config,
    /// Its `max_batch_size` once Triton has auto-completed the config.
    pub batch: u64,
    /// The one version that will be served, if there is only one.
    pub version: Option<u64>,
}

pub type Provisioned<'a> = BTreeMap<&'a str, Member<'a>>;

/// A new `max_batch_size` for a model that is not being provisioned.
#[derive(Debug, PartialEq)]
pub struct Change {
    pub model: String,
    pub from: u64,
    pub to: u64,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// Lowered ensembles, outermost first, to publish before the provisioned models.
    pub before: Vec<Change>,
    /// Other members, then raised ensembles, innermost first.
    pub after: Vec<Change>,
    /// Every ensemble that holds a provisioned model, innermost first.
    pub ensembles: Vec<String>,
    /// Their other members, where those move with them.
    pub followers: BTreeSet<String>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.before.iter().chain(&self.after)
    }
}

impl Neighbours {
    pub fn read(root: &Path, provisioned: &Provisioned<'_>, warnings: &mut Vec<String>) -> Result<Self> {
        let mut configs = BTreeMap::new();
        let mut others = BTreeMap::new();
        let mentions =
            |bytes: &[u8], word: &str| bytes.windows(word.len()).any(|window| window == word.as_bytes());
        for name in fsx::list(root)?.into_iter().filter_map(|name| name.into_string().ok()) {
            if provisioned.contains_key(name.as_str()) || name == super::publish::LOCK_FILE {
                continue;
            }
            match Config::read_bytes(&root.join(&name)) {
                Ok(Some(bytes)) if mentions(&bytes, "ensemble_scheduling") => match Config::parse(bytes) {
                    Ok(config) => drop(configs.insert(name, config)),
                    Err(problem) => warnings.push(format!(
                        "the ensemble {name} is not checked, as its config is invalid: {problem}"
                    )),
                },
                Ok(bytes) => others.extend(bytes.map(|bytes| (name, bytes))),
                Err(problem) => {
                    warnings.push(format!("{name} is not checked for being an ensemble: {problem}"))
                }
            }
        }
        let members: BTreeSet<String> = configs.values().flat_map(members).map(str::to_owned).collect();
        let others = others.into_iter().filter(|(name, _)| members.contains(name));
        configs.extend(others.filter_map(|(name, bytes)| Some((name, Config::parse(bytes).ok()?))));
        Ok(Self(configs))
    }
}

fn members(ensemble: &Config) -> impl Iterator<Item = &str> {
    ensemble.steps().map(|step| step.string("model_name"))
}

/// What must change beside `provisioned`, and what stands in the way, by the provisioned model concerned.
pub fn plan(
    neighbours: &Neighbours,
    provisioned: &Provisioned<'_>,
    update: bool,
) -> (Plan, Vec<(String, Error)>) {
    let config = |name: &str| provisioned.get(name).map(|it| it.config).or_else(|| neighbours.0.get(name));
    let mut plan = Plan::default();
    let mut problems = Vec::new();
    // For each provisioned model and each ensemble around one: its new batch, and the provisioned model that sets it.
    let mut moved: BTreeMap<&str, (u64, &str)> =
        provisioned.iter().map(|(&name, member)| (name, (member.batch, name))).collect();

    for (name, ensemble) in innermost_first(neighbours) {
        // A member that does not batch sets no limit, so it counts as the least only if all are like that.
        let Some(&(least, cause)) = members(ensemble)
            .filter_map(|member| moved.get(member))
            .min_by_key(|(batch, _)| (*batch == 0, *batch))
        else {
            continue;
        };
        let mut refuse = |model: &str, error: Error| problems.push((model.to_owned(), error));
        edge_conflicts(name, ensemble, provisioned, &config)
            .into_iter()
            .for_each(|(model, error)| refuse(model, error));
        for step in ensemble.steps() {
            let (model, asked) = (step.string("model_name"), step.integer("model_version"));
            let served = provisioned.get(model).and_then(|member| member.version);
            if let Some(served) = served.filter(|&served| asked > 0 && served != asked.unsigned_abs()) {
                let cure = "write model_version: -1 there, or choose that --model-version";
                refuse(
                    model,
                    error!(Invalid, "the ensemble {name} asks for its version {asked}, not {served}; {cure}"),
                );
            }
        }
        let own = ensemble.max_batch_size();
        let mut batch = own;
        if own > 0 && least > 0 && update {
            batch = least;
            for member in members(ensemble).filter(|member| !moved.contains_key(member)) {
                let limit = match config(member).map(|config| (config.max_batch_size(), can_follow(config))) {
                    Some((1.., true)) => {
                        plan.followers.insert(member.to_owned());
                        continue;
                    }
                    // What a plan or another ensemble can take is not ours to raise.
                    Some((size @ 1.., false)) => size,
                    // Auto-complete may give it a batch, of which all we know is that it has served so far.
                    Some((0, _)) | None => own,
                };
                if limit < batch {
                    batch = limit;
                    plan.warnings.push(format!(
                        "the ensemble {name} is held at batch {batch} by {member}; give that a larger max_batch_size"
                    ));
                }
            }
        } else if least > 0 && least < own {
            refuse(
                cause,
                error!(
                    Invalid,
                    "the ensemble {name} has max_batch_size {own}, which its member cannot serve at {least}; \
                     pass --update-ensembles, or ask for batch {own}"
                ),
            );
        }
        moved.insert(name, (batch, cause));
        plan.ensembles.push(name.to_owned());
        let change = Change { model: name.to_owned(), from: own, to: batch };
        if batch < own {
            plan.before.insert(0, change);
        } else if batch > own {
            plan.after.push(change);
        }
    }
    let follow = |name: &str| {
        // A member serves every ensemble that it is in, and keeps any batch that its own config names.
        let holders =
            neighbours.0.iter().filter(|(_, ensemble)| members(ensemble).any(|member| member == name));
        let needed = holders
            .map(|(name, ensemble)| moved.get(name.as_str()).map_or(ensemble.max_batch_size(), |it| it.0));
        let config = config(name)?;
        let to =
            needed.chain(config.named_batches().into_iter().map(|(_, size)| size.unsigned_abs())).max()?;
        (to != config.max_batch_size()).then(|| Change {
            model: name.to_owned(),
            from: config.max_batch_size(),
            to,
        })
    };
    plan.after.splice(0..0, plan.followers.iter().filter_map(|name| follow(name)));
    (plan, problems)
}

fn can_follow(config: &Config) -> bool {
    let (platform, backend) = (config.root.string("platform"), config.root.string("backend"));
    let is_plan = platform == "tensorrt_plan"
        || backend.starts_with("tensorrt")
        || (platform.is_empty() && backend.is_empty());
    !is_plan && config.steps().next().is_none()
}

/// Ensembles, each after those that it holds. Those in a cycle, which Triton refuses anyway, are left out.
fn innermost_first(neighbours: &Neighbours) -> Vec<(&str, &Config)> {
    let mut waiting: BTreeMap<&str, &Config> = neighbours
        .0
        .iter()
        .filter(|(_, config)| config.steps().next().is_some())
        .map(|(name, config)| (name.as_str(), config))
        .collect();
    let mut ordered = Vec::new();
    while let Some((&name, &config)) =
        waiting.iter().find(|(_, config)| !members(config).any(|member| waiting.contains_key(member)))
    {
        waiting.remove(name);
        ordered.push((name, config));
    }
    ordered
}

/// One model's view of a tensor that passes through an ensemble.
struct End<'a> {
    model: &'a str,
    data_type: Option<&'static str>,
    dims: Vec<i64>,
    /// With the batch axis, where the model batches.
    full_dims: Vec<i64>,
}

/// Where a provisioned model disagrees with another end of one of the ensemble's tensors.
fn edge_conflicts<'a>(
    name: &'a str,
    ensemble: &'a Config,
    provisioned: &Provisioned<'_>,
    config: &impl Fn(&str) -> Option<&'a Config>,
) -> Vec<(&'a str, Error)> {
    let end = |model: &'a str, config: &Config, tensor: config::TensorConfig<'_>| End {
        model,
        data_type: tensor.data_type,
        full_dims: (config.max_batch_size() > 0)
            .then_some(-1)
            .into_iter()
            .chain(tensor.dims.iter().copied())
            .collect(),
        dims: tensor.dims,
    };
    let mut conflicts = Vec::new();
    let mut edges: BTreeMap<&str, Vec<End<'a>>> = BTreeMap::new();
    for (list, map) in [("input", "input_map"), ("output", "output_map")] {
        for tensor in ensemble.tensors(list) {
            edges.entry(tensor.name).or_default().push(end(name, ensemble, tensor));
        }
        for step in ensemble.steps() {
            let model = step.string("model_name");
            let Some(member) = config(model).filter(|member| member.tensors(list).next().is_some()) else {
                continue;
            };
            let mapped = config::string_map(step, map);
            let is_ours = provisioned.contains_key(model);
            for (&own_name, &edge) in &mapped {
                match member.tensors(list).find(|tensor| tensor.name == own_name) {
                    Some(tensor) => edges.entry(edge).or_default().push(end(model, member, tensor)),
                    None if is_ours => conflicts.push((
                        model,
                        error!(
                            Invalid,
                            "the ensemble {name} uses its {list} {own_name}, which the model lacks; \
                         update the ensemble's {map}"
                        ),
                    )),
                    None => {}
                }
            }
            if let Some(unfed) = member
                .tensors(list)
                .find(|tensor| is_ours && list == "input" && !mapped.contains_key(tensor.name))
            {
                conflicts.push((
                    model,
                    error!(
                        Invalid,
                        "the ensemble {name} does not feed its input {}; update the ensemble's {map}",
                        unfed.name
                    ),
                ));
            }
        }
    }
    let agree = |a: &[i64], b: &[i64]| {
        a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| a == b || a == -1 || b == -1)
    };
    for (edge, ends) in &edges {
        for (ours, other) in ends
            .iter()
            .filter(|end| provisioned.contains_key(end.model))
            .flat_map(|ours| ends.iter().map(move |other| (ours, other)))
        {
            let shapes_agree = ours.dims.is_empty()
                || other.dims.is_empty()
                || agree(&ours.dims, &other.dims)
                || agree(&ours.full_dims, &other.full_dims);
            let (here, there) = match ours.data_type.zip(other.data_type) {
                Some((here, there)) if here != there => (here.to_owned(), there.to_owned()),
                _ if !shapes_agree => (format!("{:?}", ours.full_dims), format!("{:?}", other.full_dims)),
                _ => continue,
            };
            let other = other.model;
            conflicts.push((
                ours.model,
                error!(
                    Invalid,
                    "in the ensemble {name}, {edge} would be {here} here but {there} in {other}; \
                 make them agree"
                ),
            ));
        }
    }
    conflicts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ensemble(batch: u64, members: &[&str]) -> String {
        let steps: String =
            members.iter().map(|member| format!("step {{ model_name: '{member}' }}")).collect();
        format!("platform: 'ensemble' max_batch_size: {batch} ensemble_scheduling {{ {steps} }}")
    }

    fn run(neighbours: &[(&str, String)], batch: u64) -> String {
        let parse = |text: &str| Config::parse(text.into()).unwrap();
        let neighbours =
            Neighbours(neighbours.iter().map(|(name, text)| (name.to_string(), parse(text))).collect());
        let ours = parse(&format!("platform: 'tensorrt_plan' max_batch_size: {batch}"));
        let (plan, problems) =
            plan(&neighbours, &[("trt", Member { config: &ours, batch, version: Some(1) })].into(), true);
        assert_eq!(problems, []);
        let show = |changes: &[Change]| {
            crate::text::join(changes.iter().map(|it| format!("{}={}", it.model, it.to)), " ")
        };
        format!("{} | {}", show(&plan.before), show(&plan.after))
    }

    #[test]
    fn nested_ensembles_go_down_from_outside_and_up_from_inside() {
        let python = "backend: 'python' max_batch_size: 8".to_owned();
        let repository =
            [("inner", ensemble(8, &["trt"])), ("a_outer", ensemble(8, &["inner", "py"])), ("py", python)];
        assert_eq!(run(&repository, 4), "a_outer=4 inner=4 | py=4");
        assert_eq!(run(&repository, 16), " | py=16 inner=16 a_outer=16");
        assert_eq!(run(&repository, 0), " | ");
    }

    #[test]
    fn a_shared_member_keeps_what_others_need_and_a_foreign_plan_is_never_raised() {
        let python = ("py", "backend: 'python' max_batch_size: 8".to_owned());
        assert_eq!(
            run(&[("e", ensemble(8, &["trt", "py"])), ("other", ensemble(6, &["py"])), python], 2),
            "e=2 | py=6"
        );
        let foreign = ("plan", "platform: 'tensorrt_plan' max_batch_size: 8".to_owned());
        assert_eq!(run(&[("e", ensemble(4, &["trt", "plan"])), foreign], 16), " | e=8");
    }
}
