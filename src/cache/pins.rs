//! Who links which plan, so that pruning never takes one from under a repository.
//!
//! A pin names a version folder, but that path may mean something else to the pruner: another
//! container can have its own `/models`. So a pin also identifies the folders above it, and only someone
//! who sees those very folders may conclude that a link is gone.
//!
//! Pins are filed by *viewpoint*, a boot and a mount namespace, whose lock tells whether a run there is
//! still on its way to linking them.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::Entry;
use super::{Cache, warn_unless_read_only};
use crate::error::Result;
use crate::fsx::digest::Digest;
use crate::fsx::lock::{self, Attempt, Lock, Mode};
use crate::fsx::{self, paths};
use crate::limits;

/// Locked by each process that has pinned plans and not linked them yet.
const IN_PROGRESS: &str = "lock";

struct Viewpoint {
    id: String,
    host: String,
    boot: String,
}

static HERE: LazyLock<Viewpoint> = LazyLock::new(|| {
    let boot = fsx::read(Path::new("/proc/sys/kernel/random/boot_id"), 100)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    // With no boot id, nothing shows that two processes share a machine.
    let boot = boot.or_else(|| fsx::random_id().ok()).unwrap_or_default();
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let mounts = Path::new("/proc/self/ns/mnt").read_link().unwrap_or_default();
    Viewpoint {
        id: Digest::of(format!("{boot} {host} {}", mounts.display()).as_bytes()).short().to_owned(),
        host,
        boot,
    }
});

#[derive(Default, Serialize, Deserialize)]
struct PinFile {
    host: String,
    folder: PathBuf,
    /// The identity of the repository and of each folder above it; `None` for those not created yet.
    above: Vec<Option<Digest>>,
}

fn folders_above(version_folder: &Path) -> impl Iterator<Item = &Path> {
    version_folder.ancestors().skip(2)
}

/// Device and inode numbers are reused, so the time of birth is added, or failing that the viewpoint.
fn identity(folder: &Path) -> Option<Digest> {
    let it = folder.metadata().ok()?;
    let unique = it.created().map_or_else(|_| HERE.id.clone(), |born| format!("{born:?}"));
    Some(Digest::of(format!("{} {} {} {unique}", HERE.boot, it.dev(), it.ino()).as_bytes()))
}

impl PinFile {
    /// Whether its path leads to the same place from here as it did for the run that wrote it.
    fn is_visible(&self) -> bool {
        let device = |folder: &Path| folder.metadata().map(|it| it.dev()).ok();
        let mut existing =
            folders_above(&self.folder).zip(&self.above).filter(|(folder, _)| folder.exists()).peekable();
        let nearest_device = existing.peek().and_then(|(folder, _)| device(folder));
        // A folder that the run went on to create is vouched for by the one that it was created in.
        let known = existing.find(|(_, then)| then.is_some());
        known.is_some_and(|(folder, then)| identity(folder) == *then && device(folder) == nearest_device)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The link is there.
    Linked,
    /// It cannot be checked from here.
    Unverified,
    Gone,
}

#[derive(Clone, Debug)]
pub struct Pin {
    pub host: String,
    pub folder: PathBuf,
    pub verdict: Verdict,
    pub age: Duration,
    pub(super) file: PathBuf,
}

impl Cache {
    /// Records that `version_folder` is about to link a plan. Returns false if it has been pruned meanwhile.
    pub fn pin(&self, entry: &Entry, version_folder: Option<&Path>) -> Result<bool> {
        let path = self.layout.lock("cache");
        let file = self.open_shared(&path);
        let no_pruning = match file {
            Ok(file) => Ok(lock::acquire(file, &path, Mode::Shared, None, || {})?),
            Err(problem) => Err(problem),
        };
        let exists = self.layout.record(&entry.family, &entry.local.id).exists();
        if exists {
            let marked = no_pruning.and_then(|lock| self.mark_used(&entry.local.id, version_folder, &lock));
            warn_unless_read_only(marked, "a prune will not know that this plan is in use");
        }
        Ok(exists)
    }

