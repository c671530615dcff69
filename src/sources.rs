//! Every file whose bytes reach a plan, hashed, and checked again once the plan is built.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::cache::Memos;
use crate::error::{Error, Result, Status, bail, error};
use crate::fsx::digest::Digest;
use crate::fsx::fingerprint::Fingerprint;
use crate::fsx::{self, At};
use crate::onnx::rewrite::lora::{self, Adapter};
use crate::onnx::{self, Model};
use crate::recipe::{Precision, passthrough};
use crate::settings::Request;

#[derive(Clone, Debug)]
pub struct SourceFile {
    /// As given, with links unresolved. It is hashed and built through this same path.
    pub path: PathBuf,
    pub digest: Digest,
    fingerprint: Fingerprint,
}

impl SourceFile {
    pub fn read(path: &Path, what: &str, memos: &Memos) -> Result<Self> {
        if !path.exists() {
            bail!(Invalid, "the {what} {} is missing; put it there, or correct the path", path.display());
        }
        let (digest, fingerprint) = memos.digest(path).map_err(|error| error.with_status(Status::Invalid))?;
        Ok(Self { path: path.to_owned(), digest, fingerprint })
    }

    fn is_unchanged(&self) -> std::io::Result<bool> {
        let file = fsx::open(&self.path)?;
        Ok(Fingerprint::of(&file, &self.path)? == self.fingerprint
            && Digest::of_file(&file, &self.path)? == self.digest)
    }

    pub fn size(&self) -> u64 {
        self.fingerprint.size
    }
}

pub struct Sources {
    pub onnx: SourceFile,
    pub model: Model,
    pub external_data: Vec<SourceFile>,
    pub plugins: Vec<SourceFile>,
    pub calibration: Option<SourceFile>,
    /// In an order that follows from their contents.
    pub adapters: Vec<Adapter>,
    /// Files that pass-through builder arguments name.
    pub argument_files: Vec<SourceFile>,
}

impl Sources {
    pub fn read(path: &Path, model_name: &str, request: &Request, memos: &Memos) -> Result<Self> {
        let (onnx, model) = read_onnx(path, memos)?;
        let external = |(name, &needed): (&String, &u64)| {
            let file = SourceFile::read(&onnx::external_path(path, name), "external-data file", memos)?;
            if file.size() < needed {
                let (path, size) = (file.path.display(), file.size());
                bail!(
                    Invalid,
                    "the external-data file {path} is truncated: it has {size} of {needed} \
                     bytes; download or copy it again"
                );
            }
            Ok(file)
        };
        let named_files = passthrough::values(&request.recipe.options.builder_args)
            .map(Path::new)
            .filter(|path| path.is_file());
        Ok(Self {
            external_data: model.external_files.iter().map(external).collect::<Result<_>>()?,
            plugins: request
                .plugins
                .iter()
                .map(|path| SourceFile::read(path, "plugin", memos))
                .collect::<Result<_>>()?,
            calibration: read_calibration(path, model_name, request, memos)?,
            adapters: lora::identify(&request.adapters, request.lora_map.as_deref(), memos)?,
            argument_files: named_files
                .map(|path| SourceFile::read(path, "file", memos))
                .collect::<Result<_>>()?,
            onnx,
            model,
        })
    }

    /// The size of the model with its external weights.
    pub fn model_bytes(&self) -> u64 {
        self.external_data.iter().fold(self.onnx.size(), |sum, file| sum.saturating_add(file.size()))
    }

    /// Fails if any file was touched since it was hashed. An equal digest would not be enough: the
    /// file could have been swapped for the builder's benefit and swapped back.
    pub fn check_unchanged(&self) -> Result<()> {
        let others = self
            .external_data
            .iter()
            .chain(&self.plugins)
            .chain(&self.calibration)
            .chain(&self.argument_files);
        for file in
            [&self.onnx].into_iter().chain(others).chain(self.adapters.iter().flat_map(Adapter::files))
        {
            if !file.is_unchanged().unwrap_or(false) {
                bail!(
                    BuildFailed,
                    "{} changed during the build, so the plan is discarded; run again",
                    file.path.display()
                );
            }
        }
        Ok(())
    }
}

pub fn read_onnx(path: &Path, memos: &Memos) -> Result<(SourceFile, Model)> {
    let ((digest, model), fingerprint) = memos
        .of_file("onnx-1", path, |file| {
            let model = onnx::read(file).map_err(|error| Error {
                message: format!("{} {}", path.display(), error.message),
                ..error
            })?;
            Ok((Digest::of_file(file, path)?, model))
        })
        .map_err(|error| error.with_status(Status::Invalid))?;
    Ok((SourceFile { path: path.to_owned(), digest, fingerprint }, model))
}

/// The cache that is named, or else `<name>.calibration` beside the model. Only INT8 has a use for one.
fn read_calibration(
    onnx: &Path,
    model_name: &str,
    request: &Request,
    memos: &Memos,
) -> Result<Option<SourceFile>> {
    if request.recipe.precision != Precision::Int8 {
        return Ok(None);
    }
    let beside =
        [onnx.with_extension("calibration"), onnx.with_file_name(format!("{model_name}.calibration"))];
    let Some(path) = request.calibration.as_ref().or_else(|| beside.iter().find(|path| path.exists())) else {
        return Ok(None);
    };
    let file = SourceFile::read(path, "calibration cache", memos)?;
    // Given anything else, trtexec says nothing and calibrates on random data.
    let mut head = Vec::new();
    fsx::open(path)?.take(4).read_to_end(&mut head).at("read", path)?;
    (head == b"TRT-").then_some(Some(file)).ok_or_else(|| {
        error!(
            Invalid,
            "{} is not a TensorRT calibration cache, which starts with TRT-; calibrate again",
            path.display()
        )
    })
}
