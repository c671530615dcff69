"""Measures each speed and memory target beside its yardstick. docs/benchmarks.md explains the method.

Usage: speed.py BINARY [GROUP...]
"""

import os
import re
import secrets
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx.helper import make_node

import onnx
from harness import MINILM, TOOLS, Sandbox, declare, model_of, plan_in, s3_server, save_adder

MB = 1_000_000
SETTLE_SECONDS = 2.2
Timer = Callable[[], float]
missed: list[str] = []


def report(work: str, detail: str, value: float, limit: float, unit: str = "x", at_least: bool = False) -> None:
    holds = value >= limit if at_least else value <= limit
    if not holds:
        missed.append(work)
    target = f"{'>=' if at_least else '<='} {limit:g}{unit}"
    print(f"{'ok' if holds else 'MISSED':6}  {work:44}  {value:8.2f}{unit:3}  {target:10}  {detail}", flush=True)


def compare(work: str, times: list[float], limit: float) -> None:
    ours, theirs = times
    report(work, f"{ours * 1000:.2f} ms against {theirs * 1000:.2f} ms", ours / theirs, limit)


def timer(box: Sandbox, line: str, before: Callable[[], object] = lambda: None, **variables: str) -> Timer:
    """Times a command from spawn to exit, with no shell. `$0` is our binary."""
    words = shlex.split(line.replace("$0", str(box.binary)))
    program = shutil.which(words[0], path=box.env["PATH"]) or words[0]
    env = box.env | variables
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]

    def run() -> float:
        before()
        start = time.perf_counter()
        _, status = os.waitpid(os.posix_spawn(program, words, env, file_actions=quiet), 0)
        seconds = time.perf_counter() - start
        if status != 0:
            raise RuntimeError(f"{line} failed ({status})")
        return seconds

    return run


