//! What each builder is told, and what happens when it misbehaves.

use std::os::unix::fs::PermissionsExt;

use crate::support::model::node;
use crate::support::*;

const EVERYTHING: &str = "--workspace 4GiB --optimization-level 5 --sparsity --tf32=false --refit --version-compatible \
    --hardware-compatibility ampere+ --plugin p.so --builder-arg=--maxAuxStreams=2";

const REQUESTS: [&str; 11] = [
    "--onnx m.onnx",
    "--onnx static.onnx --precision fp32",
    "--onnx text.onnx --batch 8 --min-batch 2 --opt-batch 4 --dim seq=1:16:32 --precision bf16",
    "--onnx m.onnx --precision fp32 EVERYTHING",
    "--onnx m.onnx --hardware-compatibility same-compute-capability",
    "--onnx m.onnx --precision int8 --batch 5",
    "--onnx m.onnx --precision int8 --calibration ranges",
    "--onnx quantized.onnx",
    "--onnx sized.onnx --shape-tensor shape=N,8:16:32",
    "--onnx text.onnx --minShapes='ids:0':1x2 --optShapes=ids:0:2x4 --maxShapes=ids:0:3x6",
    "--manifest profiles.yaml",
];

/// Each request with the builder's arguments, or the refusal.
fn transcript(sandbox: &Sandbox, extra: &str) -> String {
    sandbox.model("static.onnx", &Onnx::adding("1,3,8,8", 1.0));
    sandbox.model(
        "text.onnx",
        &Onnx::default().input("ids:0", "i64", "batch,seq").output("y", "f32", "batch,8"),
    );
    sandbox.model("quantized.onnx", &Onnx::simple().node(node("QuantizeLinear", &["x", "w"], "q")));
    sandbox.model("sized.onnx", &Onnx::simple().input("shape", "i32", "2"));
    sandbox.write("p.so", "");
    sandbox.write("ranges", "TRT-8601-EntropyCalibration2\n");
    sandbox.write(
        "profiles.yaml",
        "models: { two: { onnx: m.onnx, profiles: [{ batch: 2 }, { batch: { min: 3, max: 16 } }] } }",
    );
    let one = |request: &&str| {
        let run = sandbox.run(&format!("{} --force {extra}", request.replace("EVERYTHING", EVERYTHING)));
        let notes = run
            .stdout
            .lines()
            .filter(|line| line.starts_with("ENGINE_PRECISION") || line.starts_with("ENGINE_FAILED"));
        let mut lines: Vec<String> = notes.map(str::to_owned).collect();
        if run.status == 0 {
            let id = run
                .plan()
                .to_str()
                .unwrap()
                .rsplit_once("_b")
                .unwrap()
                .0
                .rsplit_once('.')
                .unwrap()
                .1
                .to_owned();
            let staging = format!("{}/cache/.triton-provision/v1/staging/{id}", sandbox.root.display());
            lines.push(
                sandbox
                    .last_arguments()
                    .replace(&staging, "<staging>")
                    .replace(&format!("{}/", sandbox.root.display()), ""),
            );
        }
        format!("$ {request}\n{}\n", lines.join("\n"))
    };
    REQUESTS.iter().map(one).collect::<Vec<_>>().join("\n")
}

#[test]
fn trtexec_gets_the_flags_of_its_version() {
    for version in ["8.6.1.6", "10.0.1.6", "10.3.0.26", "10.16.1.11", "11.1.0.106"] {
        insta::assert_snapshot!(
            format!("trtexec-{version}"),
            transcript(Sandbox::new().tensorrt(version), "")
        );
    }
}

#[test]
fn polygraphy_gets_the_same_recipes_and_the_same_keys() {
    let mut sandbox = Sandbox::new();
    // A stand-in that notes its arguments and writes a header for 10.3.0.26.
    let script = r#"#!/bin/sh
        echo "start $$ $*" >>"$STANDIN_LOG"
        while [ "$1" != -o ]; do shift; done
        printf 'ftrt%020d\012\003\000\032' 0 >"$2""#;
    sandbox.write("venv/bin/polygraphy", script);
    std::fs::set_permissions(sandbox.path("venv/bin/polygraphy"), PermissionsExt::from_mode(0o755)).unwrap();
    sandbox.set("VIRTUAL_ENV", "venv");
    insta::assert_snapshot!(transcript(&sandbox, "--builder polygraphy"));
    sandbox.provision("--builder trtexec").is("HIT_EXACT");
}

