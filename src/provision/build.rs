//! One build: rewrite the graph if need be, run the builder in staging, check everything, commit.

use std::path::{Path, PathBuf};
use std::time::Instant;

use super::job::Job;
use super::{Context, adopt};
use crate::builder::supervise::{self, Supervision};
use crate::builder::{self, Build, Builder};
use crate::cache::Entry;
use crate::error::{Result, Status, error};
use crate::onnx::rewrite;
use crate::recipe::Precision;
use crate::target::Machine;
use crate::{fsx, limits, report, signals, text};

/// Proof that a build can start: the machine is the target, a builder accepts the recipe, and there is room.
pub struct Preflight {
    machine: Machine,
    builder: Box<dyn Builder>,
}

/// A plan holds the weights and some kernels, and a rewritten model the weights once more.
fn space_needed(job: &Job<'_>) -> u64 {
    const KERNELS_AND_LOGS: u64 = 16 << 20;
    let (model, precision) = (job.sources.model_bytes(), &job.recipe.precision);
    let halved = precision.effective != Precision::Fp32 && job.sources.model.weights == Default::default();
    let weights = if halved { model / 2 } else { model };
    weights.saturating_mul(if job.recipe.rewrite.is_some() { 2 } else { 1 }).saturating_add(KERNELS_AND_LOGS)
}

fn rewritten(job: &Job<'_>, steps: &rewrite::Steps, folder: &Path) -> Result<PathBuf> {
    let (model, start) = (&job.name, Instant::now());
    let (path, summary) = rewrite::run(&job.sources.onnx.path, steps, folder)?;
    for name in summary.unmatched {
        report::warn(format!("{model}: keep_fp32 names {name}, but no node or output is called that"));
    }
    report::note(format!(
        "rewrote {model} in {}: {}",
        text::duration(start.elapsed()),
        summary.done.join(", ")
    ));
    Ok(path)
}

impl Preflight {
    pub fn new(context: &Context<'_>, job: &Job<'_>) -> Result<Self> {
        let machine = context.prober.machine(&job.request.target, &job.recipe.target);
        let machine =
            machine.map_err(|error| error.about("cannot build here").with_status(Status::CannotBuild))?;
        let builder = builder::select(job.request.builder, &job.recipe, &machine.library)?;
        context.cache.check_space(space_needed(job))?;
        Ok(Self { machine, builder })
    }

    pub fn gpu_uuid(&self) -> Option<&str> {
        self.machine.device.as_ref().map(|device| device.uuid.as_str())
    }

    pub fn build(
        &self,
        context: &Context<'_>,
        job: &Job<'_>,
        id: &str,
        pin_for: Option<&Path>,
    ) -> Result<Entry> {
        let (cache, recipe, name, start) = (context.cache, &job.recipe, self.builder.name(), Instant::now());
        let _signals = signals::defer();
        let staging = cache.stage(id)?;
        let onnx = match &recipe.rewrite {
            Some(steps) => rewritten(job, steps, &staging.folder())?,
            None => job.sources.onnx.path.clone(),
        };
        // Builders write these two in place, so they get copies.
        let (timing_cache, timing_key) = (staging.file("timing"), recipe.timing_key());
        let timings = match cache.timing_cache(&timing_key) {
            None if recipe.target.gpu.is_some() => context.remotes.timing_cache(&timing_key)?,
            local => local,
        };
        if let Some(bytes) = timings {
            fsx::write_new(&timing_cache, &bytes, fsx::PUBLIC_FILE)?;
        }
        let calibration = staging.file("calibration");
        let calibration = recipe
            .calibration
            .as_ref()
            .map(|path| fsx::copy_new(path, &calibration).map(|()| calibration.as_path()))
            .transpose()?;

        let build = Build {
            recipe,
            machine: &self.machine,
            onnx: &onnx,
            plan: &staging.plan(),
            timing_cache: &timing_cache,
            calibration,
        };
        let (log, log_path) = cache.create_log(id)?;
        let supervision = Supervision {
            title: format!("building {} with {name}", job.name),
            timeout: job.request.timeout,
            log: &log,
            log_path: &log_path,
        };
        report::note(&supervision.title);
        supervise::run(self.builder.as_ref(), self.builder.command(&build)?, &supervision)?;
        let elapsed = start.elapsed();

        let record = fsx::while_syncing(&staging.plan(), || {
            let record = adopt::describe(
                job,
                &staging.plan(),
                job.notes(name, Some(elapsed.as_millis() as u64)),
            )
            .map_err(|problem| {
                error!(
                    BuildFailed,
                    "{name} reported success, but its plan {problem}; see {}, and check that it uses {}",
                    log_path.display(),
                    self.machine.library.path.display()
                )
            })?;
            job.sources.check_unchanged().map(|()| record)
        })?;
        signals::check()?;
        let timings =
            fsx::read(&timing_cache, limits::TIMING_CACHE_BYTES).ok().filter(|bytes| !bytes.is_empty());
        let entry = staging.commit(adopt::arrival(job, record)?, pin_for)?;
        timings.inspect(|bytes| cache.save_timing_cache(&timing_key, bytes));
        report::note(format!(
            "built {} in {} ({})",
            job.name,
            text::duration(elapsed),
            text::bytes(entry.record.size)
        ));
        Ok(entry)
    }
}
