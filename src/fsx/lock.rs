//! Kernel file locks, which die with their owner.
//!
//! Locks are always taken in this order, and a lock file is left in place for as long as it has a use:
//!
//! 1. a family's build lock, then a GPU's, while building;
//! 2. the cache lock: shared and briefly to add or pin a plan, exclusive to delete plans;
//! 3. the repository's lock, while publishing, with none of the above held.
//!
//! A process also locks its pins and its staging folders for as long as it needs them, but nobody waits for those.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Once;
use std::time::{Duration, Instant};

use super::{At, fault};
use crate::error::{Result, bail};
use crate::report::{self, progress::Activity};
use crate::{signals, text};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Shared,
    Exclusive,
}

/// Released on drop.
pub struct Lock {
    _file: File,
    /// False on a file system without locks, where holding this keeps nobody out.
    enforced: bool,
}

impl Lock {
    /// Whether an entry that is only worked on under this lock has been left behind. Without locks,
    /// only age tells that from another run's work in progress.
    pub fn proves_abandoned(&self, path: &Path) -> bool {
        const LONGER_THAN_ANY_BUILD: Duration = Duration::from_secs(24 * 3600);
        self.enforced || super::age(path).is_some_and(|age| age > LONGER_THAN_ANY_BUILD)
    }
}

/// Takes an existing lock file exclusively, unless somebody has it or it cannot be opened.
pub fn try_existing(path: &Path) -> Option<Lock> {
    let file = File::options().read(true).write(true).open(path).ok()?;
    match attempt(file, path, Mode::Exclusive).ok()? {
        Attempt::Taken(lock) => Some(lock),
        Attempt::Busy(_) => None,
    }
}

pub enum Attempt {
    Taken(Lock),
    Busy(File),
}

pub fn attempt(file: File, path: &Path, mode: Mode) -> io::Result<Attempt> {
    let result = match mode {
        _ if !fault::locks_work() => Err(TryLockError::Error(ErrorKind::Unsupported.into())),
        Mode::Shared => file.try_lock_shared(),
        Mode::Exclusive => file.try_lock(),
    };
    match result {
        Ok(()) => Ok(Attempt::Taken(Lock { _file: file, enforced: true })),
        Err(TryLockError::WouldBlock) => Ok(Attempt::Busy(file)),
        Err(TryLockError::Error(error))
            if error.kind() == ErrorKind::Unsupported || error.raw_os_error() == Some(nix::libc::ENOLCK) =>
        {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                report::warn(format!(
                    "the file system of {} has no locks: results stay correct, but runs may \
                     repeat each other's builds",
                    path.display()
                ));
            });
            Ok(Attempt::Taken(Lock { _file: file, enforced: false }))
        }
        Err(TryLockError::Error(error)) => Err(error).at("lock", path),
    }
}

/// Takes a lock, calling `on_wait` once if somebody else has it.
pub fn acquire(
    file: File,
    path: &Path,
    mode: Mode,
    timeout: Option<Duration>,
    on_wait: impl FnOnce(),
) -> Result<Lock> {
    let mut file = match attempt(file, path, mode)? {
        Attempt::Taken(lock) => return Ok(lock),
        Attempt::Busy(file) => file,
    };
    on_wait();
    let start = Instant::now();
    let mut activity = Activity::new(format!("waiting for {}", path.display()));
    loop {
        // Polling, because a blocking call would see neither a signal nor the timeout.
        signals::sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)))?;
        activity.tick();
        file = match attempt(file, path, mode)? {
            Attempt::Taken(lock) => return Ok(lock),
            Attempt::Busy(file) => file,
        };
        if let Some(timeout) = timeout.filter(|&timeout| start.elapsed() >= timeout) {
            let (path, timeout) = (path.display(), text::duration(timeout));
            bail!(
                BuildFailed,
                "another process has held {path} for over {timeout}; raise --timeout to wait longer"
            );
        }
    }
}
