//! Cards as one web page, with each plan's ranges drawn as bars.

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::value::Serde;
use serde_json::json;

use super::{AxisRange, Card, summary};
use crate::error::{Result, error};
use crate::text;

/// Where a size starts on a logarithmic scale that ends just past `most`, in percent. A size is a
/// cell from itself to the next, so that neighbouring ranges touch and a gap is a real gap.
fn position(size: u64, most: u64) -> f64 {
    (100.0 * (size.max(1) as f64).ln() / (most.max(1) as f64 + 1.0).ln() * 100.0).round() / 100.0
}

/// The sizes from 1 to the largest that no range holds.
fn gaps(mut ranges: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
    ranges.sort_unstable();
    let mut next = 1;
    let gap = |(min, max): (u64, u64)| {
        let gap = (min > next).then(|| (next, min - 1));
        next = next.max(max.saturating_add(1));
        gap
    };
    ranges.into_iter().filter_map(gap).collect()
}

pub fn html(cards: &[Card], root: &Path) -> Result<String> {
    let model = |cards: &[Card]| {
        // One scale per axis for the whole model, so that its bars can be compared.
        let most = |name: &str| {
            cards
                .iter()
                .flat_map(|it| &it.axes)
                .filter(|it| it.name == name)
                .map(|it| it.max)
                .max()
                .unwrap_or(1)
        };
        let span = |name: &str, min: u64, max: u64| {
            let (left, right) = (position(min, most(name)), position(max.saturating_add(1), most(name)));
            json!({ "left": left, "width": right - left, "min": min, "max": max })
        };
        let plan = |card: &Card| {
            let bar = |it: &AxisRange| {
                let opt = (position(it.opt, most(&it.name))
                    + position(it.opt.saturating_add(1), most(&it.name)))
                    / 2.0;
                json!({
                    "name": card.axis_name(it),
                    "span": span(&it.name, it.min, it.max),
                    "opt": it.opt,
                    "opt_at": opt,
                })
            };
            json!({
                "card": card,
                "size": text::bytes(card.size),
                "made": card.made(),
                "used": card.used(),
                "links": card.linkers(),
                "bars": Vec::from_iter(card.axes.iter().map(bar)),
            })
        };
        let family = |cards: &[Card]| {
            let mut covered: BTreeMap<&str, Vec<(u64, u64)>> = BTreeMap::new();
            for axis in cards.iter().filter(|it| !it.superseded).flat_map(|it| &it.axes) {
                covered.entry(&axis.name).or_default().push((axis.min, axis.max));
            }
            let coverage = covered.into_iter().map(|(name, ranges)| {
                let spans = |ranges: &[(u64, u64)]| {
                    Vec::from_iter(ranges.iter().map(|&(min, max)| span(name, min, max)))
                };
                json!({ "name": name, "covered": spans(&ranges), "gaps": spans(&gaps(ranges)) })
            });
            json!({
                "target": cards[0].target(),
                "coverage": Vec::from_iter(coverage),
                "plans": Vec::from_iter(cards.iter().map(plan)),
            })
        };
        json!({
            "name": cards[0].model,
            "stem": cards[0].stem,
            "families": Vec::from_iter(cards.chunk_by(|a, b| a.family == b.family).map(family)),
        })
    };
    let page = json!({
        "summary": summary(cards, root),
        "models": Vec::from_iter(cards.chunk_by(|a, b| a.model == b.model).map(model)),
    });
    // The template's name turns HTML escaping on.
    minijinja::Environment::new()
        .render_named_str("cache.html", include_str!("../../../templates/cache.html.j2"), Serde(page))
        .map_err(|problem| error!(Other, "cannot render the page: {problem}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn gaps_are_the_sizes_that_no_plan_takes() {
        assert_eq!(super::gaps(vec![(16, 32), (2, 4), (3, 8), (33, 40)]), [(1, 1), (9, 15)]);
    }
}
