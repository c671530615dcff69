//! Frees space without ever taking a plan that a repository may link.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::survey::{Pin, Survey, Verdict};
use super::{Cache, Entry};
use crate::error::Result;
use crate::fsx::lock::{Lock, Mode};
use crate::fsx::{self, paths};

const DAY: Duration = Duration::from_secs(24 * 3600);
pub const DEFAULT_PIN_AGE: Duration = DAY.saturating_mul(30);
/// How long memos, logs of failed builds and entries that were set aside are kept.
const LITTER_AGE: Duration = DAY.saturating_mul(30);

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub max_size: Option<u64>,
    pub older_than: Option<Duration>,
    pub superseded: bool,
    /// A pin that cannot be checked from here protects its plan for this long after it was last renewed.
    pub pin_age: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Superseded,
    Age,
    Size,
    NoRecord,
}

pub struct Removal {
    pub path: PathBuf,
    pub size: u64,
    pub cause: Cause,
}

#[derive(Default)]
pub struct Outcome {
    pub removed: Vec<Removal>,
    pub remaining_bytes: u64,
    /// The part of what remains that pins protect.
    pub pinned_bytes: u64,
}

#[derive(Clone, Copy)]
struct Candidate {
    size: u64,
    idle: Duration,
    superseded: bool,
    pinned: bool,
}

/// Which candidates go, by index, least recently used first.
fn decide(candidates: &[Candidate], policy: &Policy) -> Vec<(usize, Cause)> {
    let mut order: Vec<usize> = (0..candidates.len()).filter(|&index| !candidates[index].pinned).collect();
    // A superseded plan can never be a hit again, so it goes before any other.
    order.sort_by_key(|&index| std::cmp::Reverse((candidates[index].superseded, candidates[index].idle)));
    let by_rule = |candidate: &Candidate| match candidate {
        Candidate { superseded: true, .. } if policy.superseded => Some(Cause::Superseded),
        Candidate { idle, .. } => policy.older_than.filter(|limit| idle >= limit).map(|_| Cause::Age),
    };
    let staying = candidates.iter().filter(|candidate| candidate.pinned || by_rule(candidate).is_none());
    let mut total = staying.fold(0u64, |total, candidate| total.saturating_add(candidate.size));
    let mut by_size = |candidate: &Candidate| {
        policy.max_size.filter(|&max| total > max)?;
        total = total.saturating_sub(candidate.size);
        Some(Cause::Size)
    };
    order
        .into_iter()
        .filter_map(|index| {
            Some((index, by_rule(&candidates[index]).or_else(|| by_size(&candidates[index]))?))
        })
        .collect()
}

impl Policy {
    fn honours(&self, pin: &Pin) -> bool {
        match pin.verdict {
            Verdict::Linked => true,
            // A pin whose process is still at work has no age.
            Verdict::Unverified => pin.age <= self.pin_age,
            Verdict::Gone => false,
        }
    }
}

impl Cache {
    pub fn prune(&self, policy: &Policy, dry_run: bool, timeout: Option<Duration>) -> Result<Outcome> {
        if !self.layout.families().parent().is_some_and(Path::exists) {
            return Ok(Outcome::default());
        }
        let alone = (!dry_run).then(|| self.lock_whole(Mode::Exclusive, timeout)).transpose()?;
        let survey = self.survey()?;
        let is_held = |id: &str, pins: &[Pin]| {
            let unsettled =
                alone.as_ref().is_some_and(|lock| !lock.proves_abandoned(&self.layout.use_stamps().join(id)));
            unsettled || pins.iter().any(|pin| policy.honours(pin))
        };
        // Without its successor, a superseded plan that has to stay would be looked up again.
        let held: Vec<&Entry> = (survey.entries.iter())
            .filter(|it| it.superseded && is_held(&it.entry.local.id, &it.pins))
            .map(|it| &it.entry)
            .collect();
        let hides_a_held_plan = |entry: &Entry| {
            held.iter().any(|old| old.family == entry.family && old.record.profiles == entry.record.profiles)
        };
        let candidates: Vec<Candidate> = (survey.entries.iter())
            .map(|it| Candidate {
                size: it.entry.record.size,
                idle: SystemTime::now().duration_since(it.last_used).unwrap_or_default(),
                superseded: it.superseded,
                pinned: is_held(&it.entry.local.id, &it.pins)
                    || (!it.superseded && hides_a_held_plan(&it.entry)),
            })
            .collect();

        let mut outcome = Outcome::default();
        let mut kept: HashSet<&str> = survey.entries.iter().map(|it| it.entry.local.id.as_str()).collect();
        for (index, cause) in decide(&candidates, policy) {
            let entry = &survey.entries[index].entry;
            if !dry_run {
                // The record goes first, and for good, so that no lookup finds a record without its plan.
                let record = self.layout.record(&entry.family, &entry.local.id);
                fsx::remove(&record)?;
                fsx::sync(paths::parent(&record))?;
                fsx::remove(&entry.path)?;
                fsx::remove(&self.layout.log(&entry.local.id))?;
            }
            kept.remove(entry.local.id.as_str());
            outcome.removed.push(Removal { path: entry.path.clone(), size: entry.record.size, cause });
        }
        for (it, candidate) in
            survey.entries.iter().zip(&candidates).filter(|(it, _)| kept.contains(it.entry.local.id.as_str()))
        {
            outcome.remaining_bytes = outcome.remaining_bytes.saturating_add(it.entry.record.size);
            outcome.pinned_bytes =
                outcome.pinned_bytes.saturating_add(if candidate.pinned { candidate.size } else { 0 });
        }
        for orphan in &survey.orphans {
            if is_held(&orphan.id, &orphan.pins) {
                kept.insert(&orphan.id);
                continue;
            }
            let size = orphan.path.symlink_metadata().map_or(0, |it| it.len());
            if !dry_run {
                fsx::remove(&orphan.path)?;
            }
            outcome.removed.push(Removal { path: orphan.path.clone(), size, cause: Cause::NoRecord });
        }
        kept.extend(survey.unreadable.iter().filter_map(|(path, _)| path.file_stem()?.to_str()));
        if let Some(alone) = &alone {
            self.sweep_litter(&survey, policy, &kept, alone)?;
        }
        Ok(outcome)
    }

