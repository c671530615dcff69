//! The remote tier on folders and on a stand-in web server. `tests/python/test_s3.py` has the real S3 server.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::http::{Manner, serve};
use crate::support::*;

/// A sandbox whose remote is the folder `remote`, which holds a b8 plan from another node.
fn with_remote(variables: &str) -> Sandbox {
    let mut sandbox = Sandbox::new();
    let url = format!("file://{}/remote", sandbox.root.display());
    sandbox.set("TRITON_PROVISION_REMOTE", &url);
    on(&sandbox, "first", &format!("{variables} --batch 8 --push")).is("MISS no-entry");
    sandbox
}

fn node(name: &str, line: &str) -> String {
    format!("{line} --onnx m.onnx --cache-dir {name}/cache --triton-repo {name}/repo")
}

fn on(sandbox: &Sandbox, name: &str, line: &str) -> Run {
    sandbox.run(&node(name, line))
}

fn stored(sandbox: &Sandbox, kind: &str) -> Vec<std::path::PathBuf> {
    files_under(&sandbox.path("remote"))
        .into_iter()
        .filter(|path| path.parent().unwrap().ends_with(kind))
        .collect()
}

#[test]
fn the_order_is_local_exact_local_compatible_remote_exact_remote_compatible() {
    let sandbox = with_remote("");
    on(&sandbox, "first", "--batch 2 --exact-only --push").ok();
    on(&sandbox, "a", "--batch 2 --no-build").is("HIT_EXACT remote");
    sandbox.provision("--batch 4 --dry-run").is("HIT_COMPAT remote");
    assert!(!sandbox.path("cache").exists());
    let plan = sandbox.provision("--batch 4").is("HIT_COMPAT remote").plan();
    assert_eq!(sandbox.served("m"), plan);
    sandbox.provision("--batch 2").is("HIT_COMPAT");
    sandbox.provision("--batch 16").is("MISS profile-not-covered");
    assert_eq!((sandbox.builds(), stored(&sandbox, "plans").len()), (3, 2), "nothing is pushed unasked");
}

#[test]
fn a_forced_push_takes_the_older_plans_place() {
    let sandbox = with_remote("");
    let newer = on(&sandbox, "second", "--batch 8 --force --push").is("FORCE").plan();
    assert_eq!(
        sandbox.read(sandbox.provision("--batch 8").is("HIT_EXACT remote").plan()),
        sandbox.read(newer)
    );
}

#[test]
fn a_pushed_folder_serves_over_plain_http_and_a_local_hit_makes_no_request() {
    for manner in [Manner::Proper, Manner::IgnoresRanges, Manner::BreaksOffOnce] {
        let sandbox = with_remote("STANDIN_BYTES=40000000");
        let (empty, server) = (serve(sandbox.path("nothing"), manner), serve(sandbox.root.clone(), manner));
        let line = format!("--batch 4 --remote {} --remote {}/remote", empty.url, server.url);
        sandbox.provision(&line).is("HIT_COMPAT remote");
        let requests = std::mem::take(&mut *server.requests.lock().unwrap());
        assert!(
            requests.iter().all(|head| head.starts_with("get "))
                && requests.iter().any(|head| head.contains("range: bytes=16777216-"))
        );
        sandbox.provision(&line).is("HIT_COMPAT");
        assert_eq!(server.requests.lock().unwrap().iter().filter(|head| !head.contains("range:")).count(), 0);
    }
}

#[test]
fn google_and_azure_urls_reach_their_objects_even_without_the_right_to_list() {
    let sandbox = with_remote("");
    sandbox.link("../remote", "bucket/prefix");
    let endpoint = serve(sandbox.root.clone(), Manner::Proper).url;
    // Unsigned, so that neither client looks for credentials anywhere.
    let google = format!("gs://bucket/prefix?skip_signature=true&base_url={endpoint}");
    let azure = format!("az://bucket/prefix?skip_signature=true&account_name=a&endpoint={endpoint}");
    for (name, url) in [("google", google), ("azure", azure)] {
        on(&sandbox, name, &format!("--no-build --remote {url}")).is("HIT_COMPAT remote");
    }
}

#[test]
fn a_hub_gets_its_token_and_no_output_or_record_does() {
    let sandbox = with_remote("");
    sandbox.link("../../../../remote", "hub/owner/plans/resolve/v2");
    let hub = serve(sandbox.path("hub"), Manner::Proper);
    let run = sandbox
        .provision(&format!("HF_TOKEN=hf_secret HF_ENDPOINT={} --remote hf://owner/plans@v2", hub.url))
        .is("HIT_COMPAT remote");
    assert!(hub.requests.lock().unwrap().iter().all(|head| head.contains("authorization: bearer hf_secret")));

    let with_password = hub.url.replace("://", "://me:my_secret@");
    let private =
        on(&sandbox, "b", &format!("--remote {with_password}/owner/plans/resolve/v2?sig=url_secret"))
            .is("HIT_COMPAT remote");
    assert!(hub.requests.lock().unwrap().pop().unwrap().contains("authorization: basic"));
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let failed = on(&sandbox, "c", &format!("--remote http://me:my_secret@{closed}/x?sig=url_secret"))
        .ok()
        .says("going on without it");
    let written: String = ["cache", "b", "c"]
        .iter()
        .flat_map(|it| files_under(&sandbox.path(it)))
        .map(|path| sandbox.read(path))
        .collect();
    assert!(!format!("{run:?}{private:?}{failed:?}{written}").contains("_secret"));
}

