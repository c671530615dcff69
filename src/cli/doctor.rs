//! `doctor`: what a run would use, and what is wrong with it. Nothing is written.

use std::path::Path;

use clap::Args;
use serde::Serialize;

use super::Output;
use crate::cache::Cache;
use crate::error::{Result, Status, Stop};
use crate::profile::Fit;
use crate::provision::{Context, validate};
use crate::settings::{RequestFlags, RunFlags, Settings};
use crate::target::{Library, Runtime, TargetRequest};
use crate::triton::config::Config;
use crate::triton::{self, versions};
use crate::{builder, fsx, report, text};

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    request: RequestFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Worth knowing, but a run can succeed.
    Note,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    topic: &'static str,
    text: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Doctor {
    pub fn run(self) -> Result<(), Stop> {
        let json = self.output.select();
        let settings = Settings::new(self.request, RunFlags::default())?;
        let cache = Cache::new(&settings.cache);
        let context = Context::new(&settings, &cache)?;
        let mut findings = Findings::default();
        findings.machine(&context);
        findings.cache(&cache);
        for (name, answer) in context.remotes.check()? {
            findings.result("remote", answer.map(|()| format!("{name} answers")));
        }
        match &settings.repository {
            Some(repository) => findings.repository(&context, repository),
            None => findings.add(
                Level::Note,
                "repository",
                "none is named; give --triton-repo or --manifest to have it checked",
            ),
        }
        if json {
            findings.0.iter().for_each(|finding| report::json("finding", finding));
        } else {
            let level = |level| ["ok", "note", "PROBLEM"][level as usize].to_owned();
            report::lines(&text::table(
                &findings
                    .0
                    .iter()
                    .map(|it| vec![level(it.level), it.topic.into(), it.text.clone()])
                    .collect::<Vec<_>>(),
            ));
        }
        if findings.0.iter().any(|finding| finding.level == Level::Problem) {
            Err(Stop::Reported(Status::Other))
        } else {
            Ok(())
        }
    }
}

impl Findings {
    fn add(&mut self, level: Level, topic: &'static str, text: impl Into<String>) {
        self.0.push(Finding { level, topic, text: text.into() });
    }

    fn result(&mut self, topic: &'static str, result: Result<String>) {
        match result {
            Ok(text) => self.add(Level::Ok, topic, text),
            Err(error) => self.add(Level::Problem, topic, error.message),
        }
    }

    fn machine(&mut self, context: &Context<'_>) {
        let request: TargetRequest = context.settings.with_common(|layers| layers.target());
        match (request.runtime, context.prober.device(request.device), &request.stated_gpu) {
            (Runtime::TensorrtRtx, ..) => self.add(
                Level::Note,
                "gpu",
                "none is needed for TensorRT-RTX, whose plans Triton's stock backend cannot load",
            ),
            (_, Ok(device), Some(stated)) if device.gpu != *stated => {
                self.add(
                    Level::Note,
                    "gpu",
                    format!("{stated} is stated but {} is here, so nothing can be built", device.gpu),
                );
            }
            (_, Err(_), Some(stated)) => self.add(
                Level::Note,
                "gpu",
                format!("{stated} is stated and none is here, so nothing can be built"),
            ),
            (_, device, _) => self.result(
                "gpu",
                device.map(|it| {
                    format!("device {}: --gpu {}", it.ordinal, text::shell_word(&it.gpu.to_string()))
                }),
            ),
        }
        match (context.prober.library(&request), request.stated_version) {
            (Ok(library), stated) => {
                let Library { path, version } = &library;
                self.add(
                    Level::Ok,
                    "tensorrt",
                    format!("{} {version} at {}", request.runtime, path.display()),
                );
                if let Some(stated) = stated.filter(|stated| stated != version) {
                    self.add(Level::Note, "tensorrt", format!("{stated} is stated, so nothing can be built"));
                }
                self.builders(context, request.runtime, &library);
            }
            (Err(_), Some(stated)) => self.add(
                Level::Note,
                "tensorrt",
                format!("{stated} is stated and none is here, so nothing can be built"),
            ),
            (Err(error), None) => self.add(Level::Problem, "tensorrt", error.message),
        }
    }

    fn builders(&mut self, context: &Context<'_>, runtime: Runtime, library: &Library) {
        let mut any = false;
        for (name, found) in
            builder::candidates(context.settings.with_common(|layers| layers.builder()), runtime, library)
        {
            match found {
                Ok(builder) => {
                    let role = if std::mem::replace(&mut any, true) { "" } else { ", tried first" };
                    self.add(Level::Ok, "builder", format!("{name}: {}{role}", builder.program().display()));
                }
                Err(problem) => self.add(Level::Note, "builder", format!("{name}: {problem}")),
            }
        }
        if !any {
            self.add(
                Level::Problem,
                "builder",
                "there is none, so a miss is exit status 5; install trtexec or Polygraphy",
            );
        }
    }

