//! Uploads entries: the plan under its digest, then the record, then the family's index.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use object_store::ObjectStoreExt;

use super::signing::Signer;
use super::store::{Failure, Store, wait, within};
use super::transfer::{self, UPLOAD_PATIENCE};
use super::{Index, Remotes};
use crate::cache::{self, Entry, Envelope};
use crate::error::{Result, error};
use crate::fsx::digest::Digest;
use crate::limits;
use crate::report::progress::Activity;

impl Remotes {
    /// The first remote that can be written.
    pub(super) fn push_target(&self) -> Result<&Store> {
        self.stores.iter().find(|store| store.location.is_writable()).ok_or_else(|| {
            error!(
                Other,
                "there is no remote to push to; add --remote with an s3://, gs://, az:// or file:// URL"
            )
        })
    }

    /// Returns the remote's name, and whether the plan had to be uploaded.
    pub fn push(&self, entry: &Entry) -> Result<(&str, bool)> {
        let (store, sent) = (self.push_target()?, AtomicU64::new(0));
        let mut activity =
            Activity::transfer(format!("uploading {}", entry.record.notes.model), entry.record.size);
        let result = wait(push(store, entry, self.signer.as_ref(), &sent), || {
            activity.set_transferred(sent.load(Relaxed))
        })?;
        Ok((&store.location.name, result.map_err(|failure| store.explain(&failure))?))
    }

    /// The last writer wins, which at worst loses timings that can be measured again.
    pub fn push_timing_cache(&self, key: &Digest, bytes: &[u8]) -> Result<()> {
        let store = self.push_target()?;
        let put = async {
            within(
                UPLOAD_PATIENCE,
                store.client()?.put(&store.timing_cache(key), cache::wrap_checked(bytes).into()),
            )
            .await
        };
        wait(put, || {})?.map(drop).map_err(|failure| store.explain(&failure))
    }
}

async fn push(
    store: &Store,
    entry: &Entry,
    signer: Option<&Signer>,
    sent: &AtomicU64,
) -> Result<bool, Failure> {
    let client = store.client()?;
    let (record_key, plan_key) =
        (store.record(&entry.family, &entry.envelope.checksum), store.plan(&entry.record.digest));
    let stored = within(store.timeout, store.get(&record_key, limits::RECORD_BYTES)).await?;
    let stored = stored
        .and_then(|(bytes, _)| Envelope::open(&bytes, &entry.family).ok())
        .map(|(envelope, _)| envelope);
    // A new record always brings its plan along, which also mends a damaged object of the same digest.
    let upload = stored.is_none()
        || !within(store.timeout, client.head(&plan_key)).await.is_ok_and(|it| it.size == entry.record.size);
    if upload {
        transfer::upload(store, &plan_key, &entry.path, sent).await?;
    }
    let mut envelope = entry.envelope.clone();
    envelope.signatures.extend(
        stored.iter().flat_map(|it| it.signatures.clone()).chain(signer.map(|it| it.sign(&entry.envelope))),
    );
    envelope.signatures.sort();
    envelope.signatures.dedup();
    if stored.is_none_or(|it| it.signatures != envelope.signatures) {
        within(store.timeout, client.put(&record_key, serde_json::to_vec(&envelope)?.into())).await?;
    }
    write_index(store, &entry.family).await?;
    Ok(upload)
}

/// Needs no conditional put. Whoever writes the index last lists once more afterwards, and so
/// either finds it complete or writes it again.
async fn write_index(store: &Store, family: &Digest) -> Result<(), Failure> {
    let mut written = None;
    for _ in 0..100 {
        let records = within(store.timeout, store.list(family)).await?;
        if written.as_ref() == Some(&records) {
            return Ok(());
        }
        let index = serde_json::to_vec(&Index { records: records.clone() })?;
        within(store.timeout, store.client()?.put(&store.index(family), index.into())).await?;
        written = Some(records);
    }
    Err("the family's records keep changing, so its index may lag until the next push".into())
}
