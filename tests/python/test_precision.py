"""The rewriter's half-precision graphs, judged by the ONNX checker and by ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_function, make_graph, make_node, make_opsetid

import onnx
from harness import MINILM, declare, evaluate, model_of, padded_batch, relative_error
from onnx import TensorProto, numpy_helper

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
RANDOM = np.random.default_rng(0)


def random(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def convert(sandbox, model, feed, flags="", tolerance=5e-3, **saving):
    """Checks the converted model against the original, and returns it with the type of each value."""
    onnx.save(model, sandbox.root / "m.onnx", **saving)
    before = (sandbox.root / "m.onnx").read_bytes()
    path = sandbox.rewritten(f"--onnx m.onnx {flags}")
    assert (sandbox.root / "m.onnx").read_bytes() == before
    onnx.checker.check_model(path, full_check=True)
    for actual, expected in zip(evaluate(path, feed), evaluate(sandbox.root / "m.onnx", feed), strict=True):
        assert actual.dtype == expected.dtype and relative_error(actual, expected) < tolerance
    converted = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph = converted.graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
    return converted, types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def after_a_product(nodes, weights=None, shape=(2, 8), opset=17):
    """`h = x @ w`, then the nodes given, which end in `y`."""
    weights = {"w": random(8, 8)} | (weights or {})
    nodes = [make_node("MatMul", ["x", "w"], ["h"], "product"), *nodes]
    return model_of(nodes, [declare("x", [2, 8])], [declare("y", shape)], weights, opset)


X = {"x": random(2, 8)}


def test_minilm_stays_close_on_padded_batches(sandbox):
    feed = padded_batch()
    # A row that is all padding is what turns an infinite mask into NaN.
    feed = {name: np.vstack([value, np.zeros_like(value[:1])]) for name, value in feed.items()}
    path = sandbox.rewritten(f"--onnx {MINILM} --model m --dim sequence_length=1:128:256")
    onnx.checker.check_model(path, full_check=True)
    assert path.with_name("weights.bin").stat().st_size < 0.51 * MINILM.stat().st_size
    (actual,), (expected,) = evaluate(path, feed), evaluate(MINILM, feed)
    assert 0 < relative_error(actual, expected) < 5e-3


def test_a_decomposed_normalization_stays_fp32(sandbox):
    nodes = [
        make_node("Mul", ["h", "hundred"], ["big"]),
        make_node("ReduceMean", ["big"], ["mean"], axes=[-1]),
        make_node("Sub", ["big", "mean"], ["centred"]),
        make_node("Mul", ["big", "big"], ["square"]),
        make_node("ReduceMean", ["square"], ["variance"], axes=[-1]),
        make_node("Add", ["variance", "epsilon"], ["safe"]),
        make_node("Sqrt", ["safe"], ["deviation"]),
        make_node("Div", ["centred", "deviation"], ["y"]),
    ]
    _, types = convert(
        sandbox, after_a_product(nodes, {"hundred": np.float32(100), "epsilon": np.float32(1e-12)}, opset=11), X
    )
    assert [name for name in types if types[name] == HALF and "fp16" not in name] == ["h", "big", "w", "hundred"]


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_a_mask_beyond_the_half_range_makes_no_nan(sandbox, low):
    nodes = [
        make_node("Where", ["keep", "h", "low"], ["masked"]),
        make_node("Softmax", ["masked"], ["attention"]),
        make_node("MatMul", ["attention", "w"], ["y"]),
    ]
    keep = np.array([[True] * 4 + [False] * 4, [False] * 8])
    _, types = convert(sandbox, after_a_product(nodes, {"keep": keep, "low": np.float32(low)}), X)
    assert (types["low"], types["masked"], types["y_fp16"]) == (FLOAT, FLOAT, HALF)


def test_ranges_shapes_and_resize_scales_stay_exact(sandbox):
    nodes = [
        make_node("Range", ["start", "limit", "step"], ["positions"]),
        make_node("Reshape", ["positions", "column"], ["stacked"]),
        make_node("MatMul", ["stacked", "frequencies"], ["angles"]),
        make_node("Sin", ["angles"], ["waves"]),
        make_node("Conv", ["image", "kernel"], ["features"]),
        make_node("Resize", ["features", "", "scales"], ["larger"]),
    ]
    weights = {"start": np.float32(4001), "limit": np.float32(4005), "step": np.float32(1), "column": [-1, 1]}
    weights |= {"frequencies": random(1, 4), "kernel": random(2, 1, 1, 1), "scales": np.float32([1, 1, 1.5, 1.5])}
    model = model_of(
        nodes, [declare("image", [1, 1, 4, 4])], [declare("waves", [4, 4]), declare("larger", [1, 2, 6, 6])], weights
    )
    _, types = convert(sandbox, model, {"image": random(1, 1, 4, 4)})
    assert [types[name] for name in ["angles", "scales", "features", "larger_fp16"]] == [FLOAT, FLOAT, HALF, HALF]


def test_subgraphs_convert_and_share_outer_values(sandbox):
    def branch(name, nodes):
        return make_graph(
            nodes, name, [], [declare(name, [2, 8])], [numpy_helper.from_array(random(8, 8), f"{name}_w")]
        )

    then = branch("a", [make_node("MatMul", ["h", "a_w"], ["t"]), make_node("MatMul", ["t", "only_inside"], ["a"])])
    otherwise = branch("b", [make_node("Pow", ["h", "two"], ["t"]), make_node("Add", ["t", "shared"], ["b"])])
    body_inputs = [declare("i", [], TensorProto.INT64), declare("go", [], TensorProto.BOOL), declare("state", [2, 8])]
    body_nodes = [make_node("Identity", ["go"], ["on"]), make_node("MatMul", ["state", "w"], ["next"])]
    body = make_graph(body_nodes, "body", body_inputs, [declare("on", [], TensorProto.BOOL), declare("next", [2, 8])])
    nodes = [
        make_node("Add", ["h", "shared"], ["start"]),
        make_node("Loop", ["count", "", "start"], ["looped"], body=body),
        make_node("If", ["which"], ["chosen"], then_branch=then, else_branch=otherwise),
        make_node("Add", ["chosen", "looped"], ["y"]),
    ]
    for which in [True, False]:
        weights = {
            "which": which,
            "count": np.int64(2),
            "two": np.float32(2),
            "shared": random(8),
            "only_inside": random(8, 8),
        }
        _, types = convert(sandbox, after_a_product(nodes, weights), X)
        assert (types["only_inside"], types["w"], types["shared"]) == (HALF, HALF, FLOAT)


def test_what_is_not_understood_is_kept_and_unknown_operators_get_fp32(sandbox):
    constant = make_node("Constant", [], ["k"], value=numpy_helper.from_array(random(2, 8)))
    nodes = [
        make_node("Mine", ["h"], ["custom"], domain="org", doc_string="note"),
        make_node("MatMul", ["custom", "w"], ["y"]),
    ]
    model = after_a_product(nodes)
    model.functions.append(
        make_function("org", "Mine", ["p"], ["q"], [constant, make_node("Add", ["p", "k"], ["q"])], model.opset_import)
    )
    model.opset_import.append(make_opsetid("org", 1))
    model.graph.input.append(declare("w", [8, 8]))
    model.metadata_props.add(key="author", value="somebody")
    future = b"\xfa\xff\x03\x05later"
    model.graph.node[0].MergeFromString(future)
    external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    converted, types = convert(sandbox, model, X, **external)
    assert (types["custom"], types["w"]) == (FLOAT, HALF)
    encoded = converted.SerializeToString()
    assert all(kept in encoded for kept in [future, b"somebody", b"note"])


def test_users_keep_nodes_in_fp32_by_name_or_type(sandbox):
    model = after_a_product([make_node("Gemm", ["h", "v"], ["y"], "/head/Gemm")], {"v": random(8, 8)})
    assert [convert(sandbox, model, X, "--keep-fp32 /head/*")[1][name] for name in "wv"] == [HALF, FLOAT]
    assert [convert(sandbox, model, X, "--keep-fp32-op MatMul")[1][name] for name in "wv"] == [FLOAT, HALF]
    output = sandbox.run("--onnx m.onnx --keep-fp32 /tail/*")
    assert "options-changed" in output and "keep_fp32 names /tail/*" in output
    assert "rewrote" not in sandbox.run("--onnx m.onnx --keep-fp32 /tail/*")


def test_weights_in_typed_fields_convert_to_bf16(sandbox):
    model = after_a_product([make_node("Relu", ["h"], ["y"])])
    values = numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", FLOAT, [8, 8], values.ravel().tolist()))
    onnx.save(model, sandbox.root / "m.onnx")
    path = sandbox.rewritten("--onnx m.onnx --precision bf16")
    onnx.checker.check_model(path, full_check=True)
    assert (numpy_helper.to_array(onnx.load(path).graph.initializer[0]) == values.astype(ml_dtypes.bfloat16)).all()


def quantized(kind):
    if kind == "int4":
        weights = {"q": RANDOM.integers(-8, 8, (8, 8)).astype(ml_dtypes.int4), "scale": np.abs(random(2, 8))}
        nodes = [
            make_node("DequantizeLinear", ["q", "scale"], ["w"], axis=0, block_size=4),
            make_node("MatMul", ["x", "w"], ["y"]),
        ]
    else:
        narrow = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}[kind]
        weights = {
            "q": RANDOM.integers(-9, 9, (8, 8)).astype(narrow),
            "scale": np.abs(random(8)),
            "zeros": np.zeros(8, narrow),
        }
        weights |= {"step": np.float32(1), "zero": np.zeros((), narrow)}
        nodes = [
            make_node("QuantizeLinear", ["x", "step", "zero"], ["narrow"]),
            make_node("DequantizeLinear", ["narrow", "step", "zero"], ["wide"]),
            make_node("DequantizeLinear", ["q", "scale", "zeros"], ["w"], axis=1),
            make_node("MatMul", ["wide", "w"], ["y"]),
        ]
    return model_of(nodes, [declare("x", [2, 8])], [declare("y", [2, 8])], weights, opset=21)


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
def test_a_quantized_model_is_left_as_it_is(sandbox, kind):
    model = quantized(kind)
    onnx.save(model, sandbox.root / "m.onnx")
    sandbox.use_standins("11.1.0.106")
    output = sandbox.run("--onnx m.onnx")
    assert f"requested=fp16 effective={kind}" in output and "rewrote" not in output
    assert "ENGINE_PRECISION" not in sandbox.run(f"--onnx m.onnx --precision {kind} --strict-precision")


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_on_an_older_gpu_a_quantized_model_steps_down_to_fp16(sandbox, kind):
    sandbox.env["STANDIN_GPUS"] = "NVIDIA A10:8.6:72"
    whole_numbers = {"x": RANDOM.integers(-8, 8, (2, 8)).astype(np.float32)}
    converted, types = convert(sandbox, quantized(kind), whole_numbers, f"--precision {kind}")
    assert types["w"] == HALF and not any("uantize" in node.op_type for node in converted.graph.node)
    assert f"effective=fp16 {kind} needs compute capability 8.9" in sandbox.run(f"--onnx m.onnx --precision {kind}")
    sandbox.run(f"--onnx m.onnx --precision {kind} --strict-precision", 6)
    sandbox.use_rtx()
    assert "took out" in sandbox.run(f"--onnx m.onnx --precision {kind} --builder native")


def test_a_half_precision_model_is_left_as_it_is(sandbox):
    weights = {"w": random(8, 8).astype(np.float16)}
    model = model_of(
        [make_node("MatMul", ["x", "w"], ["y"])], [declare("x", [2, 8], HALF)], [declare("y", [2, 8], HALF)], weights
    )
    onnx.save(model, sandbox.root / "m.onnx")
    sandbox.use_standins("11.1.0.106")
    assert "rewrote" not in sandbox.run("--onnx m.onnx --strict-precision")
    assert "effective=fp16 the model is already fp16" in sandbox.run("--onnx m.onnx --precision fp32")
