//! Hand-written configs, and what the manifest can put into generated ones.

use crate::support::*;

const PATH: &str = "repo/m/config.pbtxt";

#[test]
fn only_our_two_fields_change_in_a_persons_file() {
    let sandbox = Sandbox::new();
    let text = "####\r\n# Tuned by hand \r\n####\r\nbackend:\t'tensorrt',\r\n# max_batch_size: 64\r\nmax_batch_size :\tBATCH # ours\r\n\
        input[{name:\"x\",data_type:TYPE_FP32,dims:[3],}]\r\n#output { name: \"old\" }\r\noutput <name: 'y'; dims: -1>,\r\n";
    sandbox.write(PATH, text.replace("BATCH", "16"));
    sandbox.provision("--batch 4").ok();
    let file = sandbox.list("repo/m/1").remove(0);
    assert_eq!(
        sandbox.read(PATH),
        format!("{}default_model_filename: \"{file}\"\r\n", text.replace("BATCH", "4"))
    );
}

#[test]
fn our_own_output_is_regenerated_until_somebody_edits_it() {
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    sandbox.model("m.onnx", &Onnx::adding("batch,5", 1.0));
    sandbox.provision("").ok();
    sandbox.write(PATH, sandbox.read(PATH) + "instance_group { count: 2 }\n");
    sandbox.provision("--batch 8").ok();
    assert!(sandbox.read(PATH).contains("count: 2") && sandbox.batch_of("m") == 8);
    sandbox.model("m.onnx", &Onnx::simple());
    sandbox.refuses("--onnx m.onnx", 6, &["input x has [5]", "write dims: [3]"]);
    sandbox.provision("--config generate").ok();
    assert!(!sandbox.read(PATH).contains("count: 2"));
}

#[test]
fn keep_swaps_only_the_default_plan() {
    let sandbox = Sandbox::new();
    sandbox.refuses("--onnx m.onnx --config keep", 6, &["there is no"]);
    sandbox.write(PATH, CONFIG);
    sandbox.refuses("--onnx m.onnx --config keep --batch 4", 6, &["max_batch_size is 8", "up to 4"]);
    let plan = sandbox.provision("--config keep").ok().says(" b8 ").plan();
    assert_eq!(
        (sandbox.read(PATH).as_str(), sandbox.list("repo/m/1"), sandbox.served("m")),
        (CONFIG, vec!["model.plan".into()], plan)
    );
    sandbox.write(PATH, format!("{CONFIG}default_model_filename: \"other.plan\""));
    sandbox.refuses("--onnx m.onnx --config keep", 6, &["pins other.plan"]);
}

#[test]
fn an_edit_never_crosses_between_zero_and_a_batch() {
    let sandbox = Sandbox::new();
    sandbox.write(PATH, CONFIG);
    sandbox.refuses("--onnx m.onnx --batching off", 6, &["between 0 and N"]);
    sandbox.write(PATH, CONFIG.replace("size: 8", "size: 0").replace("[3]", "[-1, 3]"));
    sandbox.refuses("--onnx m.onnx --batching on", 6, &["between 0 and N"]);
    sandbox.provision("--batch 16").ok();
    assert_eq!(sandbox.batch_of("m"), 0);
}

#[test]
fn every_rule_is_checked_before_building() {
    let sandbox = Sandbox::new();
    let with = |extra: &str| format!("{CONFIG}{extra}");
    let cases = [
        (with("name: \"other\""), "must be that of its folder"),
        (CONFIG.replace("tensorrt_plan", "onnxruntime_onnx"), "not TensorRT"),
        (CONFIG.replace("platform", "# platform"), "names no backend"),
        (CONFIG.replace("TYPE_FP32", "TYPE_FP16"), "input x is TYPE_FP16, but the engine's is TYPE_FP32"),
        (CONFIG.replace("\"y\"", "\"z\""), "no output z, only y; Triton needs every output listed: add y"),
        (CONFIG.replace("[3]", "[-1, 3]"), "write dims: [3]"),
        (CONFIG.replace("dims", "is_shape_tensor: true dims"), "--shape-tensor"),
        (with("dynamic_batching { preferred_batch_size: [2, 8] }"), "preferred_batch_size 8"),
        (with("optimization { cuda { graph_spec { batch_size: 8 } } }"), "graph_spec.batch_size 8"),
        (
            with(
                "optimization { cuda { graph_spec { batch_size: 1 input { key: 'x' value { dim: 4 } } } } }",
            ),
            "the shape [4]",
        ),
        (
            with(
                "optimization { cuda { graph_spec { batch_size: 1 graph_lower_bound { batch_size: 2 } } } }",
            ),
            "graph_lower_bound",
        ),
        (with("model_warmup { name: 'w' batch_size: 8 }"), "model_warmup.batch_size 8"),
        (with("instance_group { profile: ['1'] }"), "has only 1"),
        (with("version_policy { specific { versions: 2 } }"), "would serve version 2"),
        (with("cc_model_filenames { key: '8.9' value: 'l4.plan' }"), "load l4.plan"),
        (with("dynamic_baching {}"), "line 5: Triton has no field dynamic_baching; write dynamic_batching"),
        (with("input {"), "line 5: expected"),
    ];
    for (config, words) in cases {
        sandbox.write(PATH, config);
        sandbox.refuses("--onnx m.onnx --batch 4", 6, &[words]);
    }
    sandbox
        .write(PATH, with("cc_model_filenames { key: '7.5' value: 't4.plan' } field_of_a_later_triton: 1"));
    sandbox.provision("").ok().says("field_of_a_later_triton is unknown");
}

