//! The fields of Triton's `ModelConfig`, to catch what its parser would refuse.

use super::pbtxt::{Field, Message, SyntaxError, Value};
use crate::text;

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Flag,
    Real,
    /// With its least and greatest value.
    Whole(i128, i128),
    /// The names of 0, 1, 2 and so on.
    Choice(&'static [&'static str]),
    Block(&'static [Spec]),
}

#[derive(Clone, Copy, PartialEq)]
enum Count {
    One,
    Many,
    /// At most one field of a block that is marked so may be set.
    Alternative,
}

type Spec = (&'static str, Count, Kind);

use Count::{Alternative, Many, One};
use Kind::{Block, Choice, Flag, Real, Text, Whole};

const I32: Kind = Whole(i32::MIN as i128, i32::MAX as i128);
const I64: Kind = Whole(i64::MIN as i128, i64::MAX as i128);
const U32: Kind = Whole(0, u32::MAX as i128);
const U64: Kind = Whole(0, u64::MAX as i128);

pub const DATA_TYPES: &[&str] = &[
    "TYPE_INVALID",
    "TYPE_BOOL",
    "TYPE_UINT8",
    "TYPE_UINT16",
    "TYPE_UINT32",
    "TYPE_UINT64",
    "TYPE_INT8",
    "TYPE_INT16",
    "TYPE_INT32",
    "TYPE_INT64",
    "TYPE_FP16",
    "TYPE_FP32",
    "TYPE_FP64",
    "TYPE_STRING",
    "TYPE_BF16",
];
pub const INSTANCE_KINDS: &[&str] = &["KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"];

#[rustfmt::skip]
mod table {
    use super::*;

    const NAME: Spec = ("name", One, Text);
    const DATA_TYPE: Spec = ("data_type", One, Choice(DATA_TYPES));
    const DIMS: Spec = ("dims", Many, I64);
    const RESHAPE: Spec = ("reshape", One, Block(&[("shape", Many, I64)]));
    const SHAPE_TENSOR: Spec = ("is_shape_tensor", One, Flag);
    const NON_LINEAR: Spec = ("is_non_linear_format_io", One, Flag);
    const PREFERRED: Spec = ("preferred_batch_size", Many, I32);
    const DELAY: Spec = ("max_queue_delay_microseconds", One, U64);
    const ORDERING: Spec = ("preserve_ordering", One, Flag);
    const TARGETS: Spec = ("target_name", Many, Text);
    const SOURCES: Spec = ("source_input", Many, Text);
    const KEY: Spec = ("key", One, Text);
    const TEXT_MAP: Kind = Block(&[KEY, ("value", One, Text)]);
    const ENABLE: Kind = Block(&[("enable", One, Flag)]);
    const NAMED_PARAMETERS: Kind = Block(&[NAME, ("parameters", Many, TEXT_MAP)]);
    const GRAPH_INPUTS: Spec = ("input", Many, Block(&[KEY, ("value", One, Block(&[("dim", Many, I64)]))]));
    const QUEUE_POLICY: Kind = Block(&[
        ("timeout_action", One, Choice(&["REJECT", "DELAY"])), ("default_timeout_microseconds", One, U64),
        ("allow_timeout_override", One, Flag), ("max_queue_size", One, U32),
    ]);
    const OPTIMIZATION: Kind = Block(&[
        ("graph", One, Block(&[("level", One, I32)])),
        ("priority", One, Choice(&["PRIORITY_DEFAULT", "PRIORITY_MAX", "PRIORITY_MIN"])),
        ("cuda", One, Block(&[
            ("graphs", One, Flag), ("busy_wait_events", One, Flag), ("output_copy_stream", One, Flag),
            ("graph_spec", Many, Block(&[
                ("batch_size", One, I32), GRAPH_INPUTS,
                ("graph_lower_bound", One, Block(&[("batch_size", One, I32), GRAPH_INPUTS])),
            ])),
        ])),
        ("execution_accelerators", One, Block(&[
            ("gpu_execution_accelerator", Many, NAMED_PARAMETERS),
            ("cpu_execution_accelerator", Many, NAMED_PARAMETERS),
        ])),
        ("input_pinned_memory", One, ENABLE), ("output_pinned_memory", One, ENABLE),
        ("gather_kernel_buffer_threshold", One, U32), ("eager_batching", One, Flag),
    ]);
    const SEQUENCE_BATCHING: Kind = Block(&[
        ("direct", Alternative, Block(&[DELAY, ("minimum_slot_utilization", One, Real)])),
        ("oldest", Alternative, Block(&[("max_candidate_sequences", One, I32), PREFERRED, DELAY, ORDERING])),
        ("max_sequence_idle_microseconds", One, U64), ("iterative_sequence", One, Flag),
        ("control_input", Many, Block(&[NAME, ("control", Many, Block(&[
            ("kind", One, Choice(&["CONTROL_SEQUENCE_START", "CONTROL_SEQUENCE_READY",
                "CONTROL_SEQUENCE_END", "CONTROL_SEQUENCE_CORRID"])),
            ("int32_false_true", Many, I32), ("fp32_false_true", Many, Real),
            ("bool_false_true", Many, Flag), DATA_TYPE,
        ]))])),
        ("state", Many, Block(&[
            ("input_name", One, Text), ("output_name", One, Text), DATA_TYPE, DIMS,
            ("use_same_buffer_for_input_output", One, Flag), ("use_growable_memory", One, Flag),
            ("initial_state", Many, Block(&[NAME, DATA_TYPE, DIMS, ("zero_data", Alternative, Flag),
                ("data_file", Alternative, Text)])),
        ])),
    ]);
    const INSTANCE_GROUP: Kind = Block(&[
        NAME, ("kind", One, Choice(INSTANCE_KINDS)), ("count", One, I32), ("gpus", Many, I32),
        ("profile", Many, Text),
        ("passive", One, Flag), ("host_policy", One, Text),
        ("rate_limiter", One, Block(&[
            ("resources", Many, Block(&[NAME, ("global", One, Flag), ("count", One, U32)])),
            ("priority", One, U32),
        ])),
        ("secondary_devices", Many, Block(&[("kind", One, Choice(&["KIND_NVDLA"])), ("device_id", One, I64)])),
    ]);

    pub const MODEL_CONFIG: &[Spec] = &[
        NAME, ("platform", One, Text), ("backend", One, Text), ("runtime", One, Text),
        ("max_batch_size", One, I32),
        ("input", Many, Block(&[
            NAME, DATA_TYPE, DIMS, RESHAPE, SHAPE_TENSOR, NON_LINEAR, ("allow_ragged_batch", One, Flag),
            ("optional", One, Flag),
            ("format", One, Choice(&["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"])),
        ])),
        ("output", Many, Block(&[NAME, DATA_TYPE, DIMS, RESHAPE, SHAPE_TENSOR, NON_LINEAR,
            ("label_filename", One, Text)])),
        ("default_model_filename", One, Text), ("cc_model_filenames", Many, TEXT_MAP),
        ("metric_tags", Many, TEXT_MAP),
        ("version_policy", One, Block(&[
            ("latest", Alternative, Block(&[("num_versions", One, U32)])), ("all", Alternative, Block(&[])),
            ("specific", Alternative, Block(&[("versions", Many, I64)])),
        ])),
        ("batch_input", Many, Block(&[TARGETS, SOURCES, DATA_TYPE, ("kind", One, Choice(&[
            "BATCH_ELEMENT_COUNT", "BATCH_ACCUMULATED_ELEMENT_COUNT", "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO",
            "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE", "BATCH_ITEM_SHAPE", "BATCH_ITEM_SHAPE_FLATTEN",
        ]))])),
        ("batch_output", Many, Block(&[TARGETS, SOURCES,
            ("kind", One, Choice(&["BATCH_SCATTER_WITH_INPUT_SHAPE"]))])),
        ("optimization", One, OPTIMIZATION), ("instance_group", Many, INSTANCE_GROUP),
        ("dynamic_batching", Alternative, Block(&[
            PREFERRED, DELAY, ORDERING, ("priority_levels", One, U64), ("default_priority_level", One, U64),
            ("default_queue_policy", One, QUEUE_POLICY),
            ("priority_queue_policy", Many, Block(&[("key", One, U64), ("value", One, QUEUE_POLICY)])),
        ])),
        ("sequence_batching", Alternative, SEQUENCE_BATCHING),
        ("ensemble_scheduling", Alternative, Block(&[("max_inflight_requests", One, U32), ("step", Many, Block(&[
            ("model_name", One, Text), ("model_version", One, I64), ("model_namespace", One, Text),
            ("input_map", Many, TEXT_MAP), ("output_map", Many, TEXT_MAP),
        ]))])),
        ("parameters", Many, Block(&[KEY, ("value", One, Block(&[("string_value", One, Text)]))])),
        ("model_warmup", Many, Block(&[
            NAME, ("batch_size", One, U32), ("count", One, U32),
            ("inputs", Many, Block(&[KEY, ("value", One, Block(&[
                DATA_TYPE, DIMS, ("zero_data", Alternative, Flag), ("random_data", Alternative, Flag),
                ("input_data_file", Alternative, Text),
            ]))])),
        ])),
        ("model_operations", One, Block(&[("op_library_filename", Many, Text)])),
        ("model_transaction_policy", One, Block(&[("decoupled", One, Flag)])),
        ("model_repository_agents", One, Block(&[("agents", Many, NAMED_PARAMETERS)])),
        ("response_cache", One, ENABLE),
        ("model_metrics", One, Block(&[("metric_control", Many, Block(&[
            ("metric_identifier", One, Block(&[("family", One, Text)])),
            ("histogram_options", One, Block(&[("buckets", Many, Real)])),
        ]))])),
    ];
}

/// Fails on what Triton surely refuses, a misspelled field included. Returns the fields that are
/// like none we know, since a newer Triton may have them.
pub fn check(config: &Message) -> Result<Vec<SyntaxError>, SyntaxError> {
    let mut unknown = Vec::new();
    check_block(config, table::MODEL_CONFIG, &mut unknown)?;
    Ok(unknown)
}

/// The name of an enum's value, which may be written as its number.
pub fn choice(value: &Value, names: &'static [&'static str]) -> Option<&'static str> {
    let Value::Word(word, _) = value else { return None };
    let by_number = || names.get(usize::try_from(value.integer()?).ok()?);
    names.iter().find(|name| *name == word).or_else(by_number).copied()
}

