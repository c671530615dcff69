"""Fused adapters, against the same sums done in NumPy. `make accuracy` compares with PEFT itself."""

import json

import numpy as np
import pytest
from onnx.helper import make_node
from safetensors.numpy import save_file

import onnx
from harness import MINILM, declare, evaluate, model_of, padded_batch, relative_error
from onnx import numpy_helper

RANDOM = np.random.default_rng(0)
PEFT = "base_model.model."


def random(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def save_peft(folder, pairs, **config):
    folder.mkdir(exist_ok=True)
    tensors = {
        f"{PEFT}{name}.lora_{side}.weight": matrix
        for name, pair in pairs.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 4} | config))


def weights_of(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.fixture
def base(sandbox):
    """One weight of each kind that can be found. Returns them by name."""
    weights = {"onnx::MatMul_1": random(4, 6), "head.weight": random(3, 6), "mlp.weight": random(5, 3)}
    weights |= {"onnx::Conv_2": random(4, 2, 3, 3)}
    nodes = [
        make_node("MatMul", ["x", "onnx::MatMul_1"], ["a"], "/blocks.0/attn/to_q/MatMul"),
        make_node("Gemm", ["a", "head.weight"], ["b"], "gemm", transB=1),
        make_node("Transpose", ["mlp.weight"], ["t"], perm=[1, 0]),
        make_node("MatMul", ["b", "t"], ["y"], "last"),
        make_node("Conv", ["image", "onnx::Conv_2"], ["z"], "/down/down.0/conv/Conv"),
    ]
    inputs, outputs = (
        [declare("x", [1, 4]), declare("image", [1, 2, 3, 3])],
        [declare("y", [1, 5]), declare("z", [1, 4, 1, 1])],
    )
    onnx.save(model_of(nodes, inputs, outputs, weights), sandbox.root / "m.onnx")
    return weights


def test_a_fused_minilm_matches_the_merge_and_differs_from_the_base(sandbox):
    model = onnx.load(MINILM)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = {node.name: node for node in model.graph.node}
    pairs = {}
    for layer in range(6):
        for part in ["attention.self.query", "attention.self.value", "attention.output.dense", "output.dense"]:
            tensor = initializers[nodes[f"/encoder/layer.{layer}/{part.replace('.', '/')}/MatMul"].input[1]]
            down, up = random(8, tensor.dims[0]) * 0.05, random(tensor.dims[1], 8) * 0.05
            pairs[f"encoder.layer.{layer}.{part}"] = (down, up)
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + (up @ down).T * 2, tensor.name))
    onnx.save(model, sandbox.root / "merged.onnx")
    save_peft(sandbox.root / "adapter", pairs, lora_alpha=16)
    request = f"--onnx {MINILM} --model m --dim sequence_length=32 --lora adapter"
    fused = sandbox.rewritten(f"{request} --precision fp32")
    (actual,), (merged,), (plain,) = (
        evaluate(path, padded_batch()) for path in [fused, sandbox.root / "merged.onnx", MINILM]
    )
    assert relative_error(actual, merged) < 1e-5 and relative_error(actual, plain) > 0.05
    assert "rank 8, 24 targets" in sandbox.run("inspect adapter")
    sandbox.use_rtx()
    assert "fused adapters into 24 weights, converted" in sandbox.run(f"{request} --builder native")


