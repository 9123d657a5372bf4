"""Evaluates a checkpoint in a target's precision on the local CPU, and finds its sensitive layers."""

import itertools
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from slimcore.data.dataset import Dataset
from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel, convert_model
from slimcore.export.exported_model import evaluate_converted_model, iterate_calibration_images
from slimcore.export.float_layers import mark_float_layers
from slimcore.export.precision import CalibrationImages
from slimcore.export.sensitivity import measure_sensitivities, select_float_layers
from slimcore.hardware import Hardware
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target
from slimcore.results import AccuracyMetrics, ConvertedEvaluation
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.export import export_onnx
from slimcore.yolo.transforms import get_normalization

logger = logging.getLogger(__name__)

MAX_QUANTIZATION_DROP = 0.005
"""The val score that INT8 may lose before layers are kept in floating point."""
MIN_RECOVERED_SCORE = 0.002
"""The val score that more floating-point layers must add to be worth their latency."""
FLOAT_FLOPS_FRACTIONS = (0.08, 0.25)
"""The limits on the floating-point layers' share of the FLOPs. They are tried in this order."""
SENSITIVITY_IMAGE_COUNT = 32
_SENSITIVITY_BATCH_SIZE = 2
"""No larger than any training batch, so that the backward pass fits in memory."""
_SUBSTITUTE_OPTIONS: dict[str, str | int | float | bool] = {"session.disable_quant_qdq": 1}
"""Rounds as the file specifies, and multiplies in float32. A CPU's integer kernels could saturate."""


def evaluate_conversion(
    checkpoint: Checkpoint,
    dataset: Dataset,
    target: Target,
    hardware: Hardware,
    float_score: float,
    float_layers: Sequence[str] | None = None,
) -> ConvertedEvaluation:
    """Convert `checkpoint` as a release does, and evaluate the result on val and test.

    If INT8 loses more than `MAX_QUANTIZATION_DROP`, the layers with the most error per FLOP are kept in
    floating point, in growing sets, until it does not.

    Args:
        checkpoint: The model, at its input size.
        dataset: Its train split provides the images for calibration and for the layers' sensitivities.
        target: Only its `runtime` and `precision` are used. Its machine is never contacted.
        hardware: The cores that run the file, and the device that measures the sensitivities.
        float_score: The checkpoint's val score in float32.
        float_layers: If given, exactly these layers are kept in floating point.
    """
    return _select_model(
        checkpoint, dataset, target, hardware, float_score, float_layers
    ).complete_evaluation()


def find_float_layers(
    checkpoint: Checkpoint, dataset: Dataset, target: Target, hardware: Hardware, float_score: float
) -> tuple[str, ...]:
    """Return the `float_layers` that `evaluate_conversion` would choose, without evaluating on test."""
    return _select_model(checkpoint, dataset, target, hardware, float_score, None).float_layers


def convert_for_substitute(
    path: Path, target: Target, images: CalibrationImages, thread_count: int
) -> tuple[TargetClient, ConvertedModel]:
    """Return a local ONNX Runtime client, and a generic ONNX file with the quantization of `target`."""
    client = TargetClient(Target(threads=thread_count, options=_SUBSTITUTE_OPTIONS))
    return client, convert_model(path, target.runtime, target.precision, images, is_generic=True)


def _select_model(
    checkpoint: Checkpoint,
    dataset: Dataset,
    target: Target,
    hardware: Hardware,
    float_score: float,
    float_layers: Sequence[str] | None,
) -> "_LocalModel":
    if target.runtime_spec.compiles_onnx:
        # The user's compiler does not read our list of floating-point layers.
        float_layers = ()
    with tempfile.TemporaryDirectory() as directory:
        onnx_path = Path(directory, "model.onnx")
        export_onnx(checkpoint.model, onnx_path, checkpoint.imgsz)

        def create_model(layer_names: Sequence[str]) -> _LocalModel:
            return _LocalModel(checkpoint, onnx_path, dataset, target, hardware.cores, tuple(layer_names))

        best_model = create_model(float_layers or ())
        if (
            float_layers is None
            and target.precision == "int8"
            and float_score - best_model.val.map50_95 > MAX_QUANTIZATION_DROP
        ):
            for layer_names in _iterate_float_layer_sets(checkpoint, dataset, target, hardware):
                model = create_model(layer_names)
                if model.val.map50_95 >= best_model.val.map50_95 + MIN_RECOVERED_SCORE:
                    best_model = model
                if float_score - best_model.val.map50_95 <= MAX_QUANTIZATION_DROP:
                    break
    return best_model


class _LocalModel:
    """A converted file that runs on this machine's CPU.

    If the target's runtime cannot run it here, ONNX Runtime runs that runtime's quantization scheme.

    Attributes:
        float_layers: The sensitive layers that the file keeps in floating point.
        val: The file's metrics on the val split.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        onnx_path: Path,
        dataset: Dataset,
        target: Target,
        thread_count: int,
        float_layers: tuple[str, ...],
    ) -> None:
        self._checkpoint, self._dataset, self.float_layers = checkpoint, dataset, float_layers
        with mark_float_layers(onnx_path, float_layers) as path:
            if target.runtime_spec.default_provider == "cpu":
                local_target = Target(
                    runtime=target.runtime, precision=target.precision, threads=thread_count
                )
                try:
                    images = iterate_calibration_images(checkpoint, dataset)
                    self._client = TargetClient(local_target)
                    self._model = self._client.convert_model(path, images)
                    self.val = self._evaluate_split("val")
                    return
                except SlimError as error:
                    logger.debug("ONNX Runtime substitutes for %s. %s", target.conversion_key, error)
            images = iterate_calibration_images(checkpoint, dataset)
            self._client, self._model = convert_for_substitute(path, target, images, thread_count)
            self.val = self._evaluate_split("val")

    def complete_evaluation(self) -> ConvertedEvaluation:
        """Evaluate the test split, if there is one, and return every result."""
        return ConvertedEvaluation(
            val=self.val,
            test=self._evaluate_split("test") if "test" in self._dataset.splits else None,
            runtime=self._client.target.runtime,
            float_layers=self.float_layers,
        )

    def _evaluate_split(self, split: str) -> AccuracyMetrics:
        return evaluate_converted_model(
            self._checkpoint, self._client, self._model, self._dataset, split, folds=True
        )


def _iterate_float_layer_sets(
    checkpoint: Checkpoint, dataset: Dataset, target: Target, hardware: Hardware
) -> Iterator[tuple[str, ...]]:
    """Yield the distinct, non-empty selections for `FLOAT_FLOPS_FRACTIONS`."""
    images = itertools.islice(iterate_calibration_images(checkpoint, dataset), SENSITIVITY_IMAGE_COUNT)
    mean, std = get_normalization(checkpoint.model)
    inputs = (torch.cat([torch.from_numpy(image) for image in images]) - mean) / std
    sensitivities = measure_sensitivities(
        checkpoint.model,
        target.runtime_spec.quantization,
        inputs.to(hardware.device).split(_SENSITIVITY_BATCH_SIZE),
    )
    selections = [select_float_layers(sensitivities, fraction) for fraction in FLOAT_FLOPS_FRACTIONS]
    yield from filter(None, dict.fromkeys(selections))
