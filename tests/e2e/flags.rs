//! Flags, variables, markers and `exec`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

#[test]
fn a_batch_is_a_plain_positive_number() {
    let sandbox = Sandbox::new();
    for batch in ["0", "-1", "abc", "4.0", "18446744073709551620"] {
        sandbox.refuses(&format!("--onnx m.onnx --batch {batch}"), 1, &["--batch", "whole number"]);
    }
    sandbox.provision("--batch 08").says("MISS m.onnx b8 ");
}

#[test]
fn usage_errors_exit_1() {
    let sandbox = Sandbox::new();
    sandbox.model("model.onnx", &Onnx::simple());
    let cases = [
        ("", "--onnx, --find or --manifest"),
        ("--onnx m.onnx --bacth 4", "--batch"),
        ("--onnx m.onnx --force --no-build", "contradict"),
        ("TRITON_REPO= --onnx m.onnx", "--triton-repo"),
        ("--onnx model.onnx", "--model"),
        ("--onnx m.onnx --model ../up", "letters, digits"),
        ("--onnx m.onnx --batch 4 --opt-batch 8", "--opt-batch"),
        ("--onnx m.onnx --builder-arg=--int8", "use --precision"),
        ("--onnx m.onnx --push", "no remote to push to"),
        ("FORCE_ENGINE_REBUILD=maybe --onnx m.onnx", "from the variable FORCE_ENGINE_REBUILD"),
        ("cache", "command is missing"),
    ];
    cases.iter().for_each(|(line, words)| sandbox.refuses(line, 1, &[words]));
}

#[test]
fn switches_read_as_scripts_set_them() {
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    for (values, outcome) in [(["1", "true", "YES"], "FORCE"), (["0", "false", ""], "HIT_EXACT")] {
        values
            .iter()
            .for_each(|value| drop(sandbox.provision(&format!("FORCE_ENGINE_REBUILD={value}")).is(outcome)));
    }
    sandbox.provision("FORCE_ENGINE_REBUILD=1 --force=false").is("HIT_EXACT");
    sandbox.provision("ENGINE_EXACT_MATCH_ONLY=1 --batch 2").is("MISS exact-only");
}

#[test]
fn a_flag_beats_a_variable_beats_the_manifest_beats_the_config() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/m/config.pbtxt", CONFIG);
    sandbox.write("bare.yaml", "models: { m: { onnx: m.onnx } }");
    sandbox.write("seven.yaml", "models: { m: { onnx: m.onnx, batch: 7 } }");
    let lines = [
        ("--manifest bare.yaml", 8),
        ("TRITON_PROVISION_MANIFEST=seven.yaml", 7),
        ("TRITON_PROVISION_BATCH=6 --manifest seven.yaml", 6),
        (
            "TRITON_PROVISION_BATCH=6 TRITON_PROVISION_VERSION=1.2 --manifest seven.yaml --batch 9 --batch=5",
            5,
        ),
    ];
    for (line, batch) in lines {
        sandbox.run(line).ok();
        assert_eq!(sandbox.batch_of("m"), batch, "{line}");
    }
}

#[test]
fn storage_gives_the_default_folders_and_xdg_stands_in_for_it() {
    let sandbox = Sandbox::new();
    sandbox.model("store/resources/deep/net.onnx", &Onnx::simple());
    assert!(
        sandbox
            .run("ENGINE_CACHE_DIR= STORAGE=store --find net.onnx")
            .ok()
            .plan()
            .starts_with(sandbox.path("store/engines"))
    );
    let expected = if std::path::Path::new("/opt/storage").is_dir() {
        "/opt/storage/engines".into()
    } else {
        sandbox.path("home/.cache/triton-provision")
    };
    sandbox.provision("ENGINE_CACHE_DIR= --dry-run").ok().says(expected.to_str().unwrap());
}