    /// The time of last use goes on a stamp, since touching the plan itself would make Triton reload it.
    pub(super) fn mark_used(
        &self,
        id: &str,
        version_folder: Option<&Path>,
        _no_pruning: &Lock,
    ) -> io::Result<()> {
        self.touch_or_create(&self.layout.use_stamps().join(id), || Ok(Vec::new()))?;
        let Some(folder) = version_folder else { return Ok(()) };
        let pins = self.layout.pins().join(&HERE.id);
        let mut in_progress = self.pins_in_progress.lock().unwrap_or_else(PoisonError::into_inner);
        if in_progress.is_none() {
            let path = pins.join(IN_PROGRESS);
            // Only `cache list` can hold this against us, for an instant.
            *in_progress = match lock::attempt(self.open_shared(&path)?, &path, Mode::Shared)? {
                Attempt::Taken(lock) => Some(lock),
                Attempt::Busy(file) => {
                    Some(lock::acquire(file, &path, Mode::Shared, None, || {}).map_err(io::Error::other)?)
                }
            };
        }
        let place = format!("{folder:?} {:?}", folders_above(folder).find_map(identity));
        let name = format!("{id}.{}", Digest::of(place.as_bytes()).short());
        self.touch_or_create(&pins.join(name), || {
            let pin = PinFile {
                host: HERE.host.clone(),
                folder: folder.to_owned(),
                above: folders_above(folder).map(identity).collect(),
            };
            // A path that is not UTF-8 leaves the pin empty, and so never disproved.
            Ok(serde_json::to_vec(&pin).unwrap_or_default())
        })
    }

    fn touch_or_create(&self, path: &Path, content: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<()> {
        if fsx::optional(fsx::touch(path))?.is_some() {
            return Ok(());
        }
        fsx::write_all(&self.open_shared(path)?, path, &content()?)
    }

    /// Tells that every plan pinned by this process is now linked, or never will be.
    pub fn finish_pins(&self) {
        self.pins_in_progress.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// The pins on each plan id. `plans` holds the path of every plan that exists.
    pub(super) fn read_pins(
        &self,
        plans: &HashMap<String, PathBuf>,
    ) -> io::Result<HashMap<String, Vec<Pin>>> {
        let mut pins: HashMap<String, Vec<Pin>> = HashMap::new();
        for viewpoint in fsx::list(&self.layout.pins())? {
            let folder = self.layout.pins().join(&viewpoint);
            let idle = lock::try_existing(&folder.join(IN_PROGRESS));
            for name in fsx::list(&folder)? {
                let Some((id, _)) = name.to_str().and_then(|name| name.split_once('.')) else { continue };
                let file = folder.join(&name);
                let content = fsx::read(&file, limits::RECORD_BYTES)
                    .ok()
                    .and_then(|bytes| serde_json::from_slice::<PinFile>(&bytes).ok());
                let same_view = content.as_ref().is_some_and(PinFile::is_visible);
                let settled = idle.as_ref().is_some_and(|lock| lock.proves_abandoned(&file));
                let PinFile { host, folder, .. } = content.unwrap_or_default();
                let verdict = match plans.get(id).map(|plan| links(&folder, plan)) {
                    None => Verdict::Gone,
                    Some(Ok(true)) => Verdict::Linked,
                    Some(Ok(false)) if same_view && settled => Verdict::Gone,
                    Some(_) => Verdict::Unverified,
                };
                let age = fsx::age(&file).filter(|_| settled).unwrap_or_default();
                pins.entry(id.to_owned()).or_default().push(Pin { host, folder, verdict, age, file });
            }
        }
        Ok(pins)
    }

    /// Removes the folders of viewpoints that have no pins left.
    pub(super) fn sweep_viewpoints(&self, _nobody_pins: &Lock) -> io::Result<()> {
        for folder in fsx::list(&self.layout.pins())?.into_iter().map(|name| self.layout.pins().join(name)) {
            let path = folder.join(IN_PROGRESS);
            if fsx::list(&folder)? == [IN_PROGRESS]
                && lock::try_existing(&path).is_some_and(|lock| lock.proves_abandoned(&path))
            {
                fsx::remove(&folder)?;
            }
        }
        Ok(())
    }
}

/// Links are compared by name, since the repository may see the cache at another path.
fn links(version_folder: &Path, plan: &Path) -> io::Result<bool> {
    let leads_to_plan = |name: &_| {
        version_folder
            .join::<&std::ffi::OsString>(name)
            .read_link()
            .is_ok_and(|it| it.ends_with(paths::file_name(plan)))
    };
    Ok(fsx::list(version_folder)?.iter().any(leads_to_plan))
}
