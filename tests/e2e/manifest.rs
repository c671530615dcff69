//! Whole repositories from one file.

use crate::support::*;

fn with_three_models() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.model("d/z.onnx", &Onnx::adding("batch,seq", 2.0));
    sandbox.model("d/resources/fixed.onnx", &Onnx::adding("2,3", 3.0));
    let manifest = "repository: ../repo\ncache: plans\nresources: resources\ndefaults: { batch: 8, dims: { seq: 16 } }\n\
        models:\n  zeta: { onnx: z.onnx }\n  alpha: { onnx: ../m.onnx, batch: { min: 1, opt: 2, max: 3 } }\n  fixed: { find: 'fix*' }\n";
    sandbox.write("d/all.yaml", manifest);
    sandbox
}

#[test]
fn markers_follow_the_manifest_and_defaults_apply_only_where_they_can() {
    let sandbox = with_three_models();
    let run = sandbox.run("TRITON_REPO= ENGINE_CACHE_DIR= --manifest d/all.yaml").ok();
    assert_eq!(run.markers("ENGINE_MODEL"), ["zeta", "alpha", "fixed"]);
    assert!(run.plan().starts_with(sandbox.path("d/plans")));
    assert_eq!(["zeta", "alpha", "fixed"].map(|model| sandbox.batch_of(model)), [8, 3, 0]);
    sandbox.run("ENGINE_CACHE_DIR= --manifest d/all.yaml --batch 2").is("HIT_COMPAT HIT_COMPAT HIT_EXACT");
}

#[test]
fn model_selects_and_a_one_model_flag_needs_exactly_one() {
    let sandbox = with_three_models();
    sandbox.refuses("--manifest d/all.yaml --onnx m.onnx", 1, &["--onnx describes one model"]);
    sandbox.refuses("--manifest d/all.yaml --model beta", 1, &["zeta, alpha, fixed"]);
    sandbox.refuses("--manifest d/all.yaml --model fixed --batch 8", 6, &["fixed axis 0"]);
    assert_eq!(
        sandbox.run("--manifest d/all.yaml --model alpha --model zeta").ok().markers("ENGINE_MODEL"),
        ["zeta", "alpha"]
    );
    sandbox.run("--manifest d/all.yaml --model fixed --onnx m.onnx").ok().says("m.onnx b8");
}

#[test]
fn every_problem_is_reported_in_one_run_with_the_first_models_status() {
    let sandbox = Sandbox::new();
    sandbox.write("bad.onnx", "");
    sandbox.write(
        "m.yaml",
        "models: { a: { onnx: gone.onnx }, good: { onnx: m.onnx }, b: { onnx: bad.onnx }, c: {} }",
    );
    let run = sandbox.run("--manifest m.yaml").fails(2, &[]);
    assert_eq!(
        Vec::from_iter(run.markers("ENGINE_FAILED").iter().map(|line| &line[..3])),
        ["a 2", "b 6", "c 6"]
    );
    assert_eq!((sandbox.builds(), sandbox.list("repo")), (0, vec![]));
}

