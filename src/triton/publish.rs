//! Changes a model's folder so that Triton never sees a config with the wrong plan.
//!
//! Triton reads the config first and the plan seconds later, so no pair of swaps is safe. Instead:
//!
//! 1. `<id>.plan` appears, a name that never changes meaning;
//! 2. a config that names it is renamed into place, which is the commit;
//! 3. `model.plan` follows, and a run that finds it behind repairs it.
//!
//! Nothing is ever created in the root but the lock file: Triton takes any folder there for a
//! model, and an entry that vanishes during its scan makes it unload them all.

use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::LinkMode;
use super::config::{self, Config, DEFAULT_PLAN};
use super::draft::Draft;
use crate::cache::{Entry, Memos};
use crate::error::{Result, bail, error};
use crate::fsx::lock::{self, Lock, Mode};
use crate::fsx::{self, paths};
use crate::{report, text};

pub const LOCK_FILE: &str = ".triton-provision.lock";
const TEMPORARY: &str = ".triton-provision.tmp.";
const ONNX_LINK: &str = "model.onnx";

/// The name by which a config refers to a plan.
pub fn plan_file(entry: &Entry) -> String {
    format!("{}.plan", entry.local.id)
}

fn is_plan_file(name: &str) -> bool {
    name.strip_suffix(".plan").is_some_and(|id| text::is_hex(id, 16))
}

/// One model as it should be.
pub struct Publication<'a> {
    pub draft: &'a Draft,
    pub version: u64,
    pub entry: &'a Entry,
    pub link: LinkMode,
    pub onnx: Option<&'a Path>,
}

#[derive(Debug)]
enum Content {
    Link(PathBuf),
    Copy(PathBuf),
}

/// What differs between a [`Publication`] and the repository.
pub struct Changes {
    /// `<id>.plan`, which must be there before the commit.
    plan: Option<(String, Content)>,
    config: Option<Vec<u8>>,
    /// `model.plan` and `model.onnx`, which follow the commit.
    links: Vec<(String, Content)>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.plan.is_none() && self.config.is_none() && self.links.is_empty()
    }
}

/// Refuses to let `link_onnx` replace a real file, unless that file is the model itself.
pub fn check_onnx_link(version_folder: &Path, onnx: &Path) -> Result<()> {
    let link = version_folder.join(ONNX_LINK);
    if link.exists() && !link.is_symlink() && !paths::same_file(&link, onnx) {
        bail!(Invalid, "link_onnx would replace the file {}; remove it, or drop link_onnx", link.display());
    }
    Ok(())
}

impl Publication<'_> {
    fn version_folder(&self) -> PathBuf {
        self.draft.folder.join(self.version.to_string())
    }

    pub fn changes(&self, memos: &Memos) -> Changes {
        let folder = self.version_folder();
        let link_to = |file: &Path| match self.link {
            LinkMode::Relative => {
                let real = paths::resolved(paths::parent(file)).join(paths::file_name(file));
                Content::Link(paths::relative(&paths::resolved(&folder), &real))
            }
            LinkMode::Absolute | LinkMode::Copy => Content::Link(file.to_owned()),
        };
        let name = plan_file(self.entry);
        let (plan, default) = match self.link {
            LinkMode::Copy => {
                (Some(Content::Copy(self.entry.path.clone())), Content::Link(name.clone().into()))
            }
            _ => (self.draft.names_our_plan.then(|| link_to(&self.entry.path)), link_to(&self.entry.path)),
        };
        let onnx = self
            .onnx
            .filter(|&onnx| !paths::same_file(onnx, &folder.join(ONNX_LINK)))
            .map(|onnx| (ONNX_LINK.into(), link_to(onnx)));
        let differs = |(name, content): &(String, Content)| {
            let path = folder.join(name);
            match content {
                Content::Link(target) => !path.read_link().is_ok_and(|now| now == *target),
                Content::Copy(_) => {
                    path.is_symlink()
                        || !memos.digest(&path).is_ok_and(|(digest, _)| digest == self.entry.record.digest)
                }
            }
        };
        Changes {
            config: Some(self.draft.finish(&name)).filter(|text| Some(text) != self.draft.before.as_ref()),
            plan: plan.map(|content| (name, content)).filter(differs),
            links: [(DEFAULT_PLAN.into(), default)].into_iter().chain(onnx).filter(differs).collect(),
        }
    }
}

