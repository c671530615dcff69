//! Environment variables, as flags that were not typed.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgAction, Command};

const PREFIX: &str = "TRITON_PROVISION_";

/// The names that provisioning scripts have always used. The prefixed name works too, and wins.
const UNPREFIXED: [(&str, &str); 5] = [
    ("resources", "RESOURCES"),
    ("triton-repo", "TRITON_REPO"),
    ("cache-dir", "ENGINE_CACHE_DIR"),
    ("force", "FORCE_ENGINE_REBUILD"),
    ("exact-only", "ENGINE_EXACT_MATCH_ONLY"),
];

/// Which variable each added flag came from.
#[derive(Default)]
pub struct Sources(Vec<(String, String)>);

impl Sources {
    pub fn blame(&self, problem: &clap::Error) -> Option<&str> {
        let ContextValue::String(shown) = problem.get(ContextKind::InvalidArg)? else { return None };
        let flag = shown.trim_start_matches('-').split([' ', '[', '=']).next()?;
        self.0.iter().find(|(added, _)| added == flag).map(|(_, variable)| variable.as_str())
    }
}

fn unprefixed(flag: &str) -> Option<&'static str> {
    UNPREFIXED.iter().find(|(known, _)| *known == flag).map(|(_, name)| *name)
}

pub fn document(arg: Arg) -> Arg {
    let name = arg
        .get_long()
        .and_then(|flag| unprefixed(flag).or((flag == "manifest").then_some("TRITON_PROVISION_MANIFEST")));
    match name.zip(arg.get_help()) {
        Some((name, help)) => {
            let help = format!("{help} [env: {name}]");
            arg.help(help)
        }
        None => arg,
    }
}

/// `arguments` with a flag added for each variable that is set, not empty, and not overridden.
pub fn add(mut command: &Command, mut arguments: Vec<OsString>) -> (Vec<OsString>, Sources) {
    let is_ours = |name: &str| name.starts_with(PREFIX) || UNPREFIXED.iter().any(|(_, known)| *known == name);
    let set: HashMap<String, OsString> = std::env::vars_os()
        .filter_map(|(name, value)| {
            Some((name.into_string().ok().filter(|name| is_ours(name) && !value.is_empty())?, value))
        })
        .collect();
    let (mut sources, mut start) = (Sources::default(), arguments.len().min(1));
    if set.is_empty() {
        return (arguments, sources);
    }
    while let Some(subcommand) = arguments.get(start).and_then(|word| command.find_subcommand(word)) {
        (command, start) = (subcommand, start + 1);
    }
    let words = arguments[start..].iter().take_while(|word| *word != "--").map(|word| word.to_string_lossy());
    let typed: Vec<String> =
        words.filter_map(|word| Some(word.strip_prefix("--")?.split('=').next()?.to_owned())).collect();
    let is_typed = |flag: &str| typed.iter().any(|word| word == flag);

    let mut added = Vec::new();
    for (arg, flag) in command.get_arguments().filter_map(|arg| Some((arg, arg.get_long()?))) {
        let spellings = || arg.get_all_aliases().unwrap_or_default().into_iter().chain([flag]);
        let rival = match flag {
            "onnx" => "find",
            "find" => "onnx",
            "json" => "html",
            _ => flag,
        };
        let prefixed =
            format!("{PREFIX}{}", spellings().next().unwrap_or(flag).replace('-', "_").to_uppercase());
        let found = set.get_key_value(&prefixed).or_else(|| set.get_key_value(unprefixed(flag)?));
        let Some((name, value)) = found.filter(|_| !spellings().chain([rival]).any(is_typed)) else {
            continue;
        };
        added.extend(
            split(arg, value)
                .into_iter()
                .map(|value| [format!("--{flag}=").into(), value].into_iter().collect::<OsString>()),
        );
        sources.0.push((flag.to_owned(), name.clone()));
    }
    arguments.splice(start..start, added);
    (arguments, sources)
}

/// For a flag that may repeat, paths are separated by `:` and anything else by white space.
fn split(arg: &Arg, value: &OsStr) -> Vec<OsString> {
    if !matches!(arg.get_action(), ArgAction::Append) {
        vec![value.to_owned()]
    } else if arg.get_value_parser().type_id() == std::any::TypeId::of::<PathBuf>() {
        std::env::split_paths(value).map(OsString::from).filter(|path| !path.is_empty()).collect()
    } else {
        value.to_string_lossy().split_whitespace().map(OsString::from).collect()
    }
}
