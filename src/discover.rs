//! Finds exactly one ONNX file, or refuses loudly.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use walkdir::WalkDir;

use crate::error::{Result, bail, error};
use crate::fsx::{self, At};
use crate::report::{self, Event};
use crate::text;

#[derive(Clone, Debug)]
pub enum Locator {
    Path(PathBuf),
    Find { glob: String, folders: Vec<PathBuf> },
}

/// The file's path as it was found, with links unresolved, since external data is sought beside it.
pub fn resolve(locator: &Locator, label: &str) -> Result<PathBuf> {
    let candidates = match locator {
        Locator::Path(path) => match fsx::optional(path.metadata()).at("stat", path)? {
            Some(metadata) if metadata.is_dir() => {
                bail!(
                    Other,
                    "{} is a folder; name the ONNX file, or search it with --resources and --find",
                    path.display()
                )
            }
            found => found.map(|_| path.clone()).into_iter().collect(),
        },
        Locator::Find { glob, folders } => search(glob, folders)?,
    };
    match (&candidates[..], locator) {
        ([path], _) => {
            report::emit(&Event::ResolveOk { label, path });
            Ok(path.clone())
        }
        ([], _) => {
            report::emit(&Event::ResolveMiss { label });
            Err(not_found(locator))
        }
        _ => {
            report::emit(&Event::ResolveAmbiguous { label, candidates: &candidates });
            bail!(Ambiguous, "{} files match; narrow --find, or name one with --onnx", candidates.len())
        }
    }
}

fn not_found(locator: &Locator) -> crate::error::Error {
    match locator {
        Locator::Path(path) if path.is_symlink() => {
            error!(NotFound, "{} is a link that leads nowhere; mount or restore its target", path.display())
        }
        Locator::Path(path) => {
            error!(NotFound, "there is no ONNX file at {}; check the path", path.display())
        }
        Locator::Find { glob, folders } => {
            let shown = |folder: &PathBuf| {
                format!("{}{}", folder.display(), if folder.exists() { "" } else { " (missing)" })
            };
            let folders = text::join(folders.iter().map(shown), ", ");
            error!(NotFound, "no file matches {glob} under {folders}; check --find and --resources")
        }
    }
}

/// Sorted, with two paths to one file counted once.
fn search(glob: &str, folders: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let pattern = Pattern::new(glob.trim_start_matches("./"));
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let matches = |path: &Path, folder: &Path| {
        let subject = match glob.find('/') {
            None => Path::new(fsx::paths::file_name(path)),
            Some(0) => path,
            Some(_) => path.strip_prefix(folder).unwrap_or(path),
        };
        // A name with brackets in it is also found by typing it as it is.
        let subject = subject.to_string_lossy();
        subject == glob || pattern.as_ref().is_ok_and(|pattern| pattern.matches_with(&subject, options))
    };
    let mut found = Vec::new();
    for folder in folders {
        let mut walked = HashSet::new();
        let mut walk = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            match entry {
                // Where only names count, one visit to a folder is enough, however many links lead to it.
                Ok(entry) if entry.file_type().is_dir() => {
                    if !glob.contains('/') && !walked.insert(inode(entry.path())?) {
                        walk.skip_current_dir();
                    }
                }
                Ok(entry) if entry.file_type().is_file() && matches(entry.path(), folder) => {
                    found.push(entry.into_path())
                }
                Ok(_) => {}
                Err(problem) if hides_nothing(&problem) => {}
                Err(problem) => bail!(
                    Other,
                    "cannot search all of {}, so a match could be hidden: {problem}; \
                     make it readable, or narrow --resources",
                    folder.display()
                ),
            }
        }
    }
    if let (Err(problem), []) = (&pattern, &found[..]) {
        bail!(Other, "{glob:?} is not a valid glob: {problem}");
    }
    found.sort();
    let mut seen = HashSet::new();
    found.retain(|path| inode(path).map_or(true, |file| seen.insert(file)));
    Ok(found)
}

fn inode(path: &Path) -> std::io::Result<(u64, u64)> {
    path.metadata().at("stat", path).map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Loops, dangling links and missing folders hold no file. Nor does the `lost+found` of a volume, which only root may read.
fn hides_nothing(problem: &walkdir::Error) -> bool {
    let leads_nowhere = |error: &std::io::Error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
            || error.raw_os_error() == Some(nix::libc::ELOOP)
    };
    problem.loop_ancestor().is_some()
        || problem.io_error().is_some_and(leads_nowhere)
        || problem.path().is_some_and(|path| path.ends_with("lost+found"))
}
