//! `cache list`, `verify`, `prune` and `import`.

use std::fs;
use std::time::{Duration, SystemTime};

use crate::support::*;

/// Builds each batch for a repository that is then deleted, so that nothing links the plan.
fn unlinked(sandbox: &Sandbox, lines: &[&str]) -> Vec<std::path::PathBuf> {
    let plans = lines
        .iter()
        .map(|line| sandbox.provision(&format!("{line} --triton-repo gone")).ok().plan())
        .collect();
    fs::remove_dir_all(sandbox.path("gone")).unwrap();
    plans
}

fn backdate(folder: &std::path::Path, days: u64) {
    let then = SystemTime::now() - Duration::from_secs(days * 86400);
    files_under(folder).iter().for_each(|path| fs::File::open(path).unwrap().set_modified(then).unwrap());
}

#[test]
fn list_gives_a_card_for_each_plan() {
    let sandbox = Sandbox::new();
    sandbox.run("cache list").ok().says("0 plans");
    sandbox.model("m.onnx", &Onnx::adding("batch,<b>&", 1.0));
    unlinked(&sandbox, &["--dim <b>&=1:8:16"]);
    let plan = sandbox.provision("--dim <b>&=1:8:16 --force").ok().plan();
    sandbox.provision("--dim <b>&=32:64:128 --triton-repo other").ok();
    sandbox
        .run("cache list")
        .ok()
        .says("fp16, NVIDIA L4:8.9:58, TensorRT 10.3.0.26")
        .says("(superseded)")
        .says("<b>& 1:8:16")
        .says("repo/m/1");

    let cards = sandbox.run("cache list --json --model m").json();
    let card = cards.iter().find(|card| card["plan"] == plan.to_str().unwrap()).unwrap();
    assert_eq!(card["profiles"], serde_json::json!([{ "x": [[1, 4, 4], [1, 8, 16]] }]));
    assert_eq!(
        (&card["size"], &card["links"][0]["folder"]),
        (&plan.metadata().unwrap().len().into(), &sandbox.path("repo/m/1").to_str().into())
    );
    assert_eq!(
        cards
            .iter()
            .filter(|card| card["superseded"] == true && card["links"] == serde_json::json!([]))
            .count(),
        1
    );

    let page = sandbox.run("cache list --html").ok().stdout;
    assert!(
        page.contains("&lt;b&gt;&amp;")
            && !page.contains("<b>&")
            && page.contains("not 17–31")
            && !page.contains("http://")
    );
}

#[test]
fn verify_reads_everything_and_sets_damage_aside_on_request() {
    let sandbox = Sandbox::new();
    let plans = unlinked(&sandbox, &["--batch 1", "--batch 2"]);
    sandbox.run("cache verify").ok();
    tamper(&plans[0], |bytes| flip_last_byte(bytes));
    sandbox.refuses("cache verify", 1, &["1 entries"]);
    sandbox.run("cache verify --set-aside").ok().says("does not match its recorded digest");
    assert!(
        !plans[0].exists()
            && plans[1].exists()
            && sandbox.list("cache/.triton-provision/v1/damaged").len() == 2
    );
    sandbox.run("cache verify").ok();
}

#[test]
fn prune_by_size_takes_the_least_recently_used_and_spares_links_and_strangers() {
    let sandbox = Sandbox::new();
    let linked = sandbox.provision("--batch 1").ok().plan();
    let plans = unlinked(&sandbox, &["--batch 2", "--batch 3", "--batch 4"]);
    backdate(&sandbox.path("cache/.triton-provision/v1/used"), 1);
    unlinked(&sandbox, &["--batch 2"]);
    let strangers =
        ["cache/old_b4.plan", "cache/x.0123456789abcdef_b4.plan", "cache/.triton-provision/v2/data"];
    strangers.iter().for_each(|path| sandbox.write(path, "theirs"));

    let line = format!("cache prune --max-size {}B", 2 * linked.metadata().unwrap().len());
    let before = sandbox.state("cache");
    assert_eq!(sandbox.run(&format!("{line} --dry-run --json")).json().len(), 2);
    assert_eq!(sandbox.state("cache"), before);
    sandbox.run(&line).ok();
    assert_eq!(plans.iter().map(|plan| plan.exists()).collect::<Vec<_>>(), [true, false, false]);
    sandbox.run("cache prune --max-size 0").ok();
    assert!(
        linked.exists() && !plans[0].exists() && strangers.iter().all(|path| sandbox.path(path).exists())
    );
}

