"""What the Python tests and the benchmarks share: sandboxes, tiny models, and real servers on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import onnx
from onnx import helper, numpy_helper

PROJECT = Path(__file__).resolve().parents[2]
TOOLS = PROJECT / ".tools"
MINILM = TOOLS / "models/minilm/onnx/model.onnx"
STANDINS = PROJECT / "target/tmp/standins"
L4 = "NVIDIA L4:8.9:58"
# Loopback requests must not go through a proxy.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Arrays = dict[str, Any]


def need(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; `make test` installs it")
    return path


def eventually(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("it never happened")
        time.sleep(0.02)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def http(url: str, body: object = None, method: str | None = None) -> tuple[int, Any]:
    """The status and the JSON, if any. The status is 0 if nothing answers."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with OPENER.open(urllib.request.Request(url, data, method=method), timeout=60) as response:
            text = response.read()
            return response.status, json.loads(text) if text.startswith((b"{", b"[")) else None
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


class Sandbox:
    """A folder to run the binary in. It starts with the stand-ins for TensorRT 10.3 and an L4."""

    def __init__(self, root: Path, binary: Path) -> None:
        subprocess.run([PROJECT / "tests/standins/build.sh", STANDINS], check=True)
        self.root, self.binary = root, need(binary).resolve()
        self.env = {"HOME": str(root), "TRITON_REPO": "repo", "ENGINE_CACHE_DIR": "cache", "STANDIN_GPUS": L4}
        self.env["STANDIN_LOG"] = str(root / "builds.log")
        self.processes: list[subprocess.Popen[str]] = []
        self.use_standins("10.3.0.26")

    def use_standins(self, version: str) -> None:
        self.env["PATH"] = f"{STANDINS / version}:/usr/bin:/bin"
        self.env["LD_LIBRARY_PATH"] = f"{STANDINS / version}:{STANDINS / 'cuda'}"
        self.env["TRITON_PROVISION_RUNTIME"] = "tensorrt"

    def use_rtx(self) -> None:
        self.env["PATH"] = f"{need(TOOLS / 'rtx/bin')}:/usr/bin:/bin"
        self.env["LD_LIBRARY_PATH"] = ""
        self.env["TRITON_PROVISION_RUNTIME"] = "tensorrt-rtx"

    def start(self, line: str, log: Path | None = None, **variables: str) -> "subprocess.Popen[str]":
        """Both output streams go to `log` if it is given."""
        with open(log or os.devnull, "w") as file:
            output = file if log else subprocess.PIPE
            arguments = [str(self.binary), *line.split()]
            env = self.env | variables
            process = subprocess.Popen(arguments, cwd=self.root, env=env, stdout=output, stderr=output, text=True)
        self.processes.append(process)
        return process

    def run(self, line: str, status: int = 0, **variables: str) -> str:
        """Returns stdout and then stderr."""
        process = self.start(line, None, **variables)
        output = "".join(process.communicate(timeout=900))
        if process.returncode != status:
            raise AssertionError(f"{line} exited with {process.returncode}, not {status}:\n{output}")
        return output

    def builds(self) -> int:
        log = self.root / "builds.log"
        return sum(line.startswith("start") for line in log.read_text().splitlines()) if log.exists() else 0

    def rewritten(self, line: str, version: str = "11.1.0.106") -> Path:
        """The model that the builder is given for a request."""
        folder = self.root / f"rewritten-{len(self.processes)}"
        self.use_standins(version)
        self.run(f"{line} --force", STANDIN_KEEP=str(folder))
        return need(folder / "model.onnx")

    def close(self) -> None:
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=40)
            process.kill()


def plan_in(output: str) -> Path:
    return Path(next(line for line in output.splitlines() if line.startswith("ENGINE_READY")).split(" -> ")[1])


def declare(name: str, shape: Sequence[int | str] | None, data_type: int = onnx.TensorProto.FLOAT) -> Any:
    return helper.make_tensor_value_info(name, data_type, shape)


def model_of(
    nodes: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], weights: Arrays, opset: int = 17
) -> Any:
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def save_adder(path: Path, amount: float, shape: Sequence[int | str] = ("batch", 3)) -> None:
    """Saves `y = x + amount`."""
    nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
    onnx.save(
        model_of(nodes, [declare("x", shape)], [declare("y", shape)], {"w": np.array([amount], np.float32)}), path
    )


