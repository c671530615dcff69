//! A hit is never wrong: what is in the key, what is not, and which plans serve which requests.

use std::fs;

use triton_provisioner::onnx::wire::Message;

use crate::support::model::{external_tensor, node};
use crate::support::*;

#[test]
fn miss_hit_compatible_hit_and_force_print_their_markers() {
    let sandbox = Sandbox::new();
    let runs = ["--batch 8", "--batch 8", "--batch 2", "--batch 8 --force", "--batch 8"]
        .map(|line| sandbox.provision(line).ok());
    let mut transcript = runs.iter().map(|run| run.stdout.as_str()).collect::<Vec<_>>().join("\n");
    for (run, name) in [(&runs[0], "<first>"), (&runs[3], "<second>")] {
        let name_in_cache = run.plan().file_name().unwrap().to_str().unwrap().to_owned();
        assert!(
            run.plan().is_file()
                && name_in_cache.starts_with("m.onnx.")
                && name_in_cache.ends_with("_b8.plan")
        );
        transcript = transcript.replace(run.plan().to_str().unwrap(), name);
    }
    insta::assert_snapshot!(transcript);
    assert_eq!((sandbox.builds(), sandbox.plans().len()), (2, 2));
}

#[test]
fn a_retrained_model_with_the_same_name_size_and_mtime_misses() {
    let sandbox = Sandbox::new();
    let_files_settle();
    sandbox.provision("").is("MISS no-entry");
    sandbox.provision("").is("HIT_EXACT");
    assert!(sandbox.list("cache/.triton-provision/v1/memos").iter().any(|name| name.starts_with("onnx")));
    tamper(&sandbox.path("m.onnx"), |bytes| *bytes = Onnx::adding("batch,3", 2.0).bytes());
    let_files_settle();
    sandbox.provision("").is("MISS model-changed");
}

#[test]
fn a_model_replaced_during_its_build_is_never_cached() {
    let sandbox = Sandbox::new();
    let build = sandbox.start("STANDIN_GATE=go --onnx m.onnx").until("RUNNING");
    sandbox.model("m.onnx", &Onnx::adding("batch,3", 2.0));
    sandbox.write("go", "");
    build.finish().fails(4, &["m.onnx changed during the build"]);
    assert_eq!(sandbox.plans(), [""; 0]);
}

#[test]
fn content_is_the_key_and_names_are_not() {
    let sandbox = Sandbox::new();
    sandbox.model("a/model.onnx", &Onnx::adding("batch,3", 2.0));
    sandbox.model("b/model.onnx", &Onnx::adding("batch,3", 3.0));
    sandbox.model("renamed.onnx", &Onnx::adding("batch,3", 3.0));
    let a = sandbox.run("--onnx a/model.onnx --model a").is("MISS no-entry").plan();
    let b = sandbox.run("--onnx b/model.onnx --model b").is("MISS no-entry").plan();
    assert_ne!(a, b);
    assert_eq!(sandbox.run("--onnx renamed.onnx").is("HIT_EXACT").plan(), b);
}

#[test]
fn an_upgrade_misses_and_the_rollback_hits_the_first_plan() {
    let mut sandbox = Sandbox::new();
    let first = sandbox.provision("").ok().plan();
    sandbox.tensorrt("10.3.0.30").provision("").is("MISS tensorrt-changed");
    assert_eq!(sandbox.tensorrt("10.3.0.26").provision("").is("HIT_EXACT").plan(), first);
}

#[test]
fn kinds_of_gpu_live_side_by_side_and_twins_share_a_plan() {
    let mut sandbox = Sandbox::new();
    sandbox.set("STANDIN_GPUS", &format!("{L4};NVIDIA A10:8.6:72;{L4};NVIDIA L4:8.9:29"));
    sandbox.provision("").is("MISS no-entry");
    sandbox.provision("--device 1").is("MISS gpu-changed");
    assert!(sandbox.last_arguments().contains("--device=1"));
    sandbox.provision("--device 2").is("HIT_EXACT");
    sandbox.provision("--device 3").is("MISS gpu-changed");
    sandbox.provision("--device 1").is("HIT_EXACT");
    sandbox.provision("--hardware-compatibility ampere+").is("MISS gpu-changed");
    sandbox.provision("--hardware-compatibility ampere+ --device 1").is("HIT_EXACT");
}

