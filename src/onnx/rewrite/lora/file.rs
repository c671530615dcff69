//! Reads an adapter's modules from safetensors, as PEFT, diffusers and kohya save them.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, Value};

use super::Adapter;
use crate::error::{Result, Status, bail, error};
use crate::onnx::DataType;
use crate::onnx::rewrite::weights::{Data, Source, Tensor};
use crate::onnx::wire::Span;
use crate::settings::yaml;
use crate::{fsx, limits};

/// In a user's map, leaves the matching modules out.
const SKIP: &str = "skip";
const PEFT_PREFIX: &str = "base_model.model.";

/// PEFT's `LoraConfig`.
type Config = Map<String, Value>;

/// One layer's pair of matrices. Its weight changes by `factor × up × down`.
pub struct Module {
    pub name: String,
    pub rank: u64,
    pub inputs: u64,
    pub outputs: u64,
    /// The adapter's own scaling times the user's.
    pub factor: f32,
    /// The weight or node that the user's map gives it.
    pub(super) mapped: Option<String>,
    pub(super) down: Tensor,
    pub(super) up: Tensor,
}

#[derive(Default)]
struct Parts {
    down: Option<Tensor>,
    up: Option<Tensor>,
    alpha: Option<Tensor>,
}

impl Adapter {
    pub fn modules(&self) -> Result<Vec<Module>> {
        self.read_modules().map_err(|error| {
            error.about(format!("the adapter {}", self.weights.path.display())).with_status(Status::Invalid)
        })
    }

    fn read_modules(&self) -> Result<Vec<Module>> {
        let (tensors, embedded_config) = self.read_tensors()?;
        let map: BTreeMap<String, String> = match &self.map {
            Some(map) => yaml::parse(&fsx::read(&map.path, limits::MANIFEST_BYTES)?, &|_| None)
                .map_err(|problem| error!(Invalid, "{}: {problem}", map.path.display()))?,
            None => BTreeMap::new(),
        };
        let skipped = map
            .iter()
            .filter(|(_, target)| *target == SKIP)
            .filter_map(|(pattern, _)| glob::Pattern::new(pattern).ok())
            .collect::<Vec<_>>();
        let mut modules: BTreeMap<String, Parts> = BTreeMap::new();
        for tensor in tensors {
            let role = role(&tensor.name);
            let module = role.map_or(tensor.name.as_str(), |(module, _)| module);
            if skipped.iter().any(|pattern| {
                pattern.matches(module) || pattern.matches(module.trim_start_matches(PEFT_PREFIX))
            }) {
                continue;
            }
            let Some((module, slot)) = role else {
                bail!(
                    Invalid,
                    "its tensor {} {}; merge the adapter before exporting the model",
                    tensor.name,
                    variant(&tensor.name)
                )
            };
            let (module, name) = (module.to_owned(), tensor.name.clone());
            if slot(modules.entry(module).or_default()).replace(tensor).is_some() {
                bail!(Invalid, "it holds several adapters, as {name} shows; save one to a file");
            }
        }
        if modules.is_empty() {
            bail!(Invalid, "it holds no LoRA tensors; check the file and the map");
        }
        let config = match &self.config {
            Some(config) => Some(
                serde_json::from_slice(&fsx::read(&config.path, limits::MANIFEST_BYTES)?)
                    .map_err(|problem| error!(Invalid, "its adapter_config.json is malformed: {problem}"))?,
            ),
            None => None,
        };
        let module = |(name, parts): (String, Parts)| {
            let mapped = map.get(&name).or_else(|| map.get(name.trim_start_matches(PEFT_PREFIX))).cloned();
            let mut module = Module::new(name, parts.down, parts.up, mapped)?;
            module.factor =
                self.scale * scaling(&module, parts.alpha, config.as_ref(), embedded_config.as_ref())?;
            Ok(module)
        };
        modules.into_iter().map(module).collect()
    }

    /// The tensors, left on disk, and the config that diffusers keeps in the header.
    fn read_tensors(&self) -> Result<(Vec<Tensor>, Option<Config>)> {
        let source =
            Rc::new(Source { file: fsx::open(&self.weights.path)?, path: self.weights.path.clone() });
        let not_safetensors = || {
            error!(
                Invalid,
                "it is truncated or not a safetensors file; download it again, or save it as safetensors"
            )
        };
        let mut length = [0; 8];
        source.file.read_exact_at(&mut length, 0).map_err(|_| not_safetensors())?;
        let length = Some(u64::from_le_bytes(length))
            .filter(|&length| length <= limits::ADAPTER_HEADER_BYTES)
            .ok_or_else(not_safetensors)?;
        let mut header = vec![0; length as usize];
        source.file.read_exact_at(&mut header, 8).map_err(|_| not_safetensors())?;
        let metadata: Metadata = serde_json::from_slice(&header).map_err(|_| not_safetensors())?;
        let start = 8 + length;
        if start.checked_add(metadata.data_len() as u64) != Some(self.weights.size()) {
            return Err(not_safetensors());
        }
        let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
            let span =
                Span { start: start + info.data_offsets.0 as u64, end: start + info.data_offsets.1 as u64 };
            let data_type = match info.dtype {
                Dtype::F64 => DataType::DOUBLE,
                Dtype::F32 => DataType::FLOAT,
                Dtype::F16 => DataType::FLOAT16,
                Dtype::BF16 => DataType::BFLOAT16,
                Dtype::I32 => DataType::INT32,
                Dtype::I64 => DataType::INT64,
                _ => DataType::default(),
            };
            Tensor {
                name,
                dims: info.shape.iter().map(|&size| size as u64).collect(),
                data_type,
                data: Data::File(Rc::clone(&source), span),
                ..Tensor::default()
            }
        };
        let sorted: BTreeMap<_, _> = metadata.tensors().into_iter().collect();
        let config = metadata
            .metadata()
            .as_ref()
            .and_then(|entries| serde_json::from_str(entries.get("lora_adapter_metadata")?).ok());
        Ok((sorted.into_iter().map(tensor).collect(), config))
    }
}