def evaluate(path: Path, feed: Arrays) -> list[Any]:
    """Runs a model in ONNX Runtime as it is written, with no fusing of nodes."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return list(onnxruntime.InferenceSession(str(path), options).run(None, feed))


def relative_error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def padded_batch() -> Arrays:
    """Three sentences of different lengths, as MiniLM's inputs."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(need(MINILM.parents[1] / "tokenizer.json")))
    sentences = ["A cat sits on the mat.", "The kitten is resting on a small rug by the door.", "Rates rose."]
    rows = [[token for token in tokenizer.encode(sentence).ids if token] for sentence in sentences]
    ids = np.array([row + [0] * (24 - len(row)) for row in rows], np.int64)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


class Triton:
    """A real tritonserver with the stand-in TensorRT backend, started through the binary's `exec`."""

    def __init__(self, sandbox: Sandbox, line: str, repository: str = "repo", flags: str = "") -> None:
        backend = need(TOOLS / "triton/backends") / "tensorrt"
        backend.mkdir(exist_ok=True)
        shutil.copy(PROJECT / "tests/standins/tensorrt_backend.py", backend / "model.py")
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", sandbox.root / f"triton-{port}.log"
        # The server must not see the stand-in CUDA driver.
        server = f"env -u LD_LIBRARY_PATH {TOOLS}/triton/tritonserver --model-repository={sandbox.root / repository}"
        listening = f"--http-address=127.0.0.1 --http-port={port} --allow-grpc=false --allow-metrics=false"
        self.process = sandbox.start(f"{line} -- {server} {listening} --exit-timeout-secs=5 {flags}", self.log)
        eventually(lambda: self.process.poll() is not None or http(f"{self.url}/v2/health/live")[0] == 200)
        if self.process.poll() is not None:
            raise AssertionError(self.log.read_text())

    def infer(self, model: str, feed: Arrays) -> Any:
        """The first output."""
        types = {"float32": "FP32", "int64": "INT64", "int32": "INT32"}
        inputs = [
            {"name": name, "shape": value.shape, "datatype": types[value.dtype.name], "data": value.ravel().tolist()}
            for name, value in feed.items()
        ]
        status, answer = http(f"{self.url}/v2/models/{model}/infer", {"inputs": inputs})
        if status != 200:
            raise RuntimeError(f"{status}: {answer}")
        return np.array(answer["outputs"][0]["data"]).reshape(answer["outputs"][0]["shape"])

    def config(self, model: str) -> Any:
        return http(f"{self.url}/v2/models/{model}/config")[1]


class S3:
    """SeaweedFS on loopback, with the bucket `plans`. Dummy keys keep clients from asking a metadata service."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.env = {
            "AWS_ACCESS_KEY_ID": "dummy-id",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_ENDPOINT_URL": self.endpoint,
        }
        ours = {
            "name": "tests",
            "credentials": [{"accessKey": "dummy-id", "secretKey": "dummy-secret"}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        # Anonymous requests may make the bucket, and let curl fetch for comparison.
        (folder / "s3.json").write_text(json.dumps({"identities": [ours, {"name": "anonymous", "actions": ["Admin"]}]}))
        self.start()

    def start(self) -> None:
        flags = [f"-{name}={port}" for name, port in self.ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
        flags += [
            "-master.telemetry=false",
            "-volume.max=64",
            "-master.raftHashicorp",
        ]
        # One volume, since uploads stall while a new server is adding more.
        env = {"HOME": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with open(self.folder / "weed.log", "a") as log:
            command = [str(need(TOOLS / "seaweedfs/bin/weed")), "server", *flags]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, env=env)
        eventually(lambda: http(f"{self.endpoint}/plans", method="PUT")[0] in (200, 409))
        eventually(lambda: http(f"{self.endpoint}/plans/ready", "x" * 100_000, "PUT")[0] == 200)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def s3_server(folder: Path) -> Iterator[S3]:
    server = S3(folder)
    try:
        yield server
    finally:
        server.kill()
