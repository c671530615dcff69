//! Moves plans: down in parallel ranges that are hashed as they arrive, up in parts.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use blake3::hazmat::ChainingValue;
use futures_util::{StreamExt, TryStreamExt};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, WriteMultipart};
use tokio::task::JoinSet;

use super::store::{Failure, Store, wait, within};
use crate::error::Result;
use crate::fsx::digest::{Digest, PART_BYTES, Parts};
use crate::fsx::{self, At};
use crate::report::progress::Activity;

const PARALLEL_RANGES: usize = 8;
const PARALLEL_UPLOADS: usize = 4;
const ATTEMPTS: u32 = 3;
/// An upload shows no progress within a part, so a slow link needs this long.
pub const UPLOAD_PATIENCE: Duration = Duration::from_secs(300);

struct Download {
    client: Arc<dyn ObjectStore>,
    key: Key,
    size: u64,
    file: File,
    silence: Duration,
    received: AtomicU64,
}

/// Downloads an object that must have `size` bytes to a new file, and returns the digest of what arrived.
pub fn download(store: &Store, key: &Key, size: u64, to: &Path, title: String) -> Result<Digest> {
    let file = fsx::create_new(to, fsx::PUBLIC_FILE)?;
    let client = Arc::clone(store.client().map_err(|failure| store.explain(&failure))?);
    let download = Arc::new(Download {
        client,
        key: key.clone(),
        size,
        file,
        silence: store.timeout,
        received: AtomicU64::new(0),
    });
    let mut activity = Activity::transfer(title, size);
    let result = wait(in_ranges(&download), || activity.set_transferred(download.received.load(Relaxed)))?;
    result.map_err(|failure| store.explain(&failure))
}

async fn in_ranges(download: &Arc<Download>) -> Result<Digest, Failure> {
    let parts = Parts::new(download.size);
    let (mut running, mut hashed) = (JoinSet::new(), Vec::new());
    let mut waiting = parts.ranges().into_iter();
    loop {
        for range in waiting.by_ref().take(PARALLEL_RANGES - running.len()) {
            let download = Arc::clone(download);
            running.spawn(async move { (range.start, download.part_with_retries(range).await) });
        }
        match running.join_next().await.transpose()? {
            Some((start, Ok(value))) => hashed.push((start, value)),
            Some((_, Err(failure))) => {
                running.shutdown().await;
                return if lacks_ranges(&failure) { download.whole().await } else { Err(failure) };
            }
            None => break,
        }
    }
    hashed.sort_unstable();
    Ok(parts.merge(&hashed.into_iter().map(|(_, value)| value).collect::<Vec<_>>()))
}

/// A plain file server may answer a range with the whole object.
fn lacks_ranges(failure: &Failure) -> bool {
    matches!(failure.downcast_ref(), Some(object_store::Error::NotSupported { .. }))
        || failure.to_string().contains("non-partial")
}

impl Download {
    async fn part_with_retries(&self, range: Range<u64>) -> Result<ChainingValue, Failure> {
        let parts = Parts::new(self.size);
        let (mut hasher, mut rest, mut failures) = (parts.hasher(range.start), range.clone(), 0);
        while !rest.is_empty() {
            let (before, ranged) = (rest.start, self.size > PART_BYTES || rest.start > 0);
            let Err(failure) = self.receive(&mut rest, ranged, &mut hasher).await else { break };
            // An attempt that got somewhere is resumed and does not count.
            failures = if rest.start > before { 0 } else { failures + 1 };
            let is_final = failure.is::<std::io::Error>()
                || matches!(failure.downcast_ref(), Some(object_store::Error::NotFound { .. }));
            // Only a transfer that broke off is worth more waiting. A store that never sent a byte has had its time.
            if is_final || lacks_ranges(&failure) || failures >= ATTEMPTS || self.received.load(Relaxed) == 0
            {
                return Err(failure);
            }
            tokio::time::sleep(Duration::from_millis(200) * failures).await;
        }
        // This starts the write-back now, so that the sync at the end has little left to wait for.
        let _ = posix_fadvise(
            &self.file,
            range.start as i64,
            (range.end - range.start) as i64,
            PosixFadviseAdvice::POSIX_FADV_DONTNEED,
        );
        Ok(parts.finish(&hasher))
    }

    async fn whole(&self) -> Result<Digest, Failure> {
        let mut hasher = blake3::Hasher::new();
        self.received.store(0, Relaxed);
        self.receive(&mut (0..self.size), false, &mut hasher).await?;
        Ok(hasher.finalize().into())
    }

    /// One request. `rest` shrinks as its bytes are written and hashed.
    async fn receive(
        &self,
        rest: &mut Range<u64>,
        ranged: bool,
        hasher: &mut blake3::Hasher,
    ) -> Result<(), Failure> {
        let options = GetOptions { range: ranged.then(|| rest.clone().into()), ..GetOptions::default() };
        let object = within(self.silence, self.client.get_opts(&self.key, options)).await?;
        if object.meta.size != self.size {
            return Err(std::io::Error::other(format!(
                "{} has {} bytes, not {}",
                self.key, object.meta.size, self.size
            ))
            .into());
        }
        let mut chunks = object.into_stream().fuse();
        while let Some(chunk) = within(self.silence, chunks.try_next()).await? {
            if chunk.len() as u64 > rest.end - rest.start {
                return Err(std::io::Error::other(format!(
                    "{} came with more bytes than were asked for",
                    self.key
                ))
                .into());
            }
            self.file.write_all_at(&chunk, rest.start)?;
            hasher.update(&chunk);
            rest.start += chunk.len() as u64;
            self.received.fetch_add(chunk.len() as u64, Relaxed);
        }
        if rest.is_empty() { Ok(()) } else { Err(format!("{} broke off", self.key).into()) }
    }
}

/// The object appears whole or not at all.
pub async fn upload(store: &Store, key: &Key, path: &Path, sent: &AtomicU64) -> Result<(), Failure> {
    let (client, file) = (store.client()?, fsx::open(path)?);
    let next_part = || {
        let mut part = Vec::new();
        (&file).take(PART_BYTES).read_to_end(&mut part).at("read", path).map(|_| part)
    };
    if file.metadata()?.len() <= PART_BYTES {
        return within(UPLOAD_PATIENCE, client.put(key, next_part()?.into())).await.map(drop);
    }
    let mut writer = WriteMultipart::new_with_chunk_size(
        within(store.timeout, client.put_multipart(key)).await?,
        PART_BYTES as usize,
    );
    let written = async {
        loop {
            let part = next_part()?;
            if part.is_empty() {
                return Ok::<_, Failure>(());
            }
            within(UPLOAD_PATIENCE, writer.wait_for_capacity(PARALLEL_UPLOADS)).await?;
            sent.fetch_add(part.len() as u64, Relaxed);
            writer.put(part.into());
        }
    };
    match written.await {
        Ok(()) => within(UPLOAD_PATIENCE, writer.finish()).await.map(drop),
        Err(failure) => within(store.timeout, writer.abort()).await.and(Err(failure)),
    }
}
