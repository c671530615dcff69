//! Finds the best plan in one family, or says why there is none.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::record::{Entry, Envelope, Record};
use super::{Cache, layout};
use crate::fsx::digest::Digest;
use crate::fsx::{self, At};
use crate::plan::Header;
use crate::profile::{self, Fit, Profile};
use crate::report::{Reason, ReasonCode};
use crate::{limits, text};

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub family: &'a Digest,
    pub profiles: &'a [Profile],
    pub exact_only: bool,
}

#[derive(Clone, Debug)]
pub struct Hit {
    pub entry: Entry,
    pub fit: Fit,
}

#[derive(Debug, Default)]
pub struct Lookup {
    pub hit: Option<Hit>,
    /// Why the family's entries did not serve. Empty on a hit, and if it has none.
    pub reasons: Vec<Reason>,
    /// The checksum of every record in the family.
    pub seen: BTreeSet<Digest>,
}

#[derive(Default)]
pub(super) struct Family {
    /// Newest first.
    pub entries: Vec<Entry>,
    /// Record files that cannot be used, and why.
    pub unreadable: Vec<(PathBuf, String)>,
}

impl Family {
    pub fn is_superseded(&self, index: usize) -> bool {
        self.entries[..index].iter().any(|newer| newer.record.profiles == self.entries[index].record.profiles)
    }
}

/// The candidates that serve a query, best first. Equals keep their order.
pub fn rank<T>(
    candidates: impl IntoIterator<Item = T>,
    record: impl Fn(&T) -> &Record,
    query: Query<'_>,
) -> Vec<(Fit, T)> {
    let fit = |candidate: T| {
        Some((
            profile::fit(&record(&candidate).profiles, record(&candidate).batch, query.profiles)?,
            candidate,
        ))
    };
    let mut ranked: Vec<_> = candidates
        .into_iter()
        .filter_map(fit)
        .filter(|(fit, _)| *fit == Fit::Exact || !query.exact_only)
        .collect();
    ranked.sort_by_key(|(fit, _)| *fit);
    ranked
}

impl Cache {
    pub(super) fn read_family(&self, family: &Digest) -> io::Result<Family> {
        let (folder, mut found) = (self.layout.family(family), Family::default());
        for name in fsx::list(&folder)? {
            let Some(id) =
                name.to_str().and_then(|name| name.strip_suffix(".json")).filter(|id| text::is_hex(id, 16))
            else {
                continue;
            };
            let path = folder.join(&name);
            match fsx::optional(fsx::read(&path, limits::RECORD_BYTES)) {
                // Pruned since the listing.
                Ok(None) => {}
                Ok(Some(bytes)) => match self.entry(&bytes, family, id) {
                    Ok(entry) => found.entries.push(entry),
                    Err(problem) => found.unreadable.push((path, problem)),
                },
                Err(problem) => found.unreadable.push((path, problem.to_string())),
            }
        }
        found
            .entries
            .sort_by(|a, b| (b.local.generation, &b.local.id).cmp(&(a.local.generation, &a.local.id)));
        Ok(found)
    }

    fn entry(&self, bytes: &[u8], family: &Digest, id: &str) -> Result<Entry, String> {
        let (mut envelope, record) = Envelope::open(bytes, family)?;
        let local =
            envelope.local.take().filter(|local| local.id == id && layout::plan_id(&local.file) == Some(id));
        let local = local.ok_or("it does not name its plan")?;
        Ok(Entry { path: self.root().join(&local.file), family: family.clone(), record, local, envelope })
    }

    /// Entries for which `trusted` is false are passed over as if they were not there.
    pub fn lookup(&self, query: Query<'_>, trusted: impl Fn(&Entry) -> bool) -> Lookup {
        let corrupt = |text: String| Reason::new(ReasonCode::Corrupt, text);
        let mut family = match self.read_family(query.family) {
            Ok(family) => family,
            Err(problem) => {
                return Lookup { reasons: vec![corrupt(problem.to_string())], ..Lookup::default() };
            }
        };
        let seen = family.entries.iter().map(|entry| entry.envelope.checksum.clone()).collect();
        family.entries.retain(trusted);
        let current: Vec<&Entry> = family
            .entries
            .iter()
            .enumerate()
            .filter(|&(index, _)| !family.is_superseded(index))
            .map(|it| it.1)
            .collect();
        let ranked = |query| rank(current.iter().copied(), |entry| &entry.record, query);

        let mut reasons = Vec::new();
        for (fit, entry) in ranked(query) {
            match self.check(entry) {
                Ok(()) => {
                    return Lookup {
                        hit: Some(Hit { entry: entry.clone(), fit }),
                        reasons: Vec::new(),
                        seen,
                    };
                }
                Err(problem) => reasons.push(corrupt(problem)),
            }
        }
        reasons.extend(
            family.unreadable.iter().map(|(path, problem)| {
                corrupt(format!("the record {} is unusable: {problem}", path.display()))
            }),
        );
        if reasons.is_empty() && !current.is_empty() {
            reasons.push(match ranked(Query { exact_only: false, ..query }).first() {
                Some((_, entry)) => Reason::new(
                    ReasonCode::ExactOnly,
                    format!("the b{} plan is compatible, but not exact", entry.record.batch),
                ),
                None => {
                    let cached = text::join(
                        current.iter().take(3).map(|entry| profile::describe(&entry.record.profiles)),
                        "; ",
                    );
                    Reason::new(
                        ReasonCode::ProfileNotCovered,
                        format!("wanted {}; cached {cached}", profile::describe(query.profiles)),
                    )
                }
            });
        }
        Lookup { hit: None, reasons, seen }
    }

    /// Checks a plan's size and header, and its digest unless the file is provably unchanged since the last time.
    pub fn check(&self, entry: &Entry) -> Result<(), String> {
        let digest = |file: &_| {
            self.memos
                .digest_of(file, &entry.path)
                .map(|it| it.0)
                .map_err(|error| io::Error::other(error.message))
        };
        match check_plan(&entry.path, &entry.record, digest) {
            Ok(verdict) => verdict,
            Err(problem) => Err(problem.to_string()),
        }
    }
}

/// The inner error is damage to the plan; the outer one, a failure to find out.
pub(super) fn check_plan(
    path: &Path,
    record: &Record,
    digest: impl FnOnce(&std::fs::File) -> io::Result<Digest>,
) -> io::Result<Result<(), String>> {
    let damage = |what: String| Ok(Err(format!("{} {what}", path.display())));
    let Some(file) = fsx::optional(fsx::open(path))? else { return damage("is missing".into()) };
    let size = file.metadata().at("stat", path)?.len();
    if size != record.size {
        return damage(format!("has {size} bytes, not the {} recorded", record.size));
    }
    if let Err(problem) = Header::read(&file)
        .and_then(|it| it.check(size, record.identity.runtime, record.identity.runtime_version))
    {
        return damage(problem);
    }
    if digest(&file)? != record.digest {
        return damage("does not match its recorded digest".into());
    }
    Ok(Ok(()))
}
