//! The second stage: a plan for each model, from the cache, a peer, a remote or a builder.

use std::collections::BTreeSet;
use std::path::Path;

use super::build::Preflight;
use super::job::Job;
use super::validate::Model;
use super::{Context, adopt, fail};
use crate::cache::{Entry, Hit, Lookup};
use crate::error::{Error, Result, Status, Stop, error};
use crate::fsx::digest::Digest;
use crate::fsx::lock::Lock;
use crate::profile::Fit;
use crate::remote::{Claim, Lease};
use crate::report::{self, Decision, Event, Reason, ReasonCode};
use crate::{fsx, signals};

pub struct Obtained {
    pub entry: Entry,
    /// This run added it to the cache.
    pub is_new: bool,
}

/// One after the other, which keeps the markers in order. In a dry run, only local hits have a plan.
pub fn all(context: &Context<'_>, models: &[Model<'_>]) -> Result<Vec<Option<Obtained>>, Stop> {
    let (mut plans, mut stop) = (Vec::new(), None);
    for model in models {
        let made_here = plans
            .iter()
            .flatten()
            .filter(|plan: &&Obtained| plan.is_new)
            .map(|plan| &plan.entry.envelope.checksum);
        let folder = model.version_folder();
        match Search::new(context, &model.job, Some(&folder), made_here.cloned().collect()).run() {
            Ok(plan) => plans.push(plan),
            Err(error) if error.is_signal() => return Err(fail(&model.job.name, error)),
            Err(error) => stop = stop.or(Some(fail(&model.job.name, error))),
        }
    }
    if stop.is_some() && models.len() > 1 {
        report::note("nothing was published; the plans that were obtained stay in the cache");
    }
    stop.map_or(Ok(plans), Err)
}

/// The search for one model's plan.
pub struct Search<'a> {
    context: &'a Context<'a>,
    job: &'a Job<'a>,
    /// The version folder that will link the plan.
    pin_for: Option<&'a Path>,
    /// The records of plans that this run has added.
    made_here: BTreeSet<Digest>,
    /// Remote records that are not to be tried (again).
    passed_over: BTreeSet<Digest>,
    /// From the latest local lookup.
    reasons: Vec<Reason>,
    has_waited: bool,
}

impl<'a> Search<'a> {
    pub fn new(
        context: &'a Context<'a>,
        job: &'a Job<'a>,
        pin_for: Option<&'a Path>,
        made_here: BTreeSet<Digest>,
    ) -> Self {
        Self {
            context,
            job,
            pin_for,
            made_here,
            passed_over: BTreeSet::new(),
            reasons: Vec::new(),
            has_waited: false,
        }
    }

    pub fn run(mut self) -> Result<Option<Obtained>> {
        let Self { context, job, .. } = self;
        if let Some(found) = self.local(&job.first_lookup)? {
            return Ok(Some(found));
        }
        if context.settings.dry_run {
            return self.predict().map(|()| None);
        }
        let lock = self.lock_family();
        // Even without the lock, a peer or an earlier model of this run may have made the plan by now.
        if let Some(found) = self.local(&job.look_up(context))? {
            return Ok(Some(found));
        }
        let _family = match lock {
            Err(error) if error.status == Status::CannotBuild => return self.refuse(error),
            other => other?,
        };
        context.cache.sweep_staging();
        if job.request.force {
            let earlier = context.remotes.offers(&job.recipe.family)?;
            self.passed_over.extend(earlier.into_iter().map(|offer| offer.envelope.checksum));
        }
        if let Some(found) = self.remote()? {
            return Ok(Some(found));
        }
        if let Some(found) = self.prebuilt()? {
            return Ok(Some(found));
        }
        self.build_unless_another_node_does()
    }

    /// Fails with exit status 5 if this run could not add a plan to the cache anyway.
    fn lock_family(&mut self) -> Result<Lock> {
        let Self { context, job, .. } = *self;
        if job.request.no_build && context.remotes.is_empty() && job.prebuilt.is_none() {
            return Err(self.not_allowed());
        }
        context.cache.check_writable()?;
        let waiting = || self.wait("another process is building it");
        context.cache.lock_family(&job.recipe.family, job.request.timeout, waiting).map_err(|error| {
            match error.status {
                Status::Other => error.with_status(Status::CannotBuild),
                _ => error,
            }
        })
    }

