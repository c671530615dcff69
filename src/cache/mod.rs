//! The plan cache, shared by any number of processes and users, any of which may be killed at any moment.
//!
//! Plans are immutable, and a plan without a record does not exist. Everything is written in a
//! private staging folder and renamed into place, so no reader needs a lock.

mod layout;
mod lookup;
mod memo;
mod pins;
pub mod prune;
mod record;
mod staging;
pub mod survey;

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use layout::Layout;
pub use lookup::{Hit, Lookup, Query, rank};
pub use memo::Memos;
pub use record::{Entry, Envelope, Notes, Record};
pub use staging::{Arrival, Staging};

use crate::error::{Result, bail};
use crate::fsx::digest::Digest;
use crate::fsx::lock::{self, Lock, Mode};
use crate::fsx::{self, paths};
use crate::recipe::Identity;
use crate::{limits, report, text};

pub struct Cache {
    layout: Layout,
    pub memos: Memos,
    /// Held from this process's first pin until its links are published.
    pins_in_progress: Mutex<Option<Lock>>,
    folder_mode: OnceLock<u32>,
}

impl Cache {
    /// Touches nothing. `root` must be absolute.
    pub fn new(root: &Path) -> Self {
        let layout = Layout::new(root);
        Self {
            memos: Memos::new(layout.memos()),
            layout,
            pins_in_progress: Mutex::default(),
            folder_mode: OnceLock::new(),
        }
    }

    pub fn root(&self) -> &Path {
        &self.layout.root
    }

    pub fn plan_path(&self, stem: &OsStr, id: &str, batch: u64) -> PathBuf {
        self.root().join(layout::plan_name(stem, id, batch))
    }

    fn folder_mode(&self) -> u32 {
        *self.folder_mode.get_or_init(|| fsx::folder_mode(self.root()))
    }

    fn open_shared(&self, path: &Path) -> io::Result<std::fs::File> {
        fsx::open_shared(path, self.folder_mode())
    }

    fn lock(
        &self,
        name: &str,
        mode: Mode,
        timeout: Option<Duration>,
        on_wait: impl FnOnce(),
    ) -> Result<Lock> {
        let path = self.layout.lock(name);
        lock::acquire(self.open_shared(&path)?, &path, mode, timeout, on_wait)
    }

    /// The right to add a plan to a family.
    pub fn lock_family(
        &self,
        family: &Digest,
        timeout: Option<Duration>,
        on_wait: impl FnOnce(),
    ) -> Result<Lock> {
        self.lock(&format!("family.{family}"), Mode::Exclusive, timeout, on_wait)
    }

    /// A turn on a GPU. Two builds at once would spoil each other's timings.
    pub fn lock_gpu(&self, uuid: &str, timeout: Option<Duration>, on_wait: impl FnOnce()) -> Result<Lock> {
        self.lock(&format!("gpu.{}", Digest::of(uuid.as_bytes()).short()), Mode::Exclusive, timeout, on_wait)
    }

    fn lock_whole(&self, mode: Mode, timeout: Option<Duration>) -> Result<Lock> {
        self.lock("cache", mode, timeout, || {})
    }

    pub fn check_writable(&self) -> Result<()> {
        for folder in [self.root(), &self.layout.staging()] {
            if let Err(problem) = fsx::check_writable(folder) {
                bail!(
                    CannotBuild,
                    "{problem}; make the cache writable, or fill it from a machine that can write it"
                );
            }
        }
        Ok(())
    }

    pub fn check_space(&self, needed: u64) -> Result<()> {
        match fsx::free_space(self.root()).filter(|&free| free < needed) {
            None => Ok(()),
            Some(free) => bail!(
                CannotBuild,
                "the cache {} has {} free and this plan needs about {}; \
                 run `triton-provision cache prune`, or enlarge the volume",
                self.root().display(),
                text::bytes(free),
                text::bytes(needed)
            ),
        }
    }

    /// The key that a model of this name last had, which is only ever used to explain a miss.
    pub fn last_key(&self, model: &str) -> Option<Identity> {
        serde_json::from_slice(&fsx::read(&self.layout.last_key(model), limits::RECORD_BYTES).ok()?).ok()
    }

    /// Writes the memos that are waiting, and the given last keys.
    pub fn save_memos<'a>(&self, last_keys: impl IntoIterator<Item = (&'a str, &'a Identity)>) {
        let mut files = self.memos.take_pending();
        for (model, identity) in last_keys {
            files.extend(serde_json::to_vec(identity).map(|bytes| (self.layout.last_key(model), bytes)));
        }
        self.save_expendable(&files);
    }

    pub fn timing_cache(&self, key: &Digest) -> Option<Vec<u8>> {
        let bytes =
            fsx::read(&self.layout.timing_caches().join(key.as_str()), limits::TIMING_CACHE_BYTES).ok()?;
        unwrap_checked(&bytes).map(<[u8]>::to_vec)
    }

    pub fn save_timing_cache(&self, key: &Digest, bytes: &[u8]) {
        self.save_expendable(&[(self.layout.timing_caches().join(key.as_str()), wrap_checked(bytes))]);
    }

    pub fn timing_cache_keys(&self) -> io::Result<Vec<Digest>> {
        Ok(digests_in(&self.layout.timing_caches())?.collect())
    }

    /// Files that only save time are not synced, and failing to write them fails no run.
    fn save_expendable(&self, files: &[(PathBuf, Vec<u8>)]) {
        if files.is_empty() {
            return;
        }
        let save = || {
            let staging = self.stage(&fsx::random_id()?)?;
            let temporary = staging.file("small");
            for (path, bytes) in files {
                fsx::write_all(&fsx::create_new(&temporary, fsx::PUBLIC_FILE)?, &temporary, bytes)?;
                fsx::create_dirs(paths::parent(path), self.folder_mode())?;
                fsx::rename(&temporary, path)?;
            }
            Ok(())
        };
        warn_unless_read_only(save(), "the next start will be slower");
    }

    pub fn create_log(&self, id: &str) -> io::Result<(std::fs::File, PathBuf)> {
        let path = self.layout.log(id);
        fsx::create_dirs(paths::parent(&path), self.folder_mode())?;
        Ok((fsx::create_new(&path, fsx::PUBLIC_FILE)?, path))
    }
}

fn digests_in(folder: &Path) -> io::Result<impl Iterator<Item = Digest> + use<>> {
    Ok(fsx::list(folder)?.into_iter().filter_map(|name| Digest::try_from(name.into_string().ok()?).ok()))
}

fn warn_unless_read_only(result: io::Result<()>, consequence: &str) {
    if let Some(problem) = result.err().filter(|problem| !fsx::is_read_only(problem)) {
        report::warn(format!("{problem}; {consequence}"));
    }
}

/// Puts the digest of some bytes on a line before them.
pub fn wrap_checked(bytes: &[u8]) -> Vec<u8> {
    [Digest::of(bytes).as_str().as_bytes(), b"\n", bytes].concat()
}

/// Undoes [`wrap_checked`], unless the bytes are damaged.
pub fn unwrap_checked(wrapped: &[u8]) -> Option<&[u8]> {
    let (line, bytes) = wrapped.split_at_checked(65)?;
    line.starts_with(Digest::of(bytes).as_str().as_bytes()).then_some(bytes)
}
