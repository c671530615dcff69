//! Rewrites a model before the builder sees it: fuses adapters, takes out Q/DQ nodes that the target
//! cannot run, and converts to half precision.
//!
//! The graph's structure is held in memory and its weights are streamed. Fields that are not
//! understood are copied as they are. The user's files are only ever read.

mod dequantize;
mod document;
mod half;
mod load;
pub mod lora;
mod operators;
mod save;
mod weights;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::recipe::Precision;

/// Part of the key. Raise it whenever the same input would be rewritten to a graph that computes otherwise.
const VERSION: u32 = 1;
pub const REWRITER_OPTION: &str = "rewriter";

/// What the user wants left in FP32.
#[derive(Clone, Debug, Default)]
pub struct KeepFp32 {
    /// Names of nodes or of their outputs, which may hold wildcards.
    pub nodes: BTreeSet<String>,
    pub operators: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Steps {
    pub adapters: Vec<lora::Adapter>,
    pub dequantize: bool,
    pub convert: Option<(Precision, KeepFp32)>,
}

pub struct Summary {
    /// What each step did, in words.
    pub done: Vec<String>,
    /// Names in [`KeepFp32::nodes`] that matched nothing.
    pub unmatched: BTreeSet<String>,
}

impl Steps {
    pub fn is_empty(&self) -> bool {
        self.adapters.is_empty() && !self.dequantize && self.convert.is_none()
    }

    /// What the key must hold beyond the precision's method.
    pub fn key_parts(&self) -> Vec<(String, String)> {
        let keep = self.convert.as_ref().map(|(_, keep)| keep.clone()).unwrap_or_default();
        let adapters: Vec<String> = self.adapters.iter().map(lora::Adapter::key).collect();
        let lists = [
            ("adapters", adapters),
            ("keep_fp32", Vec::from_iter(keep.nodes)),
            ("keep_fp32_ops", Vec::from_iter(keep.operators)),
        ];
        let lists = lists
            .into_iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(name, list)| (name.to_owned(), serde_json::json!(list).to_string()));
        lists.chain([(REWRITER_OPTION.to_owned(), VERSION.to_string())]).collect()
    }
}

fn load(onnx: &Path) -> Result<document::Document> {
    load::load(onnx).map_err(|error| Error { message: format!("{} {error}", onnx.display()), ..error })
}

/// Checks that every adapter fits, without reading a weight.
pub fn check(onnx: &Path, steps: &Steps) -> Result<()> {
    if steps.adapters.is_empty() {
        Ok(())
    } else {
        lora::match_targets(&load(onnx)?.graph, &steps.adapters).map(drop)
    }
}

/// Writes the new model and its weights into `folder`, and returns the model's path.
pub fn run(onnx: &Path, steps: &Steps, folder: &Path) -> Result<(PathBuf, Summary)> {
    let mut document = load(onnx)?;
    let mut scratch = weights::Sink::create(&folder.join("scratch.bin"))?;
    let (mut done, mut unmatched) = (Vec::new(), BTreeSet::new());
    if !steps.adapters.is_empty() {
        done.push(format!(
            "fused adapters into {} weights",
            lora::fuse(&mut document.graph, &steps.adapters, &mut scratch)?
        ));
    }
    if steps.dequantize {
        done.push(format!("took out {} Q/DQ nodes", dequantize::run(&mut document.graph, &mut scratch)?));
    }
    if let Some((precision, keep)) = &steps.convert {
        let outcome = half::convert(&mut document.graph, *precision, keep)?;
        unmatched = outcome.unmatched;
        done.push(format!("converted {} of {} nodes to {precision}", outcome.converted, outcome.nodes));
    }
    let path = save::save(&document, folder)?;
    scratch.remove()?;
    Ok((path, Summary { done, unmatched }))
}
