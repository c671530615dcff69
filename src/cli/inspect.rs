//! `inspect`: what is in a model, a plan or an adapter.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::Output;
use super::cards::{self, Card};
use crate::cache::Cache;
use crate::error::{Result, Status, bail};
use crate::fsx::digest::Digest;
use crate::fsx::{self, paths};
use crate::onnx::Tensor;
use crate::onnx::rewrite::lora;
use crate::plan::Header;
use crate::settings::{CacheFlags, RemoteFlags, Settings};
use crate::{report, sources, text};

#[derive(Args)]
pub struct Inspect {
    /// An ONNX model, a TensorRT plan or a safetensors LoRA
    #[arg(value_name = "FILE")]
    path: PathBuf,
    #[command(flatten)]
    cache: CacheFlags,
    #[command(flatten)]
    output: Output,
}

/// The same facts for a program and for a person.
struct Description {
    event: &'static str,
    json: serde_json::Value,
    lines: Vec<String>,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let path = std::path::absolute(&self.path)?;
        if !path.exists() {
            bail!(NotFound, "there is no file at {}; check the path", path.display());
        }
        let cache = Cache::new(&Settings::without_models(self.cache, RemoteFlags::default())?.cache);
        let description = if path.is_dir() || path.extension().is_some_and(|it| it == "safetensors") {
            adapter(&path, &cache)?
        } else {
            match Header::read(&fsx::open(&path)?) {
                Ok(header) => plan(&path, &header, &cache)?,
                Err(problem) if path.extension().is_some_and(|it| it == "plan" || it == "engine") => {
                    bail!(Invalid, "{} {problem}", path.display())
                }
                Err(_) => model(&path, &cache)?,
            }
        };
        if self.output.select() {
            report::json(description.event, &description.json);
        } else {
            report::lines(&description.lines);
        }
        Ok(())
    }
}

fn model(path: &Path, cache: &Cache) -> Result<Description> {
    let (file, model) = sources::read_onnx(path, &cache.memos)?;
    let weights = match (&model.weights.quantized, model.weights.half) {
        (kinds, _) if !kinds.is_empty() => format!("Q/DQ {}", text::join(kinds, ", ")),
        (_, half) => half.map_or("fp32".into(), |half| half.to_string()),
    };
    let mut lines = vec![format!(
        "ONNX model, opset {}, {weights}, {}, digest {}",
        model.opset,
        text::bytes(file.size()),
        file.digest.short()
    )];
    let row = |kind: &str, tensor: &Tensor| {
        vec![kind.to_owned(), tensor.name.clone(), tensor.data_type.to_string(), tensor.shape_text()]
    };
    let rows = model
        .inputs
        .iter()
        .map(|it| row("input", it))
        .chain(model.outputs.iter().map(|it| row("output", it)));
    lines.extend(text::table(&rows.collect::<Vec<_>>()));
    for name in model.external_files.keys() {
        lines.push(format!(
            "external data {name}{}",
            if crate::onnx::external_path(path, name).exists() { "" } else { " (missing)" }
        ));
    }
    let tensors = |list: &[Tensor]| -> Vec<_> {
        list.iter()
            .map(|it| json!({ "name": it.name, "type": it.data_type.to_string(), "shape": it.shape }))
            .collect()
    };
    let json = json!({
        "digest": file.digest, "size": file.size(), "opset": model.opset, "weights": weights,
        "inputs": tensors(&model.inputs),
        "outputs": tensors(&model.outputs),
        "external_data": Vec::from_iter(model.external_files.keys()),
    });
    Ok(Description { event: "model", json, lines })
}

fn plan(path: &Path, header: &Header, configured: &Cache) -> Result<Description> {
    let (digest, size) = (Digest::of_path(path)?, path.metadata()?.len());
    // A link leads into the cache that it came from. A copy is known by its digest.
    let beside = Cache::new(paths::parent(&paths::resolved(path)));
    let mut card = None;
    for cache in [&beside, configured] {
        let mut entries = cache.survey()?.entries;
        entries.sort_by_key(|it| !paths::same_file(&it.entry.path, path));
        card = card.or_else(|| entries.iter().find(|it| it.entry.record.digest == digest).map(Card::new));
    }
    let mut lines = vec![format!(
        "{} {} plan, {}, digest {}",
        header.runtime,
        header.version,
        text::bytes(size),
        digest.short()
    )];
    lines.extend(
        card.as_ref().map_or_else(|| vec!["The cache has no record of these bytes.".into()], cards::details),
    );
    let json = json!({
        "runtime": header.runtime,
        "version": header.version,
        "size": size,
        "digest": digest,
        "record": card,
    });
    Ok(Description { event: "plan_header", json, lines })
}

fn adapter(path: &Path, cache: &Cache) -> Result<Description> {
    let adapter = lora::Adapter::identify(path, 1.0, None, &cache.memos)?;
    let modules = adapter.modules().map_err(|error| error.with_status(Status::Invalid))?;
    let ranks: std::collections::BTreeSet<_> = modules.iter().map(|module| module.rank).collect();
    let mut lines =
        vec![format!("LoRA adapter, rank {}, {} targets", text::join(&ranks, "/"), modules.len())];
    let row = |it: &lora::Module| {
        vec![
            it.name.clone(),
            format!("rank {}", it.rank),
            format!("{} -> {}", it.inputs, it.outputs),
            format!("scale {}", it.factor),
        ]
    };
    lines.extend(text::table(&modules.iter().map(row).collect::<Vec<_>>()));
    let targets = modules.iter().map(|it| {
        json!({
            "name": it.name,
            "rank": it.rank,
            "inputs": it.inputs,
            "outputs": it.outputs,
            "scale": it.factor,
        })
    });
    Ok(Description {
        event: "adapter",
        json: json!({ "ranks": ranks, "targets": Vec::from_iter(targets) }),
        lines,
    })
}
