//! The remote tier: cache entries mirrored in object stores, so that a fleet builds each plan once.
//!
//! A remote can only ever save work. Whatever goes wrong with one is a warning and a miss. Nothing
//! here runs, or even starts a runtime, until the local cache has missed.

mod lease;
mod location;
pub mod prebuilt;
mod push;
mod signing;
mod store;
mod transfer;

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
pub use lease::{Claim, Lease};
use location::Location;
pub use prebuilt::Prebuilt;
use serde::{Deserialize, Serialize};
use signing::{Signer, Trust};
use store::{Failure, Store, wait, within};

use crate::cache::{self, Entry, Envelope, Query, Record};
use crate::error::{Result, bail};
use crate::fsx::digest::Digest;
use crate::profile::Fit;
use crate::{limits, report};

#[derive(Clone, Debug)]
pub struct RemoteSettings {
    pub urls: Vec<String>,
    pub push: bool,
    pub timeout: Duration,
    pub lease_ttl: Duration,
    pub signing_key: Option<PathBuf>,
    pub trusted_keys: Vec<PathBuf>,
}

pub struct Remotes {
    settings: RemoteSettings,
    stores: Vec<Store>,
    trust: Trust,
    signer: Option<Signer>,
}

#[derive(Serialize, Deserialize)]
struct Index {
    records: Vec<Digest>,
}

/// A record in a remote.
pub struct Offer<'a> {
    store: &'a Store,
    pub envelope: Envelope,
    pub record: Record,
}

impl Remotes {
    /// Checks the URLs and reads the keys, but makes no request.
    pub fn new(settings: &RemoteSettings) -> Result<Self> {
        // A little under the limit, so that the whole delay stays within it.
        let timeout = settings.timeout.mul_f64(0.97);
        let remotes = Self {
            stores: settings
                .urls
                .iter()
                .map(|url| Ok(Store::new(Location::parse(url)?, timeout)))
                .collect::<Result<_>>()?,
            trust: Trust::load(&settings.trusted_keys)?,
            signer: settings
                .signing_key
                .as_deref()
                .filter(|_| settings.push)
                .map(Signer::load)
                .transpose()?,
            settings: settings.clone(),
        };
        if settings.push {
            remotes.push_target()?;
        }
        Ok(remotes)
    }

    pub fn is_empty(&self) -> bool {
        self.stores.is_empty()
    }

    pub fn pushes(&self) -> bool {
        self.settings.push
    }

    /// A plan that was downloaded needs its signature for as long as it is used, even if it came before the keys did.
    pub fn trusts(&self, entry: &Entry) -> bool {
        entry.local.remote.is_none() || self.trust.accepts(&entry.envelope)
    }

