//! Results that are slow to get, filed under a fingerprint of whatever could change them.
//!
//! New memos wait in memory until a run is known to be sound, so that a refused or dry run leaves
//! the cache as it was. Losing one costs only time.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Result, bail};
use crate::fsx::digest::Digest;
use crate::fsx::fingerprint::Fingerprint;
use crate::{fsx, limits};

pub struct Memos {
    folder: PathBuf,
    pending: Mutex<Vec<(PathBuf, Vec<u8>)>>,
}

impl Memos {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, pending: Mutex::default() }
    }

    /// `kind` ends in a number that changes with the type or the meaning of `T`. With no scope, nothing is remembered.
    pub fn remember<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        scope: Option<&[u8]>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(scope) = scope else { return work() };
        let path = self.folder.join(format!("{kind}.{}", Digest::of(scope)));
        let stored = fsx::read(&path, limits::RECORD_BYTES).ok();
        if let Some(value) =
            stored.and_then(|bytes| serde_json::from_slice(super::unwrap_checked(&bytes)?).ok())
        {
            return Ok(value);
        }
        let value = work()?;
        let bytes = super::wrap_checked(&serde_json::to_vec(&value)?);
        self.pending.lock().unwrap_or_else(PoisonError::into_inner).push((path, bytes));
        Ok(value)
    }

    /// Remembers what `work` finds out about a file, and returns the fingerprint that it holds for.
    pub fn of_file<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        path: &Path,
        work: impl FnOnce(&File) -> Result<T>,
    ) -> Result<(T, Fingerprint)> {
        self.of_open_file(kind, &fsx::open(path)?, path, work)
    }

    fn of_open_file<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        file: &File,
        path: &Path,
        work: impl FnOnce(&File) -> Result<T>,
    ) -> Result<(T, Fingerprint)> {
        let before = Fingerprint::of(file, path)?;
        let value = self.remember(kind, before.memo_scope(file, path).as_deref(), || {
            let value = work(file)?;
            if Fingerprint::of(file, path)? != before {
                bail!(
                    Other,
                    "{} changed while it was being read; run again once it is complete",
                    path.display()
                );
            }
            Ok(value)
        })?;
        Ok((value, before))
    }

    pub fn digest(&self, path: &Path) -> Result<(Digest, Fingerprint)> {
        self.digest_of(&fsx::open(path)?, path)
    }

    pub(super) fn digest_of(&self, file: &File, path: &Path) -> Result<(Digest, Fingerprint)> {
        self.of_open_file("digest-1", file, path, |file| Ok(Digest::of_file(file, path)?))
    }

    pub(super) fn take_pending(&self) -> Vec<(PathBuf, Vec<u8>)> {
        std::mem::take(&mut self.pending.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
