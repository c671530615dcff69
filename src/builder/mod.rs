//! Three ways to carry out a recipe, each as one supervised child process.

#[cfg(feature = "native")]
pub mod native;
mod polygraphy;
pub mod supervise;
mod trtexec;

use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;

use crate::error::{Result, bail};
use crate::fsx::paths;
use crate::profile::{Profile, Range};
use crate::recipe::Recipe;
use crate::target::{Library, Machine, Runtime};

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum BuilderChoice {
    #[default]
    Auto,
    Trtexec,
    Polygraphy,
    Native,
}

/// One build. All paths but `onnx` are in its staging folder.
pub struct Build<'a> {
    pub recipe: &'a Recipe,
    pub machine: &'a Machine,
    pub onnx: &'a Path,
    pub plan: &'a Path,
    /// Need not exist yet. The builder updates it in place.
    pub timing_cache: &'a Path,
    pub calibration: Option<&'a Path>,
}

pub trait Builder {
    fn name(&self) -> &'static str;

    /// Where it is installed, for `doctor`.
    fn program(&self) -> &Path;

    /// Why it cannot carry out the recipe exactly.
    fn refusal(&self, recipe: &Recipe) -> Option<String>;

    fn command(&self, build: &Build<'_>) -> Result<Command>;

    /// What it prints when it makes up a shape that the recipe did not give, and builds on regardless.
    fn made_up_shape(&self) -> Option<&'static str> {
        None
    }
}

/// A builder by name, or why it is not to be had.
pub type Candidate = (&'static str, Result<Box<dyn Builder>, String>);

/// The builders that a choice allows, in order. Each is looked for only when the iterator reaches it.
pub fn candidates(
    choice: BuilderChoice,
    runtime: Runtime,
    library: &Library,
) -> impl Iterator<Item = Candidate> {
    type Find = fn(Runtime, &Library) -> Result<Box<dyn Builder>, String>;
    #[cfg(feature = "native")]
    let native: Find = native::find;
    #[cfg(not(feature = "native"))]
    let native: Find = |_, _| Err("not compiled in (Cargo feature `native`)".into());
    let all: [(BuilderChoice, &str, Find); 3] = [
        (BuilderChoice::Trtexec, "trtexec", trtexec::find),
        (BuilderChoice::Polygraphy, "polygraphy", polygraphy::find),
        (BuilderChoice::Native, "native", native),
    ];
    all.into_iter()
        .filter(move |(it, ..)| choice == BuilderChoice::Auto || choice == *it)
        .map(move |(_, name, find)| (name, find(runtime, library)))
}

pub fn select(choice: BuilderChoice, recipe: &Recipe, library: &Library) -> Result<Box<dyn Builder>> {
    let mut problems = Vec::new();
    for (name, found) in candidates(choice, recipe.target.runtime, library) {
        match found.and_then(|builder| builder.refusal(recipe).map_or(Ok(builder), Err)) {
            Ok(builder) => return Ok(builder),
            Err(problem) => problems.push(format!("{name}: {problem}")),
        }
    }
    bail!(
        CannotBuild,
        "no builder can make this plan ({}); install one, or fill the cache from elsewhere",
        problems.join("; ")
    )
}

/// A command that loads the library that the key was made from, wherever that was found.
fn command_with(program: &Path, library: &Library) -> Command {
    let mut command = Command::new(program);
    let inherited = paths::from_env("LD_LIBRARY_PATH");
    let inherited: Vec<PathBuf> = inherited.iter().flat_map(std::env::split_paths).collect();
    let folder = paths::parent(&library.path).to_owned();
    // The loader finds a system library by itself, and putting its folder first could shadow others.
    let is_system =
        folder.starts_with("/usr/lib") && folder.components().count() <= 4 || folder.starts_with("/lib");
    if !is_system && let Ok(joined) = std::env::join_paths([folder].into_iter().chain(inherited)) {
        command.env("LD_LIBRARY_PATH", joined);
    }
    command
}

/// The min, opt and max shapes of a profile: for each, every input's name with its sizes.
fn corners(profile: &Profile) -> [Vec<(&str, Vec<u64>)>; 3] {
    let picks: [fn(&Range) -> u64; 3] = [|range| range.min, |range| range.opt, |range| range.max];
    picks.map(|pick| {
        profile.iter().map(|(name, axes)| (name.as_str(), axes.iter().map(pick).collect())).collect()
    })
}

/// For builders that always take CUDA's first device, makes that the one chosen.
fn select_device(command: &mut Command, machine: &Machine) {
    let Some(ordinal) = machine.device.as_ref().map(|device| device.ordinal).filter(|&ordinal| ordinal > 0)
    else {
        return;
    };
    let visible = std::env::var("CUDA_VISIBLE_DEVICES")
        .ok()
        .and_then(|list| Some(list.split(',').nth(ordinal as usize)?.to_owned()));
    command.env("CUDA_VISIBLE_DEVICES", visible.unwrap_or_else(|| ordinal.to_string()));
}
