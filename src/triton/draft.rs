//! The config that a model will have, settled and checked before its plan exists.

use std::path::{Path, PathBuf};

use super::config::{self, Config};
use super::engine::Engine;
use super::ensemble::Member;
use super::fields::{self, INSTANCE_KINDS};
use super::{Batching, ConfigMode, Serving, generate, rules, versions};
use crate::error::{Error, Result, Status, bail};

/// A model's config as it is now.
pub struct Existing {
    pub folder: PathBuf,
    pub bytes: Option<Vec<u8>>,
    /// A person's file that stays in use, which is the case under `edit` and `keep`.
    pub person: Option<Config>,
}

impl Existing {
    pub fn read(folder: &Path, mode: ConfigMode) -> Result<Self> {
        let bytes = Config::read_bytes(folder)?;
        let path = folder.join(config::FILE_NAME);
        let person = match (mode, &bytes) {
            (ConfigMode::Generate, _) | (ConfigMode::Auto, None) => None,
            (ConfigMode::Auto, Some(bytes)) if config::is_sealed(bytes) => None,
            (_, Some(bytes)) => {
                Some(Config::parse(bytes.clone()).map_err(|error| error.about(path.display()))?)
            }
            (_, None) => bail!(
                Invalid,
                "there is no {} to edit or keep; write one, or use --config auto",
                path.display()
            ),
        };
        Ok(Self { folder: folder.to_owned(), bytes, person })
    }

    /// The batch that a person's config asks for.
    pub fn batch(&self) -> Option<u64> {
        self.person.as_ref().map(Config::max_batch_size).filter(|&size| size > 0)
    }
}

pub struct Wanted<'a> {
    pub name: &'a str,
    pub version: u64,
    pub mode: ConfigMode,
    pub batching: Batching,
    pub serving: &'a Serving,
    pub engine: &'a Engine,
}

pub struct Draft {
    pub folder: PathBuf,
    /// The file that this was drafted from.
    pub before: Option<Vec<u8>>,
    /// Complete but for the name of the plan.
    pub config: Config,
    /// False under `keep`, where Triton loads `model.plan`.
    pub names_our_plan: bool,
    generated: bool,
    version: u64,
    /// Its `max_batch_size` once Triton has auto-completed the config.
    effective_batch: u64,
    pub warnings: Vec<String>,
}

impl Draft {
    pub fn new(existing: Existing, wanted: &Wanted<'_>) -> Result<Self> {
        let Existing { folder, bytes: before, person } = existing;
        let path = folder.join(config::FILE_NAME);
        let (generated, names_our_plan) = (person.is_none(), wanted.mode != ConfigMode::Keep);
        let (batch, warning) = wanted.engine.max_batch_size(wanted.batching, person.as_ref())?;
        let mut warnings = Vec::from_iter(warning);
        let subject = if generated { "the generated config".into() } else { path.display().to_string() };
        let about = |error: Error| error.about(&subject);

        let mut config = match person {
            Some(config) => config,
            None => Config::parse(generate::render(wanted.name, wanted.engine, batch, wanted.serving)?)
                .map_err(about)?,
        };
        if names_our_plan && config.max_batch_size() != batch {
            config = Config::parse(config.edited(Some(batch), None)).map_err(about)?;
        }
        let mut problems = rules::check(&config, wanted.name, wanted.engine, names_our_plan);
        // In a person's file, an unknown field is no worse for our edit. In ours, it would be our doing.
        if generated {
            problems.extend(config.unknown_fields.iter().cloned());
        } else {
            warnings.extend(config.unknown_fields.iter().map(|field| format!("{subject}: {field}")));
        }
        if !problems.is_empty() {
            return Err(about(Error::new(Status::Invalid, problems.join("; "))));
        }
        versions::check(&config, versions::present(&folder, &mut warnings)?, wanted.version, names_our_plan)
            .map_err(|error| error.about(folder.display()))?;

        if !generated && !wanted.serving.is_empty() {
            warnings.push(format!(
                "{subject} is hand-written, so the settings for generated configs do not reach it; \
                 use `config: generate` to replace it"
            ));
        }
        let default_plan = folder.join(wanted.version.to_string()).join(config::DEFAULT_PLAN);
        if default_plan.symlink_metadata().is_ok_and(|it| it.is_file()) {
            let file = default_plan.display();
            warnings.push(format!(
                "the file {file} will give way to a link; `cache import` can adopt such a plan"
            ));
        }
        let kinds = || config.root.messages("instance_group").flat_map(|group| group.all("kind"));
        if wanted.engine.capability.is_some()
            && kinds()
                .any(|kind| matches!(fields::choice(kind, INSTANCE_KINDS), Some("KIND_CPU" | "KIND_MODEL")))
        {
            warnings.push(format!("{subject}: Triton's TensorRT backend runs only KIND_GPU instances"));
        }
        let (version, effective_batch) = (wanted.version, wanted.engine.effective_batch(&config));
        Ok(Self { folder, before, config, names_our_plan, generated, version, effective_batch, warnings })
    }

    pub fn as_member(&self) -> Member<'_> {
        let version = self.names_our_plan.then_some(self.version);
        Member { config: &self.config, batch: self.effective_batch, version }
    }

    /// Whether the file is still the one that this was drafted from.
    pub fn is_fresh(&self) -> bool {
        Config::read_bytes(&self.folder).is_ok_and(|bytes| bytes == self.before)
    }

    /// The file to publish.
    pub fn finish(&self, plan_file: &str) -> Vec<u8> {
        let text = self.config.edited(None, self.names_our_plan.then_some(plan_file));
        if self.generated { config::seal(&text) } else { text }
    }
}