#[test]
fn any_file_name_works_and_markers_stay_one_line_each() {
    let sandbox = Sandbox::new();
    let long = format!("{}.onnx", "x".repeat(245));
    let names: [(&[u8], &str); 4] = [
        (b"net [v2] 100%.onnx", "net%20[v2]%20100%25.onnx"),
        (b"a\nENGINE_READY: b.onnx", "a%0AENGINE_READY:%20b.onnx"),
        (b"caf\xe9.onnx", "caf%E9.onnx"),
        (long.as_bytes(), &long),
    ];
    for (index, (name, stem)) in names.into_iter().enumerate() {
        sandbox.model(OsStr::from_bytes(name), &Onnx::adding("batch,3", index as f32));
        let run = Run::of(sandbox.command("--onnx").arg(OsStr::from_bytes(name)))
            .is("MISS no-entry")
            .says(&format!("MISS {stem} b4 -> "));
        assert!(run.stdout.lines().count() == 4 && run.plan().is_file(), "{run:#?}");
        assert!(!run.stderr.lines().any(|line| line.starts_with("ENGINE_")), "{run:#?}");
    }
}

#[test]
fn json_replaces_the_markers() {
    let sandbox = Sandbox::new();
    let run = sandbox.provision("--json --precision int8").ok();
    let events = run.json();
    assert!(events.iter().all(|event| event["v"] == 1) && !run.stderr.contains("RESOLVE"));
    assert_eq!(
        Vec::from_iter(events.iter().map(|it| it["event"].as_str().unwrap())),
        ["resolve_ok", "decision", "reason", "precision", "ready"]
    );
    assert_eq!(
        (&events[1]["decision"], &events[1]["plan"], &events[3]["effective"]),
        (&"MISS".into(), &events[4]["plan"], &"fp16".into())
    );
    let failure = sandbox.run("--json --onnx gone.onnx --model g").fails(2, &[]).json().pop().unwrap();
    assert_eq!(
        (&failure["event"], &failure["model"], &failure["status"]),
        (&"failed".into(), &"g".into(), &2.into())
    );
}

#[test]
fn a_dry_run_decides_but_writes_and_starts_nothing() {
    let sandbox = Sandbox::new();
    sandbox.run("--onnx m.onnx --dry-run -- /bin/false").is("MISS no-entry");
    assert_eq!(sandbox.list(""), ["m.onnx"]);
    sandbox.provision("").ok();
    let_files_settle();
    let before = sandbox.state("");
    assert_eq!(
        sandbox
            .provision("--dry-run --batch 2")
            .is("HIT_COMPAT")
            .says("would publish")
            .markers("ENGINE_READY"),
        [""; 0]
    );
    sandbox.provision("--dry-run --batch 8 --no-build").fails(5, &[]);
    assert_eq!(sandbox.state(""), before);
}

#[test]
fn the_command_takes_over_the_process_only_after_success() {
    let sandbox = Sandbox::new();
    let script = "echo pid=$$ ignored=$(grep SigIgn /proc/$$/status | cut -f2) locks=$(ls -l /proc/$$/fd | grep -c lock); exit 42";
    let server = sandbox.spawn(sandbox.command("--onnx m.onnx -- sh -c").arg(script));
    let id = server.child.id();
    let run = server.finish().says(&format!("pid={id} ")).says(" locks=0");
    let ignored = u64::from_str_radix(&run.stdout.split_once("ignored=").unwrap().1[..16], 16).unwrap();
    assert_eq!((run.status, ignored >> 12 & 1), (42, 0), "SIGPIPE must not stay ignored");
    assert!(!sandbox.run("--onnx gone.onnx -- echo started").fails(2, &[]).stdout.contains("started"));
    sandbox.run("--onnx m.onnx -- no-such-server").fails(1, &["no-such-server cannot be started"]);
}

#[test]
fn a_closed_stdout_does_not_stop_a_run() {
    let sandbox = Sandbox::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(
        sandbox
            .command("--onnx m.onnx")
            .stdout(writer)
            .stderr(std::process::Stdio::null())
            .status()
            .unwrap()
            .success()
    );
    sandbox.served("m");
}
