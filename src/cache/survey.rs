//! The whole cache at once, for listing, verifying and pruning. A provisioning run never needs this.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use super::pins::{Pin, Verdict};
use super::record::Entry;
use super::{Cache, digests_in, layout, lookup};
use crate::error::Result;
use crate::fsx::digest::Digest;
use crate::fsx::lock::Mode;
use crate::fsx::{self, paths};

pub struct Surveyed {
    pub entry: Entry,
    /// A later build has taken its place in lookups.
    pub superseded: bool,
    pub last_used: SystemTime,
    pub pins: Vec<Pin>,
}

/// A plan of ours that has no record.
pub struct Orphan {
    pub id: String,
    pub path: PathBuf,
    pub pins: Vec<Pin>,
}

#[derive(Default)]
pub struct Survey {
    pub entries: Vec<Surveyed>,
    /// Record files that cannot be used, and why.
    pub unreadable: Vec<(PathBuf, String)>,
    pub orphans: Vec<Orphan>,
    /// Pins on plans that are gone.
    pub(super) stray_pins: Vec<Pin>,
}

impl Cache {
    pub fn survey(&self) -> io::Result<Survey> {
        let mut survey = Survey::default();
        let stamp = |id: &str| self.layout.use_stamps().join(id).metadata().and_then(|it| it.modified()).ok();
        for family in digests_in(&self.layout.families())? {
            let mut family = self.read_family(&family)?;
            survey.unreadable.append(&mut family.unreadable);
            for (index, entry) in family.entries.iter().enumerate() {
                let last_used = stamp(&entry.local.id)
                    .or_else(|| entry.path.metadata().ok()?.modified().ok())
                    .unwrap_or(SystemTime::UNIX_EPOCH);
                survey.entries.push(Surveyed {
                    entry: entry.clone(),
                    superseded: family.is_superseded(index),
                    last_used,
                    pins: Vec::new(),
                });
            }
        }
        let mut plans: HashMap<String, PathBuf> =
            survey.entries.iter().map(|it| (it.entry.local.id.clone(), it.entry.path.clone())).collect();
        let unreadable: HashSet<_> =
            survey.unreadable.iter().filter_map(|(path, _)| path.file_stem()?.to_str()).collect();
        for name in fsx::list(self.root())? {
            // The name alone does not make a file ours; its use stamp does.
            let Some(id) = name
                .to_str()
                .and_then(layout::plan_id)
                .filter(|&id| !plans.contains_key(id) && stamp(id).is_some())
            else {
                continue;
            };
            let path = self.root().join(&name);
            plans.insert(id.to_owned(), path.clone());
            if !unreadable.contains(id) {
                survey.orphans.push(Orphan { id: id.to_owned(), path, pins: Vec::new() });
            }
        }
        let mut pins = self.read_pins(&plans)?;
        survey
            .entries
            .iter_mut()
            .for_each(|it| it.pins = pins.remove(&it.entry.local.id).unwrap_or_default());
        survey.orphans.iter_mut().for_each(|it| it.pins = pins.remove(&it.id).unwrap_or_default());
        survey.stray_pins = pins.into_values().flatten().collect();
        Ok(survey)
    }

    /// Reads all of a plan, trusting no memo. The inner error describes damage.
    pub fn verify(&self, entry: &Entry) -> io::Result<Result<(), String>> {
        lookup::check_plan(&entry.path, &entry.record, |file| Digest::of_file(file, &entry.path))
    }

    /// Moves a damaged entry out of reach of lookups, and returns where to.
    pub fn set_aside(&self, entry: &Entry) -> Result<PathBuf> {
        self.set_aside_files(&[&self.layout.record(&entry.family, &entry.local.id), &entry.path])
    }

    pub fn set_aside_files(&self, files: &[&Path]) -> Result<PathBuf> {
        let _alone = self.lock_whole(Mode::Exclusive, None)?;
        let folder = self.layout.damaged();
        fsx::create_dirs(&folder, self.folder_mode())?;
        for file in files {
            fsx::optional(fsx::commit(file, &folder.join(paths::file_name(file))))?;
        }
        Ok(folder)
    }
}
