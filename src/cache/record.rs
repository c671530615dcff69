//! What is known of a plan. The same bytes serve in a cache and in a remote.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::fsx::digest::Digest;
use crate::profile::Profile;
use crate::recipe::Identity;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub identity: Identity,
    pub profiles: Vec<Profile>,
    pub batch: u64,
    pub size: u64,
    pub digest: Digest,
    /// Milliseconds since 1970.
    pub created: u64,
    #[serde(flatten)]
    pub notes: Notes,
}

/// For people. No decision rests on any of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    pub model: String,
    pub stem: String,
    /// The name of the builder, or `imported`.
    pub origin: String,
    pub build_ms: Option<u64>,
    /// What the ONNX calls the axes of each dynamic input.
    pub axis_names: BTreeMap<String, Vec<String>>,
    pub adapters: Vec<String>,
}

/// A record as it is stored. Checksum and signatures are of the record's exact bytes, so a field
/// from a later release survives being copied by this one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    format: u32,
    pub checksum: Digest,
    record: Box<RawValue>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signatures: Vec<String>,
    /// Never uploaded, and ignored in a download.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub local: Option<Local>,
}

/// A plan's place in one cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Local {
    pub id: String,
    pub file: String,
    /// Among entries with the same profiles, only the highest is looked up.
    pub generation: u64,
    /// The remote that it was downloaded from.
    pub remote: Option<String>,
    /// For a prebuilt engine, the URL and digests that it came from. It serves only requests that name the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prebuilt: Option<Digest>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub record: Record,
    pub local: Local,
    pub envelope: Envelope,
    pub family: Digest,
    pub path: PathBuf,
}

impl Envelope {
    pub fn seal(record: &Record) -> serde_json::Result<Self> {
        let record = serde_json::value::to_raw_value(record)?;
        Ok(Self {
            format: FORMAT,
            checksum: Digest::of(record.get().as_bytes()),
            record,
            signatures: Vec::new(),
            local: None,
        })
    }

    /// Fails unless the bytes are a whole, unaltered record of this family.
    pub fn open(bytes: &[u8], family: &Digest) -> Result<(Self, Record), String> {
        let envelope: Self =
            serde_json::from_slice(bytes).map_err(|error| format!("it is malformed: {error}"))?;
        if envelope.format != FORMAT {
            return Err(format!("it has the unknown format {}", envelope.format));
        }
        if Digest::of(envelope.signed_bytes()) != envelope.checksum {
            return Err("its checksum is wrong".into());
        }
        let record: Record = serde_json::from_slice(envelope.signed_bytes())
            .map_err(|error| format!("it is malformed: {error}"))?;
        if record.identity.family() != *family {
            return Err("it belongs to another family".into());
        }
        Ok((envelope, record))
    }

    pub fn signed_bytes(&self) -> &[u8] {
        self.record.get().as_bytes()
    }
}
