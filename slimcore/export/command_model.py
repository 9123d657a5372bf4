"""The release file of a `command` target: the float32 ONNX model that the user's program compiles."""

from collections.abc import Sequence
from pathlib import Path

from slimcore.data.dataset import Dataset
from slimcore.data.image_cache import Pixels
from slimcore.export.conversion import ConvertedModel
from slimcore.export.converted_accuracy import convert_for_substitute
from slimcore.export.exported_model import ExportedModel, evaluate_converted_model, iterate_calibration_images
from slimcore.export.formats import ONNX_FORMAT
from slimcore.export.precision import CalibrationImages
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target
from slimcore.results import AccuracyMetrics, LatencyMeasurement
from slimcore.yolo.checkpoint import Checkpoint


class CommandModel(ExportedModel):
    """`model.onnx`, whose metrics are those of the command, in the target's precision."""

    def __init__(
        self, checkpoint: Checkpoint, onnx_path: Path, client: TargetClient, dataset: Dataset | None
    ) -> None:
        """Prepare the model for the command. The arguments are those of `ExportedModel`."""
        super().__init__(checkpoint, onnx_path, ONNX_FORMAT, TargetClient(Target()), dataset)
        target = client.target
        self._latency_client, self.compute_precision = client, target.precision

        def iterate_images(*, is_required: bool) -> CalibrationImages:
            return iterate_calibration_images(checkpoint, dataset) if dataset and is_required else ()

        receives_images = "{calibration}" in f"{target.command} {target.inference_command}"
        self._command_model = client.convert_model(onnx_path, iterate_images(is_required=receives_images))
        self._scoring_client, self._scored_model = client, self._command_model
        if not target.inference_command:
            self._scoring_client, self._scored_model = convert_for_substitute(
                onnx_path, target, iterate_images(is_required=True), thread_count=1
            )

    def evaluate_accuracy(self, dataset: Dataset, split: str) -> AccuracyMetrics:
        """Score the outputs of `inference_command`, or else ONNX Runtime's in the target's precision."""
        return evaluate_converted_model(
            self._checkpoint, self._scoring_client, self._scored_model, dataset, split, folds=True
        )

    def convert_baseline(self, path: Path, frames: Sequence[Pixels] = ()) -> ConvertedModel:
        """Convert the baseline without calibration, since only its latency is measured."""
        return self._latency_client.convert_model(path)

    def measure_latency(
        self, baseline: ConvertedModel, baseline_ms: float | None = None
    ) -> LatencyMeasurement:
        """Run the command on the baseline, and then on this model."""
        return self._latency_client.measure_converted_models([baseline, self._command_model])