    fn build_unless_another_node_does(&mut self) -> Result<Option<Obtained>> {
        let Self { context, job, .. } = *self;
        let (preflight, timeout) = (self.preflight(), job.request.timeout);
        loop {
            let claim = context.remotes.claim(&job.recipe.family, preflight.is_ok(), timeout, &mut || {
                self.wait("another node is building it")
            })?;
            // A plan may have been pushed just before the lease was given back.
            if let Some(found) = self.remote()? {
                return Ok(Some(found));
            }
            if let Claim::Build(lease) = claim {
                return match preflight {
                    Ok(preflight) => self.build(&preflight, lease).map(Some),
                    Err(error) => self.refuse(error),
                };
            }
        }
    }

    /// Takes the hit of a lookup, if it has one. A forced run takes only a plan finished since it began.
    fn local(&mut self, lookup: &Lookup) -> Result<Option<Obtained>> {
        self.reasons.clone_from(&lookup.reasons);
        let Some(Hit { entry, fit }) = &lookup.hit else { return Ok(None) };
        let checksum = &entry.envelope.checksum;
        let is_recent = !self.job.first_lookup.seen.contains(checksum);
        if (self.job.request.force && !is_recent)
            || !(self.context.settings.dry_run || self.context.cache.pin(entry, self.pin_for)?)
        {
            return Ok(None);
        }
        let reason = match &entry.local.remote {
            _ if !is_recent || self.made_here.contains(checksum) => None,
            Some(remote) => {
                Some(Reason::new(ReasonCode::Remote, format!("another process downloaded it from {remote}")))
            }
            None => {
                Some(Reason::new(ReasonCode::BuiltByPeer, "another process built it since this run began"))
            }
        };
        self.announce_hit(*fit, entry.record.batch, &entry.path, reason);
        Ok(Some(Obtained { entry: entry.clone(), is_new: false }))
    }

    fn remote(&mut self) -> Result<Option<Obtained>> {
        for (fit, offer) in self.context.remotes.lookup(self.job.query())? {
            if self.passed_over.insert(offer.envelope.checksum.clone())
                && let Some(entry) = or_miss(adopt::download(self.context, self.job, &offer, self.pin_for))?
            {
                return Ok(Some(self.downloaded(fit, entry, offer.remote())));
            }
        }
        Ok(None)
    }

    fn prebuilt(&self) -> Result<Option<Obtained>> {
        let Some(engine) = self.job.prebuilt.as_ref().filter(|_| !self.job.request.force) else {
            return Ok(None);
        };
        let entry = or_miss(adopt::prebuilt(self.context, self.job, engine, self.pin_for))?.flatten();
        Ok(entry.map(|entry| self.downloaded(Fit::Exact, entry, engine.name())))
    }

    fn downloaded(&self, fit: Fit, entry: Entry, source: &str) -> Obtained {
        self.announce_hit(
            fit,
            entry.record.batch,
            &entry.path,
            Some(Reason::new(ReasonCode::Remote, format!("downloaded from {source}"))),
        );
        Obtained { entry, is_new: true }
    }

    fn preflight(&self) -> Result<Preflight> {
        if self.job.request.no_build {
            return Err(self.not_allowed());
        }
        let preflight = Preflight::new(self.context, self.job)?;
        for folder in self.pin_for.iter().flat_map(|folder| folder.ancestors().take(2)) {
            fsx::check_writable(folder)
                .map_err(|problem| error!(Other, "{problem}; make the repository writable"))?;
        }
        Ok(preflight)
    }

    fn build(&mut self, preflight: &Preflight, lease: Option<Lease<'_>>) -> Result<Obtained> {
        let Self { context, job, .. } = *self;
        let turn = |uuid| {
            context.cache.lock_gpu(uuid, job.request.timeout, || self.wait("another build is using the GPU"))
        };
        let gpu = preflight.gpu_uuid().map(turn).transpose()?;
        let id = self.announce_miss()?;
        let entry = preflight.build(context, job, &id, self.pin_for)?;
        drop(gpu);
        if context.remotes.pushes() {
            let pushed = adopt::push(context, job, &entry);
            signals::check()?;
            pushed.unwrap_or_else(|problem| {
                report::warn(format!("{problem}; the plan was not pushed, and `cache push` can try again"))
            });
        }
        drop(lease);
        signals::check()?;
        Ok(Obtained { entry, is_new: true })
    }

