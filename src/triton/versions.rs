//! Which version folders Triton would serve.

use std::collections::BTreeSet;
use std::path::Path;

use super::config::{Config, FILE_NAME};
use crate::error::{Result, bail};
use crate::{fsx, text};

/// Triton reads any folder that starts with digits as a version, unless the first digit is a needless zero.
fn version_number(name: &str) -> Option<u64> {
    let digits = &name[..name.find(|c: char| !c.is_ascii_digit()).unwrap_or(name.len())];
    digits.parse().ok().filter(|_| !name.starts_with('0') || name == "0")
}

/// The versions in a model's folder. Entries that upset Triton are added to `warnings`.
pub fn present(folder: &Path, warnings: &mut Vec<String>) -> Result<BTreeSet<u64>> {
    let mut versions = BTreeSet::new();
    for entry in fsx::list(folder)?.into_iter().filter(|entry| entry != FILE_NAME) {
        let (path, name) = (folder.join(&entry), entry.to_string_lossy());
        match (path.metadata(), version_number(&name)) {
            (Ok(metadata), Some(version)) if metadata.is_dir() => {
                if version.to_string() != name && !folder.join(version.to_string()).is_dir() {
                    warnings
                        .push(format!("Triton takes {} for version {version}; rename it", path.display()));
                }
                versions.insert(version);
            }
            (Err(_), _) => warnings.push(format!(
                "{} leads nowhere, which stops Triton from loading the model; remove it",
                path.display()
            )),
            _ if FILE_NAME.starts_with(&*name) => {
                warnings.push(format!(
                    "{} stops Triton from noticing changes to the model; rename it",
                    path.display()
                ));
            }
            _ => {}
        }
    }
    Ok(versions)
}

/// Checks that Triton would serve `ours`, and, if the config is to name our plan, no other version:
/// each version folder would need a file of that name.
pub fn check(config: &Config, mut present: BTreeSet<u64>, ours: u64, names_our_plan: bool) -> Result<()> {
    present.insert(ours);
    let policy = |kind| config.root.message("version_policy").and_then(|policy| policy.message(kind));
    let served: BTreeSet<u64> = match (policy("specific"), policy("all"), policy("latest")) {
        (Some(specific), ..) => {
            specific.integers("versions").into_iter().filter_map(|version| version.try_into().ok()).collect()
        }
        (_, Some(_), _) => present,
        (.., latest) => present
            .into_iter()
            .rev()
            .take(latest.map_or(1, |latest| latest.integer("num_versions") as usize))
            .collect(),
    };
    let others = text::join(served.iter().filter(|&&version| version != ours), ", ");
    if !served.contains(&ours) {
        let cure = if policy("specific").is_some() { "change version_policy" } else { "remove that folder" };
        bail!(
            Invalid,
            "Triton would serve version {}, not {ours}; {cure}, or choose another --model-version",
            if others.is_empty() { "none" } else { &others }
        );
    }
    if names_our_plan && !others.is_empty() {
        bail!(
            Invalid,
            "version_policy also serves version {others}, which would lack the file that default_model_filename names; \
             serve one version, or use --config keep"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folder_names_read_as_triton_reads_them() {
        assert_eq!(
            ["2", "2.tmp", "01", "warmup", "10"].map(version_number),
            [Some(2), Some(2), None, None, Some(10)]
        );
    }

    #[test]
    fn the_policy_decides_whether_ours_is_served_alone() {
        let allowed = |policy: &str, names_our_plan| {
            check(&Config::parse(policy.into()).unwrap(), [2].into(), 1, names_our_plan).is_ok()
        };
        assert!(!allowed("", false));
        assert!(allowed("version_policy { specific { versions: [1] } }", true));
        assert!(!allowed("version_policy { specific { versions: [2] } }", false));
        assert!(allowed("version_policy { all {} }", false) && !allowed("version_policy { all {} }", true));
        assert!(allowed("version_policy { latest { num_versions: 2 } }", false));
    }
}