type Slot = fn(&mut Parts) -> &mut Option<Tensor>;

/// The module that a tensor belongs to, and its place there.
fn role(name: &str) -> Option<(&str, Slot)> {
    if let Some(module) = name.strip_suffix(".alpha") {
        return Some((module, |parts| &mut parts.alpha));
    }
    let (down, up): (Slot, Slot) = (|parts| &mut parts.down, |parts| &mut parts.up);
    let markers = [
        (".lora_A.", down),
        (".lora_down.", down),
        (".lora.down.", down),
        (".lora_B.", up),
        (".lora_up.", up),
        (".lora.up.", up),
    ];
    // PEFT may put the adapter's name between the marker and `weight`.
    markers.into_iter().find_map(|(marker, slot)| {
        name.rsplit_once(marker)
            .filter(|(_, rest)| rest.ends_with("weight"))
            .map(|(module, _)| (module, slot))
    })
}

fn variant(name: &str) -> &'static str {
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if has(&["dora_scale", "lora_magnitude"]) {
        "is from DoRA, which cannot be fused"
    } else if has(&["hada_", "lokr_", "lora_mid", "oft_"]) {
        "is from a LyCORIS variant, which cannot be fused"
    } else if has(&["lora_embedding"]) {
        "adapts an embedding, which cannot be fused"
    } else {
        "is not a LoRA matrix"
    }
}

impl Module {
    fn new(name: String, down: Option<Tensor>, up: Option<Tensor>, mapped: Option<String>) -> Result<Self> {
        let Some((down, up)) = down.zip(up) else {
            bail!(Invalid, "{name} lacks one of its two matrices; save the adapter again")
        };
        let (rank, outputs) =
            (down.dims.first().copied().unwrap_or(0), up.dims.first().copied().unwrap_or(0));
        let is_pair = down.dims.len() >= 2
            && up.dims.get(1) == Some(&rank)
            && up.elements() == outputs.saturating_mul(rank);
        if !is_pair || down.elements() == 0 || outputs == 0 {
            bail!(
                Invalid,
                "the matrices of {name} are {:?} and {:?}, which is no LoRA pair; save the adapter again",
                down.dims,
                up.dims
            );
        }
        if let Some(other) = [&down, &up].into_iter().find(|it| {
            !matches!(
                it.data_type,
                DataType::FLOAT | DataType::FLOAT16 | DataType::BFLOAT16 | DataType::DOUBLE
            )
        }) {
            bail!(Invalid, "{} is quantized; save the adapter in FP32, FP16 or BF16", other.name);
        }
        Ok(Self { name, rank, inputs: down.elements() / rank, outputs, factor: 1.0, mapped, down, up })
    }
}

/// Alpha over rank, from wherever this kind of file keeps alpha.
fn scaling(
    module: &Module,
    alpha: Option<Tensor>,
    config: Option<&Config>,
    embedded: Option<&Config>,
) -> Result<f32> {
    let rank = module.rank as f32;
    if let Some(alpha) = alpha {
        return match alpha.values()?[..] {
            [alpha] if alpha.is_finite() => Ok(alpha / rank),
            _ => bail!(Invalid, "{} is not one number; save the adapter again", alpha.name),
        };
    }
    // diffusers files a setting under the component, as in `unet.lora_alpha`.
    let (component, below) = module.name.split_once('.').unwrap_or_default();
    let path = module.name.strip_prefix(PEFT_PREFIX).unwrap_or(below);
    let setting = |key: &str| {
        let embedded = embedded.and_then(|it| it.get(&format!("{component}.{key}")).or_else(|| it.get(key)));
        embedded
            .or_else(|| config?.get(key))
            .filter(|value| !matches!(value, Value::Null | Value::Bool(false)))
    };
    let init = setting("init_lora_weights")
        .and_then(Value::as_str)
        .filter(|init| ["pissa", "olora", "corda", "loftq"].iter().any(|it| init.starts_with(it)));
    let other_type =
        setting("peft_type").and_then(Value::as_str).filter(|it| !it.eq_ignore_ascii_case("LORA"));
    let switched = ["use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication"]
        .into_iter()
        .find(|key| setting(key).is_some());
    if let Some(variant) = init.or(other_type).or(switched) {
        bail!(
            Invalid,
            "it was trained with {variant}, which cannot be fused into the base weights; \
             merge it before exporting the model"
        );
    }
    let mut alpha = setting("lora_alpha");
    for (pattern, value) in setting("alpha_pattern").and_then(Value::as_object).into_iter().flatten() {
        let plain = pattern.trim_start_matches('^');
        if plain.contains(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '.')) {
            bail!(
                Invalid,
                "its alpha_pattern {pattern:?} is a regular expression; spell the modules out in adapter_config.json"
            );
        }
        if path == plain || (plain == pattern && path.ends_with(&format!(".{plain}"))) {
            // As in PEFT, the first pattern that matches wins.
            alpha = Some(value);
            break;
        }
    }
    match alpha.and_then(Value::as_f64) {
        Some(alpha) => Ok(alpha as f32 / if setting("use_rslora").is_some() { rank.sqrt() } else { rank }),
        None if module.name.starts_with(PEFT_PREFIX) => {
            bail!(
                Invalid,
                "PEFT keeps its scaling, lora_alpha, in adapter_config.json; put that file beside it"
            )
        }
        None => Ok(1.0),
    }
}