/// The right to change a repository.
pub struct Publisher<'a> {
    root: &'a Path,
    lock: Lock,
}

impl<'a> Publisher<'a> {
    pub fn lock(root: &'a Path, timeout: Option<Duration>) -> Result<Self> {
        let path = root.join(LOCK_FILE);
        let waiting = || {
            report::note(format!("waiting for another process to finish publishing into {}", root.display()))
        };
        let file = fsx::open_shared(&path, 0o755).map_err(|problem| {
            error!(Other, "{problem}; the repository has to change, so make it writable")
        })?;
        let lock = lock::acquire(file, &path, Mode::Exclusive, timeout, waiting)?;
        Ok(Self { root, lock })
    }

    /// `scratch` makes a private folder outside the repository, for when its parent cannot hold one.
    pub fn apply(
        &self,
        publication: &Publication<'_>,
        changes: &Changes,
        scratch: &dyn Fn() -> Option<PathBuf>,
    ) -> Result<()> {
        let (model, version) = (&publication.draft.folder, publication.version_folder());
        let served = publication.draft.before.clone().and_then(|bytes| Config::parse(bytes).ok());
        let served_file = served.as_ref().map_or(DEFAULT_PLAN, Config::plan_file);
        if !model.exists() {
            let fill = |folder: &Path| {
                let version = folder.join(paths::file_name(&version));
                fsx::create_dirs(&version, fsx::folder_mode(self.root))?;
                write(folder, &version, changes)
            };
            return self.create_whole(model, fill, scratch);
        }
        if !version.exists() {
            // Triton loads a new version at once, with the old config. So it starts out holding the old plan too.
            let old_plan = newest_version_of(model, served_file)
                .filter(|_| publication.draft.names_our_plan && served.is_some());
            let fill = |folder: &Path| {
                match &old_plan {
                    Some(old_plan) => place(folder, served_file, &Content::Link(old_plan.clone()))?,
                    None => {
                        changes.links.iter().try_for_each(|(name, content)| place(folder, name, content))?
                    }
                }
                changes.plan.iter().try_for_each(|(name, content)| place(folder, name, content))
            };
            self.create_whole(&version, fill, scratch)?;
            return Ok(commit(model, &version, changes.config.as_deref(), &changes.links)?);
        }
        self.sweep(&version, |name| {
            changes.plan.is_some() && is_plan_file(name) && !still_needed(&version, name, served_file)
        })?;
        Ok(write(model, &version, changes)?)
    }

    /// Replaces the config of a model whose plan is not ours.
    pub fn replace_config(&self, model: &Path, text: &[u8]) -> Result<()> {
        let version = super::versions::present(model, &mut Vec::new())?
            .last()
            .map(|version| model.join(version.to_string()));
        let temporaries = version.filter(|version| version.is_dir()).unwrap_or_else(|| model.to_owned());
        self.sweep(&temporaries, |_| false)?;
        Ok(commit(model, &temporaries, Some(text), &[])?)
    }

    /// Removes our temporaries from a folder, and whatever else is `stale`.
    fn sweep(&self, folder: &Path, stale: impl Fn(&str) -> bool) -> io::Result<()> {
        for name in fsx::list(folder)? {
            let path = folder.join(&name);
            if name.to_str().is_some_and(|name| name.starts_with(TEMPORARY) || stale(name))
                && self.is_abandoned(&path)
            {
                fsx::remove(&path)?;
            }
        }
        Ok(())
    }

    fn is_abandoned(&self, path: &Path) -> bool {
        self.lock.proves_abandoned(path)
    }

