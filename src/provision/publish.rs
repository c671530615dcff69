//! The third stage: into the repository, in an order that keeps every ensemble loadable, and then
//! into a running server.

use std::cell::OnceCell;
use std::path::Path;

use super::obtain::Obtained;
use super::validate::{self, Ensembles, Model};
use super::{Context, fail};
use crate::error::{Result, Stop};
use crate::report::{self, Event};
use crate::triton::draft::{Draft, Existing};
use crate::triton::ensemble::Change;
use crate::triton::publish::{Publication, Publisher, plan_file};
use crate::triton::reload::Server;
use crate::{fsx, signals};

pub struct Published {
    pub plans: Vec<Obtained>,
    ensembles: Ensembles,
}

fn publication<'a>(model: &'a Model<'_>, draft: &'a Draft, plan: &'a Obtained) -> Publication<'a> {
    let request = model.job.request;
    let onnx = request.link_onnx.then_some(model.job.sources.onnx.path.as_path());
    Publication { draft, version: request.version, entry: &plan.entry, link: request.link, onnx }
}

fn is_current(context: &Context<'_>, model: &Model<'_>, plan: &Obtained) -> bool {
    publication(model, &model.draft, plan).changes(&context.cache.memos).is_empty()
}

fn ready(model: &Model<'_>, plan: &Obtained) {
    report::emit(&Event::Ready { model: &model.job.name, plan: &plan.entry.path });
}

pub fn all(
    context: &Context<'_>,
    repository: &Path,
    models: &[Model<'_>],
    plans: Vec<Option<Obtained>>,
    ensembles: Ensembles,
) -> Result<Published, Stop> {
    let plans: Vec<Obtained> = plans.into_iter().flatten().collect();
    let pairs = || models.iter().zip(&plans);
    // A build takes long enough for somebody to have changed a config since it was read.
    let unchanged =
        |(model, plan): (&Model<'_>, &Obtained)| is_current(context, model, plan) && model.draft.is_fresh();
    if ensembles.plan.changes().next().is_none() && pairs().all(unchanged) {
        pairs().for_each(|(model, plan)| ready(model, plan));
        return Ok(Published { plans, ensembles });
    }
    let first = &models[0].job;
    let publisher =
        Publisher::lock(repository, first.request.timeout).map_err(|error| fail(&first.name, error))?;
    let redraft = |model: &Model<'_>| {
        let draft = Existing::read(&model.draft.folder, model.job.request.config)
            .and_then(|existing| validate::draft(&model.job, existing));
        draft.map_err(|error| fail(&model.job.name, error))
    };
    let drafts = models.iter().map(redraft).collect::<Result<Vec<_>, _>>()?;
    let (ensembles, mut conflicts) =
        validate::ensembles(context, repository, models.iter().map(|it| it.job.name.as_str()).zip(&drafts))?;
    if let Some((name, error)) = conflicts.pop_first() {
        return Err(fail(&name, error));
    }

    let deferral = signals::defer();
    let staging = OnceCell::new();
    let scratch =
        || Some(staging.get_or_init(|| context.cache.stage(&fsx::random_id().ok()?).ok()).as_ref()?.folder());
    let follow = |Change { model, from, to }: &Change| {
        let text = ensembles.neighbours.0[model].edited(Some(*to), None);
        publisher.replace_config(&repository.join(model), &text).map_err(|error| fail(model, error))?;
        report::note(format!("moved the max_batch_size of {model} from {from} to {to}"));
        Ok::<_, Stop>(())
    };
    ensembles.plan.before.iter().try_for_each(follow)?;
    for ((model, plan), draft) in pairs().zip(&drafts) {
        let publication = publication(model, draft, plan);
        let changes = publication.changes(&context.cache.memos);
        if !changes.is_empty() {
            publisher
                .apply(&publication, &changes, &scratch)
                .map_err(|error| fail(&model.job.name, error))?;
        }
        ready(model, plan);
    }
    ensembles.plan.after.iter().try_for_each(follow)?;
    drop(deferral);
    signals::check()?;
    Ok(Published { plans, ensembles })
}

/// What a dry run would have changed.
pub fn describe(
    context: &Context<'_>,
    models: &[Model<'_>],
    plans: &[Option<Obtained>],
    ensembles: &Ensembles,
) {
    for (model, plan) in models.iter().zip(plans) {
        let verb = if plan.as_ref().is_some_and(|plan| is_current(context, model, plan)) {
            "nothing would change in"
        } else {
            "would publish into"
        };
        report::note(format!("dry run: {verb} {}", model.draft.folder.display()));
    }
    for Change { model, from, to } in ensembles.plan.changes() {
        report::note(format!("dry run: would move the max_batch_size of {model} from {from} to {to}"));
    }
}

/// The order follows from what the server has live, since an earlier run may have changed the files.
pub fn reload(context: &Context<'_>, models: &[Model<'_>], published: &Published) -> Result<(), Stop> {
    let Some((url, timeout)) = &context.settings.reload else { return Ok(()) };
    let server = Server::new(url, *timeout)?;
    let Ensembles { neighbours, plan } = &published.ensembles;
    let follow = |name: &String, only_down: bool| {
        let changed = plan.changes().find(|change| change.model == *name);
        let batch = changed.map_or_else(|| neighbours.0[name].max_batch_size(), |change| change.to);
        // A neighbour that is not loaded is not ours to load.
        match server.live(name)? {
            Some(live) if live.max_batch_size > batch || !only_down => {
                server.load(name, |live| live.max_batch_size == batch)
            }
            _ => Ok(()),
        }
    };
    let follow = |name: &String, only_down| follow(name, only_down).map_err(|error| fail(name, error));

    plan.ensembles.iter().rev().try_for_each(|name| follow(name, true))?;
    for (model, Obtained { entry, .. }) in models.iter().zip(&published.plans) {
        let (name, file, batch) = (&model.job.name, plan_file(entry), model.draft.config.max_batch_size());
        // A max_batch_size of 0 may be raised by Triton's auto-complete.
        let loaded = server.load(name, |live| {
            live.default_model_filename == file && (batch == 0 || live.max_batch_size == batch)
        });
        loaded.map_err(|error| fail(name, error))?;
        report::emit(&Event::Live { model: name, plan: &entry.path });
    }
    plan.followers.iter().chain(&plan.ensembles).try_for_each(|name| follow(name, false))
}
