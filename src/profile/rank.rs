//! Whether a plan's profiles serve a request, and how well.

use super::Profile;

/// Smaller is better: exact first, then the smallest batch, then the least slack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Exact,
    Compatible {
        batch: u64,
        /// How much wider than asked for its ranges are, summed over all axes.
        slack: u64,
        /// How far its `opt` shapes are from those asked for.
        detuning: u64,
    },
}

/// `None` unless profile i of the plan covers profile i of the request on every axis of every input.
pub fn fit(plan: &[Profile], plan_batch: u64, wanted: &[Profile]) -> Option<Fit> {
    if plan == wanted {
        return Some(Fit::Exact);
    }
    let (mut slack, mut detuning) = (0u64, 0u64);
    for (index, wanted) in wanted.iter().enumerate() {
        let plan = plan.get(index).filter(|plan| plan.keys().eq(wanted.keys()))?;
        for (have, want) in plan.values().zip(wanted.values()) {
            if have.len() != want.len() {
                return None;
            }
            for (have, want) in have.iter().zip(want) {
                if !have.covers(*want) {
                    return None;
                }
                slack = slack.saturating_add(want.min - have.min).saturating_add(have.max - want.max);
                detuning = detuning.saturating_add(have.opt.abs_diff(want.opt));
            }
        }
    }
    Some(Fit::Compatible { batch: plan_batch, slack, detuning })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profiles(text: &str) -> Vec<Profile> {
        let axes = |one: &str| one.split(',').map(|axis| axis.parse().unwrap()).collect();
        text.split('|').map(|one| Profile::from([("x".to_owned(), axes(one))])).collect()
    }

    fn rank(plan: &str, wanted: &str) -> Option<Fit> {
        let plan = profiles(plan);
        fit(&plan, plan[0]["x"][0].max, &profiles(wanted))
    }

    #[test]
    fn covering_includes_minimums_and_every_axis() {
        assert_eq!(rank("1:8:8,64", "1:8:8,64"), Some(Fit::Exact));
        assert!(matches!(rank("1:8:8,64", "1:2:2,64"), Some(Fit::Compatible { batch: 8, .. })));
        assert!(matches!(rank("1:4:8,64", "1:8:8,64"), Some(Fit::Compatible { slack: 0, .. })));
        assert_eq!(rank("2:8:8,64", "1:4:4,64"), None);
        assert_eq!(rank("1:8:8,64", "1:2:2,67"), None);
        assert_eq!(rank("1:8:8,64", "1:2:2"), None);
    }

    #[test]
    fn profiles_pair_up_by_position() {
        assert!(rank("1:8:8,64|1:8:8,128", "1:2:2,64").is_some());
        assert_eq!(rank("1:8:8,64|1:8:8,128", "1:2:2,128"), None);
        assert_eq!(rank("1:8:8,1:64:128", "1:2:2,64|1:2:2,128"), None);
    }

    #[test]
    fn the_smallest_batch_wins_before_the_least_slack() {
        let wanted = "1:2:2,64";
        assert!(rank("1:4:4,1:64:512", wanted) < rank("1:8:8,64", wanted));
        assert!(rank("1:4:4,32:64:64", wanted) < rank("1:4:4,1:64:512", wanted));
    }
}
