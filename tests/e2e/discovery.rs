//! Exactly one match, or a loud refusal.

use crate::support::*;

#[test]
fn one_file_is_found_through_links_and_loops() {
    let sandbox = Sandbox::new();
    sandbox.model("elsewhere/net[1].onnx", &Onnx::simple());
    sandbox.link("../elsewhere", "r/a");
    sandbox.link("../elsewhere/net[1].onnx", "r/net_again.onnx");
    sandbox.link("..", "r/loop/up");
    sandbox.link("nowhere", "r/net_dangling.onnx");
    sandbox.link("self", "r/self");
    let expected = format!("RESOLVE_OK: net={}/r/a/net[1].onnx\n", sandbox.root.display());
    for glob in ["net*.onnx", "net[1].onnx", "a/*.onnx"] {
        assert!(
            sandbox
                .run(&format!("RESOURCES=missing:r --find {glob} --model net"))
                .ok()
                .stderr
                .starts_with(&expected)
        );
    }
}

#[test]
fn none_is_exit_2_and_several_are_exit_3() {
    let sandbox = Sandbox::new();
    sandbox.model("r/b/net.onnx", &Onnx::simple());
    sandbox.model("r/a/net.onnx", &Onnx::simple());
    assert!(
        sandbox
            .run("--resources r --find other.onnx")
            .fails(2, &["other.onnx"])
            .stderr
            .starts_with("RESOLVE_MISS: onnx (no match)\n")
    );
    let root = sandbox.root.display();
    let expected =
        format!("RESOLVE_AMBIGUOUS: mine count=2\n  [0] {root}/r/a/net.onnx\n  [1] {root}/r/b/net.onnx\n");
    assert!(
        sandbox.run("--resources r --find net.onnx --label mine").fails(3, &[]).stderr.starts_with(&expected)
    );
    sandbox.refuses("--resources r --find */other/*.onnx", 2, &[]);
}

#[test]
fn an_unreadable_folder_could_hide_a_match_and_is_reported() {
    let sandbox = Sandbox::new();
    sandbox.model("r/net.onnx", &Onnx::simple());
    sandbox.write("r/private/file", "");
    // In a user namespace that maps no user, not even root may read it.
    let script = r#"chmod 0 r/private; trap 'chmod 700 r/private' EXIT; unshare --user "$0" --resources r --find net.onnx"#;
    Run::of(sandbox.program("sh").args(["-c", script, BINARY])).fails(1, &["r/private", "could be hidden"]);
}
