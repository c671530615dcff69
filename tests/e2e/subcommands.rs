//! `init`, `inspect`, `doctor`, `schema` and `completions`.

use crate::support::*;

#[test]
fn init_writes_a_manifest_that_works() {
    let sandbox = Sandbox::new();
    sandbox.model(
        "models/minilm/onnx/model.onnx",
        &Onnx::adding("batch,sequence_length", 1.0).input("a: b", "i64", "batch,?"),
    );
    sandbox.model("models/true/m.onnx", &Onnx::adding("1,3", 1.0));
    sandbox.run("init").ok();
    insta::assert_snapshot!(sandbox.read("triton-provision.yaml"));
    assert_eq!(
        sandbox.run("--manifest triton-provision.yaml").ok().markers("ENGINE_MODEL"),
        ["m", "minilm", "m_2"]
    );
    sandbox.refuses("init", 1, &["--overwrite"]);
    sandbox.refuses("init cache -o -", 2, &["no .onnx file"]);
}

#[test]
fn inspect_shows_a_signature_or_a_header_with_its_record() {
    let sandbox = Sandbox::new();
    sandbox.run("inspect m.onnx").ok().says("input   x  FLOAT  [batch,3]");
    assert_eq!(
        sandbox.run("inspect m.onnx --json").json()[0]["outputs"][0]["shape"],
        serde_json::json!(["batch", 3])
    );
    sandbox.provision("--link copy").ok();
    sandbox
        .run("inspect repo/m/1/model.plan")
        .ok()
        .says("TensorRT 10.3.0.26 plan")
        .says("batch 1:4:4")
        .says("fp16, NVIDIA L4");
    sandbox.run("inspect repo/m/1/model.plan --cache-dir other").ok().says("no record");
    sandbox.write("junk.plan", "junk");
    sandbox.refuses("inspect junk.plan", 6, &["too short"]);
}

#[test]
fn doctor_shows_what_a_run_would_use_and_writes_nothing() {
    let sandbox = Sandbox::new();
    let run = sandbox.run("doctor --onnx m.onnx").ok();
    [
        "--gpu 'NVIDIA L4:8.9:58'",
        "TensorRT 10.3.0.26 at",
        "trtexec, tried first",
        "0 plans",
        "to be created",
        "no plan is cached yet",
    ]
    .iter()
    .for_each(|words| assert!(run.stdout.contains(words), "{words} is not in {}", run.stdout));
    assert_eq!(sandbox.list(""), ["m.onnx"]);

    sandbox.write("repo/.git/HEAD", "");
    sandbox.link("nowhere", "repo/gone");
    let run = sandbox.run("STANDIN_GPUS= PATH= doctor --json");
    let problems: Vec<_> =
        run.json().into_iter().filter(|it| it["level"] == "problem").map(|it| it["topic"].clone()).collect();
    assert_eq!(
        (run.status, problems),
        (1, ["gpu", "builder", "repository", "repository"].map(Into::into).to_vec())
    );
}

#[test]
fn completions_know_flags_and_subcommands() {
    for shell in ["bash", "zsh", "fish"] {
        Sandbox::new().run(&format!("completions {shell}")).ok().says("update-ensembles").says("prune");
    }
}