fn check_block(message: &Message, specs: &[Spec], unknown: &mut Vec<SyntaxError>) -> Result<(), SyntaxError> {
    const MOST_REPORTED: usize = 20;
    let (mut set, mut alternative) = (Vec::new(), None);
    for field in &message.fields {
        let problem = |message: String| SyntaxError { offset: field.offset, message };
        let Field { name, .. } = field;
        let Some(&(_, count, kind)) = specs.iter().find(|spec| spec.0 == name) else {
            if unknown.len() < MOST_REPORTED {
                if let Some((nearest, 0..=2)) = text::nearest(name, specs.iter().map(|spec| spec.0)) {
                    return Err(problem(format!("Triton has no field {name}; write {nearest}")));
                }
                unknown.push(problem(format!(
                    "the field {name} is unknown here, and Triton refuses a config with a field it lacks"
                )));
            }
            continue;
        };
        if count != Many && (field.is_list || set.contains(&name)) {
            return Err(problem(format!("{name} takes one value; remove the others")));
        }
        if let Some(other) = (count == Alternative).then(|| alternative.replace(name)).flatten() {
            return Err(problem(format!("{name} and {other} exclude each other; remove one")));
        }
        if !field.has_colon && !matches!(kind, Block(_)) {
            return Err(problem(format!("{name} needs a `:` and a plain value")));
        }
        for value in &field.values {
            match (kind, value) {
                (Block(specs), Value::Message(message)) => check_block(message, specs, unknown)?,
                _ => {
                    check_scalar(kind, value).map_err(|wanted| problem(format!("{name} must be {wanted}")))?
                }
            }
            // In proto3, a field that was given its default value still counts as not set.
            let is_default = match kind {
                Choice(names) => choice(value, names) == names.first().copied(),
                _ => value.text() == Some("") || value.flag() == Some(false),
            };
            if count != Many && !is_default {
                set.push(name);
            }
        }
    }
    Ok(())
}

