//! What a release wrote, every later one must open. `tests/fixtures/format-1` is never regenerated:
//! if a test here fails, users would lose their plans.

use crate::support::*;

const PLAN: &str = "m.onnx.aba6b5fe32df5fbc_b8.plan";

fn with_fixture() -> Sandbox {
    let sandbox = Sandbox::new();
    Run::of(sandbox.program("cp").args(["-a", &format!("{PROJECT}/tests/fixtures/format-1/."), "."])).ok();
    sandbox
}

#[test]
fn a_format_1_cache_hits_and_its_repository_is_still_ours() {
    let sandbox = with_fixture();
    sandbox.run("cache verify").ok().says(PLAN);
    assert_eq!(
        sandbox.provision("--batch 8 --no-build --link relative").is("HIT_EXACT").plan(),
        sandbox.path("cache").join(PLAN)
    );
    // Only a config that is recognised as generated can follow a model with other shapes.
    let sandbox = with_fixture();
    sandbox.model("m.onnx", &Onnx::adding("batch,5", 1.0));
    sandbox.provision("").ok();
}

#[test]
fn a_signed_format_1_remote_hits_by_listing_and_by_index() {
    let sandbox = with_fixture();
    let server = http::serve(sandbox.path("remote"), http::Manner::Proper);
    for (cache, remote) in [("a", format!("file://{}/remote", sandbox.root.display())), ("b", server.url)] {
        sandbox
            .provision(&format!("--no-build --cache-dir {cache} --remote {remote} --trusted-key key.pub"))
            .is("HIT_COMPAT remote");
    }
}

#[test]
fn known_requests_keep_their_keys() {
    let mut sandbox = with_fixture();
    sandbox.write("plugin.so", "plugin");
    let everything = "--workspace 64 --optimization-level 5 --sparsity --tf32=false --refit --version-compatible \
        --hardware-compatibility ampere+ --plugin plugin.so --builder-arg=--avgTiming=2";
    let requests =
        [("10.3.0.26", ""), ("8.6.1.6", everything), ("11.1.0.106", "--keep-fp32 a --keep-fp32-op Add")];
    let keys = requests.map(|(version, flags)| {
        sandbox.tensorrt(version).provision(&format!("{flags} --cache-dir {version}")).ok();
        sandbox.list(&format!("{version}/.triton-provision/v1/families")).remove(0)
    });
    let expected = [
        "4f80caa17491c64a92c0cca679c794c0c8a467c0e0e9d8bac2ffad0429ae316e",
        "1a8cde6531ccee79d686c5a46d397aa49d632878dfcff316c88bd5168ae476a5",
        "1c21b0e810b4358e458a6a120b2de7e1a8ae4c058229ee730e5064fde39e5bf7",
    ];
    assert_eq!(keys, expected);
}