#[test]
fn a_fixed_dim_must_lie_in_the_range_and_int64_depends_on_the_version() {
    let mut sandbox = Sandbox::new();
    sandbox.model("m.onnx", &Onnx::default().input("x", "i64", "batch,seq").output("y", "f32", "other,3"));
    sandbox.write(PATH, CONFIG.replacen("TYPE_FP32", "TYPE_INT64", 1));
    sandbox.refuses("--onnx m.onnx --dim seq=4:8:16", 6, &["has 3", "4:8:16"]);
    sandbox.provision("--dim seq=1:8:16").ok();
    sandbox.tensorrt("8.6.1.6").refuses(
        "--onnx m.onnx --dim seq=3",
        6,
        &["x is TYPE_INT64, but the engine's is TYPE_INT32"],
    );
}

#[test]
fn tensors_that_a_scheduler_supplies_need_no_listing() {
    let sandbox = Sandbox::new();
    sandbox.model(
        "m.onnx",
        &Onnx::simple()
            .input("start", "i32", "batch,1")
            .input("h", "f32", "batch,2")
            .output("h2", "f32", "batch,2"),
    );
    sandbox.write(PATH, format!("{CONFIG}sequence_batching {{ control_input {{ name: 'start' }} state {{ input_name: 'h' output_name: 'h2' }} }}"));
    sandbox.provision("").ok();
}

#[test]
fn the_manifest_tunes_a_generated_config() {
    let sandbox = Sandbox::new();
    sandbox.model("m.onnx", &Onnx::adding("batch,seq", 1.0));
    sandbox.write("all.yaml", include_str!("../fixtures/tuned.yaml"));
    sandbox.run("--manifest all.yaml").ok();
    let config = sandbox.read("repo/m/config.pbtxt");
    insta::assert_snapshot!(&config[config.find("max_batch_size").unwrap()..]);
    sandbox.write(
        "bad.yaml",
        "models: { m: { onnx: m.onnx, dims: { seq: 8 }, extra_config: 'nonsense_field: 1' } }",
    );
    sandbox.refuses("--manifest bad.yaml", 6, &["the generated config", "nonsense_field"]);
}

#[test]
fn a_users_template_gets_our_two_fields_whatever_it_says() {
    let sandbox = Sandbox::new();
    sandbox.write("t.j2", "backend: \"tensorrt\"\nmax_batch_size: 999\ninput { name: {{ inputs[0].name | quote }} }\n{% include 'tuning' %}");
    let plan = sandbox.provision("--template t.j2").ok().plan();
    assert_eq!((sandbox.batch_of("m"), sandbox.served("m")), (4, plan));
    sandbox.write("t.j2", "{{ bacth }}");
    sandbox.refuses("--onnx m.onnx --template t.j2", 6, &["t.j2:1"]);
}

#[test]
fn a_config_edited_during_the_build_is_not_overwritten() {
    let sandbox = Sandbox::new();
    let build = sandbox.start("STANDIN_GATE=go --onnx m.onnx").until("RUNNING");
    sandbox.write(PATH, CONFIG);
    sandbox.write("go", "");
    build.finish().ok();
    assert!(sandbox.read(PATH).starts_with(&CONFIG.replace("size: 8", "size: 4")));
}
