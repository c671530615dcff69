"""Turns token vectors into one sentence embedding: their mean over the real tokens, at unit length."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.pool(request) for request in requests]

    def pool(self, request: Any) -> Any:
        tokens = triton.get_input_tensor_by_name(request, "last_hidden_state").as_numpy()
        mask = triton.get_input_tensor_by_name(request, "attention_mask").as_numpy()
        total = (tokens * mask[:, :, np.newaxis]).sum(axis=1)
        length = np.maximum(np.linalg.norm(total, axis=1, keepdims=True), 1e-12)
        return triton.InferenceResponse([triton.Tensor("embedding", (total / length).astype(np.float32))])
