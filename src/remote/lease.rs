//! One build per fleet: whoever creates a family's lease builds, and the others wait and download.
//!
//! A lease only saves work. Its holder rewrites it regularly, and a waiter that has seen no change
//! for the holder's TTL, by the waiter's own stopwatch, takes it over. No two clocks are compared.
//! Where conditional puts fail or are ignored, several nodes build, and each pushes a valid plan.

use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::path::Path as Key;
use object_store::{Error as StoreError, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::store::{Failure, Store, wait, within};
use crate::error::{Result, bail};
use crate::fsx::digest::Digest;
use crate::report::progress::Activity;
use crate::{fsx, limits, network, report, signals, text};

/// Bounds the wait for a lease that was written with an absurd TTL.
const LONGEST_TTL: Duration = Duration::from_secs(3600);
/// Giving a lease back must not hold up an exit.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
struct Body {
    holder: String,
    renewals: u64,
    ttl_ms: u64,
}

/// Renewed in the background, and given back on drop.
pub struct Lease<'a> {
    store: &'a Store,
    key: Key,
    holder: String,
    renewer: JoinHandle<()>,
    _signals: signals::Deferral,
}

pub enum Claim<'a> {
    /// Build, under this lease if there is one.
    Build(Option<Lease<'a>>),
    /// Another node has finished, so look again.
    Released,
}

pub struct Terms {
    pub ttl: Duration,
    /// False for a run that will not push, which only waits for others.
    pub take: bool,
    pub timeout: Option<Duration>,
}

pub fn claim<'a>(
    store: &'a Store,
    family: &Digest,
    terms: &Terms,
    on_wait: &mut dyn FnMut(),
) -> Result<Claim<'a>> {
    let (key, start) = (store.lease(family), Instant::now());
    let mut watched: Option<(Vec<u8>, Instant, Activity)> = None;
    let (mut lost_races, mut seen_alive) = (0, false);
    loop {
        let Some(current) =
            store.or_give_up(wait(within(store.timeout, store.get(&key, limits::RECORD_BYTES)), || {})?)
        else {
            return Ok(Claim::Build(None));
        };
        let mode = match (current, &mut watched) {
            (None, Some(_)) => return Ok(Claim::Released),
            (None, None) => Some(PutMode::Create),
            (Some((bytes, _)), None) => {
                on_wait();
                watched = Some((
                    bytes,
                    Instant::now(),
                    Activity::new(format!("waiting for a build elsewhere ({})", store.location.name)),
                ));
                None
            }
            (Some((bytes, version)), Some((seen, since, activity))) => {
                activity.tick();
                if bytes != *seen {
                    (*seen, *since, seen_alive) = (bytes, Instant::now(), true);
                }
                let ttl = serde_json::from_slice::<Body>(seen)
                    .map_or(terms.ttl, |body| Duration::from_millis(body.ttl_ms));
                (since.elapsed() > ttl.min(LONGEST_TTL)).then_some(PutMode::Update(version))
            }
        };
        if let Some(mode) = mode {
            if !terms.take && mode != PutMode::Create {
                // So that the next run need not wait this dead lease out again. It may lack the right.
                let _ = wait(
                    within(store.timeout, async { Ok::<_, Failure>(store.client()?.delete(&key).await?) }),
                    || {},
                )?;
            }
            // A store that keeps refusing a lease that nobody holds has no working conditional put.
            if !terms.take || lost_races >= 5 {
                return Ok(Claim::Build(None));
            }
            match take(store, &key, mode, terms.ttl)? {
                Ok(Some(lease)) => return Ok(Claim::Build(Some(lease))),
                Ok(None) => lost_races += 1,
                Err(failure) => {
                    report::warn(format!("{}; building without a lease", store.explain(&failure)));
                    return Ok(Claim::Build(None));
                }
            }
        }
        if let Some(timeout) = terms.timeout.filter(|&timeout| start.elapsed() > timeout) {
            if !seen_alive {
                report::warn(format!(
                    "remote {}: a lease was not renewed within --timeout; going on",
                    store.location.name
                ));
                return Ok(Claim::Build(None));
            }
            bail!(
                BuildFailed,
                "another node has been building this plan for over {}; raise --timeout to wait longer",
                text::duration(timeout)
            );
        }
        signals::sleep((start.elapsed() / 4).clamp(Duration::from_millis(100), Duration::from_secs(1)))?;
    }
}

/// `None` if another node was quicker.
fn take<'a>(
    store: &'a Store,
    key: &Key,
    mode: PutMode,
    ttl: Duration,
) -> Result<Result<Option<Lease<'a>>, Failure>> {
    let signals = signals::defer();
    let mut body = Body { holder: fsx::random_id()?, renewals: 0, ttl_ms: ttl.as_millis() as u64 };
    let taking = async {
        let client = Arc::clone(store.client()?);
        let Some(mut version) = within(store.timeout, put(&client, key, &body, mode)).await? else {
            return Ok(None);
        };
        let (holder, renewed_key) = (body.holder.clone(), key.clone());
        let renewer = tokio::spawn(async move {
            loop {
                tokio::time::sleep(ttl / 4).await;
                body.renewals += 1;
                match within(ttl / 2, put(&client, &renewed_key, &body, PutMode::Update(version.clone())))
                    .await
                {
                    Ok(Some(renewed)) => version = renewed,
                    // Taken over. The build goes on, since its plan is as good as any.
                    Ok(None) => return,
                    Err(_) => {}
                }
            }
        });
        Ok(Some(Lease { store, key: key.clone(), holder, renewer, _signals: signals }))
    };
    wait(taking, || {})
}

/// `None` if the condition did not hold.
async fn put(
    client: &Arc<dyn ObjectStore>,
    key: &Key,
    body: &Body,
    mode: PutMode,
) -> Result<Option<UpdateVersion>, Failure> {
    let (bytes, is_update) = (serde_json::to_vec(body)?, mode != PutMode::Create);
    let result = match client.put_opts(key, bytes.clone().into(), mode.into()).await {
        // A folder can create a file exclusively, but not replace one on a condition.
        Err(StoreError::NotImplemented { .. } | StoreError::NotSupported { .. }) if is_update => {
            client.put(key, bytes.into()).await
        }
        other => other,
    };
    match result {
        Ok(result) => Ok(Some(result.into())),
        Err(
            StoreError::AlreadyExists { .. } | StoreError::Precondition { .. } | StoreError::NotFound { .. },
        ) => Ok(None),
        Err(other) => Err(other.into()),
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.renewer.abort();
        let release = async {
            let _ = (&mut self.renewer).await;
            let current = self.store.get(&self.key, limits::RECORD_BYTES).await?;
            if current
                .and_then(|(bytes, _)| serde_json::from_slice::<Body>(&bytes).ok())
                .is_some_and(|body| body.holder == self.holder)
            {
                self.store.client()?.delete(&self.key).await?;
            }
            Ok::<_, Failure>(())
        };
        // If this fails, the lease expires.
        let _ = network::runtime()
            .map(|runtime| runtime.block_on(async { within(RELEASE_PATIENCE, release).await }));
    }
}