    /// Every usable record of a family, in the order of the remotes and newest first within each.
    /// All remotes are asked at once, so that silent ones cost one timeout between them.
    pub fn offers(&self, family: &Digest) -> Result<Vec<Offer<'_>>> {
        let stores: Vec<&Store> = self.stores.iter().filter(|store| store.is_up()).collect();
        if stores.is_empty() {
            return Ok(Vec::new());
        }
        let answers = wait(
            join_all(stores.iter().map(|store| within(store.timeout, read_family(store, family)))),
            || {},
        )?;
        let mut offers = Vec::new();
        for (store, answer) in stores.into_iter().zip(answers) {
            let first = offers.len();
            for (checksum, bytes) in store.or_give_up(answer).unwrap_or_default() {
                let trusted = |it: (Envelope, Record)| {
                    if self.trust.accepts(&it.0) {
                        Ok(it)
                    } else {
                        Err("no trusted key has signed it".into())
                    }
                };
                match Envelope::open(&bytes, family).and_then(trusted) {
                    Ok((mut envelope, record)) => {
                        envelope.local = None;
                        offers.push(Offer { store, envelope, record });
                    }
                    Err(problem) => report::warn(format!(
                        "remote {}: the record {} is not used: {problem}",
                        store.location.name,
                        checksum.short()
                    )),
                }
            }
            offers[first..].sort_by_key(|offer| std::cmp::Reverse(offer.record.created));
        }
        Ok(offers)
    }

    /// The offers that serve a query: exact ones from any remote before compatible ones.
    pub fn lookup(&self, query: Query<'_>) -> Result<Vec<(Fit, Offer<'_>)>> {
        Ok(cache::rank(self.offers(query.family)?, |offer| &offer.record, query))
    }

    /// Waits while another node builds in this family. `will_build` asks for the lease, which only a run that pushes gets.
    pub fn claim(
        &self,
        family: &Digest,
        will_build: bool,
        timeout: Option<Duration>,
        on_wait: &mut dyn FnMut(),
    ) -> Result<Claim<'_>> {
        match self.push_target().ok().filter(|store| store.is_up()) {
            None => Ok(Claim::Build(None)),
            Some(store) => {
                let terms =
                    lease::Terms { ttl: self.settings.lease_ttl, take: will_build && self.pushes(), timeout };
                lease::claim(store, family, &terms, on_wait)
            }
        }
    }

    /// The first intact timing cache. They are not signed, so with trusted keys none is taken.
    pub fn timing_cache(&self, key: &Digest) -> Result<Option<Vec<u8>>> {
        for store in self.stores.iter().filter(|store| store.is_up() && !self.trust.is_required()) {
            let answer = wait(
                within(store.timeout, store.get(&store.timing_cache(key), limits::TIMING_CACHE_BYTES)),
                || {},
            )?;
            if let Some(bytes) =
                answer.ok().flatten().and_then(|(bytes, _)| cache::unwrap_checked(&bytes).map(<[u8]>::to_vec))
            {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// Each remote's name, and whether it answers.
    pub fn check(&self) -> Result<Vec<(&str, Result<()>)>> {
        let nothing = Digest::of(b"");
        let answers = wait(
            join_all(self.stores.iter().map(|store| within(store.timeout, read_family(store, &nothing)))),
            || {},
        )?;
        let verdicts = self.stores.iter().zip(answers);
        Ok(verdicts
            .map(|(store, answer)| {
                (store.location.name.as_str(), answer.map(drop).map_err(|it| store.explain(&it)))
            })
            .collect())
    }
}

async fn read_family(store: &Store, family: &Digest) -> Result<Vec<(Digest, Vec<u8>)>, Failure> {
    const MOST_RECORDS: usize = 10_000;
    // A listing cannot lag behind the records. The index serves where there is none, or no right to one.
    let listed = if store.location.is_writable() { Some(store.list(family).await) } else { None };
    let checksums = match listed {
        Some(Ok(checksums)) => checksums,
        other => match (store.get(&store.index(family), limits::RECORD_BYTES).await?, other) {
            (Some((bytes, _)), _) => {
                serde_json::from_slice::<Index>(&bytes)
                    .map_err(|error| format!("a family's index is malformed: {error}"))?
                    .records
            }
            (None, Some(Err(failure))) => return Err(failure),
            (None, _) => Vec::new(),
        },
    };
    let read = |checksum: Digest| async move {
        let object = store.get(&store.record(family, &checksum), limits::RECORD_BYTES).await?;
        Ok::<_, Failure>(object.map(|(bytes, _)| (checksum, bytes)))
    };
    let records: Vec<_> =
        stream::iter(checksums.into_iter().take(MOST_RECORDS)).map(read).buffered(16).try_collect().await?;
    Ok(records.into_iter().flatten().collect())
}

impl Offer<'_> {
    pub fn remote(&self) -> &str {
        &self.store.location.name
    }

    /// Downloads the plan to a new file and checks the whole against the record's digest.
    pub fn download(&self, to: &Path, title: String) -> Result<()> {
        let key = self.store.plan(&self.record.digest);
        if transfer::download(self.store, &key, self.record.size, to, title)? != self.record.digest {
            bail!(Other, "remote {}: {key} is damaged: it does not match its digest", self.remote());
        }
        Ok(())
    }
}