#[test]
fn the_stand_in_rejects_what_each_real_version_rejects() {
    let sandbox = Sandbox::new();
    sandbox.model("static.onnx", &Onnx::adding("1,3", 1.0));
    let shapes = |name: &str| format!("--minShapes={name}:1x3 --optShapes={name}:1x3 --maxShapes={name}:1x3");
    let cases = [
        ("8.6.1.6", "--onnx=m.onnx --bf16".to_owned(), "Unknown option: --bf16"),
        ("8.6.1.6", format!("--onnx=m.onnx --profile=0 {}", shapes("x")), "Unknown option: --profile"),
        ("10.0.1.6", "--onnx=m.onnx --int4".to_owned(), "Unknown option: --int4"),
        ("10.3.0.26", "--onnx=m.onnx --workspace=64".to_owned(), "Unknown option: --workspace"),
        ("10.3.0.26", "--onnx=m.onnx --fp16 --fp16".to_owned(), "Unknown option: --fp16"),
        ("10.3.0.26", "--onnx=m.onnx --fp8 --int8".to_owned(), "together"),
        (
            "10.3.0.26",
            "--onnx=m.onnx --hardwareCompatibilityLevel=sameComputeCapability".to_owned(),
            "Unknown hardware",
        ),
        ("10.3.0.26", format!("--onnx=m.onnx {}", shapes("w")), "Cannot find input tensor"),
        ("10.3.0.26", format!("--onnx=static.onnx {}", shapes("x")), "Static model"),
        ("11.1.0.106", "--onnx=m.onnx --fp16".to_owned(), "Unknown option: --fp16"),
    ];
    for (version, arguments, words) in cases {
        let program = STANDINS.join(version).join("trtexec");
        assert_eq!(
            Run::of(sandbox.program(program.to_str().unwrap()).args(arguments.split(' '))).says(words).status,
            1
        );
    }
}

#[test]
fn a_bad_build_is_exit_4_and_the_old_plan_is_still_served_and_still_a_hit() {
    let sandbox = Sandbox::new();
    let plan = sandbox.provision("").ok().plan();
    let modes = [
        ("fail", "Could not find any implementation"),
        ("crash", "SIGABRT"),
        ("nothing", "does not exist"),
        ("junk", "does not start like a TensorRT plan"),
        ("other-version", "is from TensorRT 10.3.0.27"),
    ];
    for (mode, words) in modes {
        let run = sandbox.provision(&format!("STANDIN_MODE={mode} --force")).fails(4, &[words, ".log"]);
        assert!(
            run.markers("ENGINE_FAILED")[0].starts_with("m 4 ") && run.markers("ENGINE_READY").is_empty()
        );
        assert!(!run.stderr.lines().any(|line| line.starts_with("ENGINE_")), "builder output is prefixed");
        assert_eq!((sandbox.served("m"), sandbox.plans().len()), (plan.clone(), 1));
        assert_eq!(sandbox.provision("").is("HIT_EXACT").plan(), plan);
    }
    let logs = files_under(&sandbox.path("cache/.triton-provision/v1/logs"));
    assert!(logs.iter().any(|log| {
        ["--saveEngine=", "forged", "&&&& FAILED"].iter().all(|words| sandbox.read(log).contains(words))
    }));
}

#[test]
fn a_shape_that_the_builder_makes_up_fails_the_build() {
    let sandbox = Sandbox::new();
    sandbox.model("m.onnx", &Onnx::simple().input("shape", "i32", "2"));
    sandbox.provision("").fails(4, &["--shape-tensor"]);
}

#[test]
fn a_silent_builder_leaves_the_marker_flushed_and_a_heartbeat() {
    let sandbox = Sandbox::new();
    let build = sandbox.start("STANDIN_GATE=go --onnx m.onnx").until("still building m with trtexec");
    assert!(build.output().starts_with("ENGINE_MODEL: m\nENGINE_CACHE: MISS"));
    sandbox.write("go", "");
    build.finish().ok();
}

#[test]
fn timings_are_kept_per_gpu_and_version_and_survive_a_killed_build() {
    let mut sandbox = Sandbox::new();
    sandbox.provision("").ok();
    sandbox.provision("STANDIN_MODE=crash --force").fails(4, &[]);
    sandbox.provision("--precision fp32").ok();
    sandbox.provision("STANDIN_GPUS=T4:7.5:40").ok();
    sandbox.tensorrt("10.3.0.30").provision("").ok();
    sandbox.tensorrt("10.3.0.26").provision("--batch 8").ok();
    assert_eq!(sandbox.events("timing"), ["0", "1", "1", "0", "0", "2"]);
}

#[test]
fn precision_steps_down_with_its_reason_on_hits_too_and_the_key_holds_the_effective_one() {
    let sandbox = Sandbox::new();
    sandbox.provision("--precision fp16").ok();
    let run = sandbox.provision("--precision int8").is("HIT_EXACT");
    assert_eq!(
        run.markers("ENGINE_PRECISION"),
        ["m requested=int8 effective=fp16 int8 needs Q/DQ nodes in the model or a calibration cache"]
    );
    sandbox.provision("STANDIN_GPUS=P4:6.1:20 --precision bf16").says("requested=bf16 effective=fp32");

    sandbox.write("m.calibration", "<html>");
    sandbox.refuses("--onnx m.onnx --precision int8", 6, &["not a TensorRT calibration cache"]);
    sandbox.write("m.calibration", "TRT-100300-EntropyCalibration2\nx: 3c010a14\n");
    assert!(
        sandbox.provision("--precision int8 --strict-precision").ok().markers("ENGINE_PRECISION").is_empty()
    );
    sandbox.write("m.calibration", "TRT-100300-EntropyCalibration2\nx: 3c010a15\n");
    sandbox.provision("--precision int8").is("MISS options-changed");
}