#[test]
fn a_damaged_truncated_or_malformed_object_is_a_warning_and_a_miss() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage); 5] = [
        ("plans", |bytes| flip_last_byte(bytes)),
        ("plans", |bytes| bytes.truncate(40)),
        ("records", |bytes| bytes.truncate(40)),
        ("records", |bytes| *bytes = String::from_utf8_lossy(bytes).replace("[1,8,8]", "[1,8,9]").into()),
        ("records", Vec::clear),
    ];
    for (kind, damage) in cases {
        let sandbox = with_remote("");
        tamper(&stored(&sandbox, kind)[0], damage);
        sandbox.provision("--batch 8 --push").is("MISS no-entry").says("WARNING: remote file://");
        assert_eq!(sandbox.plans().len(), 1);
        on(&sandbox, "next", "--batch 8").is("HIT_EXACT remote");
    }
}

#[test]
fn nothing_in_a_record_chooses_a_local_path() {
    let sandbox = with_remote("");
    let place =
        r#"{"local":{"id":"0123456789abcdef","file":"../escaped.0123456789abcdef_b8.plan","generation":1},"#;
    tamper(&stored(&sandbox, "records")[0], |bytes| drop(bytes.splice(..1, place.bytes())));
    let plan = sandbox.provision("--batch 8").is("HIT_EXACT remote").plan();
    assert!(plan.starts_with(sandbox.path("cache")) && !plan.to_str().unwrap().contains("0123456789abcdef"));
}

#[test]
fn a_silent_remote_is_given_up_on_once_for_the_whole_run() {
    let sandbox = Sandbox::new();
    let silent = serve(sandbox.root.clone(), Manner::NeverAnswers);
    sandbox.write("m.yaml", "models: { a: { onnx: m.onnx }, b: { onnx: m.onnx, precision: fp32 } }");
    sandbox
        .run(&format!("--manifest m.yaml --remote {} --remote-timeout 1s", silent.url))
        .is("MISS no-entry MISS no-entry")
        .says("going on without it");
    assert_eq!(silent.requests.lock().unwrap().len(), 1);
}

#[test]
fn push_and_pull_move_plans_and_timings_without_a_gpu() {
    let sandbox = with_remote("");
    on(&sandbox, "first", "--precision fp32").ok();
    let uploads = || {
        sandbox
            .run("cache push --cache-dir first/cache --json")
            .ok()
            .json()
            .iter()
            .filter(|it| it["uploaded"] == true)
            .count()
    };
    assert_eq!([uploads(), uploads()], [1, 0]);
    let pull = |flags: &str| {
        Run::of(sandbox.command(&format!("LD_LIBRARY_PATH= TRITON_REPO= cache pull --onnx m.onnx --tensorrt-version 10.3.0.26 {flags}")).args(["--gpu", L4]))
    };
    pull("--precision fp32").is("HIT_EXACT remote");
    pull("--precision bf16").fails(5, &[]);
    sandbox.provision("TRITON_PROVISION_REMOTE= --precision fp32 --no-build").is("HIT_EXACT");
    sandbox.provision("TRITON_PROVISION_REMOTE= --precision bf16").ok();
    on(&sandbox, "fresh", "--precision bf16").ok();
    assert_eq!(sandbox.events("timing"), ["0", "1", "2", "2"]);
}

#[test]
fn concurrent_pushes_lose_no_entry_even_for_readers_that_cannot_list() {
    let sandbox = with_remote("");
    (1..=8).for_each(|n| {
        drop(on(&sandbox, &format!("n{n}"), &format!("TRITON_PROVISION_REMOTE= --batch {}", 10 + n)).ok())
    });
    let pushes: Vec<_> =
        (1..=8).map(|n| sandbox.start(&format!("cache push --cache-dir n{n}/cache"))).collect();
    pushes.into_iter().for_each(|push| drop(push.finish().ok()));
    let server = serve(sandbox.path("remote"), Manner::Proper);
    (1..=8).for_each(|n| {
        drop(
            sandbox
                .provision(&format!("--batch {} --exact-only --remote {}", 10 + n, server.url))
                .is("HIT_EXACT remote"),
        )
    });
}

