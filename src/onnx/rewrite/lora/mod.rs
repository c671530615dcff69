//! LoRA adapters, fused into the weights: Triton cannot refit a plan, so an adapter has to be in it.
//! An adapter is applied in full or refused. No tensor of it is ever passed over unasked.

mod file;
mod targets;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

pub use file::Module;
pub(super) use targets::match_targets;

use super::document::Graph;
use super::weights::{self, Sink, Tensor};
use crate::cache::Memos;
use crate::error::Result;
use crate::fsx::paths;
use crate::settings::values::AdapterRequest;
use crate::sources::SourceFile;

#[derive(Clone, Debug)]
pub struct Adapter {
    weights: SourceFile,
    /// PEFT keeps the scaling in `adapter_config.json`, so that is part of the adapter.
    config: Option<SourceFile>,
    map: Option<SourceFile>,
    scale: f32,
}

/// Hashes the adapters, and sorts them by content, so that neither key nor sum depends on the order given.
pub fn identify(requests: &[AdapterRequest], map: Option<&Path>, memos: &Memos) -> Result<Vec<Adapter>> {
    let one =
        |it: &AdapterRequest| Adapter::identify(&it.file, it.scale.map_or(1.0, |scale| scale.0), map, memos);
    let mut adapters = requests.iter().map(one).collect::<Result<Vec<_>>>()?;
    adapters.sort_by_cached_key(Adapter::key);
    Ok(adapters)
}

impl Adapter {
    pub fn identify(path: &Path, scale: f32, map: Option<&Path>, memos: &Memos) -> Result<Self> {
        let path = if path.is_dir() { path.join("adapter_model.safetensors") } else { path.to_owned() };
        let config = Some(path.with_file_name("adapter_config.json")).filter(|config| config.exists());
        Ok(Self {
            weights: SourceFile::read(&path, "adapter", memos)?,
            config: config.map(|config| SourceFile::read(&config, "adapter config", memos)).transpose()?,
            map: map.map(|map| SourceFile::read(map, "LoRA map", memos)).transpose()?,
            scale,
        })
    }

    pub fn files(&self) -> impl Iterator<Item = &SourceFile> {
        [&self.weights].into_iter().chain(&self.config).chain(&self.map)
    }

    pub fn key(&self) -> String {
        let digest =
            |file: &Option<SourceFile>| file.as_ref().map_or("-".into(), |file| file.digest.to_string());
        format!("{} {} {} {}", self.weights.digest, digest(&self.config), digest(&self.map), self.scale)
    }
}

/// Such as `style.safetensors:0.8`.
impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // PEFT gives every adapter the same file name, so its folder says more.
        let path = &self.weights.path;
        let telling = if path.ends_with("adapter_model.safetensors") { paths::parent(path) } else { path };
        write!(f, "{}:{}", paths::file_name(telling).display(), self.scale)
    }
}

/// One module's change to a matrix as that is stored: `left` (rows × rank) times `right` (rank × columns).
struct Update {
    left: Vec<f32>,
    right: Vec<f32>,
    rank: usize,
    factor: f32,
}

fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix.iter().skip(column).step_by(columns).copied()).collect()
}

/// Returns the number of weights changed.
pub(super) fn fuse(graph: &mut Graph, adapters: &[Adapter], scratch: &mut Sink) -> Result<usize> {
    let targets: BTreeMap<String, targets::Target> = match_targets(graph, adapters)?;
    let mut result = Ok(());
    graph.each_graph_mut(&mut |graph| {
        for (name, tensor) in graph.constants_mut() {
            if let Some(target) = targets.get(&name).filter(|_| result.is_ok()) {
                result = fuse_one(tensor, target, scratch);
            }
        }
    });
    result.map(|()| targets.len())
}

fn fuse_one(tensor: &mut Tensor, target: &targets::Target, scratch: &mut Sink) -> Result<()> {
    let update = |module: &Module| {
        let (down, up, rank) = (module.down.values()?, module.up.values()?, module.rank as usize);
        let (left, right) = if target.is_transposed {
            (transposed(&down, module.inputs as usize), transposed(&up, rank))
        } else {
            (up, down)
        };
        Ok(Update { left, right, rank, factor: module.factor })
    };
    let updates = target.modules.iter().map(update).collect::<Result<Vec<_>>>()?;
    let columns = updates.first().map_or(1, |update| update.right.len() / update.rank);
    let (mut rows, mut delta) = (0.., vec![0.0; columns]);
    let span = scratch.append(|write| {
        tensor.each_values(columns, |values| {
            for (row, index) in values.chunks_mut(columns).zip(&mut rows) {
                for Update { left, right, rank, factor } in &updates {
                    delta.fill(0.0);
                    for (left, right) in left.iter().skip(index * rank).zip(right.chunks(columns)) {
                        delta.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
                    }
                    row.iter_mut().zip(&delta).for_each(|(weight, delta)| *weight += delta * factor);
                }
            }
            write(&weights::encode(tensor.data_type, values))
        })
    })?;
    tensor.data = scratch.data(span);
    Ok(())
}
