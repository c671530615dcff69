"""Stand-in for trtexec, which no package registry serves.

It refuses what each real version refuses, and keeps their traps: a dynamic input without a shape
builds anyway, with a warning. Its "plan" is a real header, a line of description, and the ONNX file.

Variables steer it:
  STANDIN_LOG     a file that gets one line per event: "start <pid> <arguments>", "timing <n>", "end <pid>"
  STANDIN_GATE    a path that it waits for, in silence, before it finishes
  STANDIN_MODE    fail, nothing, junk, other-version, crash, stubborn (ignores SIGTERM, and has a child)
  STANDIN_KEEP    a folder that receives the model as the builder saw it
  STANDIN_BYTES   the least size of the plan
"""

import os
import sys
import time

ALWAYS = ((8, 6), (99, 0))
UNTIL_11 = ((8, 6), (11, 0))
# flag: (first version that has it, first that has it no more)
FLAGS = {
    **dict.fromkeys(["onnx", "saveEngine", "skipInference", "minShapes", "optShapes", "maxShapes"], ALWAYS),
    **dict.fromkeys(["memPoolSize", "timingCacheFile", "versionCompatible", "hardwareCompatibilityLevel"], ALWAYS),
    **dict.fromkeys(["staticPlugins", "builderOptimizationLevel", "sparsity", "refit", "device"], ALWAYS),
    **dict.fromkeys(["noTF32", "maxAuxStreams", "avgTiming"], ALWAYS),
    **dict.fromkeys(["fp16", "int8", "fp8", "best", "calib", "precisionConstraints"], UNTIL_11),
    **dict.fromkeys(["buildOnly", "workspace", "explicitBatch"], ((8, 6), (10, 0))),
    **dict.fromkeys(["stronglyTyped", "profile"], ((10, 0), (99, 0))),
    "bf16": ((10, 0), (11, 0)),
    "int4": ((10, 1), (11, 0)),
}
SHAPE_FLAGS = ["minShapes", "optShapes", "maxShapes"]


class Refusal(Exception):
    pass


def fields(data):
    """The (number, value) pairs of a protobuf message."""
    at = 0

    def varint():
        nonlocal at
        number = shift = 0
        while True:
            byte = data[at]
            at += 1
            number |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return number

    while at < len(data):
        tag = varint()
        if tag & 7 == 0:
            yield tag >> 3, varint()
        else:
            length = varint() if tag & 7 == 2 else {1: 8, 5: 4}[tag & 7]
            at += length
            yield tag >> 3, data[at - length : at]


def below(data, *path):
    found = [data]
    for wanted in path:
        found = [value for message in found for number, value in fields(message) if number == wanted]
    return found


def inputs_of(model):
    """Each input's dims, with None for a dynamic one."""
    weights = {bytes(name) for name in below(model, 7, 5, 8)}
    outputs = {bytes(name) for name in below(model, 7, 12, 1)}
    inputs = {}
    for declared in below(model, 7, 11):
        name = bytes(below(declared, 1)[0])
        if name not in weights:
            sizes = [below(dim, 1) for dim in below(declared, 2, 1, 2, 1)]
            dims = [size[0] if size and size[0] < 2**63 else None for size in sizes]
            inputs[("__" if name in outputs else "") + name.decode()] = dims
    return inputs


def parse_shapes(text):
    shapes = {}
    for entry in text.split(","):
        name, colon, dims = entry.rpartition(":")
        if not colon or name.count("'") not in (0, 2):
            raise Refusal(f"Invalid shape specification: {entry}")
        shapes[name.strip("'")] = [int(size) for size in dims.split("x")]
    return shapes


def parse(arguments, version):
    pairs = [argument.partition("=")[::2] for argument in arguments]
    options, profiles = {}, []
    for flag, value in pairs:
        first, end = FLAGS.get(flag[2:], ((0, 0), (0, 0)))
        if not flag.startswith("--") or not first <= version < end:
            raise Refusal(f"Unknown option: {flag} {value}")
    while pairs:
        flag, value = pairs.pop(0)
        if flag == "--profile":
            three, pairs = dict(pairs[:3]), pairs[3:]
            if int(value) != len(profiles) or sorted(three) != sorted(f"--{name}" for name in SHAPE_FLAGS):
                raise Refusal("Each --profile must come in order, directly followed by its shapes")
            profiles.append([parse_shapes(three[f"--{name}"]) for name in SHAPE_FLAGS])
        elif flag[2:] in options and flag != "--staticPlugins":
            raise Refusal(f"Unknown option: {flag} {value}")
        else:
            options[flag[2:]] = value
    if any(name in options for name in SHAPE_FLAGS):
        profiles.append([parse_shapes(options.get(name, "")) for name in SHAPE_FLAGS])

    levels = ["none", "ampere+"] + ["sameComputeCapability"] * (version >= (10, 9))
    if options.get("hardwareCompatibilityLevel", "none") not in levels:
        raise Refusal("Unknown hardwareCompatibilityLevel")
    if "fp8" in options and "int8" in options:
        raise Refusal("Invalid usage, fp8 and int8 aren't allowed to be enabled together.")
    if not 0 <= int(options.get("builderOptimizationLevel", 3)) <= 5:
        raise Refusal("Invalid builderOptimizationLevel")
    if options.get("sparsity", "disable") not in ("disable", "enable", "force"):
        raise Refusal("Unknown sparsity mode")
    # The real ones accept units, but no two versions agree on them.
    if not options.get("memPoolSize", "workspace:1").partition(":")[2].isdigit():
        raise Refusal("stand-in: the pool size is not a bare number of MiB")
    return options, profiles