fn check_scalar(kind: Kind, value: &Value) -> Result<(), String> {
    let is_real = |word: &str| {
        word.parse::<f64>().is_ok()
            || word.strip_suffix(['f', 'F']).is_some_and(|word| word.parse::<f64>().is_ok())
    };
    match kind {
        Text if !matches!(value, Value::String(..)) => Err("a quoted string".into()),
        Flag if value.flag().is_none() => Err("true or false".into()),
        Real if !matches!(value, Value::Word(word, _) if is_real(word)) => Err("a number".into()),
        Whole(least, most) if !value.integer().is_some_and(|number| (least..=most).contains(&number)) => {
            Err(format!("a whole number from {least} to {most}, without quotes"))
        }
        Choice(names) if value.integer().is_none() && choice(value, names).is_none() => {
            Err(format!("one of {}", names.join(", ")))
        }
        Block(_) => Err("a block in braces".into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use crate::triton::pbtxt;

    fn check(text: &str) -> Result<usize, String> {
        super::check(&pbtxt::parse(text.as_bytes()).unwrap())
            .map(|unknown| unknown.len())
            .map_err(|error| error.message)
    }

    #[test]
    fn typos_fail_but_a_field_from_the_future_is_only_noted() {
        assert_eq!(
            check("max_batch_sise: 4"),
            Err("Triton has no field max_batch_sise; write max_batch_size".into())
        );
        assert_eq!(check("quantum_scheduling { qubits: 4 }"), Ok(1));
    }

    #[test]
    fn repeats_and_types_follow_proto3() {
        assert_eq!(
            check("max_batch_size: 0 max_batch_size: 4 input { data_type: 11 dims: 1 dims: [2] }"),
            Ok(0)
        );
        for bad in [
            "max_batch_size: 4 max_batch_size: 4",
            "max_batch_size: \"4\"",
            "name: m",
            "dynamic_batching {} sequence_batching {}",
        ] {
            assert!(check(bad).is_err(), "{bad}");
        }
    }
}