#[test]
fn a_lease_makes_others_wait_while_it_is_renewed_and_is_given_back_on_a_signal() {
    let sandbox = with_remote("");
    let line = "--batch 16 --push --lease-ttl 2s";
    let holder = sandbox.start(&node("a", &format!("STANDIN_GATE=never {line}"))).until("RUNNING");
    on(&sandbox, "b", &format!("{line} --timeout 3s")).fails(4, &["another node"]);
    let lease = stored(&sandbox, "leases").remove(0);
    holder.signal(Signal::SIGTERM);
    holder.finish().fails(143, &[]);
    assert!(!lease.exists() && sandbox.builds() == 2);
    fs::write(&lease, "not a lease").unwrap();
    on(&sandbox, "c", "--batch 16 --timeout 3s").is("MISS no-entry").says("was not renewed");
    on(&sandbox, "d", "--batch 16 --lease-ttl 1s").is("MISS no-entry");
    assert!(!lease.exists(), "a run that does not push still clears a dead lease");
    fs::write(&lease, "not a lease").unwrap();
    on(&sandbox, "b", line).is("MISS no-entry").says("ENGINE_WAIT");
}

#[test]
fn with_a_trusted_key_only_its_records_are_used() {
    let sandbox = with_remote("");
    let keys = "for k in ours theirs; do openssl genpkey -algorithm ed25519 -out $k.pem; openssl pkey -in $k.pem -pubout -out $k.pub; done";
    Run::of(sandbox.program("sh").args(["-ec", keys])).ok();
    let wary = "--no-build --trusted-key ours.pub";
    sandbox.provision("").is("HIT_COMPAT remote");
    sandbox.provision(wary).fails(5, &[]).says("no trusted key has signed it");
    sandbox.run("cache push --cache-dir first/cache --signing-key theirs.pem").ok();
    sandbox.provision(wary).fails(5, &[]);
    sandbox.run("cache push --cache-dir first/cache --signing-key ours.pem").ok();
    sandbox.provision(wary).is("HIT_COMPAT remote");
    sandbox.provision(wary).is("HIT_COMPAT");

    // An alteration that also mends the checksum.
    let path = stored(&sandbox, "records").remove(0);
    let text = sandbox.read(&path).replace("[1,8,8]", "[1,8,9]");
    let envelope: std::collections::HashMap<&str, &serde_json::value::RawValue> =
        serde_json::from_str(&text).unwrap();
    sandbox.write(
        &path,
        text.replace(
            envelope["checksum"].get().trim_matches('"'),
            &blake3::hash(envelope["record"].get().as_bytes()).to_hex(),
        ),
    );
    on(&sandbox, "wary", &format!("{wary} --batch 9")).fails(5, &[]).says("no trusted key");
    on(&sandbox, "trusting", "--no-build --batch 9").is("HIT_COMPAT remote");
    sandbox.refuses("--onnx m.onnx --trusted-key ours.pem", 1, &["not an Ed25519 public key"]);
}

#[test]
fn a_prebuilt_engine_is_tried_before_building_under_the_rules_of_import() {
    let mut sandbox = Sandbox::new();
    let engine = fs::read(on(&sandbox, "publisher", "").ok().plan()).unwrap();
    ["10.3.0.26", "10.3.0.30"]
        .iter()
        .for_each(|version| sandbox.write(format!("site/sm89-fp16-trt{version}.engine"), &engine));
    let url = format!(
        "{}/{{sm}}-{{precision}}-trt{{version}}.engine",
        serve(sandbox.path("site"), Manner::Proper).url
    );
    let sha256 = Run::of(sandbox.program("sha256sum").arg("site/sm89-fp16-trt10.3.0.26.engine")).stdout[..64]
        .to_owned();
    let pinned = |digest: &str| format!("{{ url: '{url}', digest: '{digest}' }}");
    let run = |sandbox: &Sandbox, cache: &str, prebuilt: &str, flags: &str| {
        sandbox.write("m.yaml", format!("models: {{ m: {{ onnx: m.onnx, prebuilt: {prebuilt} }} }}"));
        sandbox.run(&format!("--manifest m.yaml --cache-dir {cache} {flags}"))
    };
    run(&sandbox, "a", &format!("'{url}'"), "--no-build").is("HIT_EXACT remote");
    assert_eq!(sandbox.run("cache list --cache-dir a --json").json()[0]["origin"], "imported");
    run(&sandbox, "a", &format!("'{url}'"), "--no-build").is("HIT_EXACT");
    run(&sandbox, "a", &format!("'{url}'"), "--no-build --batch 64").fails(5, &[]);
    run(&sandbox, "a", &pinned(&format!("sha256:{}", "0".repeat(64))), "--no-build").fails(5, &[]);
    sandbox.provision("--cache-dir a --no-build").fails(5, &[]);
    run(&sandbox, "b", &pinned(&format!("sha256:{sha256}")), "").is("HIT_EXACT remote");
    run(&sandbox, "c", &pinned(&format!("blake3:{}", blake3::hash(&engine))), "").is("HIT_EXACT remote");
    run(&sandbox, "d", &pinned(&format!("sha256:{}", "0".repeat(64))), "")
        .is("MISS no-entry")
        .says("not the digest pinned");
    run(&sandbox, "e", &format!("'{url}'"), "--precision fp32")
        .is("MISS no-entry")
        .says("no prebuilt engine");
    run(&sandbox, "f", "'https://host/{gpu}.engine'", "").fails(6, &["placeholder"]);
    run(sandbox.tensorrt("10.3.0.30"), "g", &format!("'{url}'"), "")
        .is("MISS no-entry")
        .says("is from TensorRT 10.3.0.26");
}
