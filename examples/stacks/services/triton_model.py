"""Every model that Triton's Python backend serves here."""

import time
from typing import Any

import triton_python_backend_utils as triton

from . import device


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.model = arguments["model_name"]

    def execute(self, requests: list[Any]) -> list[Any]:
        time.sleep(device.hang_seconds(self.model))
        device.infer(self.model, batch=len(requests))
        inputs = (triton.get_input_tensor_by_name(request, "IN").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("OUT", each)]) for each in inputs]
