"""A real tritonserver loads what is published, and keeps serving while it changes."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import onnx
from harness import MINILM, PROJECT, Triton, declare, http, model_of, padded_batch, save_adder

MODES = {
    "poll": "--model-control-mode=poll --repository-poll-secs=1",
    "explicit": "--model-control-mode=explicit --load-model=*",
}
ONES = {"x": np.ones((1, 3), np.float32)}


class SteadyClient:
    """Sends one request after another, and keeps every answer and every failure."""

    def __init__(self, send):
        self.send, self.answers, self.failures, self.done = send, [], [], threading.Event()
        self.thread = threading.Thread(target=self.loop)

    def loop(self):
        for _ in range(50_000):
            try:
                self.answers.append(self.send())
            except RuntimeError as failure:
                self.failures.append(failure)
            if self.done.wait(0.005):
                return

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.done.set()
        self.thread.join()


def test_the_example_ensemble_is_served_through_exec_with_a_real_plan(sandbox):
    shutil.copytree(PROJECT / "examples", sandbox.root / "examples")
    sandbox.use_rtx()
    sandbox.env |= {"MINILM": str(MINILM), "TRITON_REPO": ""}
    triton = Triton(sandbox, "--manifest examples/triton-provision.yaml --link-onnx", "examples/triton-repo")
    assert Path(f"/proc/{triton.process.pid}/exe").resolve().name == "tritonserver"
    cat, kitten, rates = triton.infer("embed", padded_batch())
    assert cat @ kitten > 0.4 > cat @ rates and np.isclose(cat @ cat, 1)
    triton.process.terminate()
    assert triton.process.wait(60) == 0


def test_every_kind_of_generated_config_loads_and_answers(sandbox):
    save_adder(sandbox.root / "m.onnx", 1, ["batch", "seq"])
    save_adder(sandbox.root / "static.onnx", 2, [2, 3])
    save_adder(sandbox.root / "flat.onnx", 3, ["batch"])
    name = 'a "b"\\ é'
    odd = model_of([make_node("Neg", [name], ["y"])], [declare(name, ["b", 3])], [declare("y", ["n", 3])], {})
    onnx.save(odd, sandbox.root / "odd.onnx")
    others = "".join(f"  {model}: {{ onnx: {model}.onnx, warmup: true }}\n" for model in ["static", "flat", "odd"])
    (sandbox.root / "m.yaml").write_text((PROJECT / "tests/fixtures/tuned.yaml").read_text() + others)
    triton = Triton(sandbox, "--manifest m.yaml")
    assert triton.infer("m", {"x": np.ones((16, 5), np.float32)}).sum() == 160
    assert triton.infer("static", {"x": np.ones((2, 3), np.float32)}).sum() == 18
    assert triton.infer("flat", {"x": np.ones((4, 1), np.float32)}).sum() == 16
    assert triton.infer("odd", {name: np.ones((2, 3), np.float32)}).sum() == -6
    assert triton.config("m")["instance_group"][0]["profile"] == ["0", "1"]
    with pytest.raises(RuntimeError, match="batch-size must be <= 16"):
        triton.infer("m", {"x": np.ones((17, 5), np.float32)})


@pytest.mark.parametrize("mode", MODES)
def test_batch_changes_and_a_model_swap_lose_no_request(sandbox, mode):
    save_adder(sandbox.root / "m.onnx", 1)
    tensor = "{{ name: '{}' data_type: TYPE_FP32 dims: 3 }}"
    ports = f"max_batch_size: 4 input {tensor.format('x')} output {tensor.format('y')}"
    maps = "input_map {{ key: 'x' value: '{}' }} output_map {{ key: 'y' value: '{}' }}"
    step = "step {{ model_name: '{}' model_version: -1 " + maps + " }}"
    steps = step.format("m", "x", "between") + step.format("echo", "between", "y")
    for model, config in [
        ("pipeline", f"platform: 'ensemble' ensemble_scheduling {{ {steps} }}"),
        ("echo", "backend: 'python'"),
    ]:
        (sandbox.root / "repo" / model / "1").mkdir(parents=True)
        (sandbox.root / "repo" / model / "config.pbtxt").write_text(f"{config} {ports}")
    (sandbox.root / "repo/echo/1/model.py").write_text(
        "import triton_python_backend_utils as t\n"
        "class TritonPythonModel:\n"
        "    def execute(self, requests):\n"
        "        return [t.InferenceResponse([t.Tensor('y', r.inputs()[0].as_numpy())]) for r in requests]\n"
    )
    triton = Triton(sandbox, "--onnx m.onnx", flags=MODES[mode])
    with SteadyClient(lambda: float(triton.infer("pipeline", ONES)[0, 0])) as client:
        for amount, batch in [(1, 8), (1, 2), (5, 2), (7, 16)]:
            save_adder(sandbox.root / "m.onnx", amount)
            assert "ENGINE_LIVE: m -> " in sandbox.run(
                f"--onnx m.onnx --batch {batch} --update-ensembles --reload {triton.url}"
            )
            assert [triton.config(model)["max_batch_size"] for model in ["pipeline", "m", "echo"]] == [batch] * 3
            assert (triton.infer("pipeline", {"x": np.ones((batch, 3), np.float32)}) == 1 + amount).all()
    assert client.failures == []
    assert len(client.answers) > 20 and client.answers == sorted(client.answers) and {2, 6} <= set(client.answers)


@pytest.mark.parametrize("mode", MODES)
def test_reload_fails_when_the_old_model_goes_on_serving(sandbox, mode):
    save_adder(sandbox.root / "m.onnx", 1)
    triton = Triton(sandbox, "--onnx m.onnx", flags=MODES[mode])
    broken = model_of(
        [make_node("NoSuchOperator", ["x"], ["y"])], [declare("x", ["b", 3])], [declare("y", ["b", 3])], {}
    )
    onnx.save(broken, sandbox.root / "m.onnx")
    assert "ENGINE_LIVE" not in sandbox.run(f"--onnx m.onnx --reload {triton.url} --reload-timeout 3s", 1)
    assert http(f"{triton.url}/v2/models/m/ready")[0] == 200 and triton.infer("m", ONES).sum() == 6


def test_reload_fails_when_the_server_reads_another_repository(sandbox):
    save_adder(sandbox.root / "m.onnx", 1)
    triton = Triton(sandbox, "--onnx m.onnx", flags=MODES["explicit"])
    assert "serves another config" in sandbox.run(
        f"--onnx m.onnx --batch 8 --triton-repo other --reload {triton.url}", 1
    )


# Each is appended to a sound config.
SPELLINGS = [
    "max_batch_size: 0 max_batch_size: 0x4;",
    "max_batch_size: 4 max_batch_size: 4",
    "max_batch_size 4",
    "max_batch_size: 08",
    "max_batch_size: 4.0",
    "max_batch_size: +4",
    "max_batch_size: '4'",
    "max_batch_size: [4]",
    "max_batch_size: 4,,",
    "max_batch_size: 2147483648",
    "instance_group [] instance_group: <count: 1, kind: 2>",
    "instance_group [{count: 1},]",
    "instance_group [{count: 1} {count: 1}]",
    "instance_group { count: 1 >",
    "instance_group { kind: 'KIND_CPU' }",
    "instance_group { kind: kind_cpu }",
    "instance_group { gpus [] }",
    "response_cache { enable: f } model_transaction_policy { decoupled: False }",
    "response_cache { enable: FALSE }",
    "metric_tags { key: 'a' \"b\" value: '\\x41\\101\\u00e9\\?é' }",
    "metric_tags { key: 'a' value: '\\q' }",
    "metric_tags { key: a value: 'b' }",
    "// a comment",
    "/* a comment */",
    "\v\f# a comment with no end",
    "optimization { graph { level: - 1 } }",
    "dynamic_batching {} dynamic_batching {}",
    "dynamic_batching {} sequence_batching {}",
]


def test_our_parser_and_tritons_agree_on_odd_spellings(sandbox):
    save_adder(sandbox.root / "m.onnx", 1)
    triton = Triton(sandbox, "--onnx m.onnx", flags="--model-control-mode=explicit")
    texts = [f"platform: 'tensorrt_plan'\n{spelling}" for spelling in SPELLINGS] + ["\ufeffplatform: 'tensorrt_plan'"]
    verdicts = []
    for index, text in enumerate(texts):
        (sandbox.root / f"repo/c{index}").mkdir()
        (sandbox.root / f"repo/c{index}/config.pbtxt").write_text(text)
        # With no version folder nothing loads, but only a config that Triton cannot read fails its poll.
        theirs = "failed to poll" not in http(f"{triton.url}/v2/repository/models/c{index}/load", {})[1]
        findings = [json.loads(line)["text"] for line in sandbox.run("doctor --json", 1).splitlines()]
        ours = not any(f"c{index}/config.pbtxt" in finding for finding in findings)
        assert ours == theirs, text
        verdicts.append(ours)
    assert sum(verdicts) == 6


def test_triton_guesses_no_backend_once_the_config_names_a_plan(sandbox):
    """The reason why an edit is refused for a config that names no backend."""
    save_adder(sandbox.root / "m.onnx", 1)
    triton = Triton(sandbox, "--onnx m.onnx", flags="--model-control-mode=explicit")
    config = sandbox.root / "repo/m/config.pbtxt"
    lines = [line for line in config.read_text().splitlines() if not line.startswith("platform")]
    for kept, status in [(lines, 500), ([line for line in lines if not line.startswith("default_model")], 200)]:
        config.write_text("\n".join(kept))
        assert http(f"{triton.url}/v2/repository/models/m/load", {})[0] == status