#[test]
fn an_unknown_target_is_an_error_and_a_stated_one_never_labels_a_contradicting_build() {
    let sandbox = Sandbox::new();
    sandbox.refuses("STANDIN_GPUS= --onnx m.onnx", 1, &["cannot identify the GPU", "--gpu"]);
    sandbox.refuses("--onnx m.onnx --device 7", 1, &["no device 7"]);
    sandbox.refuses("--onnx m.onnx --tensorrt-lib .", 1, &["cannot find TensorRT"]);
    sandbox.refuses("--onnx m.onnx --tensorrt-lib m.onnx", 1, &["cannot ask"]);
    sandbox.refuses("--onnx m.onnx --tensorrt-version 10.3.0", 1, &["build number"]);
    sandbox.provision("--tensorrt-version 10.3.0.30").fails(5, &["this machine has 10.3.0.26"]);
    sandbox.provision("--gpu T4:7.5:40").fails(5, &["this machine has NVIDIA L4"]);
    sandbox.provision("").ok();
    // A hit needs no GPU, no TensorRT and no builder.
    Run::of(
        sandbox
            .command("PATH= LD_LIBRARY_PATH= --onnx m.onnx --tensorrt-version 10.3.0.26")
            .args(["--gpu", L4]),
    )
    .is("HIT_EXACT");
}

#[test]
fn every_build_option_is_in_the_key_but_their_order_is_not() {
    let sandbox = Sandbox::new();
    sandbox.write("a.so", "a");
    sandbox.write("b.so", "b");
    sandbox.provision("").ok();
    sandbox.provision("--precision fp32").is("MISS precision-changed");
    sandbox.provision("--optimization-level 3 --tf32 --builder trtexec --timeout 1h").is("HIT_EXACT");
    for option in [
        "--workspace 1G",
        "--optimization-level 5",
        "--sparsity",
        "--tf32=false",
        "--refit",
        "--version-compatible",
    ] {
        sandbox.provision(option).is("MISS options-changed");
    }
    let (one, two) =
        ("--plugin a.so --builder-arg=--avgTiming=2", "--plugin b.so --builder-arg=--maxAuxStreams=1");
    sandbox.provision(&format!("{one} {two}")).is("MISS options-changed");
    sandbox.provision(&format!("{two} {one}")).is("HIT_EXACT");
    sandbox.write("a.so", "c");
    sandbox.provision(&format!("{two} {one}")).is("MISS options-changed").says("plugins");
}

#[test]
fn a_compatible_plan_covers_every_axis_and_the_smallest_is_taken() {
    let sandbox = Sandbox::new();
    sandbox.model("m.onnx", &Onnx::adding("batch,4,h,w", 1.0));
    let smaller = sandbox.provision("--batch 4 --shape x=N,4,64,64").ok().plan();
    sandbox.provision("--batch 8 --shape x=N,4,64,64").is("MISS profile-not-covered");
    assert_eq!(sandbox.provision("--batch 2 --dim h=64 --dim w=64").is("HIT_COMPAT").plan(), smaller);
    assert_eq!(sandbox.batch_of("m"), 2);
    sandbox.provision("--batch 2 --shape x=N,4,67,120").is("MISS profile-not-covered");
    sandbox.provision("--batch 3 --shape x=N,4,64,64 --exact-only").is("MISS exact-only");
    sandbox.provision("--batch 32 --min-batch 9 --shape x=N,4,64,64").ok();
    sandbox.provision("--batch 16 --shape x=N,4,64,64").is("MISS profile-not-covered");
}

