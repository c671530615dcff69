//! Triton's side: configs and their rules, the model repository, and the server's HTTP interface.

pub mod config;
pub mod draft;
pub mod engine;
pub mod ensemble;
mod fields;
mod generate;
pub mod pbtxt;
pub mod publish;
pub mod reload;
mod rules;
pub mod versions;

use std::path::Path;

use clap::ValueEnum;
pub use generate::Serving;

use crate::error::{Result, bail};
use crate::fsx::paths;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Batching {
    #[default]
    Auto,
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum ConfigMode {
    #[default]
    Auto,
    Generate,
    Edit,
    Keep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum LinkMode {
    #[default]
    Absolute,
    Relative,
    Copy,
}

/// Triton's HTTP routes do not decode names, and a name must be one plain folder.
pub fn is_model_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && !name.starts_with('.') && name.chars().all(is_name_character)
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}

/// A model name made from a file or folder name.
pub fn model_name_from(text: &str) -> String {
    text.trim_start_matches('.').chars().map(|c| if is_name_character(c) { c } else { '_' }).collect()
}

pub fn check_cache_is_outside(repository: &Path, cache: &Path) -> Result<()> {
    if paths::resolved(cache).starts_with(paths::resolved(repository)) {
        bail!(
            Other,
            "the cache {} lies inside the repository {}, where Triton would take it for a \
             model; choose another --cache-dir",
            cache.display(),
            repository.display()
        );
    }
    Ok(())
}
