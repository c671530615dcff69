//! Seeded property tests of the parsers and of config edits. `fuzz/` goes further with the same parsers.

use std::io::Cursor;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use triton_provisioner::onnx;
use triton_provisioner::settings::Manifest;
use triton_provisioner::triton::config::Config;
use triton_provisioner::triton::pbtxt;

use crate::support::model::external_tensor;
use crate::support::{CONFIG, Onnx};

/// White space and comments, some of which look like our fields.
fn gap() -> impl Strategy<Value = String> {
    let piece = prop::sample::select(
        &[" ", "\t", "\n", "\r\n", "# max_batch_size: 3\n", "#default_model_filename: 'é'\r\n"][..],
    );
    prop::collection::vec(piece, 0..4).prop_map(|pieces| pieces.concat())
}

/// A field that is not ours, with decoys inside, and its separator.
fn other_field() -> impl Strategy<Value = String> {
    let fields = [
        "input[{name:'max_batch_size: 1',dims:[1,-1]}]",
        "parameters<key:\"default_model_filename\" value{string_value:'#' \"}\"}>",
        "instance_group:[]",
        "model_warmup{batch_size:0x2;}",
    ];
    (gap(), prop::sample::select(fields.to_vec()), prop::sample::select(&["", ",", ";"][..]))
        .prop_map(|(gap, field, end)| format!("{gap}{field}{end}"))
}

fn others() -> impl Strategy<Value = String> {
    (prop::collection::vec(other_field(), 0..3), gap())
        .prop_map(|(fields, gap)| format!(" {}{gap}", fields.concat()))
}

fn mutations_of(original: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(
        (any::<prop::sample::Index>(), prop::collection::vec(any::<u8>(), 0..3), 0..3usize),
        1..6,
    )
    .prop_map(move |edits| {
        let mut bytes = original.clone();
        for (index, new, removed) in edits {
            let at = index.index(bytes.len());
            bytes.splice(at..(at + removed).min(bytes.len()), new);
        }
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_edit_changes_no_byte_outside_our_two_values(
        around in [others(), others(), others()],
        gaps in [gap(), gap(), gap(), gap()],
        old_batch in prop::sample::select(&["1", "0x10", "010"][..]),
        old_file in prop::option::of(prop::sample::select(&["\"a.plan\"", "'a' \"b\"", "'\\x41\\''"][..])),
        file_first in any::<bool>(),
        batch in 17..5000u64,
    ) {
        let text = |batch: &str, file: Option<&str>| {
            let batch = format!("max_batch_size{}:{}{batch}", gaps[0], gaps[1]);
            let file = file.map_or(String::new(), |file| format!("default_model_filename{}:{}{file}", gaps[2], gaps[3]));
            let (first, second) = if file_first { (file, batch) } else { (batch, file) };
            format!("{}{first}{}{second}{}", around[0], around[1], around[2])
        };
        let edited = Config::parse(text(old_batch, old_file).into()).unwrap().edited(Some(batch), Some("new.plan"));
        let expected = text(&batch.to_string(), old_file.and(Some("\"new.plan\"")));
        let added = str::from_utf8(&edited).unwrap().strip_prefix(&expected).map(str::trim);
        prop_assert_eq!(added, Some(if old_file.is_some() { "" } else { "default_model_filename: \"new.plan\"" }));
        let reread = Config::parse(edited).unwrap();
        prop_assert_eq!((reread.max_batch_size(), reread.plan_file()), (batch, "new.plan"));
    }

    #[test]
    fn any_name_survives_quoting(name in any::<String>()) {
        let message = pbtxt::parse(format!("name: {}", pbtxt::quote(&name)).as_bytes()).unwrap();
        prop_assert_eq!(message.string("name"), name);
    }

    #[test]
    fn a_mangled_config_is_refused_or_can_be_edited(bytes in mutations_of(CONFIG.into())) {
        match Config::parse(bytes) {
            Ok(config) => prop_assert_eq!(Config::parse(config.edited(Some(7), None)).unwrap().max_batch_size(), 7),
            Err(error) => prop_assert!(error.status.code() == 6 && error.message.starts_with("line ")),
        }
    }

    #[test]
    fn a_mangled_model_is_read_or_refused_as_invalid(bytes in mutations_of(Onnx::simple().initializer(external_tensor("e", "a/b")).bytes())) {
        match onnx::read(Cursor::new(bytes)) {
            Ok(model) => prop_assert!(model.external_files.keys().all(|file| !file.starts_with('/') && !file.split('/').any(|part| part == ".."))),
            Err(error) => prop_assert_eq!(error.status.code(), 6),
        }
    }

    #[test]
    fn a_mangled_manifest_is_read_or_refused_as_invalid(bytes in mutations_of(include_bytes!("../fixtures/tuned.yaml").into())) {
        prop_assert!(Manifest::parse(&bytes, "/".as_ref()).err().is_none_or(|error| error.status.code() == 6));
    }
}

#[test]
fn no_truncation_of_a_model_passes_for_one() {
    let bytes = Onnx::simple().bytes();
    assert!((0..bytes.len()).all(|length| onnx::read(Cursor::new(&bytes[..length])).is_err()));
}
