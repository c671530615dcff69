//! Bare engines that others publish, found through a URL template. They come with no record, so the
//! user vouches for them, as in `cache import`.

use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use object_store::ObjectStoreExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::location::Location;
use super::store::{Store, wait, within};
use super::{Remotes, transfer};
use crate::error::{Result, Status, bail};
use crate::fsx::digest::Digest;
use crate::fsx::{self, At};
use crate::recipe::Recipe;
use crate::settings::values::{List, Text, list};
use crate::text;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Prebuilt {
    /// May hold {sm}, {precision}, {version}, {major}, {minor}, {patch}, {batch} and {model}
    pub url: String,
    /// `sha256:<hex>` or `blake3:<hex>`; with several, the engine must match one
    #[serde(default, deserialize_with = "list")]
    #[schemars(with = "List<Text<Pinned>>")]
    pub digest: Vec<Text<Pinned>>,
}

impl FromStr for Prebuilt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { url: text.to_owned(), digest: Vec::new() })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Pinned {
    Blake3(String),
    Sha256(String),
}

impl FromStr for Pinned {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().split_once(':').filter(|(_, hex)| text::is_hex(hex, 64)) {
            Some(("blake3", hex)) => Ok(Self::Blake3(hex.to_owned())),
            Some(("sha256", hex)) => Ok(Self::Sha256(hex.to_owned())),
            _ => Err(format!("{text:?} is not sha256: or blake3: followed by 64 hexadecimal digits")),
        }
    }
}

/// The engine that a template names for one recipe.
pub struct Engine {
    store: Store,
    pinned: Vec<Pinned>,
}

impl Remotes {
    pub fn prebuilt(&self, prebuilt: &Prebuilt, model: &str, recipe: &Recipe) -> Result<Engine> {
        if self.trust.is_required() && prebuilt.digest.is_empty() {
            bail!(
                Invalid,
                "with trusted keys, a prebuilt engine needs a pinned digest, since it has no signature; add `digest`"
            );
        }
        let version = recipe.target.version;
        let capability = recipe.target.gpu.as_ref().map(|gpu| gpu.compute_capability);
        let values = [
            ("{sm}", capability.map_or("rtx".into(), |it| format!("sm{}{}", it.0, it.1))),
            ("{precision}", recipe.precision.effective.to_string()),
            ("{version}", version.to_string()),
            ("{major}", version.major.to_string()),
            ("{minor}", version.minor.to_string()),
            ("{patch}", version.patch.to_string()),
            ("{batch}", recipe.shapes.batch.to_string()),
            ("{model}", model.to_owned()),
        ];
        let url = values.iter().fold(prebuilt.url.clone(), |url, (name, value)| url.replace(name, value));
        if url.contains(['{', '}']) {
            bail!(
                Invalid,
                "the prebuilt URL has an unknown placeholder; use {}",
                text::join(values.iter().map(|it| it.0), ", ")
            );
        }
        let location =
            Location::parse(&url).map_err(|error| error.about("prebuilt").with_status(Status::Invalid))?;
        Ok(Engine {
            store: Store::new(location, self.settings.timeout),
            pinned: prebuilt.digest.iter().map(|it| it.0.clone()).collect(),
        })
    }
}

impl Engine {
    pub fn name(&self) -> &str {
        &self.store.location.name
    }

    /// What the user has vouched for.
    pub fn source(&self) -> Digest {
        Digest::of_json(&(self.name(), &self.pinned))
    }

    /// `None` if nobody has published it.
    pub fn size(&self) -> Result<Option<u64>> {
        let head = async {
            match self.store.client()?.head(&self.store.location.prefix).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                other => Ok::<_, super::store::Failure>(Some(other?.size)),
            }
        };
        wait(within(self.store.timeout, head), || {})?.map_err(|failure| self.store.explain(&failure))
    }

    pub fn download(&self, size: u64, to: &Path, title: String) -> Result<()> {
        let blake3 = transfer::download(&self.store, &self.store.location.prefix, size, to, title)?;
        if self.pinned.is_empty() || self.pinned.contains(&Pinned::Blake3(Digest::to_string(&blake3))) {
            return Ok(());
        }
        let sha256 = sha256(to)?;
        if !self.pinned.contains(&Pinned::Sha256(sha256.clone())) {
            bail!(Other, "{} has sha256:{sha256}, which is not the digest pinned", self.name());
        }
        Ok(())
    }
}

fn sha256(path: &Path) -> std::io::Result<String> {
    let (mut file, mut context, mut buffer) =
        (fsx::open(path)?, ring::digest::Context::new(&ring::digest::SHA256), vec![0; 1 << 17]);
    loop {
        match file.read(&mut buffer).at("read", path)? {
            0 => return Ok(text::hex(context.finish().as_ref())),
            count => context.update(&buffer[..count]),
        }
    }
}
