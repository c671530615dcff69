//! One remote: its layout, and the requests that everything else is made of.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, UpdateVersion};

use super::location::Location;
use crate::error::{Result, error};
use crate::fsx::digest::Digest;
use crate::{network, report, signals, text};

/// A failed request. It may quote secrets until [`Store::explain`] has cleaned it.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Store {
    pub location: Location,
    /// The longest silence that is put up with.
    pub timeout: Duration,
    client: OnceLock<Arc<dyn ObjectStore>>,
    /// It has failed once, so this run does not wait for it again.
    down: AtomicBool,
}

/// Drives a future to its end, calling `tick` meanwhile and giving way to a signal.
pub fn wait<T>(future: impl Future<Output = T>, mut tick: impl FnMut()) -> Result<T> {
    network::runtime()?.block_on(async {
        let mut future = pin!(future);
        loop {
            if let Ok(value) = tokio::time::timeout(Duration::from_millis(100), &mut future).await {
                return Ok(value);
            }
            signals::check()?;
            tick();
        }
    })
}

pub async fn within<T, E: Into<Failure>>(
    limit: Duration,
    request: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    match tokio::time::timeout(limit, request).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(format!("no answer within {}", text::duration(limit)).into()),
    }
}

impl Store {
    pub fn new(location: Location, timeout: Duration) -> Self {
        Self { location, timeout, client: OnceLock::new(), down: AtomicBool::new(false) }
    }

    pub fn client(&self) -> Result<&Arc<dyn ObjectStore>, Failure> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = self.location.connect(self.timeout)?;
        Ok(self.client.get_or_init(|| client))
    }

    fn key(&self, parts: &[&str]) -> Key {
        self.location.prefix.parts().chain(["v1"].iter().chain(parts).map(|&part| part.into())).collect()
    }

    pub fn records(&self, family: &Digest) -> Key {
        self.key(&["families", family.as_str(), "records"])
    }

    pub fn record(&self, family: &Digest, checksum: &Digest) -> Key {
        self.key(&["families", family.as_str(), "records", &format!("{checksum}.json")])
    }

    /// The list of a family's records, for readers that cannot list.
    pub fn index(&self, family: &Digest) -> Key {
        self.key(&["families", family.as_str(), "index.json"])
    }

    pub fn lease(&self, family: &Digest) -> Key {
        self.key(&["leases", &format!("{family}.json")])
    }

    pub fn plan(&self, digest: &Digest) -> Key {
        self.key(&["plans", &format!("{digest}.plan")])
    }

    pub fn timing_cache(&self, key: &Digest) -> Key {
        self.key(&["timing", &format!("{key}.bin")])
    }

    /// A whole object with its version; `None` if there is none. One over `limit` comes back empty,
    /// which no reader accepts.
    pub async fn get(&self, key: &Key, limit: u64) -> Result<Option<(Vec<u8>, UpdateVersion)>, Failure> {
        let object = match self.client()?.get(key).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            other => other?,
        };
        let version =
            UpdateVersion { e_tag: object.meta.e_tag.clone(), version: object.meta.version.clone() };
        let bytes = if object.meta.size > limit { Vec::new() } else { object.bytes().await?.into() };
        Ok(Some((bytes, version)))
    }

    /// The checksums of a family's records, sorted.
    pub async fn list(&self, family: &Digest) -> Result<Vec<Digest>, Failure> {
        let objects: Vec<_> = self.client()?.list(Some(&self.records(family))).try_collect().await?;
        let checksum = |key: &Key| Digest::try_from(key.filename()?.strip_suffix(".json")?.to_owned()).ok();
        let mut checksums: Vec<Digest> =
            objects.iter().filter_map(|object| checksum(&object.location)).collect();
        checksums.sort();
        Ok(checksums)
    }

    pub fn explain(&self, failure: &Failure) -> crate::error::Error {
        let message: String =
            self.location.redact(&network::explain(failure.as_ref())).chars().take(600).collect();
        error!(Other, "remote {}: {message}", self.location.name)
    }

    pub fn is_up(&self) -> bool {
        !self.down.load(Ordering::Relaxed)
    }

    /// Turns a failure into a warning, and leaves the remote alone from then on.
    pub fn or_give_up<T>(&self, result: Result<T, Failure>) -> Option<T> {
        let give_up = |failure| {
            self.down.store(true, Ordering::Relaxed);
            report::warn(format!("{}; going on without it", self.explain(&failure)));
        };
        result.map_err(give_up).ok()
    }
}