#[test]
fn prune_by_age_and_of_superseded_plans() {
    let sandbox = Sandbox::new();
    let old = unlinked(&sandbox, &["--batch 1"]);
    backdate(&sandbox.path("cache/.triton-provision/v1/used"), 10);
    let new = unlinked(&sandbox, &["--batch 2", "--batch 2 --force"]);
    let exist = || [&old[0], &new[0], &new[1]].map(|plan| plan.exists());
    sandbox.run("cache prune").ok();
    assert_eq!(exist(), [true, true, true]);
    sandbox.run("cache prune --superseded").ok();
    assert_eq!(exist(), [true, false, true]);
    sandbox.run("cache prune --older-than 7d").ok();
    assert_eq!(exist(), [false, false, true]);
}

#[test]
fn a_link_in_another_container_protects_its_plan_until_the_pin_is_old() {
    let sandbox = Sandbox::new();
    let plan = sandbox.with_mounts("mkdir repo; mount -t tmpfs none repo; exec $0 --onnx m.onnx").ok().plan();
    sandbox.run("cache list").says("not visible from here");
    sandbox.run("cache prune --max-size 0").ok();
    assert!(plan.exists());
    backdate(&sandbox.path("cache/.triton-provision/v1/pins"), 31);
    sandbox.run("cache prune --max-size 0").ok();
    assert_eq!((plan.exists(), sandbox.list("cache/.triton-provision/v1/pins")), (false, vec![]));
}

#[test]
fn containers_that_reuse_a_mount_namespace_and_a_path_do_not_prune_each_others_plans() {
    let sandbox = Sandbox::new();
    let script = "mkdir a b repo; for it in a:fp32 b:fp16; do
        mount --bind ${it%:*} repo; $0 --onnx m.onnx --precision ${it#*:} --cache-max-size 0; umount repo; done";
    sandbox.with_mounts(script).ok();
    assert!(["a", "b"].iter().all(|volume| sandbox.path(volume).join("m/1/model.plan").exists()));
}

#[test]
fn pruning_never_brings_back_a_plan_that_was_forced_out() {
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    let forced = unlinked(&sandbox, &["--force"]).remove(0);
    sandbox.run("cache prune --max-size 0").ok();
    assert_eq!(sandbox.provision("").is("HIT_EXACT").plan(), forced);
}

#[test]
fn a_plan_that_is_obtained_but_not_yet_linked_is_spared() {
    let sandbox = Sandbox::new();
    unlinked(&sandbox, &[""]);
    sandbox.write("m.yaml", "models: { m: { onnx: m.onnx }, slow: { onnx: m.onnx, precision: fp32 } }");
    let run = sandbox.start("STANDIN_GATE=go --manifest m.yaml").until("RUNNING");
    sandbox.run("cache prune --max-size 0 --pin-age 0").ok();
    sandbox.write("go", "");
    assert_eq!(run.finish().ok().plan(), sandbox.served("m"));
}

#[test]
fn the_size_cap_applies_after_builds_only() {
    let sandbox = Sandbox::new();
    unlinked(&sandbox, &["--batch 1", "--batch 2"]);
    sandbox.provision("--batch 2 --cache-max-size 0").is("HIT_EXACT");
    assert_eq!(sandbox.plans().len(), 2);
    sandbox.provision("--batch 3 --cache-max-size 0").ok().says("over its cap");
    assert!(sandbox.plans().len() == 2 && !sandbox.plans().iter().any(|name| name.ends_with("_b1.plan")));
}

#[test]
fn a_scripts_plan_is_adopted_only_when_asked_and_only_if_it_could_load() {
    let mut sandbox = Sandbox::new();
    let built = sandbox.provision("--batch 8 --cache-dir script --triton-repo script-repo").ok().plan();
    sandbox.write("cache/m.onnx_b8.plan", fs::read(built).unwrap());
    let before = sandbox.state("cache/m.onnx_b8.plan");
    sandbox.provision("--batch 8 --no-build").fails(5, &[]);
    let import = "cache import cache/m.onnx_b8.plan --onnx m.onnx --batch 8";
    sandbox.tensorrt("10.3.0.30").run(import).fails(6, &["is from TensorRT 10.3.0.26"]);
    sandbox.tensorrt("10.3.0.26").run(import).ok();
    sandbox.provision("--batch 4 --no-build").is("HIT_COMPAT");
    assert_eq!(sandbox.run("cache list --json").json()[0]["origin"], "imported");
    assert_eq!(sandbox.state("cache/m.onnx_b8.plan"), before);
}
