//! The first stage: everything that can be known without building, for all models side by side.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::job::{self, Job};
use super::{Context, fail};
use crate::error::{Error, Result, Stop, bail};
use crate::settings::{Asked, Request};
use crate::triton::draft::{Draft, Existing, Wanted};
use crate::triton::ensemble::{self, Neighbours};
use crate::triton::{ConfigMode, publish};
use crate::{parallel, report};

pub struct Model<'a> {
    pub job: Job<'a>,
    pub draft: Draft,
}

impl Model<'_> {
    pub fn version_folder(&self) -> PathBuf {
        self.draft.folder.join(self.job.request.version.to_string())
    }
}

/// The ensembles around the models, and what has to change in them.
pub struct Ensembles {
    pub neighbours: Neighbours,
    pub plan: ensemble::Plan,
}

pub fn all<'a>(
    context: &Context<'_>,
    repository: &Path,
    requests: &'a [Asked],
) -> Result<(Vec<Model<'a>>, Ensembles), Stop> {
    let indices: Vec<usize> = (0..requests.len()).collect();
    let checked =
        parallel::map(&indices, |&index| report::hold(|| one(context, repository, &requests[index])));
    let drafts = checked
        .iter()
        .filter_map(|(result, _)| result.as_ref().ok())
        .map(|model| (model.job.name.as_str(), &model.draft));
    let (ensembles, mut conflicts) = ensembles(context, repository, drafts)?;
    ensembles.plan.warnings.iter().for_each(report::warn);

    let (mut models, mut stop) = (Vec::new(), None);
    for (result, output) in checked {
        output.release();
        let result = result.and_then(|model| {
            conflicts
                .remove(&model.job.name)
                .map(|error| (model.job.name.clone(), error))
                .map_or(Ok(model), Err)
        });
        match result {
            Ok(model) => models.push(model),
            Err((name, error)) => stop = stop.or(Some(fail(&name, error))),
        }
    }
    stop.map_or(Ok((models, ensembles)), Err)
}

/// An error comes with the model's name, as far as that is known.
pub fn one<'a>(
    context: &Context<'_>,
    repository: &Path,
    (label, request): &'a Asked,
) -> Result<Model<'a>, (String, Error)> {
    let request = request.as_ref().map_err(|error| (label.clone(), error.clone()))?;
    let (name, onnx) =
        job::locate(request).map_err(|error| (request.name.as_ref().unwrap_or(label).clone(), error))?;
    model(context, repository, request, &name, &onnx).map_err(|error| (name, error))
}

fn model<'a>(
    context: &Context<'_>,
    repository: &Path,
    request: &'a Request,
    name: &str,
    onnx: &Path,
) -> Result<Model<'a>> {
    if request.config == ConfigMode::Keep && context.settings.reload.is_some() {
        bail!(
            Invalid,
            "under `keep` the live config does not name the plan, so --reload could prove nothing; use --config edit"
        );
    }
    let existing = Existing::read(&repository.join(name), request.config)?;
    let job = Job::new(context, request, name.to_owned(), onnx, Some(&existing))?;
    let model = Model { draft: draft(&job, existing)?, job };
    model.draft.warnings.iter().for_each(|warning| report::warn(format!("{name}: {warning}")));
    if request.link_onnx {
        publish::check_onnx_link(&model.version_folder(), onnx)?;
    }
    Ok(model)
}

pub fn draft(job: &Job<'_>, existing: Existing) -> Result<Draft> {
    let Job { name, request, engine, .. } = job;
    let wanted = Wanted {
        name,
        version: request.version,
        mode: request.config,
        batching: request.batching,
        serving: &request.serving,
        engine,
    };
    Draft::new(existing, &wanted)
}

/// Also returns, for each model that an ensemble cannot live with, all the reasons why.
pub fn ensembles<'a>(
    context: &Context<'_>,
    repository: &Path,
    drafts: impl Iterator<Item = (&'a str, &'a Draft)>,
) -> Result<(Ensembles, BTreeMap<String, Error>)> {
    let configs = drafts.map(|(name, draft)| (name, draft.as_member())).collect();
    let mut warnings = Vec::new();
    let neighbours = Neighbours::read(repository, &configs, &mut warnings)?;
    let (mut plan, problems) = ensemble::plan(&neighbours, &configs, context.settings.update_ensembles);
    plan.warnings.append(&mut warnings);
    let mut conflicts: BTreeMap<String, Error> = BTreeMap::new();
    for (model, error) in problems {
        conflicts.entry(model).and_modify(|first| first.message += &format!("; {error}")).or_insert(error);
    }
    Ok((Ensembles { neighbours, plan }, conflicts))
}