def side_by_side(rounds: int, *timers: Timer) -> list[float]:
    """Medians of interleaved runs, after one round of warm-up."""
    samples = [[run() for run in timers] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def peak_mb(box: Sandbox, line: str, **variables: str) -> tuple[float, str]:
    """The largest resident size of the binary or any child of it, and what it printed."""
    command = ["/usr/bin/time", "-f", "%M", str(box.binary), *line.split()]
    result = subprocess.run(command, env=box.env | variables, capture_output=True, text=True, check=True)
    return int(result.stderr.split()[-1]) * 1024 / MB, result.stdout + result.stderr


def wipe(*paths: str) -> Callable[[], None]:
    def run() -> None:
        subprocess.run(["rm", "-rf", *paths], check=True)
        os.sync()

    return run


def save_large(path: str, megabytes: int, external: bool = False) -> None:
    """A chain of matrix products with random weights."""
    width = 2000 if megabytes >= 16 else 500
    count = megabytes * MB // (4 * width * width)
    weight = np.random.default_rng(megabytes).normal(size=(width, width)).astype(np.float32)
    nodes = [make_node("MatMul", [f"v{index}", f"w{index}"], [f"v{index + 1}"]) for index in range(count)]
    ends = [declare(f"v{index}", ["batch", width]) for index in (0, count)]
    model = model_of(nodes, ends[:1], ends[1:], {})
    with open(f"{path}.data" if external else os.devnull, "wb") as data:
        for index in range(count):
            tensor = model.graph.initializer.add(name=f"w{index}", dims=weight.shape, data_type=onnx.TensorProto.FLOAT)
            if external:
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in [("location", data.name), ("offset", data.tell()), ("length", weight.nbytes)]:
                    tensor.external_data.add(key=key, value=str(value))
                data.write(weight.data)
            else:
                tensor.raw_data = weight.tobytes()
    Path(path).write_bytes(model.SerializeToString())


def prepare_hit(box: Sandbox, line: str, plan_megabytes: int = 0) -> str:
    """Imports a plan for a request and warms its memos. Returns the command that hits."""
    header = b"ftrt" + bytes(20) + bytes([10, 3, 0, 26])
    Path("made.plan").write_bytes(header + os.urandom(plan_megabytes * MB))
    box.run(f"cache import made.plan {line}")
    time.sleep(SETTLE_SECONDS)
    box.run(f"{line} --no-build")
    os.sync()
    return f"$0 {line} --no-build"


def state_the_gpu(box: Sandbox) -> None:
    """Without a real driver there is nothing to scope a GPU memo to, and every run would start a probe."""
    box.env["TRITON_PROVISION_GPU"] = box.env.pop("STANDIN_GPUS")


def warm(box: Sandbox) -> None:
    state_the_gpu(box)
    for name, megabytes in [("small", 1), ("medium", 704), ("large", 2000)]:
        save_large(f"{name}.onnx", megabytes)
    small, medium, large = (
        prepare_hit(box, f"--onnx {name}.onnx", size) for name, size in [("small", 1), ("medium", 100), ("large", 100)]
    )

    with_remote = timer(
        box,
        f"{medium} --remote s3://plans/unused",
        AWS_ACCESS_KEY_ID="x",
        AWS_SECRET_ACCESS_KEY="x",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
    )
    hit, nothing, hit_with_remote = side_by_side(500, timer(box, medium), timer(box, "/bin/true"), with_remote)
    (script,) = side_by_side(5, timer(box, "sh -c 'cp -f medium.onnx copy.onnx && ln -sfn made.plan link.plan'"))
    wipe("copy.onnx")()
    report(
        "warm hit against cp and ln",
        f"{hit * 1000:.2f} ms against {script * 1000:.0f} ms",
        script / hit,
        100,
        at_least=True,
    )
    compare("warm hit against /bin/true", [hit, nothing], 4)
    compare("the same with a remote named", [hit_with_remote, nothing], 4)
    report("peak memory of a warm hit", "", peak_mb(box, medium[3:])[0], 16, " MB")
    compare("warm hit, 2 GB model against 1 MB", side_by_side(500, timer(box, large), timer(box, small)), limit=1.2)

    forget = wipe("cache/.triton-provision/v1/memos")
    forget()
    report("peak memory reading a 2 GB model", "", peak_mb(box, large[3:])[0], 64, " MB")
    plan = plan_in(box.run(medium[3:]))
    unseen = timer(box, medium, forget), timer(box, f"b3sum medium.onnx {plan}")
    compare("hit on unseen files against b3sum", side_by_side(15, *unseen), limit=1.25)


def entries(box: Sandbox) -> None:
    state_the_gpu(box)
    save_adder(Path("m.onnx"), 1)
    hits = []
    for count in (10, 10_000):
        hits.append(prepare_hit(box, f"--onnx m.onnx --cache-dir cache{count} --triton-repo repo{count}"))
        for index in range(1, count):
            # Another workspace size makes another family.
            timer(box, f"$0 cache import made.plan --onnx m.onnx --cache-dir cache{count} --workspace {index}")()
    os.sync()
    few, many = side_by_side(500, *(timer(box, hit) for hit in hits))
    compare("warm hit, 10,000 entries against 10", [many, few], 1.2)


def many(box: Sandbox) -> None:
    for index in range(50):
        save_adder(Path(f"m{index}.onnx"), index)
    for count in (1, 50):
        models = "".join(f"  m{index}: {{ onnx: m{index}.onnx, batch: 8 }}\n" for index in range(count))
        Path(f"{count}.yaml").write_text(f"repository: repo{count}\nmodels:\n{models}")
        box.run(f"--manifest {count}.yaml", TRITON_REPO="")
    state_the_gpu(box)
    time.sleep(SETTLE_SECONDS)
    os.sync()
    one, fifty = side_by_side(
        300, *(timer(box, f"$0 --manifest {count}.yaml --no-build", TRITON_REPO="") for count in (1, 50))
    )
    compare("warm start, 50 models against 1", [fifty, one], 10)


def builders(box: Sandbox) -> None:
    box.use_rtx()
    save_adder(Path("tiny.onnx"), 1)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    minilm = [" ".join(f"{name}:[{shape}]" for name in names) for shape in ("1,1", "4,128", "4,256")]
    cases = [
        ("MiniLM", MINILM, "--dim sequence_length=1:128:256", minilm),
        ("tiny", "tiny.onnx", "", ["x:[1,3]", "x:[4,3]", "x:[4,3]"]),
    ]
    for title, model, dims, (low, tuned, high) in cases:
        shapes = f"--trt-min-shapes {low} --trt-opt-shapes {tuned} --trt-max-shapes {high}"
        clean = wipe("cache", "repo", "bare.plan")
        bare = timer(
            box,
            f"polygraphy convert {model} --convert-to trt -o bare.plan {shapes}",
            clean,
            POLYGRAPHY_USE_TENSORRT_RTX="1",
        )
        ours = (
            timer(box, f"$0 --onnx {model} --model m {dims} --precision fp32 --builder {name}", clean)
            for name in ("polygraphy", "native")
        )
        bare_time, through_polygraphy, native = side_by_side(9, bare, *ours)
        if title == "MiniLM":
            compare("miss on MiniLM against bare Polygraphy", [through_polygraphy, bare_time], 1.1)
        compare(f"native miss on {title} against bare Polygraphy", [native, bare_time], 1)


def remote(box: Sandbox) -> None:
    state_the_gpu(box)
    save_adder(Path("m.onnx"), 1)
    prepare_hit(box, "--onnx m.onnx --cache-dir source", 1000)
    Path("s3").mkdir()
    with s3_server(box.root / "s3") as server:
        prefix = secrets.token_hex(4)
        box.env |= server.env | {"TRITON_PROVISION_REMOTE": f"s3://plans/{prefix}"}
        box.run("cache push --cache-dir source")
        digest = subprocess.run(
            ["b3sum", "--no-names", "made.plan"], capture_output=True, text=True, check=True
        ).stdout.strip()
        clean = wipe("cache", "repo", "fetched.plan")
        curl = f"curl --noproxy 127.0.0.1 -sSf -o fetched.plan {server.endpoint}/plans/{prefix}/v1/plans/{digest}.plan"
        timers = [
            timer(box, line, clean)
            for line in ["$0 --onnx m.onnx --no-build", curl, f"sh -c '{curl} && sync fetched.plan'"]
        ]
        ours, fetched, synced = side_by_side(7, *timers)
        detail = f"{ours * 1000:.0f} ms against {fetched * 1000:.0f} ms; curl and then sync take {synced * 1000:.0f} ms"
        report("1 GB remote hit against curl", detail, ours / fetched, 1.3)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            empty = wipe(f"{memory}/cache", f"{memory}/plan", "repo")
            lines = [
                f"$0 --onnx m.onnx --no-build --cache-dir {memory}/cache",
                curl.replace("fetched.plan", f"{memory}/plan"),
            ]
            compare(
                "the same into memory, with no disk to sync",
                side_by_side(7, *(timer(box, it, empty) for it in lines)),
                1.3,
            )
        clean()
        report("peak memory of a 1 GB remote hit", "", peak_mb(box, "--onnx m.onnx --no-build")[0], 200, " MB")


def rewrite(box: Sandbox) -> None:
    box.use_standins("11.1.0.106")
    save_large("m.onnx", 2400, external=True)
    peaks = []

    def rewriting() -> float:
        wipe("cache", "repo")()
        peak, output = peak_mb(box, "--onnx m.onnx")
        peaks.append(peak)
        return float(re.findall(r"rewrote m in ([\d.]+)s", output)[0])

    compare(
        "rewriting 2.4 GB to FP16 against cp",
        side_by_side(5, rewriting, timer(box, "cp m.onnx.data copy", wipe("copy"))),
        limit=3,
    )
    report("peak memory rewriting 2.4 GB", "", max(peaks), 512, " MB")


def main() -> None:
    groups = {group.__name__: group for group in [warm, entries, many, builders, remote, rewrite]}
    binary = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or groups:
        # Beside the tools rather than in /tmp, which may be in memory.
        with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
            os.chdir(folder)
            groups[name](Sandbox(Path(folder), binary))
    sys.exit(f"{len(missed)} targets were missed" if missed else 0)


if __name__ == "__main__":
    main()
