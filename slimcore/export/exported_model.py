"""A model in one export format. Accuracy and latency are measured on the converted file, on its target."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from slimcore.data.dataset import Dataset
from slimcore.data.image_cache import Pixels
from slimcore.export.conversion import ConvertedModel, convert_model, get_tensor_shape
from slimcore.export.formats import ExportFormat
from slimcore.export.precision import CalibrationImages
from slimcore.hardware import Hardware
from slimcore.latency import exclusive_lock
from slimcore.latency.agent.preprocessing import FramePreprocessor
from slimcore.latency.client import TargetClient
from slimcore.latency.frame_time import FrameTime
from slimcore.plugins import RUNTIMES
from slimcore.results import AccuracyMetrics, BenchmarkEnvironment, LatencyMeasurement
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.export import build_export_metadata
from slimcore.yolo.export_files import write_exported_model
from slimcore.yolo.frames import get_frame_settings
from slimcore.yolo.images import iterate_unaugmented_batches
from slimcore.yolo.transforms import get_export_transforms
from slimcore.yolo.validation import evaluate_accuracy

CALIBRATION_IMAGE_COUNT = 256
_MAX_BATCH_BYTES = 96 << 20
"""The size limit for the images and outputs of one request. Each request restarts the runtime."""
_MAX_BATCH_SIZE = 256
_CPU = torch.device("cpu")


class ExportedModel:
    """A checkpoint converted to one format and precision, with the target that runs it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        onnx_path: Path,
        export_format: ExportFormat,
        client: TargetClient,
        dataset: Dataset | None,
    ) -> None:
        """Convert the model, and build it on the target if its runtime requires that.

        Args:
            checkpoint: The source of the metadata and preprocessing settings.
            onnx_path: The checkpoint's float32 ONNX export.
            export_format: The format and precision to convert to.
            client: The target on which the model is built and measured.
            dataset: Its train split provides the INT8 calibration images.
        """
        self._checkpoint, self._latency_client = checkpoint, client
        runtime = RUNTIMES[export_format.runtime]
        self._inference_client = client
        if runtime.computes_in_file_precision:
            self._inference_client = client.with_precision(export_format.precision)
        self.compute_precision: str = self._inference_client.target.precision
        if export_format.precision == "int8":
            self.compute_precision = "int8"
        elif self.compute_precision == "int8":
            # A file without quantization nodes runs in the device's floating-point precision.
            is_cpu = (client.target.provider or "cpu").lower() == "cpu"
            self.compute_precision = "fp32" if is_cpu else "fp16"
        elif self.compute_precision == "fp16":
            self.compute_precision = self._inference_client.conditions.precision
        images: CalibrationImages = iterate_calibration_images(checkpoint, dataset) if dataset else ()
        self._model = convert_model(onnx_path, export_format.runtime, export_format.precision, images)
        if runtime.builds_on_target:
            self._model = self._inference_client.build_model(
                self._model, half_weights=export_format.precision == "fp16"
            )

    def write(self, path: Path) -> None:
        """Write the file or directory, with the metadata that stock Ultralytics reads."""
        metadata = build_export_metadata(self._checkpoint.model, self._checkpoint.imgsz)
        if (dla_core := self._inference_client.target.options.get("useDLACore")) is not None:
            metadata["dla"] = dla_core
        write_exported_model(self._model.files, metadata, path)

    def evaluate_accuracy(self, dataset: Dataset, split: str) -> AccuracyMetrics:
        """Run the converted model on the target, and return its metrics on `split`."""
        return evaluate_converted_model(
            self._checkpoint, self._inference_client, self._model, dataset, split, folds=True
        )

    @property
    def conditions(self) -> BenchmarkEnvironment:
        """The environment in which `measure_latency` measures."""
        return self._latency_client.conditions

    def get_stock_precision(self) -> str | None:
        """Return the precision in which stock Ultralytics runs the file, if it was measured in another."""
        return self._latency_client.find_other_stock_precision(self.compute_precision)

    def convert_baseline(self, path: Path, frames: Sequence[Pixels] = ()) -> ConvertedModel:
        """Convert the baseline's ONNX export to the target's precision, calibrating INT8 on `frames`."""
        inputs = iterate_frame_inputs(path, frames, self._checkpoint.task)
        return self._latency_client.convert_model(path, inputs)

    def measure_latency(
        self, baseline: ConvertedModel, baseline_ms: float | None = None
    ) -> LatencyMeasurement:
        """Measure the file's latency, and repeat a disturbed measurement.

        Args:
            baseline: The result of `convert_baseline`, whose runs are interleaved with the file's.
            baseline_ms: The baseline's undisturbed latency under `conditions`, if it is known.
        """
        return self._latency_client.measure_converted_models([baseline, self._model], baseline_ms=baseline_ms)

    def measure_frame_time(
        self, baseline: ConvertedModel, frames: Sequence[Pixels], conf: float
    ) -> FrameTime:
        """Time preprocessing, inference and NMS on the target, for the file and for `baseline`.

        Args:
            baseline: The result of `convert_baseline` for `frames`.
            frames: Decoded images at their full size.
            conf: The confidence threshold.

        Raises:
            SlimError: The target's runtime does not support this measurement, or fails in it.
        """
        self._latency_client.require_continuous_runs()
        settings = get_frame_settings(self._checkpoint, conf)
        return self._latency_client.measure_frame_time(self._model, baseline, frames, settings)


def iterate_frame_inputs(onnx_path: Path, frames: Sequence[Pixels], task: str) -> Iterator[Any]:
    """Yield each of `frames` as an input of the model at `onnx_path`."""
    shape = get_tensor_shape(onnx.load(onnx_path).graph.input[0])
    preprocessor = FramePreprocessor(task)
    for frame in frames:
        yield preprocessor.create_input(frame, shape)


def evaluate_converted_model(
    checkpoint: Checkpoint,
    client: TargetClient,
    model: ConvertedModel,
    dataset: Dataset,
    split: str,
    *,
    folds: bool = False,
) -> AccuracyMetrics:
    """Run `model`, which was converted from `checkpoint`, through `client`, as in `evaluate_accuracy`."""

    def forward(images: torch.Tensor) -> Any:
        pixels = (images * 255).round().byte().numpy()
        outputs = tuple(map(torch.from_numpy, client.run_inference(model, pixels)))
        return outputs if len(outputs) > 1 else outputs[0]

    input_bytes = math.prod(model.input_shape)
    output_bytes = 4 * sum(map(math.prod, model.output_shapes))
    batch_size = min(max(1, _MAX_BATCH_BYTES // (input_bytes + output_bytes)), _MAX_BATCH_SIZE)
    hardware = Hardware(device=_CPU, cores=1)
    return evaluate_accuracy(checkpoint, dataset, split, hardware, batch_size, folds=folds, forward=forward)


def iterate_calibration_images(checkpoint: Checkpoint, dataset: Dataset) -> Iterator[Any]:
    """Yield training images in hash order, which is pseudo-random and independent of their paths."""
    samples = sorted(dataset.splits["train"], key=lambda sample: sample.sha256)[:CALIBRATION_IMAGE_COUNT]
    transforms = get_export_transforms(checkpoint.model)
    for batch in iterate_unaugmented_batches(
        checkpoint.args, dataset, samples, _CPU, 1, transforms=transforms
    ):
        exclusive_lock.yield_to_benchmark()
        yield batch["img"].contiguous().numpy()