#[test]
fn damage_of_every_kind_is_a_miss_and_the_links_are_repaired() {
    let sandbox = Sandbox::new();
    let records = || files_under(&sandbox.path("cache/.triton-provision/v1/families"));
    let mut plan = sandbox.provision("").ok().plan();
    type Damage<'a> = &'a dyn Fn(&std::path::Path);
    let kinds: [(Damage<'_>, &str); 6] = [
        (&|plan| tamper(plan, |bytes| bytes.truncate(bytes.len() / 2)), "MISS corrupt"),
        (&|plan| tamper(plan, |bytes| flip_last_byte(bytes)), "MISS corrupt"),
        (&|plan| fs::remove_file(plan).unwrap(), "MISS corrupt"),
        (&|_| records().iter().for_each(|record| fs::remove_file(record).unwrap()), "MISS no-entry"),
        (
            &|_| sandbox.write(&records()[0], sandbox.read(&records()[0]).replace("[1,4,4]", "[1,4,9]")),
            "MISS corrupt",
        ),
        (&|_| fs::remove_dir_all(sandbox.path("cache")).unwrap(), "MISS no-entry"),
    ];
    for (damage, outcome) in kinds {
        damage(&plan);
        plan = sandbox.provision("").is(outcome).plan();
        assert_eq!(sandbox.served("m"), plan);
        sandbox.provision("").is("HIT_EXACT");
    }
}

#[test]
fn a_plan_that_rots_after_its_digest_was_remembered_is_caught() {
    let sandbox = Sandbox::new();
    let plan = sandbox.provision("").ok().plan();
    let_files_settle();
    sandbox.provision("").is("HIT_EXACT");
    tamper(&plan, |bytes| flip_last_byte(bytes));
    sandbox.provision("").is("MISS corrupt");
}

#[test]
fn external_weights_count_wherever_they_are_named() {
    let sandbox = Sandbox::new();
    let constant = |file| {
        node("Constant", &[], "c")
            .bytes(5, Message::default().bytes(1, "value").bytes(5, external_tensor("", file)))
    };
    let branch = Message::default().bytes(5, external_tensor("inner", "deep/branch.bin"));
    let model = (Onnx::simple()
        .initializer(external_tensor("top", "top.bin"))
        .node(constant("attribute.bin")))
    .node(node("If", &["x"], "i").bytes(5, Message::default().bytes(1, "then_branch").bytes(6, branch)))
    .function(constant("function.bin"));
    // The weights lie beside the link, not beside its target, as in a Hugging Face snapshot.
    sandbox.model("blobs/1234", &model);
    sandbox.link("../blobs/1234", "snapshot/m.onnx");
    let files = ["top.bin", "attribute.bin", "deep/branch.bin", "function.bin"]
        .map(|file| format!("snapshot/{file}"));
    files.iter().for_each(|file| sandbox.write(file, "1111"));
    sandbox.run("--onnx snapshot/m.onnx").is("MISS no-entry");
    assert!(sandbox.last_arguments().contains("snapshot/m.onnx"));
    for file in &files {
        sandbox.write(file, "22");
        sandbox.refuses("--onnx snapshot/m.onnx", 6, &[file, "truncated"]);
        fs::remove_file(sandbox.path(file)).unwrap();
        sandbox.refuses("--onnx snapshot/m.onnx", 6, &[file, "missing"]);
        sandbox.write(file, "2222");
        sandbox.run("--onnx snapshot/m.onnx").is("MISS model-changed");
    }
}

#[test]
fn no_build_makes_a_miss_exit_5() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.provision("--no-build").fails(5, &["not allowed"]).outcome(), "MISS no-entry");
    assert!(!sandbox.path("repo").exists());
    sandbox.provision("").ok();
    sandbox.provision("--no-build --batch 2").is("HIT_COMPAT");
    sandbox.provision("PATH= --batch 8").fails(5, &["trtexec: not found", "polygraphy: not found"]);
}