    fn sweep_litter(
        &self,
        survey: &Survey,
        policy: &Policy,
        kept: &HashSet<&str>,
        alone: &Lock,
    ) -> io::Result<()> {
        self.sweep_staging();
        let pins = survey
            .entries
            .iter()
            .flat_map(|it| &it.pins)
            .chain(survey.orphans.iter().flat_map(|it| &it.pins));
        for pin in pins
            .chain(&survey.stray_pins)
            .filter(|pin| !policy.honours(pin) && alone.proves_abandoned(&pin.file))
        {
            fsx::remove(&pin.file)?;
        }
        self.sweep_viewpoints(alone)?;
        let is_old = |path: &Path| fsx::age(path).is_some_and(|age| age > LITTER_AGE);
        let is_kept =
            |path: &Path| path.file_stem().and_then(|stem| stem.to_str()).is_some_and(|id| kept.contains(id));
        type Test<'a> = &'a dyn Fn(&Path) -> bool;
        let litter: [(PathBuf, Test<'_>); 4] = [
            (self.layout.use_stamps(), &|path| !is_kept(path) && alone.proves_abandoned(path)),
            (self.layout.logs(), &|path| !is_kept(path) && is_old(path)),
            (self.layout.memos(), &is_old),
            (self.layout.damaged(), &is_old),
        ];
        for (folder, is_litter) in litter {
            fsx::list(&folder)?
                .into_iter()
                .map(|name| folder.join(name))
                .filter(|path| is_litter(path))
                .try_for_each(|path| fsx::remove(&path))?;
        }
        for family in
            fsx::list(&self.layout.families())?.into_iter().map(|name| self.layout.families().join(name))
        {
            if alone.proves_abandoned(&family) {
                fsx::remove_if_empty(&family);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTHING: Policy = Policy { max_size: None, older_than: None, superseded: false, pin_age: DAY };

    fn run(policy: Policy) -> Vec<(usize, Cause)> {
        let candidate =
            |days, superseded, pinned| Candidate { size: 10, idle: DAY * days, superseded, pinned };
        decide(
            &[
                candidate(1, false, false),
                candidate(9, false, true),
                candidate(5, false, false),
                candidate(0, true, false),
            ],
            &policy,
        )
    }

    #[test]
    fn size_takes_the_superseded_then_the_least_recently_used_and_never_the_pinned() {
        assert_eq!(run(NOTHING), []);
        assert_eq!(run(Policy { max_size: Some(25), ..NOTHING }), [(3, Cause::Size), (2, Cause::Size)]);
        assert_eq!(run(Policy { max_size: Some(0), ..NOTHING }).len(), 3);
    }

    #[test]
    fn what_a_rule_removes_counts_towards_the_size() {
        assert_eq!(
            run(Policy { older_than: Some(DAY * 3), max_size: Some(30), ..NOTHING }),
            [(2, Cause::Age)]
        );
        assert_eq!(run(Policy { superseded: true, ..NOTHING }), [(3, Cause::Superseded)]);
    }
}
