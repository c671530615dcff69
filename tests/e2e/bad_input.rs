//! Bad models and impossible requests are refused before any build, naming cause and cure.

use triton_provisioner::onnx::wire::Message;

use crate::support::model::{external_tensor, node};
use crate::support::*;

#[test]
fn what_is_not_a_model_is_named_even_on_a_warm_cache() {
    let sandbox = Sandbox::new();
    sandbox.provision("").ok();
    let whole = Onnx::simple().bytes();
    let impostors: [(&[u8], &str); 6] = [
        (b"", "is empty"),
        (&whole[..whole.len() / 2], "is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
        (b"PK\x03\x04", "ZIP archive"),
        (&[&whole[..], &whole[..]].concat(), "two graphs"),
    ];
    for (bytes, words) in impostors {
        sandbox.write("m.onnx", bytes);
        sandbox.refuses("--onnx m.onnx", 6, &["m.onnx", words]);
    }
    nix::unistd::mkfifo(&sandbox.path("pipe.onnx"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    sandbox.refuses("--onnx pipe.onnx", 6, &["not a regular file"]);
}

#[test]
fn a_signature_that_triton_cannot_serve_is_named() {
    let sandbox = Sandbox::new();
    let cases = [
        (Onnx::simple().input("timestep", "f32", ""), "input timestep has rank 0"),
        (Onnx::simple().output("loss", "f32", ""), "output loss has rank 0"),
        (Onnx::simple().input("text", "string", "batch"), "text is STRING"),
        (Onnx::simple().input("past", "f32", "batch,0"), "input past has an axis fixed at 0"),
        (Onnx::simple().initializer(external_tensor("e", "../secret")), "outside its own folder"),
    ];
    for (model, words) in cases {
        sandbox.model("m.onnx", &model);
        sandbox.refuses("--onnx m.onnx", 6, &[words]);
    }
}

#[test]
fn shapes_that_the_model_cannot_take_are_refused_with_the_cure() {
    let sandbox = Sandbox::new();
    sandbox.model("static.onnx", &Onnx::adding("1,3,8,8", 1.0));
    sandbox.model("nhwc.onnx", &Onnx::adding("N,H,W,3", 1.0).input("mask", "bool", "N,H"));
    sandbox.refuses("--onnx static.onnx --batch 4", 6, &["input x is [1,3,8,8]", "dynamic_axes"]);
    sandbox.refuses("--onnx nhwc.onnx --batch 2", 6, &["--dim H=MIN:OPT:MAX --dim W=MIN:OPT:MAX"]);
    sandbox.refuses("--onnx nhwc.onnx --shape image=N,8,8,3", 6, &["no input called image", "x, mask"]);
    sandbox.refuses("--onnx nhwc.onnx --dim h=8", 6, &["H, N, W"]);
    sandbox.refuses("--onnx m.onnx --shape x=N,4", 6, &["axis 1 of input x", "fixed at 3"]);
    sandbox.refuses("--onnx m.onnx --shape x=N", 6, &["needs 2 axes"]);
    sandbox.refuses("--onnx m.onnx --batch 8 --shape x=1:2:4,3", 6, &["batch 8", "at 4"]);
    sandbox.refuses("--onnx m.onnx --min-batch 2 --batching on", 6, &["accepts a batch of 1"]);
    sandbox.refuses("--onnx m.onnx --precision int8 --strict-precision", 6, &["Q/DQ", "--strict-precision"]);
}

#[test]
fn a_cache_inside_the_repository_is_refused_even_through_a_link() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/notes.txt", "");
    sandbox.link("repo", "alias");
    sandbox.refuses("--onnx m.onnx --cache-dir repo/.engines", 1, &["inside the repository"]);
    sandbox.refuses("--onnx m.onnx --cache-dir alias/engines", 1, &["inside the repository"]);
}

#[test]
fn input_past_the_limits_is_refused() {
    let sandbox = Sandbox::new();
    let nest = |inner: Message| {
        node("If", &[], "i").bytes(5, Message::default().bytes(6, Message::default().bytes(1, inner)))
    };
    sandbox
        .model("deep.onnx", &Onnx::simple().node((0..1000).fold(Message::default(), |inner, _| nest(inner))));
    sandbox.refuses("--onnx deep.onnx", 6, &["limit of 64"]);
    std::fs::File::options().append(true).open(sandbox.path("deep.onnx")).unwrap().set_len(3 << 30).unwrap();
    sandbox.refuses("--onnx deep.onnx", 6, &["over 2 GiB"]);
    sandbox.write("big.yaml", "#".repeat(2 << 20));
    sandbox.refuses("--manifest big.yaml", 6, &["over the limit"]);
    sandbox.write("repo/m/config.pbtxt", "#".repeat(5 << 20));
    sandbox.refuses("--onnx m.onnx", 6, &["over the limit"]);
}
