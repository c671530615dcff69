//! What lands in the repository, and what is left alone.

use std::fs;

use crate::support::model::node;
use crate::support::*;

fn body(sandbox: &Sandbox, run: &Run) -> String {
    let id = run.plan().to_str().unwrap().rsplit_once("_b").unwrap().0.rsplit_once('.').unwrap().1.to_owned();
    sandbox.read("repo/m/config.pbtxt").split_once('\n').unwrap().1.replace(&id, "<id>")
}

#[test]
fn types_follow_the_engine_and_names_stay_text() {
    let mut sandbox = Sandbox::new();
    let model = Onnx::adding("batch,seq,3", 1.0).input("ids", "i64", "batch").input("w", "f32", "1").output(
        "a\"\n} é",
        "f64",
        "batch,?",
    );
    sandbox.model("m.onnx", &model);
    insta::assert_snapshot!(body(&sandbox, &sandbox.provision("--dim seq=16").ok()));
    let run = sandbox.tensorrt("8.6.1.6").provision("--dim seq=16").ok();
    assert!(body(&sandbox, &run).contains("name: \"ids\"\n    data_type: TYPE_INT32"));
}

#[test]
fn a_static_model_gets_no_shapes_no_batching_and_full_dims() {
    let sandbox = Sandbox::new();
    sandbox.model("m.onnx", &Onnx::adding("1,3,8,8", 1.0));
    let run = sandbox.provision("").ok().says("MISS m.onnx b1 ");
    assert!(!sandbox.last_arguments().contains("Shapes") && !run.stderr.contains("WARNING"));
    assert!(sandbox.batch_of("m") == 0 && body(&sandbox, &run).contains("dims: [ 1, 3, 8, 8 ]"));
}

#[test]
fn an_output_that_is_not_per_request_turns_batching_off_with_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.model("m.onnx", &Onnx::simple().output("boxes", "f32", "detections,6"));
    let run = sandbox.provision("").ok().says("axis 0 of boxes").says("--batching on");
    assert!(sandbox.batch_of("m") == 0 && body(&sandbox, &run).contains("dims: [ -1, 6 ]"));
    sandbox.provision("--batching on").is("HIT_EXACT");
    assert_eq!(sandbox.batch_of("m"), 4);
}

#[test]
fn an_input_that_is_also_an_output_takes_its_engine_name() {
    let sandbox = Sandbox::new();
    sandbox.model(
        "m.onnx",
        &Onnx::default().input("s", "f32", "b,2").output("s", "f32", "b,2").node(node("Relu", &["s"], "r")),
    );
    assert!(body(&sandbox, &sandbox.provision("").ok()).contains("name: \"__s\""));
}

#[test]
fn a_run_with_nothing_to_change_writes_nothing_and_never_touches_the_plan() {
    let sandbox = Sandbox::new();
    for link in ["absolute", "relative", "copy"] {
        let line = format!("--link {link} --link-onnx");
        let plan = sandbox.provision(&line).ok().plan();
        let before = (sandbox.state("repo"), sandbox.state(plan.to_str().unwrap()));
        sandbox.provision(&line).is("HIT_EXACT");
        assert_eq!((sandbox.state("repo"), sandbox.state(plan.to_str().unwrap())), before);
    }
    assert_eq!(sandbox.list("repo"), [".triton-provision.lock", "m"]);
    assert_eq!(sandbox.read("repo/m/1/model.onnx"), sandbox.read("m.onnx"));
}

#[test]
fn links_serve_a_cache_that_is_mounted_elsewhere_or_not_at_all() {
    let sandbox = Sandbox::new();
    let plan = sandbox.provision("").ok().plan();
    assert_eq!(sandbox.path("repo/m/1/model.plan").read_link().unwrap(), plan);
    let bytes = sandbox.read(&plan);
    sandbox.provision("--link relative").ok();
    fs::create_dir(sandbox.path("moved")).unwrap();
    ["repo", "cache"]
        .iter()
        .for_each(|folder| fs::rename(sandbox.path(folder), sandbox.path("moved").join(folder)).unwrap());
    assert_eq!(sandbox.read("moved/repo/m/1/model.plan"), bytes);

    sandbox.provision("--link copy --cache-dir moved/cache").is("HIT_EXACT");
    tamper(&sandbox.served("m"), |bytes| flip_last_byte(bytes));
    sandbox.provision("--link copy --cache-dir moved/cache").is("HIT_EXACT");
    fs::remove_dir_all(sandbox.path("moved")).unwrap();
    assert_eq!(
        [sandbox.read(sandbox.served("m")), sandbox.read("repo/m/1/model.plan")],
        [bytes.clone(), bytes]
    );
}

#[test]
fn the_previous_plan_stays_linked_for_a_load_in_flight_and_older_ones_go() {
    let sandbox = Sandbox::new();
    let plans = [2, 4, 8].map(|batch| sandbox.provision(&format!("--batch {batch}")).ok().plan());
    let mut linked: Vec<_> = sandbox
        .list("repo/m/1")
        .iter()
        .map(|name| sandbox.path("repo/m/1").join(name).read_link().unwrap())
        .collect();
    linked.sort_by_key(|plan| plans.iter().position(|known| known == plan));
    assert_eq!(linked, [plans[1].clone(), plans[2].clone(), plans[2].clone()]);
}

#[test]
fn a_higher_version_folder_would_hide_ours() {
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    sandbox.write("repo/m/2/model.plan", "old");
    sandbox.refuses("--onnx m.onnx", 6, &["Triton would serve version 2"]);
    let plan = sandbox.provision("--model-version 3 --batch 8").ok().plan();
    assert_eq!(sandbox.served("m"), plan);
}

#[test]
fn link_onnx_never_replaces_a_real_file() {
    let sandbox = Sandbox::new();
    sandbox.model("repo/m/1/model.onnx", &Onnx::adding("batch,3", 2.0));
    sandbox.refuses("--onnx m.onnx --link-onnx", 6, &["would replace"]);
    sandbox.run("--onnx repo/m/1/model.onnx --model m --link-onnx").ok();
    assert!(!sandbox.path("repo/m/1/model.onnx").is_symlink());
}

#[test]
fn read_only_mounts_serve_hits_and_refuse_misses_before_building() {
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    let_files_settle();
    let run = |folders: &str, flags: &str| {
        sandbox.with_mounts(&format!(
            "for it in {folders}; do mount --bind -o ro $it $it; done; exec $0 --onnx m.onnx {flags}"
        ))
    };
    assert!(!run("repo cache", "").is("HIT_EXACT").stderr.contains("WARNING"));
    run("cache", "--batch 8").fails(5, &["Read-only file system"]);
    run("repo", "--batch 8").fails(1, &["make the repository writable"]);
    run("repo", "--batch 2").fails(1, &["make it writable"]);
    assert_eq!((sandbox.builds(), sandbox.batch_of("m")), (1, 4));
}

#[test]
fn a_nearly_full_cache_is_refused_before_building() {
    let sandbox = Sandbox::new();
    sandbox
        .with_mounts("mkdir cache; mount -t tmpfs -o size=1m none cache; exec $0 --onnx m.onnx")
        .fails(5, &["free", "cache prune"]);
    assert_eq!(sandbox.builds(), 0);
}

#[test]
fn a_repository_that_is_a_mount_of_its_own_is_filled_in_place() {
    let sandbox = Sandbox::new();
    sandbox.with_mounts("mkdir repo; mount --bind repo repo; exec $0 --onnx m.onnx").ok();
    sandbox.served("m");
    assert_eq!(sandbox.list(""), ["builds.log", "cache", "m.onnx", "repo"]);
}
