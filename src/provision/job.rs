//! One model, from its request to its recipe and what the cache has for it. Nothing is written.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::Context;
use crate::cache::{Entry, Lookup, Notes, Query};
use crate::error::{Result, bail};
use crate::fsx::paths;
use crate::onnx::{Axis, rewrite};
use crate::recipe::{Identity, Recipe};
use crate::remote::prebuilt;
use crate::settings::Request;
use crate::sources::Sources;
use crate::triton::draft::Existing;
use crate::triton::engine::{self, Engine};
use crate::{discover, profile, report, triton};

pub struct Job<'a> {
    pub name: String,
    pub request: &'a Request,
    pub sources: Sources,
    pub recipe: Recipe,
    pub engine: Engine,
    pub prebuilt: Option<prebuilt::Engine>,
    /// The family as it was when the run began.
    pub first_lookup: Lookup,
    pub last_key: Option<Identity>,
}

/// Finds the model's file, and settles its name.
pub fn locate(request: &Request) -> Result<(String, PathBuf)> {
    let path = discover::resolve(&request.locator, &request.label)?;
    let name = match &request.name {
        Some(name) => name.clone(),
        None => default_name(&path)?,
    };
    if !triton::is_model_name(&name) {
        bail!(
            Other,
            "{name:?} cannot be a Triton model's name; use letters, digits, `_`, `-` and `.`, with no dot first"
        );
    }
    Ok((name, path))
}

fn default_name(path: &Path) -> Result<String> {
    let file = paths::file_name(path).to_string_lossy();
    let stem = file.strip_suffix(".onnx").unwrap_or(&file);
    let name = triton::model_name_from(stem);
    if stem == "model" || name.is_empty() {
        bail!(Other, "{} says nothing of the model's name; give one with --model", path.display());
    }
    if name != stem {
        report::warn(format!(
            "the model is called {name}, since Triton cannot route {stem:?}; --model gives another name"
        ));
    }
    Ok(name)
}

impl<'a> Job<'a> {
    /// `config` is the model's config in the repository, which may supply the batch.
    pub fn new(
        context: &Context<'_>,
        request: &'a Request,
        name: String,
        onnx: &Path,
        config: Option<&Existing>,
    ) -> Result<Self> {
        let sources = Sources::read(onnx, &name, request, &context.cache.memos)?;
        let inputs = engine::inputs(&sources.model)?;
        let shapes = profile::resolve(&inputs, &request.profiles, config.and_then(Existing::batch))?;
        let target = context.prober.target(&request.target)?;
        let engine = Engine::new(inputs, &sources.model.outputs, &shapes, &target)?;
        let recipe = Recipe::new(&request.recipe, &sources, target, shapes)?;
        let mut job = Self {
            prebuilt: request
                .prebuilt
                .as_ref()
                .map(|prebuilt| context.remotes.prebuilt(prebuilt, &name, &recipe))
                .transpose()?,
            first_lookup: Lookup::default(),
            last_key: context.cache.last_key(&name),
            name,
            request,
            sources,
            recipe,
            engine,
        };
        job.first_lookup = job.look_up(context);
        // An adapter that does not fit is bad input, to be refused before any model is built.
        // A hit proves that it fits.
        if let Some(steps) = job.recipe.rewrite.as_ref().filter(|_| job.first_lookup.hit.is_none()) {
            rewrite::check(onnx, steps)?;
        }
        Ok(job)
    }

    /// For subcommands that work on a model's plan without publishing it.
    pub fn unpublished(context: &Context<'_>, request: &'a Request) -> Result<Self> {
        let (name, onnx) = locate(request)?;
        let config = context
            .settings
            .repository
            .as_ref()
            .map(|root| Existing::read(&root.join(&name), request.config));
        Self::new(context, request, name, &onnx, config.transpose()?.as_ref())
    }

    pub fn query(&self) -> Query<'_> {
        let exact_only = self.request.exact_only || self.request.force;
        Query { family: &self.recipe.family, profiles: &self.recipe.shapes.profiles, exact_only }
    }

    pub fn look_up(&self, context: &Context<'_>) -> Lookup {
        let named = self.prebuilt.as_ref().map(prebuilt::Engine::source);
        let vouched_for = |entry: &Entry| entry.local.prebuilt.is_none() || entry.local.prebuilt == named;
        context.cache.lookup(self.query(), |entry| vouched_for(entry) && context.remotes.trusts(entry))
    }

    pub fn stem(&self) -> &OsStr {
        paths::file_name(&self.sources.onnx.path)
    }

    pub fn key_is_new(&self) -> bool {
        self.last_key.as_ref() != Some(&self.recipe.identity)
    }

    pub fn notes(&self, origin: &str, build_ms: Option<u64>) -> Notes {
        let axis_names = self.engine.inputs.iter().map(|port| {
            let name = &port.tensor.name;
            let label = |index: usize| match port.tensor.axes().get(index).filter(|_| !port.is_shape_tensor) {
                Some(Axis::Named(axis)) => axis.clone(),
                Some(Axis::Fixed(_)) => String::new(),
                _ => format!("{name}[{index}]"),
            };
            (name.clone(), (0..port.ranges[0].len()).map(label).collect())
        });
        Notes {
            model: self.name.clone(),
            stem: self.stem().to_string_lossy().into_owned(),
            origin: origin.to_owned(),
            build_ms,
            axis_names: axis_names
                .filter(|(name, _)| self.recipe.shapes.profiles[0].contains_key(name))
                .collect(),
            adapters: self.sources.adapters.iter().map(ToString::to_string).collect(),
        }
    }
}