    fn cache(&mut self, cache: &Cache) {
        let root = cache.root().display();
        match cache.survey() {
            Ok(survey) => {
                let size = text::bytes(
                    survey.entries.iter().fold(0, |sum, it| it.entry.record.size.saturating_add(sum)),
                );
                let free = fsx::free_space(cache.root()).map_or("unknown".into(), text::bytes);
                self.add(
                    Level::Ok,
                    "cache",
                    format!("{root}: {} plans, {size}; free space {free}", survey.entries.len()),
                );
                if !survey.unreadable.is_empty() {
                    self.add(
                        Level::Problem,
                        "cache",
                        format!(
                            "{} records are damaged; run `cache verify --set-aside`",
                            survey.unreadable.len()
                        ),
                    );
                }
            }
            Err(problem) => self.add(Level::Problem, "cache", problem.to_string()),
        }
        if let Err(error) = cache.check_writable() {
            self.add(Level::Note, "cache", format!("only hits can be served: {error}"));
        }
    }

    fn repository(&mut self, context: &Context<'_>, root: &Path) {
        let state = match fsx::check_writable(root) {
            Ok(()) if root.exists() => "writable".into(),
            Ok(()) => "to be created".into(),
            Err(problem) => format!("read-only, which serves only while nothing changes ({problem})"),
        };
        self.result(
            "repository",
            triton::check_cache_is_outside(root, context.cache.root())
                .map(|()| format!("{}: {state}", root.display())),
        );
        let mut provisioned = Vec::new();
        match context.settings.names_models().then(|| context.settings.requests()) {
            None => {}
            Some(Err(error)) => self.add(Level::Problem, "model", error.message),
            Some(Ok(requests)) => provisioned = self.models(context, root, &requests),
        }
        match fsx::list(root) {
            Ok(names) => {
                let others =
                    names.into_iter().filter(|name| !provisioned.iter().any(|ours| name == ours.as_str()));
                others
                    .flat_map(|name| folder_problems(&root.join(name)))
                    .for_each(|problem| self.add(Level::Problem, "repository", problem));
            }
            Err(problem) => self.add(Level::Problem, "repository", problem.to_string()),
        }
    }

    /// Returns the models' names.
    fn models(
        &mut self,
        context: &Context<'_>,
        root: &Path,
        requests: &[crate::settings::Asked],
    ) -> Vec<String> {
        // Discovery lines and warnings are dropped: what matters in them is among the findings.
        let checked: Vec<_> =
            requests.iter().map(|request| report::hold(|| validate::one(context, root, request)).0).collect();
        for result in &checked {
            match result {
                Ok(validate::Model { job, draft }) => {
                    let outlook = match job.first_lookup.hit.as_ref().map(|hit| hit.fit) {
                        Some(Fit::Exact) => "an exact plan is cached",
                        Some(_) => "a compatible plan is cached",
                        None => "no plan is cached yet",
                    };
                    self.add(
                        Level::Ok,
                        "model",
                        format!(
                            "{}: b{} {}; {outlook}",
                            job.name, job.recipe.shapes.batch, job.recipe.precision.effective
                        ),
                    );
                    let notes = draft.warnings.iter().chain(&job.recipe.precision.reason);
                    notes.for_each(|note| self.add(Level::Note, "model", format!("{}: {note}", job.name)));
                }
                Err((name, error)) => self.add(Level::Problem, "model", format!("{name}: {error}")),
            }
        }
        match validate::ensembles(
            context,
            root,
            checked.iter().flatten().map(|model| (model.job.name.as_str(), &model.draft)),
        ) {
            Ok((_, conflicts)) => conflicts
                .iter()
                .for_each(|(name, error)| self.add(Level::Problem, "model", format!("{name}: {error}"))),
            Err(error) => self.add(Level::Problem, "repository", error.message),
        }
        checked
            .into_iter()
            .map(|result| result.map_or_else(|(name, _)| name, |model| model.job.name))
            .collect()
    }
}

/// What would upset Triton about one entry in a repository's root.
fn folder_problems(folder: &Path) -> Vec<String> {
    let shown = folder.display();
    if !folder.exists() {
        return vec![format!("{shown} leads nowhere, which makes Triton unload every model; remove it")];
    }
    if !folder.is_dir() {
        return Vec::new();
    }
    let mut problems = Vec::new();
    match versions::present(folder, &mut problems)
        .and_then(|versions| Ok((versions.last().copied(), Config::read(folder)?)))
    {
        Ok((None, _)) => problems.push(format!(
            "{shown} has no version folder, and Triton takes every folder for a model; add one, or remove it"
        )),
        Ok((Some(version), Some(config))) if config.root.string("platform") == "tensorrt_plan" => {
            let plan = folder.join(version.to_string()).join(config.plan_file());
            problems.extend(
                (!plan.exists()).then(|| format!("{} is missing; provision the model", plan.display())),
            );
        }
        Ok(_) => {}
        Err(error) => problems.push(error.message),
    }
    problems
}