    /// What a real run would do, as far as that can be told without writing.
    fn predict(&self) -> Result<()> {
        let Self { context, job, .. } = *self;
        if !job.request.force {
            let offer = context.remotes.lookup(job.query())?.into_iter().next();
            let mut source = offer.map(|(fit, offer)| (fit, offer.record.batch, offer.remote().to_owned()));
            if let Some(engine) = job.prebuilt.as_ref().filter(|_| source.is_none()) {
                source = or_miss(engine.size())?
                    .flatten()
                    .map(|_| (Fit::Exact, job.recipe.shapes.batch, engine.name().to_owned()));
            }
            if let Some((fit, batch, name)) = source {
                let plan = context.cache.plan_path(job.stem(), &fsx::random_id()?, batch);
                self.announce_hit(
                    fit,
                    batch,
                    &plan,
                    Some(Reason::new(ReasonCode::Remote, format!("it would be downloaded from {name}"))),
                );
                return context.cache.check_writable();
            }
        }
        self.announce_miss()?;
        self.preflight().and_then(|_| context.cache.check_writable())
    }

    fn not_allowed(&self) -> Error {
        error!(
            CannotBuild,
            "no cached plan serves this request, and building is not allowed; \
             run once without --no-build on the same kind of machine"
        )
    }

    fn refuse<T>(&self, error: Error) -> Result<T> {
        self.announce_miss()?;
        Err(error)
    }

    fn wait(&mut self, text: &str) {
        if !std::mem::replace(&mut self.has_waited, true) {
            report::emit(&Event::Wait { model: &self.job.name, text });
        }
    }

    fn announce_hit(&self, fit: Fit, plan_batch: u64, plan: &Path, reason: Option<Reason>) {
        let decision = if fit == Fit::Exact { Decision::HitExact } else { Decision::HitCompat };
        self.announce(decision, plan_batch, plan, reason.as_slice());
    }

    /// Picks the id of the plan to be built, and returns it.
    fn announce_miss(&self) -> Result<String> {
        let (job, id) = (self.job, fsx::random_id()?);
        let mut reasons = self.reasons.clone();
        if reasons.is_empty() {
            reasons.extend(job.last_key.iter().flat_map(|last| job.recipe.identity.changes_since(last)));
        }
        if reasons.is_empty() {
            let text = format!(
                "no plan is cached for this model on {}, {}",
                job.recipe.identity.runtime_text(),
                job.recipe.identity.hardware
            );
            reasons.push(Reason::new(ReasonCode::NoEntry, text));
        }
        let (decision, reasons) =
            if job.request.force { (Decision::Force, &[][..]) } else { (Decision::Miss, &reasons[..]) };
        let batch = job.recipe.shapes.batch;
        self.announce(decision, batch, &self.context.cache.plan_path(job.stem(), &id, batch), reasons);
        Ok(id)
    }

    fn announce(&self, decision: Decision, plan_batch: u64, plan: &Path, reasons: &[Reason]) {
        let Job { name: model, recipe, request, .. } = self.job;
        report::emit(&Event::Decision {
            model,
            decision,
            stem: self.job.stem(),
            batch: recipe.shapes.batch,
            plan_batch,
            plan,
        });
        for reason in reasons {
            report::emit(&Event::Reason { model, code: reason.code.as_str(), text: &reason.text });
        }
        if let Some(text) = &recipe.precision.reason {
            report::emit(&Event::Precision {
                model,
                requested: request.recipe.precision,
                effective: recipe.precision.effective,
                text,
            });
        }
    }
}

/// Whatever goes wrong with a download is a warning and a miss.
fn or_miss<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_signal() => Err(error),
        Err(error) => {
            report::warn(format!("{error}; taking that as a miss"));
            Ok(None)
        }
    }
}