def test_peft_and_kohya_adapters_add_up_in_any_order(sandbox, base):
    q, head, mlp = (random(2, 4), random(6, 2)), (random(2, 6), random(3, 2)), (random(4, 3), random(5, 4))
    save_peft(
        sandbox.root / "peft",
        {"blocks.0.attn.to_q": q, "head": head, "mlp": mlp},
        use_rslora=True,
        alpha_pattern={"mlp": 6, "attn.to_q": 4, "to_q": 9},
    )
    q2, conv = (
        (random(1, 4).astype(np.float16), random(6, 1).astype(np.float16)),
        (random(2, 2, 3, 3), random(4, 2, 1, 1)),
    )
    kohya = {"lora_unet_blocks_0_attn_to_q.alpha": np.array(3, np.float16)}
    for name, (down, up) in {"lora_unet_blocks_0_attn_to_q": q2, "lora_unet_down_0_conv": conv}.items():
        kohya |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
    save_file(kohya, sandbox.root / "style.safetensors")

    def product(down, up):
        return up.reshape(len(up), -1).astype(np.float32) @ down.reshape(len(down), -1).astype(np.float32)

    fused = weights_of(sandbox.rewritten("--onnx m.onnx --precision fp32 --lora peft --lora style.safetensors:0.5"))
    changes = {
        "onnx::MatMul_1": (product(*q) * 4 / 2**0.5 + product(*q2) * 3 * 0.5).T,
        "head.weight": product(*head) * 4 / 2**0.5,
        "mlp.weight": product(*mlp) * 6 / 2,
        "onnx::Conv_2": product(*conv).reshape(4, 2, 3, 3) * 0.5,
    }
    for name, change in changes.items():
        np.testing.assert_allclose(fused[name], base[name] + change, atol=1e-5)

    (sandbox.root / "style.safetensors").rename(sandbox.root / "renamed.safetensors")
    request = "--onnx m.onnx --precision fp32 --lora renamed.safetensors:{} --lora peft:1"
    assert "HIT_EXACT" in sandbox.run(request.format("0.50"))
    assert "options-changed these differ: adapters" in sandbox.run(request.format("0.6"))
    (sandbox.root / "peft/adapter_config.json").write_text('{"lora_alpha": 5}')
    assert "MISS" in sandbox.run(request.format("0.6"))
    assert "style.safetensors:0.5" in sandbox.run("cache list")


def test_a_map_places_or_skips_what_names_cannot(sandbox, base):
    pair = (random(2, 4), random(6, 2))
    save_peft(sandbox.root / "peft", {"query": pair, "text.one": pair, "text.two": pair})
    assert "and 2 more modules match no MatMul" in sandbox.run("--onnx m.onnx --lora peft", 6)
    (sandbox.root / "map.yaml").write_text("query: /blocks.0/attn/to_q/MatMul\n'text.*': skip\n")
    (sandbox.root / "m.yaml").write_text(
        "models: { m: { onnx: m.onnx, lora_map: map.yaml, adapters: [{ file: peft, scale: -1 }] } }"
    )
    fused = weights_of(sandbox.rewritten("--manifest m.yaml --precision fp32", "10.3.0.26"))
    np.testing.assert_allclose(fused["onnx::MatMul_1"], base["onnx::MatMul_1"] - (pair[1] @ pair[0]).T * 2, atol=1e-5)


def test_an_adapter_that_cannot_be_fused_in_full_is_refused(sandbox, base):
    sound = {"head.lora_A.weight": random(2, 6), "head.lora_B.weight": random(3, 2)}
    cases = {
        "maps 7 features to 3": sound | {"head.lora_A.weight": random(2, 7)},
        "no LoRA pair": sound | {"head.lora_B.weight": random(3, 5)},
        "lacks one of its two": sound | {"mlp.lora_A.weight": random(2, 3)},
        "DoRA": sound | {"head.lora_magnitude_vector": random(3)},
        "LyCORIS": sound | {"mlp.hada_w1_a": random(3)},
        "classifier.bias is not a LoRA matrix": sound | {"classifier.bias": random(3)},
        "adapter_config.json": {PEFT + name: matrix for name, matrix in sound.items()},
        "both match": sound | {f"unet.{name}": matrix for name, matrix in sound.items()},
    }
    for words, tensors in cases.items():
        save_file(tensors, sandbox.root / "a.safetensors")
        assert words in sandbox.run("--onnx m.onnx --lora a.safetensors", 6)
    (sandbox.root / "a.safetensors").write_bytes((sandbox.root / "a.safetensors").read_bytes()[:-1])
    assert "truncated" in sandbox.run("--onnx m.onnx --lora a.safetensors", 6)
    save_peft(sandbox.root / "peft", {"head": tuple(sound.values())}, init_lora_weights="pissa")
    assert "pissa" in sandbox.run("--onnx m.onnx --lora peft", 6)

    save_peft(sandbox.root / "peft", {"decoder.head": tuple(sound.values())})
    assert "matches no MatMul" in sandbox.run("--onnx m.onnx --lora peft", 6)

    save_file(sound, sandbox.root / "a.safetensors")
    for op, name in [("Gather", "embed"), ("Gemm", "gemm2")]:
        model = onnx.load(sandbox.root / "m.onnx")
        model.graph.node.extend(
            [make_node("Identity", ["head.weight"], ["alias"]), make_node(op, ["alias", "a"], ["more"], name)]
        )
        onnx.save(model, sandbox.root / "tied.onnx")
        assert f"tied to the node {name}" in sandbox.run("--onnx tied.onnx --lora a.safetensors", 6)
    assert sandbox.builds() == 0 and not (sandbox.root / "cache").exists()
