//! Where everything lies in a cache. No other file builds a path into it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::fsx::digest::Digest;
use crate::text;

/// Leaves room for the id and the batch in a 255-byte name.
const STEM_BYTES: usize = 160;

#[derive(Clone, Debug)]
pub struct Layout {
    /// Shared with other tools, so it holds only plans and our dot-folder.
    pub root: PathBuf,
    own: PathBuf,
}

impl Layout {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), own: root.join(".triton-provision/v1") }
    }

    pub fn families(&self) -> PathBuf {
        self.own.join("families")
    }

    pub fn family(&self, family: &Digest) -> PathBuf {
        self.families().join(family.as_str())
    }

    pub fn record(&self, family: &Digest, id: &str) -> PathBuf {
        self.family(family).join(format!("{id}.json"))
    }

    pub fn memos(&self) -> PathBuf {
        self.own.join("memos")
    }

    pub fn last_key(&self, model: &str) -> PathBuf {
        self.own.join("models").join(Digest::of(model.as_bytes()).as_str())
    }

    pub fn lock(&self, name: &str) -> PathBuf {
        self.own.join("locks").join(name)
    }

    pub fn pins(&self) -> PathBuf {
        self.own.join("pins")
    }

    pub fn use_stamps(&self) -> PathBuf {
        self.own.join("used")
    }

    pub fn timing_caches(&self) -> PathBuf {
        self.own.join("timing")
    }

    pub fn logs(&self) -> PathBuf {
        self.own.join("logs")
    }

    pub fn log(&self, id: &str) -> PathBuf {
        self.logs().join(format!("{id}.log"))
    }

    pub fn staging(&self) -> PathBuf {
        self.own.join("staging")
    }

    pub fn damaged(&self) -> PathBuf {
        self.own.join("damaged")
    }
}

/// `<stem>.<id>_b<batch>.plan`, with the stem made harmless.
pub fn plan_name(stem: &OsStr, id: &str, batch: u64) -> String {
    let mut name = String::new();
    for c in stem.to_string_lossy().chars() {
        if name.len() + c.len_utf8() > STEM_BYTES {
            break;
        }
        let plain =
            c.is_alphanumeric() || matches!(c, '_' | '+') || (matches!(c, '.' | '-') && !name.is_empty());
        name.push(if plain { c } else { '_' });
    }
    format!("{name}.{id}_b{batch}.plan")
}

/// The id in a plain file name that [`plan_name`] could have made.
pub fn plan_id(name: &str) -> Option<&str> {
    let (rest, batch) = name.strip_suffix(".plan")?.rsplit_once("_b")?;
    let (_, id) = rest.rsplit_once('.')?;
    (text::is_hex(id, 16) && batch.parse::<u64>().is_ok() && !name.contains(['/', '\0'])).then_some(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plan_names_are_visible_short_and_ours_to_recognise() {
        let id = "0123456789abcdef";
        assert_eq!(plan_name(".a [b]\n.onnx".as_ref(), id, 4), "_a__b__.onnx.0123456789abcdef_b4.plan");
        let long = plan_name("é".repeat(125).as_ref(), id, u64::MAX);
        assert!(long.len() <= 255 && plan_id(&long) == Some(id));
        assert_eq!(plan_id("model.onnx_b4.plan"), None);
        assert_eq!(plan_id("../x.0123456789abcdef_b4.plan"), None);
    }
}
