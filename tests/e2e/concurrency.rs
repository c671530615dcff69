//! Many processes, several users, signals and kills.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;

use crate::support::*;

fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The stand-in builder and its child.
fn builder_pids(sandbox: &Sandbox) -> [String; 2] {
    eventually(|| !sandbox.events("child").is_empty());
    [sandbox.events("start")[0].split(' ').next().unwrap().to_owned(), sandbox.events("child").remove(0)]
}

fn start_together(sandbox: &Sandbox, count: usize, flags: &str) -> Vec<String> {
    let runs: Vec<_> =
        (0..count).map(|_| sandbox.start(&format!("STANDIN_GATE=go --onnx m.onnx {flags}"))).collect();
    eventually(|| runs.iter().filter(|run| run.output().contains("ENGINE_WAIT: m ")).count() == count - 1);
    sandbox.write("go", "");
    let runs: Vec<Run> = runs.into_iter().map(|run| run.finish().ok()).collect();
    assert!(runs.iter().all(|run| run.plan() == sandbox.served("m")));
    let mut outcomes: Vec<String> = runs.iter().map(Run::outcome).collect();
    outcomes.sort();
    outcomes.dedup();
    outcomes
}

#[test]
fn thirty_two_cold_starts_make_one_build() {
    let sandbox = Sandbox::new();
    assert_eq!(start_together(&sandbox, 32, ""), ["HIT_EXACT built-by-peer", "MISS no-entry"]);
    assert_eq!(sandbox.builds(), 1);
}

#[test]
fn eight_forced_replicas_build_once() {
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    assert_eq!(start_together(&sandbox, 8, "--force"), ["FORCE", "HIT_EXACT built-by-peer"]);
    assert_eq!(sandbox.builds(), 2);
}

#[test]
fn a_killed_holder_frees_its_waiters_and_leaves_no_builder_running() {
    let sandbox = Sandbox::new();
    let holder = sandbox.start("STANDIN_GATE=never STANDIN_MODE=stubborn --onnx m.onnx");
    let pids = builder_pids(&sandbox);
    let waiters: Vec<_> = (0..7).map(|_| sandbox.start("--onnx m.onnx").until("ENGINE_WAIT")).collect();
    holder.signal(Signal::SIGKILL);
    waiters.into_iter().for_each(|waiter| drop(waiter.finish().ok()));
    eventually(|| !pids.iter().any(|pid| is_running(pid)));
    assert_eq!((sandbox.builds(), sandbox.list("cache/.triton-provision/v1/staging")), (2, vec![]));
}

#[test]
fn a_hit_does_not_wait_for_a_forced_build_and_outlives_its_kill() {
    let sandbox = Sandbox::new();
    let plan = sandbox.provision("").ok().plan();
    let forced = sandbox.start("STANDIN_GATE=never --onnx m.onnx --force").until("RUNNING");
    sandbox.provision("").is("HIT_EXACT");
    drop(forced);
    assert_eq!((sandbox.served("m"), sandbox.provision("").is("HIT_EXACT").plan()), (plan.clone(), plan));
}

#[test]
fn a_signal_stops_the_builders_whole_group_and_exits_128_plus_n() {
    for (signal, status) in [(Signal::SIGTERM, 143), (Signal::SIGINT, 130)] {
        let sandbox = Sandbox::new();
        let build = sandbox.start("STANDIN_GATE=never STANDIN_MODE=stubborn --onnx m.onnx");
        let pids = builder_pids(&sandbox);
        let waiter = sandbox.start("--onnx m.onnx").until("ENGINE_WAIT");
        waiter.signal(signal);
        assert_eq!(waiter.finish().status, status);
        build.signal(signal);
        build.finish().fails(status, &["stopped by"]);
        eventually(|| !pids.iter().any(|pid| is_running(pid)));
        assert_eq!(sandbox.list("cache/.triton-provision/v1/staging"), [""; 0]);
    }
}

#[test]
fn signals_work_as_pid_1() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.program("unshare");
    command
        .args(["--map-root-user", "--pid", "--fork", "--kill-child", BINARY, "--onnx", "m.onnx"])
        .env("STANDIN_GATE", "never");
    let namespace = sandbox.spawn(&mut command).until("RUNNING");
    let id = namespace.child.id();
    let init: i32 = sandbox.read(format!("/proc/{id}/task/{id}/children")).trim().parse().unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(init), Signal::SIGTERM).unwrap();
    namespace.finish().fails(143, &["SIGTERM"]);
}

