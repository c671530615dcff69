//! An ensemble is never left asking for more than a member gives.

use crate::support::*;

/// `pipeline` = `m`, then the Python model `post`, all at batch 8.
pub fn with_pipeline() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.provision("--batch 8").ok();
    let steps = "ensemble_scheduling {
        step { model_name: 'm' input_map { key: 'x' value: 'x' } output_map { key: 'y' value: 'between' } }
        step { model_name: 'post' input_map { key: 'x' value: 'between' } output_map { key: 'y' value: 'y' } } }";
    sandbox.write("repo/pipeline/config.pbtxt", CONFIG.replace("tensorrt_plan", "ensemble") + steps);
    sandbox.write("repo/pipeline/1/.keep", "");
    sandbox.write("repo/post/config.pbtxt", CONFIG.replace("platform: \"tensorrt_plan", "backend: \"python"));
    sandbox.write("repo/post/1/model.py", "");
    sandbox
}

#[test]
fn a_smaller_member_is_refused_unless_the_ensemble_may_follow() {
    let sandbox = with_pipeline();
    let batches = || ["pipeline", "m", "post"].map(|model| sandbox.batch_of(model));
    sandbox.refuses("--onnx m.onnx --batch 4", 6, &["the ensemble pipeline", "--update-ensembles"]);
    sandbox.provision("--batch 12").ok();
    assert_eq!(batches(), [8, 12, 8]);
    for batch in [4, 16] {
        sandbox.provision(&format!("--batch {batch} --update-ensembles")).ok();
        assert_eq!(batches(), [batch; 3]);
    }
    let before = sandbox.state("repo");
    sandbox.provision("--batch 16 --update-ensembles").is("HIT_EXACT");
    assert_eq!(sandbox.state("repo"), before);
}

#[test]
fn a_member_must_keep_the_types_shapes_and_names_along_its_edges() {
    let sandbox = with_pipeline();
    let cases = [
        (
            Onnx::default().input("x", "f32", "b,3").output("y", "i64", "b,3"),
            "between would be TYPE_INT64 here but TYPE_FP32 in post",
        ),
        (Onnx::adding("b,5", 1.0), "x would be [-1, 5] here but [-1, 3] in pipeline"),
        (Onnx::default().input("x", "f32", "b,3").output("z", "f32", "b,3"), "uses its output y"),
        (Onnx::simple().input("mask", "f32", "batch,3"), "does not feed its input mask"),
    ];
    for (model, words) in cases {
        sandbox.model("m.onnx", &model);
        sandbox.refuses("--onnx m.onnx --batch 8 --update-ensembles", 6, &["the ensemble pipeline", words]);
    }
}

#[test]
fn a_step_that_pins_a_version_must_go_on_finding_it() {
    let sandbox = with_pipeline();
    let path = "repo/pipeline/config.pbtxt";
    sandbox.write(path, sandbox.read(path).replace("model_name: 'm'", "model_name: 'm' model_version: 1"));
    sandbox.provision("--batch 8").ok();
    sandbox.refuses("--onnx m.onnx --batch 8 --model-version 2", 6, &["asks for its version 1, not 2"]);
}

#[test]
fn a_batch_that_auto_complete_supplies_counts_too() {
    let sandbox = with_pipeline();
    std::fs::remove_file(sandbox.path("repo/post/config.pbtxt")).unwrap();
    sandbox.provision("--batch 16 --update-ensembles").ok().says("held at batch 8 by post");
    assert_eq!(sandbox.batch_of("pipeline"), 8);
    sandbox.write("repo/m/config.pbtxt", "platform: 'tensorrt_plan'");
    sandbox.refuses("--onnx m.onnx --batch 2", 6, &["cannot serve at 2"]);
}
