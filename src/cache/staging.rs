//! Private folders in which plans are made, and the commit that turns one into an entry.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::record::{Entry, Envelope, Local, Record};
use super::{Cache, layout};
use crate::error::Result;
use crate::fsx::digest::Digest;
use crate::fsx::lock::{self, Attempt, Lock, Mode};
use crate::fsx::{self, paths};
use crate::{limits, text};

const PLAN: &str = "plan";
const RECORD: &str = "record";

/// `staging/<id>/`, alive for as long as `staging/<id>.lock` is locked. Removed on drop.
pub struct Staging<'a> {
    cache: &'a Cache,
    id: String,
    _lock: Lock,
}

/// A checked plan in a staging folder, ready to become an entry.
pub struct Arrival<'a> {
    pub record: Record,
    pub envelope: Envelope,
    pub stem: &'a OsStr,
    pub remote: Option<String>,
    pub prebuilt: Option<Digest>,
}

impl Cache {
    fn staging_lock(&self, id: &str) -> PathBuf {
        self.layout.staging().join(format!("{id}.lock"))
    }

    pub fn stage(&self, id: &str) -> io::Result<Staging<'_>> {
        let path = self.staging_lock(id);
        // A sweeper may take a new lock file for a leftover before we have locked it. Then we try again.
        for _ in 0..100 {
            let file = self.open_shared(&path)?;
            let witness = file.try_clone()?;
            if let Attempt::Taken(lock) = lock::attempt(file, &path, Mode::Exclusive)?
                && std::os::unix::fs::MetadataExt::nlink(&witness.metadata()?) > 0
            {
                let staging = Staging { cache: self, id: id.to_owned(), _lock: lock };
                fsx::create_dirs(&staging.folder(), self.folder_mode())?;
                return Ok(staging);
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        Err(io::Error::other(format!("cannot lock {}: another process keeps it", path.display())))
    }

    /// Removes what killed runs have left in staging, and returns how many folders that was.
    pub fn sweep_staging(&self) -> usize {
        let names = fsx::list(&self.layout.staging()).unwrap_or_default();
        let ids = names
            .iter()
            .filter_map(|name| name.to_str()?.strip_suffix(".lock"))
            .filter(|id| text::is_hex(id, 16));
        let sweep = |id: &&str| {
            let path = self.staging_lock(id);
            lock::try_existing(&path)
                .is_some_and(|lock| lock.proves_abandoned(&path) && self.discard(id).is_ok())
        };
        ids.filter(sweep).count()
    }

    fn discard(&self, id: &str) -> io::Result<()> {
        let folder = self.layout.staging().join(id);
        // A record that is still here was never committed, so the plan that it names does not exist for anybody.
        let staged = fsx::read(&folder.join(RECORD), limits::RECORD_BYTES).ok();
        let local = staged.and_then(|bytes| serde_json::from_slice::<Envelope>(&bytes).ok()?.local);
        if let Some(local) = local.filter(|local| layout::plan_id(&local.file) == Some(id)) {
            fsx::remove(&self.root().join(local.file))?;
        }
        fsx::remove(&folder)?;
        fsx::remove(&self.staging_lock(id))
    }
}

impl Staging<'_> {
    pub fn folder(&self) -> PathBuf {
        self.cache.layout.staging().join(&self.id)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    /// Where the plan must be put.
    pub fn plan(&self) -> PathBuf {
        self.file(PLAN)
    }

    /// Syncs the plan, renames it into the cache, and then its record. `pin_for` is the version folder
    /// that will link it. The new entry takes the place of any with the same profiles.
    pub fn commit(self, arrival: Arrival<'_>, pin_for: Option<&Path>) -> Result<Entry> {
        let (cache, Arrival { record, mut envelope, stem, remote, prebuilt }) = (self.cache, arrival);
        let family = record.identity.family();
        let newest = cache.read_family(&family)?.entries.first().map_or(0, |entry| entry.local.generation);
        let file = layout::plan_name(stem, &self.id, record.batch);
        let path = cache.root().join(&file);
        let local =
            Local { id: self.id.clone(), file, generation: newest.saturating_add(1), remote, prebuilt };
        envelope.local = Some(local.clone());

        fsx::set_mode(&self.plan(), fsx::PUBLIC_FILE)?;
        fsx::sync(&self.plan())?;
        fsx::write_new(&self.file(RECORD), &serde_json::to_vec(&envelope)?, fsx::PUBLIC_FILE)?;
        envelope.local = None;

        let no_pruning = cache.lock_whole(Mode::Shared, None)?;
        cache.mark_used(&self.id, pin_for, &no_pruning)?;
        fsx::commit(&self.plan(), &path)?;
        let record_path = cache.layout.record(&family, &self.id);
        fsx::create_dirs(paths::parent(&record_path), cache.folder_mode())?;
        fsx::commit(&self.file(RECORD), &record_path)?;
        Ok(Entry { record, local, envelope, family, path })
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        // Whatever is left is swept by the next run.
        let _ = self.cache.discard(&self.id);
    }
}
