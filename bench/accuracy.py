"""FP16 conversion on real models beside ONNX Runtime's converter, and LoRA fusing beside PEFT's merge.

Usage: accuracy.py BINARY
"""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnx
from harness import MINILM, TOOLS, Arrays, Sandbox, evaluate, padded_batch, plan_in, relative_error

IMAGE_MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224"]
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Positional(torch.nn.Module):  # type: ignore[misc]
    """Gives a Transformers model positional inputs and one output, for export."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Any) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)), return_dict=False)[0]


def export(name: str, path: Path, feed: Arrays) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager")
    torch.onnx.export(
        Positional(model, list(feed)).eval(),
        tuple(map(torch.from_numpy, feed.values())),
        path,
        input_names=list(feed),
        output_names=["logits"],
        dynamic_axes={tensor: {0: "batch"} for tensor in [*feed, "logits"]},
        opset_version=17,
        dynamo=False,
    )


def images() -> Arrays:
    """Smooth colour fields with a little noise, in the range of normalised photographs."""
    random = np.random.default_rng(0)
    coarse = torch.from_numpy(random.normal(size=(4, 3, 14, 14)))
    smooth = torch.nn.functional.interpolate(coarse, size=224, mode="bicubic").numpy()
    return {"pixel_values": (smooth + 0.1 * random.normal(size=smooth.shape)).astype(np.float32)}


def half_precision(box: Sandbox, title: str, path: Path, feed: Arrays, flags: str = "") -> bool:
    request = f"--onnx {path} --model m {flags}"
    ours, theirs = box.rewritten(request), box.root / "theirs.onnx"
    onnx.checker.check_model(ours, full_check=True)
    converted = convert_float_to_float16(onnx.load(path), keep_io_types=True)
    sort_nodes(converted.graph)
    onnx.save(converted, theirs)
    expected = evaluate(path, feed)[0]
    errors = [relative_error(evaluate(model, feed)[0], expected) for model in (ours, theirs)]

    box.use_rtx()
    requests = [request, f"--onnx {theirs} --model m {flags}", f"{request} --precision fp32"]
    *sizes, full = (plan_in(box.run(line)).stat().st_size for line in requests)
    for who, error, size in zip(["triton-provision", "ONNX Runtime"], errors, sizes, strict=True):
        print(f"{title:32} {who:18} relative error {error:.1e}   plan {size / full:.2f} of FP32", flush=True)
    return bool(errors[0] < 5e-3 and sizes[0] <= 0.6 * full)


def sort_nodes(graph: Any) -> None:
    """ONNX Runtime's converter leaves its Casts at the end."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel.graph_topological_sort(graph)


def lora(box: Sandbox) -> bool:
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=["query", "key", "value", "intermediate.dense", "output.dense"]
    )
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(TEXT_MODEL), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(box.root / "adapter")
    feed = padded_batch()
    with torch.no_grad():
        merged = (
            model.merge_and_unload()
            .eval()(**{name: torch.from_numpy(value) for name, value in feed.items()})[0]
            .numpy()
        )
    fused = evaluate(
        box.rewritten(f"--onnx {MINILM} --model m --dim sequence_length=24 --precision fp32 --lora adapter"), feed
    )[0]
    to_peft, to_base = relative_error(fused, merged), relative_error(fused, evaluate(MINILM, feed)[0])
    print(f"{'MiniLM with a LoRA':32} relative error {to_peft:.1e} to PEFT's merge, {to_base:.1e} to the base model")
    return bool(to_peft < 1e-5 and to_base > 1e-2)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        box = Sandbox(Path(folder), Path(sys.argv[1]))
        passed = [half_precision(box, "MiniLM, padded", MINILM, padded_batch(), "--dim sequence_length=1:128:256")]
        for name in IMAGE_MODELS:
            export(name, box.root / "image.onnx", images())
            passed.append(half_precision(box, name, box.root / "image.onnx", images()))
        passed.append(lora(box))
    sys.exit(0 if all(passed) else "a limit was exceeded")


if __name__ == "__main__":
    main()
