//! Ed25519 signatures on records. A record holds its plan's digest, so one signature covers both.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::signature::{ED25519, Ed25519KeyPair, UnparsedPublicKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer};

use crate::cache::Envelope;
use crate::error::{Result, error};
use crate::fsx;

/// Keeps a signature made for a record from meaning anything else.
const DOMAIN: &[u8] = b"triton-provision record 1\n";
/// What DER puts before the 32 bytes of an Ed25519 public key.
const PUBLIC_KEY_HEADER: &[u8] = &[0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
const KEY_FILE_BYTES: u64 = 1 << 16;

pub struct Signer(Ed25519KeyPair);

impl Signer {
    pub fn load(path: &Path) -> Result<Self> {
        let der = PrivatePkcs8KeyDer::from_pem_slice(&fsx::read(path, KEY_FILE_BYTES)?).ok();
        der.and_then(|der| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der()).ok())
            .map(Self)
            .ok_or_else(|| {
                error!(
                    Other,
                    "{} is not an Ed25519 private key; make one with `openssl genpkey -algorithm ed25519`",
                    path.display()
                )
            })
    }

    pub fn sign(&self, envelope: &Envelope) -> String {
        STANDARD.encode(self.0.sign(&[DOMAIN, envelope.signed_bytes()].concat()))
    }
}

/// The keys whose records may be used. With none, every record may.
pub struct Trust(Vec<Vec<u8>>);

impl Trust {
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let key = |path: &PathBuf| {
            let der = SubjectPublicKeyInfoDer::from_pem_slice(&fsx::read(path, KEY_FILE_BYTES)?).ok();
            der.and_then(|der| der.strip_prefix(PUBLIC_KEY_HEADER).map(<[u8]>::to_vec)).ok_or_else(|| {
                error!(
                    Other,
                    "{} is not an Ed25519 public key; get one with `openssl pkey -pubout`",
                    path.display()
                )
            })
        };
        paths.iter().map(key).collect::<Result<_>>().map(Self)
    }

    pub fn is_required(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn accepts(&self, envelope: &Envelope) -> bool {
        const MOST_SIGNATURES: usize = 64;
        let message = [DOMAIN, envelope.signed_bytes()].concat();
        let verifies = |signature: Vec<u8>| {
            self.0
                .iter()
                .any(|key| UnparsedPublicKey::new(&ED25519, key).verify(&message, &signature).is_ok())
        };
        !self.is_required()
            || envelope
                .signatures
                .iter()
                .take(MOST_SIGNATURES)
                .filter_map(|text| STANDARD.decode(text).ok())
                .any(verifies)
    }
}