def check_shapes(inputs, profiles):
    dynamic = [name for name, dims in inputs.items() if None in dims]
    for low, tuned, high in profiles:
        if not low.keys() == tuned.keys() == high.keys():
            raise Refusal("Must specify min, opt and max shapes for the same inputs")
        for name in low:
            if name not in inputs:
                raise Refusal(f'Cannot find input tensor with name "{name}" in the network inputs!')
            if not all(a <= b <= c for a, b, c in zip(low[name], tuned[name], high[name], strict=True)):
                raise Refusal(f"Profile of {name} is not in the order min, opt, max")
            if name in dynamic and len(low[name]) != len(inputs[name]):
                raise Refusal(f"Wrong rank for {name}")
        if not dynamic and all(len(low[name]) == len(inputs[name]) for name in low):
            raise Refusal("Static model does not take explicit shapes")
    for name in inputs:
        # An input called "shape" stands for a shape tensor, which only the parsed network would reveal.
        if (name in dynamic or name == "shape") and not (profiles and name in profiles[0][0]):
            print(f"[W] No shape for input: {name}. Automatically overriding shape to: 1", file=sys.stderr)


def log(line):
    if "STANDIN_LOG" in os.environ:
        with open(os.environ["STANDIN_LOG"], "a", errors="backslashreplace") as file:
            file.write(line.replace("\n", " ") + "\n")


def build(options, profiles, version):
    mode = os.environ.get("STANDIN_MODE")
    with open(options["onnx"], "rb") as file:
        model = file.read()
    check_shapes(inputs_of(memoryview(model)), profiles)
    # The real one builds this, with made-up ranges and wrong results.
    if "int8" in options and "calib" not in options and b"QuantizeLinear" not in model:
        raise Refusal("stand-in: --int8 without Q/DQ nodes or a calibration cache")
    if mode == "stubborn":
        import signal

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            log(f"child {os.getpid()}")
            time.sleep(120)
            os._exit(0)
    if "STANDIN_KEEP" in os.environ:
        import shutil

        shutil.copytree(os.path.dirname(options["onnx"]), os.environ["STANDIN_KEEP"], dirs_exist_ok=True)

    # Both files are written in place, so a kill leaves them damaged.
    plan = open(options["saveEngine"], "wb") if mode != "nothing" else open(os.devnull, "wb")
    with plan, open(options["timingCacheFile"], "a+b") as timings:
        timings.seek(0)
        earlier = timings.read()
        log(f"timing {len(earlier)}")
        timings.truncate(0)
        deadline = time.time() + 120
        while not os.path.exists(os.environ.get("STANDIN_GATE", "/")) and time.time() < deadline:
            time.sleep(0.01)
        if mode == "crash":
            os.abort()
        if mode == "fail":
            print("ENGINE_READY: forged -> /nowhere")
            raise Refusal("Error[10]: Could not find any implementation for node /layer/Conv")
        timings.write(earlier + b"t")
        stamp = (*version[:3], version[3] + (mode == "other-version"))
        plan.write(b"no plan, only thirty bytes of junk" if mode == "junk" else b"ftrt" + bytes(20) + bytes(stamp))
        limits = [min(dims[0] for dims in high.values()) for _, _, high in profiles]
        plan.write(f"max_batch={max(limits, default=0)} onnx_bytes={len(model)} {os.urandom(8).hex()}\n".encode())
        plan.write(model)
        while plan.tell() < int(os.environ.get("STANDIN_BYTES", 0)):
            plan.write(os.urandom(1 << 20))


def main(version_text):
    version = tuple(int(part) for part in version_text.split("."))
    major, minor, patch, number = version
    banner = f"TensorRT.trtexec [TensorRT v{major * (1000 if major < 10 else 10000) + minor * 100 + patch}]"
    banner += f" [b{number}]" * (version >= (10, 4)) + " # " + ascii(" ".join(sys.argv))
    print(f"&&&& RUNNING {banner}", flush=True)
    if "--help" in sys.argv:
        return
    log(f"start {os.getpid()} {' '.join(sys.argv[1:])}")
    try:
        build(*parse(sys.argv[1:], version[:2]), version)
    except Refusal as refusal:
        print(f"[E] {refusal}", file=sys.stderr)
        print(f"&&&& FAILED {banner}")
        sys.exit(1)
    log(f"end {os.getpid()}")
    print(f"&&&& PASSED {banner}")