#[test]
fn the_timeout_bounds_a_build_and_a_wait() {
    let sandbox = Sandbox::new();
    sandbox.provision("STANDIN_GATE=never --timeout 300ms").fails(4, &["timed out", "--timeout"]);
    let _holder = sandbox.start("STANDIN_GATE=never --onnx m.onnx").until("RUNNING");
    assert_eq!(sandbox.provision("--timeout 300ms").fails(4, &["has held", "--timeout"]).outcome(), "");
}

#[test]
fn builds_take_turns_on_one_gpu_but_not_across_two() {
    let mut sandbox = Sandbox::new();
    sandbox.set("STANDIN_GPUS", &format!("{L4};{L4}"));
    let first = sandbox.start("STANDIN_GATE=go --onnx m.onnx").until("RUNNING");
    let second = sandbox
        .start("--onnx m.onnx --model b --precision fp32")
        .until("ENGINE_WAIT: b another build is using the GPU");
    assert!(!second.output().contains("ENGINE_CACHE"));
    sandbox.provision("--model c --precision bf16 --device 1").ok();
    assert_eq!(sandbox.builds(), 2);
    sandbox.write("go", "");
    [first, second].into_iter().for_each(|run| drop(run.finish().is("MISS no-entry")));
}

#[test]
fn without_locks_there_is_a_warning_and_every_run_is_still_right() {
    let sandbox = Sandbox::new();
    let runs: Vec<_> = (1..=6)
        .map(|n| {
            sandbox.start(&format!(
                "TRITON_PROVISION_TEST_FAULT=nolock STANDIN_GATE=go --onnx m.onnx --batch {n}"
            ))
        })
        .collect();
    eventually(|| sandbox.builds() == 6);
    sandbox.run("TRITON_PROVISION_TEST_FAULT=nolock cache prune --max-size 0").ok();
    sandbox.write("go", "");
    runs.into_iter().for_each(|run| assert!(run.finish().ok().says("has no locks").plan().is_file()));
    sandbox.served("m");
    sandbox.provision("--batch 6").is("HIT_EXACT");
}

#[test]
fn users_share_a_cache_whatever_their_umask() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("cache")).unwrap();
    std::fs::set_permissions(sandbox.path("cache"), PermissionsExt::from_mode(0o777)).unwrap();
    Run::of(sandbox.program("sh").args(["-c", "umask 077; exec $0 --onnx m.onnx", BINARY])).ok();
    for (path, ..) in sandbox.state("cache").into_iter().chain(sandbox.state("repo")) {
        let shared = path.starts_with(sandbox.path("cache"))
            && (path.is_dir() || path.to_str().unwrap().contains("lock"));
        let needed = if shared { 0o006 } else { 0o004 } | u32::from(path.is_dir());
        assert_eq!(path.metadata().unwrap().permissions().mode() & needed, needed, "{path:?}");
    }
    if std::os::unix::fs::MetadataExt::uid(&sandbox.root.metadata().unwrap()) != 0 {
        // The harness hides `eprintln!`, and this must be seen.
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            b"NOTE: only modes were checked; acting as other users needs root\n",
        );
        return;
    }
    // Other users may not be able to reach the build folder, so they get copies, and a builder in sh.
    let setup = format!(
        "cp {BINARY} {0}/10.3.0.26/libnvinfer.so.10 {0}/cuda/libcuda.so.1 .; mkdir -m 777 a b; chmod 755 trtexec",
        STANDINS.display()
    );
    let builder = "#!/bin/sh\necho '&&&& RUNNING [TensorRT v100300]'\n[ $1 = --help ] || printf 'ftrt%020d\\012\\003\\000\\032' 0 >${2#*=}";
    sandbox.write("trtexec", builder);
    Run::of(sandbox.program("sh").args(["-ec", &setup])).ok();
    let as_user = |uid: u32, line: &str| {
        let mut command = sandbox.program("./triton-provision");
        Run::of(
            command
                .uid(uid)
                .gid(uid)
                .env("PATH", &sandbox.root)
                .env("LD_LIBRARY_PATH", &sandbox.root)
                .args(line.split(' ')),
        )
    };
    assert!(!as_user(1001, "--onnx m.onnx --triton-repo a").is("HIT_EXACT").stderr.contains("WARNING"));
    as_user(1001, "--onnx m.onnx --triton-repo a --batch 8").is("MISS profile-not-covered");
    assert!(
        !as_user(1002, "--onnx m.onnx --triton-repo b --batch 8").is("HIT_EXACT").stderr.contains("WARNING")
    );
    Run::of(sandbox.program("sh").args(["-c", "rm -r a b"])).ok();
    as_user(1002, "cache prune --max-size 0").ok();
    assert_eq!(sandbox.plans().len(), 1);
}
