//! The pipeline: validate every model, then obtain every plan, then publish.
//!
//! Each stage goes through all models, so that one run reports every problem, and none starts unless
//! the one before succeeded for all, so that a repository is never left half updated for a bad input.

pub mod adopt;
mod build;
pub mod job;
pub mod obtain;
mod publish;
pub mod validate;

use std::time::Duration;

use crate::cache::Cache;
use crate::cache::prune::{DEFAULT_PIN_AGE, Policy};
use crate::error::{Error, Result, Stop};
use crate::remote::Remotes;
use crate::report::{self, Event};
use crate::settings::Settings;
use crate::target::Prober;
use crate::{text, triton};

/// What all models of a run share.
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub cache: &'a Cache,
    pub prober: Prober<'a>,
    pub remotes: Remotes,
}

pub fn run(settings: &Settings) -> Result<(), Stop> {
    let requests = settings.requests()?;
    let repository = settings.repository()?;
    triton::check_cache_is_outside(repository, &settings.cache)?;
    let cache = Cache::new(&settings.cache);
    let context = Context::new(settings, &cache)?;

    let (models, ensembles) = validate::all(&context, repository, &requests)?;
    let plans = obtain::all(&context, &models);
    if settings.dry_run {
        return plans.map(|plans| publish::describe(&context, &models, &plans, &ensembles));
    }
    let published = plans.and_then(|plans| publish::all(&context, repository, &models, plans, ensembles));
    cache.finish_pins();
    cache.sweep_staging();
    let keys = models.iter().map(|model| &model.job).filter(|job| published.is_ok() && job.key_is_new());
    cache.save_memos(keys.map(|job| (job.name.as_str(), &job.recipe.identity)));

    let published = published?;
    publish::reload(&context, &models, &published)?;
    let cache_has_grown = published.plans.iter().any(|plan| plan.is_new);
    if let Some(max_size) = settings.cache_max_size.filter(|_| cache_has_grown) {
        apply_size_cap(&cache, max_size);
    }
    Ok(())
}

impl<'a> Context<'a> {
    pub fn new(settings: &'a Settings, cache: &'a Cache) -> Result<Self> {
        Ok(Self {
            settings,
            cache,
            prober: Prober::new(&cache.memos),
            remotes: Remotes::new(&settings.remote)?,
        })
    }
}

/// Reports a model's failure to programs and to people.
pub fn fail(model: &str, error: Error) -> Stop {
    report::emit(&Event::Failed { model, status: error.status.code(), text: &error.message });
    let error = error.about(model);
    report::error(&error);
    Stop::Reported(error.status)
}

fn apply_size_cap(cache: &Cache, max_size: u64) {
    let policy =
        Policy { max_size: Some(max_size), older_than: None, superseded: false, pin_age: DEFAULT_PIN_AGE };
    match cache.prune(&policy, false, Some(Duration::from_secs(30))) {
        Ok(outcome) => {
            outcome
                .removed
                .iter()
                .for_each(|removal| report::note(format!("pruned {}", removal.path.display())));
            if outcome.remaining_bytes > max_size {
                report::warn(format!(
                    "the cache is over its cap, as {} of plans are in use",
                    text::bytes(outcome.pinned_bytes)
                ));
            }
        }
        Err(problem) => report::warn(format!("the cache's size cap was not applied: {problem}")),
    }
}
