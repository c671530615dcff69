//! A cached plan as a card, for the terminal, for JSON and for a web page.

mod page;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use page::html;
use serde::Serialize;

use crate::cache::survey::{Surveyed, Verdict};
use crate::fsx::digest::Digest;
use crate::profile::{Profile, Range};
use crate::recipe::Precision;
use crate::target::{Runtime, Version};
use crate::text;

/// Its fields are those of `cache list --json`, and so are public.
#[derive(Serialize)]
pub struct Card {
    model: String,
    stem: String,
    id: String,
    plan: String,
    family: Digest,
    onnx_digest: Digest,
    batch: u64,
    /// For each input, `[min, opt, max]` by axis.
    profiles: Vec<Profile>,
    /// The dynamic axes of each profile, by name.
    axes: Vec<AxisRange>,
    precision: Precision,
    gpu: String,
    runtime: Runtime,
    runtime_version: Version,
    options: BTreeMap<String, String>,
    adapters: Vec<String>,
    size: u64,
    digest: Digest,
    origin: String,
    remote: Option<String>,
    build_seconds: Option<f64>,
    created: String,
    last_used: String,
    superseded: bool,
    links: Vec<Link>,
    #[serde(skip)]
    idle: Duration,
}

#[derive(Clone, PartialEq, Serialize)]
struct AxisRange {
    profile: usize,
    name: String,
    min: u64,
    opt: u64,
    max: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Link {
    folder: String,
    host: String,
    /// False if the folder cannot be seen from here.
    verified: bool,
}

fn timestamp(time: SystemTime) -> String {
    let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let time = chrono::DateTime::from_timestamp(seconds.try_into().unwrap_or(0), 0).unwrap_or_default();
    time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}

impl Card {
    pub fn new(Surveyed { entry, superseded, last_used, pins }: &Surveyed) -> Self {
        let (record, identity, notes) = (&entry.record, &entry.record.identity, &entry.record.notes);
        let mut axes = Vec::new();
        for (profile, inputs) in record.profiles.iter().enumerate() {
            for (input, ranges) in inputs {
                let names = notes.axis_names.get(input).into_iter().flatten();
                for (name, &Range { min, opt, max }) in names.zip(ranges).filter(|(name, _)| !name.is_empty())
                {
                    let axis = AxisRange { profile, name: name.clone(), min, opt, max };
                    axes.extend((!axes.contains(&axis)).then_some(axis));
                }
            }
        }
        let live = pins.iter().filter(|pin| pin.verdict != Verdict::Gone);
        let link = |pin: &crate::cache::survey::Pin| Link {
            folder: pin.folder.display().to_string(),
            host: pin.host.clone(),
            verified: pin.verdict == Verdict::Linked,
        };
        let mut links: Vec<Link> = live.map(link).collect();
        links.sort();
        links.dedup_by(|a, b| a == b || (a.verified && b.verified && a.folder == b.folder));
        Self {
            model: notes.model.clone(),
            stem: notes.stem.clone(),
            id: entry.local.id.clone(),
            plan: entry.path.display().to_string(),
            family: entry.family.clone(),
            onnx_digest: identity.onnx.clone(),
            batch: record.batch,
            profiles: record.profiles.clone(),
            axes,
            precision: identity.precision,
            gpu: identity.hardware.clone(),
            runtime: identity.runtime,
            runtime_version: identity.runtime_version,
            options: identity.options.clone(),
            adapters: notes.adapters.clone(),
            size: record.size,
            digest: record.digest.clone(),
            origin: notes.origin.clone(),
            remote: entry.local.remote.clone(),
            build_seconds: notes.build_ms.map(|ms| ms as f64 / 1000.0),
            created: timestamp(
                UNIX_EPOCH.checked_add(Duration::from_millis(record.created)).unwrap_or(UNIX_EPOCH),
            ),
            last_used: timestamp(*last_used),
            superseded: *superseded,
            links,
            idle: last_used.elapsed().unwrap_or_default(),
        }
    }