    /// Fills a folder outside the root and renames it in. Where no other folder shares the root's
    /// mount, it has to be filled in place.
    fn create_whole(
        &self,
        folder: &Path,
        fill: impl Fn(&Path) -> io::Result<()>,
        scratch: &dyn Fn() -> Option<PathBuf>,
    ) -> Result<()> {
        let mode = fsx::folder_mode(self.root);
        let root = paths::resolved(self.root);
        let prefix = format!(
            ".{}.staging.",
            crate::fsx::digest::Digest::of(root.as_os_str().as_encoded_bytes()).short()
        );
        let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
        let beside = || {
            let parent = root.parent()?;
            let leftovers = fsx::list(parent)
                .unwrap_or_default()
                .into_iter()
                .filter(|name| name.to_string_lossy().starts_with(&prefix));
            leftovers
                .map(|name| parent.join(name))
                .filter(|path| self.is_abandoned(path))
                .for_each(|path| drop(fsx::remove(&path)));
            Some(parent.to_owned())
        };
        let places: [&dyn Fn() -> Option<PathBuf>; 2] = [&beside, scratch];
        for place in places.iter().filter_map(|place| place()) {
            if device(&place) != device(paths::parent(folder)) || fsx::check_writable(&place).is_err() {
                continue;
            }
            let staged = place.join(format!("{prefix}{}", fsx::random_id()?));
            let result = fsx::create_dirs(&staged, mode)
                .and_then(|()| fill(&staged))
                .and_then(|()| fsx::commit(&staged, folder));
            let _ = fsx::remove(&staged);
            match result {
                Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
                // Without locks, another run may have been first. Its folder is then updated in place.
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => break,
                other => return Ok(other?),
            }
        }
        let is_new = !folder.exists();
        fsx::create_dirs(folder, mode)?;
        // Half a model would stop Triton from starting at all.
        Ok(fill(folder).inspect_err(|_| drop(is_new.then(|| fsx::remove(folder))))?)
    }
}

fn write(model: &Path, version: &Path, changes: &Changes) -> io::Result<()> {
    if let Some((name, content)) = &changes.plan {
        place(version, name, content)?;
    }
    commit(model, version, changes.config.as_deref(), &changes.links)
}

fn commit(
    model: &Path,
    version: &Path,
    config: Option<&[u8]>,
    links: &[(String, Content)],
) -> io::Result<()> {
    if let Some(text) = config {
        let path = model.join(config::FILE_NAME);
        let mode = path.metadata().map_or(fsx::PUBLIC_FILE, |old| old.permissions().mode() & 0o777 | 0o444);
        swap(version, &path, |temporary| fsx::write_new(temporary, text, mode))?;
    }
    links.iter().try_for_each(|(name, content)| place(version, name, content))
}

/// A load in flight may still open the plan that was served until now.
fn still_needed(version: &Path, name: &str, served_file: &str) -> bool {
    name == served_file || paths::same_file(&version.join(name), &version.join(DEFAULT_PLAN))
}

/// The way from one version folder to the newest other that holds `file`.
fn newest_version_of(model: &Path, file: &str) -> Option<PathBuf> {
    let versions = super::versions::present(model, &mut Vec::new()).ok()?;
    let plain = Some(file).filter(|file| !file.contains('/'))?;
    let found = versions
        .iter()
        .rev()
        .map(|version| Path::new(&version.to_string()).join(plain))
        .find(|it| model.join(it).exists());
    found.map(|path| Path::new("..").join(path))
}

fn place(folder: &Path, name: &str, content: &Content) -> io::Result<()> {
    swap(folder, &folder.join(name), |temporary| match content {
        Content::Link(target) => fsx::symlink(target, temporary),
        Content::Copy(source) => fsx::copy_new(source, temporary),
    })
}

/// Makes a temporary in `folder` and renames it over `path`.
fn swap(folder: &Path, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let temporary = folder.join(format!("{TEMPORARY}{}", fsx::random_id()?));
    make(&temporary)
        .and_then(|()| fsx::commit(&temporary, path))
        .inspect_err(|_| drop(fsx::remove(&temporary)))
}
