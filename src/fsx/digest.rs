//! BLAKE3 digests, the same that `b3sum` prints.
//!
//! Large files are cut into parts that are hashed side by side and then merged. They are read,
//! not mapped: a mapped file that shrinks kills the process, and its pages count as our memory.

use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};
use serde::{Deserialize, Serialize};

use super::At;
use crate::{parallel, text};

/// A power of two, so that each part is a whole subtree of BLAKE3's tree.
pub const PART_BYTES: u64 = 16 << 20;
/// Small enough to stay in the CPU's cache between the read and the hash.
const BUFFER_BYTES: u64 = 128 << 10;

/// 64 lower-case hexadecimal digits, and so always safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }

    /// The digest of a value's compact JSON.
    pub fn of_json(value: &impl Serialize) -> Self {
        // Our types hold no map with non-string keys, which is the only way this can fail.
        Self::of(&serde_json::to_vec(value).unwrap_or_default())
    }

    pub fn of_file(file: &File, path: &Path) -> io::Result<Self> {
        let parts = Parts::new(file.metadata().at("stat", path)?.len());
        let hashed = parallel::map(&parts.ranges(), |range| {
            let mut hasher = parts.hasher(range.start);
            let mut buffer = vec![0; BUFFER_BYTES.min(range.end - range.start) as usize];
            for offset in range.clone().step_by(BUFFER_BYTES as usize) {
                let buffer = &mut buffer[..BUFFER_BYTES.min(range.end - offset) as usize];
                file.read_exact_at(buffer, offset)?;
                hasher.update(buffer);
            }
            Ok(parts.finish(&hasher))
        });
        Ok(parts.merge(&hashed.into_iter().collect::<io::Result<Vec<_>>>().at("read", path)?))
    }

    pub fn of_path(path: &Path) -> io::Result<Self> {
        Self::of_file(&super::open(path)?, path)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Enough digits to tell digests apart in a message.
    pub fn short(&self) -> &str {
        &self.0[..12]
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.to_hex().to_string())
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text::is_hex(&text, 64) { Ok(Self(text)) } else { Err("a digest is 64 hexadecimal digits") }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The parts of an input of known size, which may be hashed in any order.
#[derive(Clone, Copy)]
pub struct Parts {
    size: u64,
}

impl Parts {
    pub fn new(size: u64) -> Self {
        Self { size }
    }

    pub fn ranges(self) -> Vec<std::ops::Range<u64>> {
        let starts = (0..self.size.max(1)).step_by(PART_BYTES as usize);
        starts.map(|start| start..self.size.min(start.saturating_add(PART_BYTES))).collect()
    }

    /// A hasher for exactly the bytes of the part that begins at `start`.
    pub fn hasher(self, start: u64) -> blake3::Hasher {
        let mut hasher = blake3::Hasher::new();
        hasher.set_input_offset(start);
        hasher
    }

    pub fn finish(self, hasher: &blake3::Hasher) -> ChainingValue {
        if self.size <= PART_BYTES { hasher.finalize().into() } else { hasher.finalize_non_root() }
    }

    /// The digest, from every part's result in order.
    pub fn merge(self, parts: &[ChainingValue]) -> Digest {
        fn halves(parts: &[ChainingValue]) -> [ChainingValue; 2] {
            let (left, right) = parts.split_at(parts.len().next_power_of_two() / 2);
            [left, right].map(|half| match half {
                [only] => *only,
                _ => {
                    let [left, right] = halves(half);
                    hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
                }
            })
        }
        match parts {
            [] => Digest::of(b""),
            [only] => blake3::Hash::from(*only).into(),
            _ => {
                let [left, right] = halves(parts);
                hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn hashing_in_parts_equals_plain_blake3() {
        let part = PART_BYTES as usize;
        let mut bytes = vec![0; 5 * part + 17];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        for size in [0, 1, part, part + 1, 2 * part, 3 * part - 1, bytes.len()] {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(&bytes[..size]).unwrap();
            assert_eq!(Digest::of_path(file.path()).unwrap(), Digest::of(&bytes[..size]), "{size} bytes");
        }
    }

    #[test]
    fn a_digest_cannot_be_a_path() {
        assert!(serde_json::from_str::<Digest>(r#""../../etc/passwd""#).is_err());
    }
}
