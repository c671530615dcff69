//! The ways in which a plan enters the cache, which all pass the same checks, and the way it leaves for a remote.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Context;
use super::job::Job;
use crate::cache::{Arrival, Entry, Envelope, Notes, Record, Staging};
use crate::error::{Result, error};
use crate::fsx::digest::Digest;
use crate::plan::Header;
use crate::remote::{Offer, prebuilt};
use crate::{fsx, report, signals};

const IMPORTED: &str = "imported";

/// Errors read as the rest of a sentence about the plan.
fn check_header(job: &Job<'_>, plan: &Path) -> Result<(std::fs::File, u64), String> {
    let file = fsx::optional(fsx::open(plan))
        .map_err(|problem| format!("is unusable: {problem}"))?
        .ok_or("does not exist")?;
    let size = file.metadata().map_err(|problem| problem.to_string())?.len();
    Header::read(&file)?.check(size, job.recipe.target.runtime, job.recipe.target.version)?;
    Ok((file, size))
}

/// The record of a plan that was made for `job`, unless the target could not load it.
pub fn describe(job: &Job<'_>, plan: &Path, notes: Notes) -> Result<Record, String> {
    let (file, size) = check_header(job, plan)?;
    Ok(Record {
        identity: job.recipe.identity.clone(),
        profiles: job.recipe.shapes.profiles.clone(),
        batch: job.recipe.shapes.batch,
        size,
        digest: Digest::of_file(&file, plan).map_err(|problem| format!("is unusable: {problem}"))?,
        created: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
        notes,
    })
}

/// How a plan with a record of our own making enters the cache.
pub fn arrival<'a>(job: &'a Job<'_>, record: Record) -> Result<Arrival<'a>> {
    Ok(Arrival { envelope: Envelope::seal(&record)?, record, stem: job.stem(), remote: None, prebuilt: None })
}

fn stage<'a>(context: &Context<'a>, size: u64) -> Result<Staging<'a>> {
    context.cache.check_space(size)?;
    Ok(context.cache.stage(&fsx::random_id()?)?)
}

/// Copies in a plan that the user vouches for.
pub fn import(context: &Context<'_>, job: &Job<'_>, plan: &Path) -> Result<Entry> {
    let refuse = |problem| {
        error!(
            Invalid,
            "{} {problem}; import it where its TensorRT is installed, or rebuild it",
            plan.display()
        )
    };
    let staging = stage(context, check_header(job, plan).map_err(refuse)?.1)?;
    fsx::copy_new(plan, &staging.plan())?;
    let record = describe(job, &staging.plan(), job.notes(IMPORTED, None)).map_err(refuse)?;
    staging.commit(arrival(job, record)?, None)
}

pub fn download(
    context: &Context<'_>,
    job: &Job<'_>,
    offer: &Offer<'_>,
    pin_for: Option<&Path>,
) -> Result<Entry> {
    let _signals = signals::defer();
    let staging = stage(context, offer.record.size)?;
    offer.download(&staging.plan(), format!("downloading {}", job.name))?;
    check_header(job, &staging.plan())
        .map_err(|problem| error!(Other, "remote {}: the plan {problem}", offer.remote()))?;
    let arrival = Arrival {
        record: offer.record.clone(),
        envelope: offer.envelope.clone(),
        stem: job.stem(),
        remote: Some(offer.remote().to_owned()),
        prebuilt: None,
    };
    staging.commit(arrival, pin_for).and_then(|entry| signals::check().map(|()| entry))
}

/// `None` if nobody has published such an engine.
pub fn prebuilt(
    context: &Context<'_>,
    job: &Job<'_>,
    engine: &prebuilt::Engine,
    pin_for: Option<&Path>,
) -> Result<Option<Entry>> {
    let Some(size) = engine.size()? else {
        report::note(format!("there is no prebuilt engine at {}", engine.name()));
        return Ok(None);
    };
    let staging = stage(context, size)?;
    engine.download(size, &staging.plan(), format!("downloading {}", job.name))?;
    let record = describe(job, &staging.plan(), job.notes(IMPORTED, None))
        .map_err(|problem| error!(Other, "{} {problem}", engine.name()))?;
    staging.commit(Arrival { prebuilt: Some(engine.source()), ..arrival(job, record)? }, pin_for).map(Some)
}

/// Uploads a plan that was just built, and the timings that were measured on the way.
pub fn push(context: &Context<'_>, job: &Job<'_>, entry: &Entry) -> Result<()> {
    let (remote, _) = context.remotes.push(entry)?;
    report::note(format!("pushed {} to {remote}", job.name));
    let key = job.recipe.timing_key();
    if let Some(Err(problem)) =
        context.cache.timing_cache(&key).map(|bytes| context.remotes.push_timing_cache(&key, &bytes))
    {
        report::warn(format!("{problem}; the timing cache was not pushed"));
    }
    Ok(())
}
