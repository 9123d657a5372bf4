"""LiteRT, on the CPU through XNNPACK."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import ai_edge_litert
from ai_edge_litert.interpreter import Interpreter

from slimcore.latency.agent.backend import AgentRequest, RuntimeBackend
from slimcore.latency.agent.litert_metadata import read_normalized_x_rows


class LiteRtBackend(RuntimeBackend):
    def __init__(self, request: AgentRequest, model_paths: list[Path]) -> None:
        self.request, self.version = request, f"litert {ai_edge_litert.__version__}"
        self.networks = [_Network(path, request.threads) for path in model_paths]


class _Network:
    """Runs a `.tflite` file, and returns its coordinates in pixels, as the other runtimes do."""

    def __init__(self, path: Path, thread_count: int) -> None:
        self._interpreter = Interpreter(str(path), num_threads=thread_count)
        self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [details["index"] for details in self._interpreter.get_output_details()]
        self._x_rows = read_normalized_x_rows(path)
        self._y_rows = [row + 1 for row in self._x_rows]

    def __call__(self, image: Any) -> list[Any]:
        self._interpreter.set_tensor(self._input_index, image)
        self._interpreter.invoke()
        outputs = [self._interpreter.get_tensor(index) for index in self._output_indices]
        if self._x_rows:
            height, width = image.shape[2:]
            outputs[0][:, self._x_rows] *= width
            outputs[0][:, self._y_rows] *= height
        return outputs
