"""The client of a `command` target, which runs the user's program once for each model."""

import hashlib
import io
import json
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel
from slimcore.latency.agent.command_backend import SETTINGS_SUFFIX
from slimcore.latency.agent.samples import LatencySamples
from slimcore.latency.client import PythonLauncher, TargetClient
from slimcore.latency.command_runtime import split_commands
from slimcore.latency.disturbance import MAX_ATTEMPTS
from slimcore.latency.target import Target
from slimcore.results import BenchmarkEnvironment, LatencyMeasurement


class CommandClient(TargetClient):
    """A command may compile for minutes, so no measurement is interleaved with the baseline, or repeated."""

    def __init__(self, target: Target, launcher: PythonLauncher | None = None) -> None:
        super().__init__(target, launcher)
        self._baseline_samples: dict[bytes, list[float]] = {}
        """By the digest of the baseline's graph."""

    @property
    def conditions(self) -> BenchmarkEnvironment:
        """The first access checks that the programs exist, without running them.

        The machine that starts a command need not be the device that it measures, so it is not recorded.
        """
        if self._conditions is None:
            self._send_request("load", [self._attach_settings(ConvertedModel({".onnx": b""}, [], [[]]))])
            self._conditions = BenchmarkEnvironment(
                device="the command's device",
                runtime=f"command {self.target.command}",
                precision=self.target.precision,
                threads=self.target.threads,
            )
        return self._conditions

    def with_precision(self, precision: str) -> "CommandClient":
        """Return a client for another precision.

        Raises:
            SlimError: The command does not receive the precision, and so would not change it.
        """
        if "{precision}" not in str(self.target.command):
            raise SlimError(f"`command` has no {{precision}}, so it cannot measure in {precision}.")
        return CommandClient(self.target.model_copy(update={"precision": precision}), self._launch)

    def measure_converted_models(
        self,
        models: list[ConvertedModel],
        *,
        baseline_ms: float | None = None,
        max_attempts: int = MAX_ATTEMPTS,
    ) -> LatencyMeasurement:
        """Measure the last model. The first is the baseline, which this client measures only once."""
        graph = onnx.load_from_string(models[0].files[".onnx"]).graph
        digest = hashlib.sha256(graph.SerializeToString()).digest()
        if digest not in self._baseline_samples:
            self._baseline_samples[digest] = self._run_command(models[0]).wall_ms
        baseline_samples = self._baseline_samples[digest]
        samples = self._run_command(models[-1]).wall_ms if len(models) > 1 else baseline_samples
        return LatencyMeasurement(
            median_ms=statistics.median(samples),
            p95_ms=float(np.percentile(samples, 95)),
            base_median_ms=statistics.median(baseline_samples),
            runs=len(samples),
            is_interleaved=False,
            **self.conditions.model_dump(),
        )

    def measure_precision_speedup(self, path: Path) -> float:
        """Run the command once in fp32. The baseline's measurement in the target's precision is reused."""
        float32 = self.with_precision("fp32").measure_latency(path, path)
        return float32.median_ms / self.measure_latency(path, path).median_ms

    def collect_samples(self, models: list[ConvertedModel]) -> list[LatencySamples]:
        """Run the command on each model in turn."""
        return [self._run_command(model) for model in models]

    def run_inference(self, model: ConvertedModel, images: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        """Return the outputs that `inference_command` writes for the batch `images`.

        Raises:
            SlimError: The command fails, or an output is missing or invalid.
        """
        files = self._send_request("infer", [self._attach_settings(model)], images=images).files
        outputs = []
        for index, shape in enumerate(model.output_shapes):
            name = f"output{index}.npy"
            outputs.append(_parse_output(name, files.get(f".{name}"), (len(images), *shape[1:])))
        return outputs

    def _run_command(self, model: ConvertedModel) -> LatencySamples:
        return self._send_request("time", [self._attach_settings(model)]).runs[0]

    def _attach_settings(self, model: ConvertedModel) -> ConvertedModel:
        settings = {
            "commands": split_commands(self.target),
            "working_directory": self.target.working_directory,
            "timeout_s": self.target.command_timeout,
        }
        return replace(model, files=model.files | {SETTINGS_SUFFIX: json.dumps(settings).encode()})


def create_target_client(target: Target, launcher: PythonLauncher | None = None) -> TargetClient:
    """Create the client for any target. The arguments are those of `TargetClient`."""
    client_class = CommandClient if target.command else TargetClient
    return client_class(target, launcher)


def _parse_output(name: str, content: bytes | None, expected_shape: tuple[int, ...]) -> NDArray[np.float32]:
    if content is None:
        raise SlimError(f"inference_command wrote no {name}. Expected one file for each ONNX output.")
    try:
        output = np.lib.format.read_array(io.BytesIO(content))
    except ValueError as error:
        raise SlimError(f"inference_command wrote an invalid {name}: {error}") from None
    # A transposed output has the right size, and would only score badly.
    if output.shape != expected_shape:
        raise SlimError(
            f"inference_command wrote {name} with the shape {output.shape}. Expected {expected_shape}."
        )
    if output.dtype.kind != "f":
        raise SlimError(f"inference_command wrote {name} as {output.dtype}. Dequantize it to float32.")
    if not np.isfinite(output).all():
        raise SlimError(f"inference_command wrote NaN or infinity to {name}.")
    return output.astype(np.float32)