    /// What the plans of one family share.
    fn target(&self) -> String {
        let options = self
            .options
            .iter()
            .filter(|(name, _)| !matches!(name.as_str(), "adapters" | crate::onnx::rewrite::REWRITER_OPTION));
        let options: String = options
            .map(|(name, value)| format!(", {name} {}", value.chars().take(40).collect::<String>()))
            .collect();
        let adapters = if self.adapters.is_empty() {
            String::new()
        } else {
            format!(", LoRA {}", self.adapters.join(" + "))
        };
        let Self { precision, gpu, runtime, runtime_version, onnx_digest, .. } = self;
        format!(
            "{precision}, {gpu}, {runtime} {runtime_version}, ONNX {}{options}{adapters}",
            onnx_digest.short()
        )
    }

    fn axis_name(&self, axis: &AxisRange) -> String {
        if self.profiles.len() > 1 { format!("{} #{}", axis.name, axis.profile) } else { axis.name.clone() }
    }

    fn made(&self) -> String {
        let time = self.build_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let how =
            time.map_or(self.origin.clone(), |time| format!("{} by {}", text::duration(time), self.origin));
        self.remote.as_ref().map_or(how.clone(), |remote| format!("{how}, from {remote}"))
    }

    fn used(&self) -> String {
        format!("{} ago", text::duration(self.idle))
    }

    fn linkers(&self) -> Vec<String> {
        let shown = |it: &Link| {
            if it.verified {
                it.folder.clone()
            } else {
                format!("{} on {} (not visible from here)", it.folder, it.host)
            }
        };
        self.links.iter().map(shown).collect()
    }

    fn ranges(&self) -> Vec<String> {
        let shown = |it: &AxisRange| {
            format!("{} {}", self.axis_name(it), Range { min: it.min, opt: it.opt, max: it.max })
        };
        if self.axes.is_empty() { vec!["static".into()] } else { self.axes.iter().map(shown).collect() }
    }
}

pub fn sorted(mut cards: Vec<Card>) -> Vec<Card> {
    cards.sort_by_cached_key(|it| {
        (it.model.clone(), it.target(), it.family.clone(), it.batch, it.superseded, it.id.clone())
    });
    cards
}

fn summary(cards: &[Card], root: &Path) -> String {
    let size = text::bytes(cards.iter().fold(0, |sum, it| it.size.saturating_add(sum)));
    format!(
        "{} {}, {size}, in {}",
        cards.len(),
        if cards.len() == 1 { "plan" } else { "plans" },
        root.display()
    )
}

/// One card, a fact to a line.
pub fn details(card: &Card) -> Vec<String> {
    let facts = [
        ("model", format!("{} ({})", card.model, card.stem)),
        ("plan", format!("{}{}", card.plan, if card.superseded { " (superseded)" } else { "" })),
        ("target", card.target()),
        ("ranges", card.ranges().join(", ")),
        ("built", format!("{}, {}", card.created, card.made())),
        ("last used", card.last_used.clone()),
        ("linked by", if card.links.is_empty() { "nothing".into() } else { card.linkers().join(", ") }),
    ];
    text::table(&facts.map(|(name, value)| vec![name.to_owned(), value]))
}

pub fn terminal(cards: &[Card], root: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for model in cards.chunk_by(|a, b| a.model == b.model) {
        lines.push(format!("{} ({})", model[0].model, model[0].stem));
        for family in model.chunk_by(|a, b| a.family == b.family) {
            lines.push(format!("  {}", family[0].target()));
            let mut rows = vec![
                ["PLAN", "MIN:OPT:MAX", "SIZE", "BUILT IN", "USED", "LINKED BY"].map(String::from).to_vec(),
            ];
            for card in family {
                let name = [format!("{} b{}", card.id, card.batch)]
                    .into_iter()
                    .chain(card.superseded.then(|| "(superseded)".into()));
                let columns = [
                    name.collect(),
                    card.ranges(),
                    vec![text::bytes(card.size)],
                    vec![card.made()],
                    vec![card.used()],
                    card.linkers(),
                ];
                let height = columns.iter().map(Vec::len).max().unwrap_or(0);
                rows.extend((0..height).map(|row| {
                    columns.iter().map(|column| column.get(row).cloned().unwrap_or_default()).collect()
                }));
            }
            lines.extend(text::table(&rows).into_iter().map(|line| format!("    {line}")));
        }
        lines.push(String::new());
    }
    lines.push(summary(cards, root));
    lines
}
