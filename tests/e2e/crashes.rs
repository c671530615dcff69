//! A working repository never gets worse. Each scenario is killed, or fails with ENOSPC, EROFS and
//! EIO, at every step that changes a file, in turn.

use std::io::Write;

use crate::support::*;

/// What must hold at any instant: Triton could load every folder in the root.
fn check_loadable(sandbox: &Sandbox, had_model: bool) {
    let folders: Vec<String> =
        sandbox.list("repo").into_iter().filter(|name| name != ".triton-provision.lock").collect();
    assert!(folders.iter().all(|name| ["m", "pipeline", "post"].contains(&name.as_str())), "{folders:?}");
    if had_model || !folders.is_empty() {
        sandbox.served("m");
    }
    if folders.len() > 1 {
        assert!(sandbox.batch_of("pipeline") <= sandbox.batch_of("m").min(sandbox.batch_of("post")));
    }
}

fn check_tidy(sandbox: &Sandbox) {
    let is_leftover = |path: &str| {
        path.contains("/staging/") || path.contains(".staging.") || path.contains(".triton-provision.tmp")
    };
    let leftovers: Vec<_> =
        sandbox.state("").into_iter().filter(|it| is_leftover(it.0.to_str().unwrap())).collect();
    assert_eq!(leftovers, []);
    assert_eq!(
        sandbox.plans().len(),
        files_under(&sandbox.path("cache/.triton-provision/v1/families")).len(),
        "a plan has no record"
    );
}

fn at_every_step(name: &str, setup: impl Fn() -> Sandbox, line: &str) {
    let mut counts = Vec::new();
    for kind in ["abort", "ENOSPC", "EROFS", "EIO"] {
        for step in 1.. {
            let sandbox = setup();
            let had_model = sandbox.path("repo/m").exists();
            let run = sandbox.run(&format!("TRITON_PROVISION_TEST_FAULT={kind}:{step} {line}"));
            if !run.stderr.contains("injected fault") {
                run.ok();
                counts.push(step - 1);
                break;
            }
            eprintln!("{kind} at step {step}: {run:#?}");
            assert!(if kind == "abort" {
                run.status == -1
            } else {
                run.status == 0 || run.stderr.contains("ERROR: ")
            });
            check_loadable(&sandbox, had_model);
            if run.status == 0 && !run.markers("ENGINE_READY").is_empty() {
                assert_eq!(
                    sandbox.read(sandbox.served("m")),
                    sandbox.read(run.plan()),
                    "it reported success"
                );
            }
            let next = sandbox.run(line).ok();
            check_loadable(&sandbox, true);
            if !next.markers("ENGINE_READY").is_empty() {
                assert_eq!(sandbox.read(sandbox.served("m")), sandbox.read(next.plan()));
                assert_eq!(sandbox.read(default_plan(&sandbox)), sandbox.read(next.plan()));
            }
            check_tidy(&sandbox);
        }
    }
    assert!(counts.iter().all(|&count| count >= 5), "the fault hook is not compiled in");
    // Past the harness, since the manual quotes these.
    let line = format!("fault points in \"{name}\" (abort, ENOSPC, EROFS, EIO): {counts:?}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

fn default_plan(sandbox: &Sandbox) -> String {
    format!("repo/m/{}/model.plan", if sandbox.path("repo/m/2").exists() { 2 } else { 1 })
}

fn after(lines: &'static [&str]) -> impl Fn() -> Sandbox {
    move || {
        let sandbox = Sandbox::new();
        lines.iter().for_each(|line| drop(sandbox.provision(line).ok()));
        sandbox
    }
}

#[test]
fn a_first_start() {
    at_every_step("first start", Sandbox::new, "--onnx m.onnx");
}

#[test]
fn a_larger_batch_for_an_ensemble() {
    at_every_step(
        "ensemble up",
        crate::ensembles::with_pipeline,
        "--onnx m.onnx --batch 16 --update-ensembles",
    );
}

#[test]
fn a_smaller_batch_for_an_ensemble_with_copies() {
    at_every_step(
        "ensemble down",
        crate::ensembles::with_pipeline,
        "--onnx m.onnx --batch 2 --update-ensembles --link copy",
    );
}

#[test]
fn a_new_version_from_a_remote() {
    let setup = || {
        let mut sandbox = after(&["--batch 2"])();
        let remote = format!("file://{}/remote", sandbox.root.display());
        sandbox
            .set("TRITON_PROVISION_REMOTE", &remote)
            .provision("--batch 8 --push --cache-dir other --triton-repo other-repo")
            .ok();
        sandbox
    };
    at_every_step("new version from a remote", setup, "--onnx m.onnx --batch 8 --model-version 2");
}

#[test]
fn a_prune() {
    at_every_step("prune", after(&["--batch 1", "--batch 2", "--batch 3"]), "cache prune --max-size 0");
}

#[test]
fn provision_force_and_prune_race_at_random() {
    let seed: u64 = std::env::var("RACE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    let worker = |number: u64| {
        let mut state = seed.wrapping_mul(1000).wrapping_add(number);
        let mut below = |limit: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) % limit
        };
        for _ in 0..40 {
            let line = match below(4) {
                0 => "cache prune --max-size 0".to_owned(),
                1 => format!("--onnx m.onnx --batch {} --force", 1 + below(8)),
                _ => format!("--onnx m.onnx --batch {} --cache-max-size 0", 1 + below(8)),
            };
            let fault = if below(4) == 0 { format!("abort:{}", 1 + below(50)) } else { String::new() };
            let run = sandbox.run(&format!("TRITON_PROVISION_TEST_FAULT={fault} {line}"));
            assert!(
                run.status == 0 || run.stderr.contains("injected fault"),
                "seed {seed}: {line}: {run:#?}"
            );
            // Holding the publishers' lock makes config and links one snapshot. Pruning goes on meanwhile.
            let lock = std::fs::File::open(sandbox.path("repo/.triton-provision.lock")).unwrap();
            lock.lock().unwrap();
            check_loadable(&sandbox, true);
        }
    };
    std::thread::scope(|scope| (0..6).for_each(|number| drop(scope.spawn(move || worker(number)))));
    sandbox.provision("--force").ok();
    sandbox.run("cache prune").ok();
    sandbox.run("cache verify").ok();
    check_tidy(&sandbox);
}
