"""Real TensorRT: plans from TensorRT-RTX, and the version of a real standard library."""

import json
import subprocess

import numpy as np
import pytest
from onnx.helper import make_node

import onnx
from harness import MINILM, PROJECT, STANDINS, TOOLS, declare, model_of, plan_in, save_adder

BUILDERS = ["polygraphy", "native"]


@pytest.fixture
def rtx(sandbox):
    sandbox.use_rtx()
    return sandbox


def test_minilm_misses_hits_and_halves_in_fp16(rtx):
    request = f"--onnx {MINILM} --model embedder --dim sequence_length=1:128:256"
    full = rtx.run(f"{request} --precision fp32")
    half = rtx.run(f"{request} --strict-precision")
    assert "MISS" in full and "precision-changed" in half
    assert plan_in(full).stat().st_size > 85e6
    assert plan_in(half).stat().st_size <= 0.6 * plan_in(full).stat().st_size
    assert "HIT_EXACT" in rtx.run(f"{request} --builder native")
    assert "HIT_COMPAT" in rtx.run(f"{request} --batch 2")
    brain = rtx.run(f"{request} --precision bf16 --strict-precision --builder native")
    assert plan_in(brain).stat().st_size <= 0.6 * plan_in(full).stat().st_size
    assert "TensorRT-RTX 1.7.1.116 plan" in rtx.run("inspect repo/embedder/1/model.plan")


def test_both_builders_take_every_option_and_give_one_key(rtx):
    save_adder(rtx.root / "m.onnx", 1, ["batch", "length"])
    profiles = "profiles: [{ batch: 2, dims: { length: 8 } }, { dims: { length: '1:16:64' } }]"
    (rtx.root / "m.yaml").write_text(f"models: {{ m: {{ onnx: m.onnx, {profiles} }} }}")
    options = "--workspace 256 --optimization-level 1 --sparsity --compute-capability 8.9"
    outputs = [rtx.run(f"--manifest m.yaml {options} --force --builder {builder}") for builder in BUILDERS]
    assert "Profile 1:" in outputs[0] and "SPARSE_WEIGHTS" in outputs[0] and "WORKSPACE: 256.00 MiB" in outputs[0]
    cards = [json.loads(line) for line in rtx.run("cache list --json").splitlines()]
    assert sorted(card["origin"] for card in cards) == sorted(BUILDERS)
    assert cards[0]["family"] == cards[1]["family"] and cards[0]["gpu"] == "RTX 8.9"


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_shape_tensor_needs_its_values(rtx, builder):
    inputs = [declare("x", [1, 1]), declare("size", [2], onnx.TensorProto.INT64)]
    model = model_of([make_node("Expand", ["x", "size"], ["y"])], inputs, [declare("y", ["a", "b"])], {})
    onnx.save(model, rtx.root / "m.onnx")
    rtx.run(f"--onnx m.onnx --builder {builder}", 4)
    rtx.run(f"--onnx m.onnx --builder {builder} --shape-tensor size=1:2:4,8")
    assert "is_shape_tensor: true" in (rtx.root / "repo/m/config.pbtxt").read_text()


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_real_failure_shows_its_telling_lines(rtx, builder):
    model = model_of([make_node("NoSuchOperator", ["x"], ["y"])], [declare("x", [1, 3])], [declare("y", [1, 3])], {})
    onnx.save(model, rtx.root / "m.onnx")
    assert "NoSuchOperator" in rtx.run(f"--onnx m.onnx --builder {builder}", 4).partition("\nERROR: m: ")[2]


@pytest.mark.parametrize("builder", BUILDERS)
def test_external_weights_are_found_beside_a_link(rtx, builder):
    weights = {"w": np.ones((64, 64), np.float32)}
    model = model_of(
        [make_node("MatMul", ["x", "w"], ["y"])], [declare("x", ["b", 64])], [declare("y", ["b", 64])], weights
    )
    onnx.save(model, rtx.root / "m.onnx", save_as_external_data=True, location="m.data")
    (rtx.root / "blobs").mkdir()
    (rtx.root / "m.onnx").rename(rtx.root / "blobs/abc")
    (rtx.root / "m.onnx").symlink_to("blobs/abc")
    assert plan_in(rtx.run(f"--onnx m.onnx --precision fp32 --builder {builder}")).stat().st_size > 64 * 64 * 4


def test_the_native_builder_refuses_a_library_that_its_bindings_do_not_match(rtx):
    save_adder(rtx.root / "m.onnx", 1)
    source = PROJECT / "tests/standins/libnvinfer.c"
    version = ["-DMAJOR=1", "-DMINOR=2", "-DPATCH=0", "-DBUILD=0"]
    subprocess.run(["cc", "-shared", "-fPIC", *version, "-o", rtx.root / "other.so", source], check=True)
    output = rtx.run("--onnx m.onnx --builder native --tensorrt-lib other.so", 5)
    assert "bindings are for TensorRT-RTX 1.7, but the library is 1.2.0" in output


def test_a_crash_in_the_native_worker_is_exit_4(rtx):
    save_adder(rtx.root / "m.onnx", 1)
    (rtx.root / "p.c").write_text("#include <stdlib.h>\n__attribute__((constructor)) void crash(void) { abort(); }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "p.so", "p.c"], cwd=rtx.root, check=True)
    assert "SIGABRT" in rtx.run("--onnx m.onnx --builder native --plugin p.so", 4)


def test_a_real_standard_library_tells_all_four_parts_of_its_version(sandbox):
    (library,) = TOOLS.glob("lean/lib/*/site-packages/tensorrt_lean_libs/libnvinfer_lean.so.*")
    (sandbox.root / "libnvinfer.so.11").symlink_to(library)
    save_adder(sandbox.root / "m.onnx", 1)
    output = sandbox.run("--onnx m.onnx --no-build", 5, LD_LIBRARY_PATH=f"{sandbox.root}:{STANDINS / 'cuda'}")
    assert "on TensorRT 11.4.0.106," in output