#[test]
fn nothing_is_published_unless_every_plan_is_obtained() {
    let sandbox = Sandbox::new();
    sandbox.write("m.yaml", "models: { a: { onnx: m.onnx, precision: fp32, no_build: true }, b: { onnx: m.onnx }, c: { onnx: m.onnx } }");
    assert_eq!(
        sandbox.run("--manifest m.yaml").fails(5, &[]).outcome(),
        "MISS no-entry MISS no-entry HIT_EXACT"
    );
    assert_eq!((sandbox.builds(), sandbox.list("repo")), (1, vec![]));
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let sandbox = Sandbox::new();
    let clean =
        "models:\n  m:\n    onnx: m.onnx\n    batch: 8\n    precision: fp32\n    shapes: { x: \"N,3\" }\n";
    sandbox.write("m.yaml", clean);
    sandbox.run("--manifest m.yaml").ok();
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants: [Vec<u8>; 6] = [
        format!("\u{feff}---\n{}", clean.replace('\n', "\r\n")).into(),
        utf16,
        clean.replace("8", "\"08\"").replace("fp32", "FP32").replace("\"N,3\"", "[N, 3]").into(),
        "x-a: &a { batch: 2, precision: fp32 }\nx-b: &b { <<: *a, batch: 8 }\nmodels:\n  m: { <<: [*b], onnx: m.onnx }".into(),
        clean.replace("8", "${SIZE}").replace("fp32", "${UNSET:-fp32}").replace("onnx: m.onnx", "onnx: m.onnx\n    lora_map: ${UNSET:-}").into(),
        format!("version: '1'\ndefaults:\nremotes:\n{clean}    batching: on\n    sparsity: no\n    dims:\n").into(),
    ];
    for variant in variants {
        sandbox.write("m.yaml", variant);
        sandbox.run("SIZE=8 --manifest m.yaml").is("HIT_EXACT");
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let sandbox = Sandbox::new();
    let cases = [
        (
            "models:\n  m:\n    onnx: m.onnx\n    precison: fp16\n",
            "line 4: models.m.precison: unknown key `precison`; the nearest valid key is `precision`",
        ),
        ("x-a: &a\n  bacth: 1\nmodels:\n  m:\n    <<: *a\n", "line 2: models.m.bacth"),
        ("modles: {}", "line 1: modles: unknown key `modles`; the nearest valid key is `models`"),
        ("models:\n  m:\n    profiles:\n      - batch: 1\n      - batch: { mx: 4 }\n", "line 5"),
        ("models:\n  m: { onnx: m.onnx }\n  m: { onnx: m.onnx }\n", "duplicate entry with key \"m\""),
        ("models:\n  m:\n    batch: 4\n    batch: 8\n", "duplicate entry with key \"batch\""),
        ("models:\n  m:\n    batch: 4.0\n", "line 3: models.m.batch: \"4.0\" is not a whole number"),
        ("models:\n  m:\n    precision: half\n", "not one of fp32, fp16"),
        (
            "models:\n  m:\n    onnx: ${NOWHERE}/m.onnx\n",
            "line 3: models.m.onnx: the variable NOWHERE is not set",
        ),
        ("models:\n\tm: {}\n", "not tabs"),
        ("version:\u{a0}1\nmodels: {}\n", "no-break spaces"),
        ("version: 2\n", "upgrade"),
        ("", "no models"),
    ];
    for (manifest, words) in cases {
        sandbox.write("m.yaml", manifest);
        sandbox.refuses("--manifest m.yaml", 6, &[words]);
    }
}

#[test]
fn presets_take_pixels_and_tokens_and_users_can_define_their_own() {
    let sandbox = Sandbox::new();
    let unet = Onnx::default().input("sample", "f32", "b,4,h,w").input("timestep", "f32", "b").input(
        "encoder_hidden_states",
        "f32",
        "b,s,768",
    );
    sandbox.model("unet.onnx", &unet.output("noise", "f32", "b,4,h,w"));
    sandbox.run("--onnx unet.onnx --preset sd15-unet --batch 2 --preset-param width=512:640:1024").ok();
    assert!(
        sandbox
            .last_arguments()
            .contains("--maxShapes=encoder_hidden_states:4x154x768,sample:4x4x96x128,timestep:4 ")
    );
    sandbox.refuses("--onnx unet.onnx --preset sdxl-unet", 6, &["fixed at 768", "2048"]);
    sandbox.refuses(
        "--onnx unet.onnx --preset sd15-unet --preset-param depth=3",
        6,
        &["context, height, tokens, width"],
    );

    sandbox.model("audio.onnx", &Onnx::adding("batch,samples", 1.0));
    let manifest = "presets:\n  audio: { params: { seconds: 1 }, dims: { samples: '{seconds * 16000}' } }\n\
        models:\n  a: { onnx: audio.onnx, preset: audio, preset_params: { seconds: '1:2:30' } }";
    sandbox.write("m.yaml", manifest);
    sandbox.run("--manifest m.yaml").ok();
    assert!(sandbox.last_arguments().contains("--optShapes=x:4x32000 --maxShapes=x:4x480000"));
}
