"""Stand-in for Triton's TensorRT backend, run by a real tritonserver as a Python-based backend.

It opens the plan that the config names, and answers by running an ONNX model in ONNX Runtime: the
one inside a stand-in plan, or for a real TensorRT-RTX plan, the model.onnx linked beside it.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

NUMPY_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32}


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        folder = Path(args["model_repository"]) / args["model_version"]
        with open(folder / (config["default_model_filename"] or "model.plan"), "rb") as plan:
            header = plan.read(28)
            if header.startswith(b"vtrt"):
                model = str((folder / "model.onnx").resolve())
            elif header.startswith(b"ftrt"):
                facts = dict(word.split("=") for word in plan.readline().decode().split()[:2])
                if config["max_batch_size"] > max(int(facts["max_batch"]), 1):
                    raise triton.TritonModelException(f"TensorRT engine only supports max-batch {facts['max_batch']}")
                model = plan.read(int(facts["onnx_bytes"]))
            else:
                raise triton.TritonModelException("unable to load plan file")
        self.session = onnxruntime.InferenceSession(model)
        self.outputs = [output["name"] for output in config["output"]]
        listed = {tensor["name"] for tensor in config["input"]}
        if listed != {tensor.name for tensor in self.session.get_inputs()}:
            raise triton.TritonModelException(f"the config lists the inputs {listed}, which are not the engine's")

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        feed = {
            tensor.name: triton.get_input_tensor_by_name(request, tensor.name)
            .as_numpy()
            .astype(NUMPY_TYPES[tensor.type])
            for tensor in self.session.get_inputs()
        }
        results = self.session.run(self.outputs, feed)
        return triton.InferenceResponse([triton.Tensor(*pair) for pair in zip(self.outputs, results, strict=True)])
