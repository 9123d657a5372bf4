"""Exports and measures a release's artifacts, and checks each against the limits."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from slimcore.data.dataset import Dataset
from slimcore.data.image_cache import Pixels
from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel
from slimcore.export.converted_accuracy import find_float_layers
from slimcore.export.exported_model import ExportedModel
from slimcore.export.float_layers import mark_float_layers
from slimcore.files import compute_sha256
from slimcore.hardware import Hardware
from slimcore.latency.agent.host_info import get_processor_name
from slimcore.latency.client import TargetClient
from slimcore.latency.disturbance import is_disturbed
from slimcore.latency.target import Target
from slimcore.results import AccuracyMetrics
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.export import export_onnx
from slimcore.yolo.frames import read_val_frames
from sweeps.release.limit_checks import LimitChecker
from sweeps.release.plan import ArtifactSpec
from tracking.analysis.artifact_latency import get_artifact_latency
from tracking.analysis.deployment import compute_deployment_metrics, find_restoring_threshold
from tracking.analysis.latency_drift import get_baseline_latency
from tracking.analysis.results_table import ResultsTable
from tracking.limits import LATENCY_FIELDS, Limits, format_flag
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, TrialRecord
from tracking.release_manifest import CHECKPOINT_FILE_NAME, Artifact
from tracking.storage.integrity import open_stored_file
from tracking.storage.path import StoragePath


class ReleaseBuilder:
    """Builds the artifacts of one trial in a staging directory.

    Args:
        root: The sweep's directory.
        sweep: The sweep's record.
        trials: The sweep's trial records, by id.
        released_trial: The trial to release. After extra fine-tuning, it is not one of `trials`.
        target_name: The target that `limits.max_latency_ms` refers to.
        limits: The limits that every artifact must satisfy.
        staging_directory: An existing directory that receives the artifacts.

    Attributes:
        table: The sweep's results on that target, including `released_trial`.
        row: The metrics of `released_trial` on that target.
    """

    def __init__(
        self,
        root: StoragePath,
        sweep: SweepRecord,
        trials: Mapping[str, TrialRecord],
        released_trial: TrialRecord,
        target_name: str,
        limits: Limits,
        staging_directory: Path,
    ) -> None:
        self._root = root
        self._trials = trials
        self._released_trial = released_trial
        self._limits = limits
        self._staging_directory = staging_directory
        all_trials = {**trials, released_trial.id: released_trial}
        table = ResultsTable.from_records(sweep, list(all_trials.values()), target_name)
        self.table = table.with_conf(limits.conf)
        self.row = next(row for row in self.table.rows if row.trial == released_trial.id)
        self._checker = LimitChecker(self.table, self.row, limits, root.path)

    def check_checkpoint(self, specs: Sequence[ArtifactSpec], *, include_accuracy: bool = True) -> None:
        """Check the limits that can be evaluated from the stored metrics, without an export.

        Args:
            specs: The artifacts to export.
            include_accuracy: False before extra fine-tuning, which changes only the accuracy.

        Raises:
            SlimError: The checkpoint exceeds a limit, or `max_latency_ms` applies and it has no latency.
        """
        # If `max_latency_ms` applies to no exported artifact, it applies to the stored measurement.
        uses_stored_latency = not self._list_latency_limited_specs(specs)
        self._checker.check_stored_metrics(
            include_latency=uses_stored_latency, include_accuracy=include_accuracy
        )

    def build_artifacts(
        self,
        model: Checkpoint,
        specs: Sequence[ArtifactSpec],
        clients: Mapping[str, TargetClient],
        dataset: Dataset | None,
        log: Callable[[str], None],
    ) -> tuple[Artifact, ...]:
        """Copy the checkpoint, and export and measure each of `specs`.

        Args:
            model: The released trial's model.
            specs: The artifacts to export.
            clients: The connected targets, by name.
            dataset: The sweep's dataset. If None, accuracy and latency are not measured.
            log: Receives progress messages.

        Returns:
            The checkpoint's artifact, then one for each of `specs`.

        Raises:
            SlimError: An artifact exceeds a limit, or a stored file is damaged.
        """
        self.check_checkpoint(specs)
        with open_stored_file(self._root, str(self.row.weights)) as weights_path:
            shutil.copyfile(weights_path, self._staging_directory / CHECKPOINT_FILE_NAME)
        stored_metrics = {"map50_95": self.row.float_map50_95, "map_drop": self.row.float_map_drop}
        assert self._released_trial.measures
        stored_metrics |= self._get_deployment_fields(self._released_trial.measures.val)
        artifacts = [self._create_artifact(CHECKPOINT_FILE_NAME, "pt", **stored_metrics)]
        latency_limited_specs = self._list_latency_limited_specs(specs)
        # An INT8 target that compiles ONNX is timed without float layers, which would change its latency.
        allows_float_layers = not any(
            spec.target.runtime_spec.compiles_onnx and spec.target.precision == "int8" for spec in specs
        )
        with tempfile.TemporaryDirectory() as scratch_directory:
            onnx_path = Path(scratch_directory, "model.onnx")
            export_onnx(model.model, onnx_path, model.imgsz)
            for spec in specs:
                name = spec.format.file_name
                client = clients.get(spec.target_name) or TargetClient(spec.target)
                log(f"Measuring {name} on {spec.target_name}" if dataset else f"Writing {name}")
                float_layers = self._get_float_layers(model, spec, dataset) if allows_float_layers else ()
                with mark_float_layers(onnx_path, float_layers) as marked_path:
                    exported_model = spec.target.runtime_spec.create_exported_model(
                        model, marked_path, spec.format, client, dataset
                    )
                exported_model.write(self._staging_directory / name)
                metrics = self._measure_artifact(exported_model, spec, dataset) if dataset else {}
                artifact = self._create_artifact(name, str(spec.format), float_layers=float_layers, **metrics)
                is_latency_limited = spec in latency_limited_specs
                if dataset:
                    self._checker.check_artifact(artifact, is_latency_limited=is_latency_limited)
                    if not is_latency_limited:
                        self._log_skipped_latency_limits(name, log)
                artifacts.append(artifact)
        return tuple(artifacts)

    def _get_float_layers(
        self, model: Checkpoint, spec: ArtifactSpec, dataset: Dataset | None
    ) -> tuple[str, ...]:
        """Return the layers with which the sweep scored an INT8 format, or else search for them now."""
        measures = self._released_trial.measures
        if spec.format.precision != "int8" or dataset is None or measures is None:
            return ()
        target = Target(runtime=spec.format.runtime, precision="int8")
        if target.conversion_key in measures.converted:
            return measures.get_float_layers(target.conversion_key)
        return find_float_layers(model, dataset, target, Hardware.acquire("cpu"), measures.val.map50_95)

    def _log_skipped_latency_limits(self, file_name: str, log: Callable[[str], None]) -> None:
        for field in LATENCY_FIELDS:
            if self.row.target in self._limits.get_latency_limits(self.row.target, field):
                log(f"{format_flag(f'max_{field}')} does not apply to {file_name}.")

    def _measure_artifact(
        self, exported_model: ExportedModel, spec: ArtifactSpec, dataset: Dataset
    ) -> dict[str, Any]:
        baseline, target_name = self._trials[BASELINE_TRIAL_ID], spec.target_name
        assert baseline.measures
        accuracy = exported_model.evaluate_accuracy(dataset, "val")
        score = accuracy.map50_95
        stored_measurement = baseline.timings.get(target_name)
        baseline_ms = None
        if stored_measurement and stored_measurement.conditions == exported_model.conditions:
            baseline_ms = get_baseline_latency(self._trials.values(), target_name)
        frames = read_val_frames(dataset)
        base_float_layers = baseline.measures.get_float_layers(spec.target.conversion_key)
        with (
            open_stored_file(self._root, str(baseline.onnx)) as stored_path,
            mark_float_layers(stored_path, base_float_layers) as baseline_path,
        ):
            baseline_model = exported_model.convert_baseline(baseline_path, frames)
        measurement = exported_model.measure_latency(baseline_model, baseline_ms)
        frame_fields = self._measure_frame_time(
            exported_model, baseline_model, frames, is_upper_bound=is_disturbed(measurement, baseline_ms)
        )
        return get_artifact_latency(measurement, baseline_ms, exported_model.compute_precision) | {
            "map50_95": score,
            # Rounded as displayed, because runtimes differ in the later digits. Adding 0.0 normalizes -0.0.
            "map_drop": round(baseline.measures.val.map50_95 - score, 4) + 0.0,
            **self._get_deployment_fields(accuracy),
            **frame_fields,
            "stock_precision": exported_model.get_stock_precision(),
            "target": target_name,
        }

    def _measure_frame_time(
        self,
        exported_model: ExportedModel,
        baseline_model: ConvertedModel,
        frames: Sequence[Pixels],
        *,
        is_upper_bound: bool,
    ) -> dict[str, Any]:
        """Return `frame_time` or `frame_time_error`. No limit applies to it, so a failure is not fatal."""
        try:
            frame_time = exported_model.measure_frame_time(baseline_model, frames, self._limits.conf)
        except SlimError as error:
            return {"frame_time_error": str(error)}
        return {"frame_time": frame_time.as_upper_bound() if is_upper_bound else frame_time}

    def _get_deployment_fields(self, accuracy: AccuracyMetrics) -> dict[str, Any]:
        if accuracy.deployment_counts is None:
            return {}
        return {
            "deployment": compute_deployment_metrics(accuracy, self._limits.conf),
            "restoring_conf": find_restoring_threshold(accuracy, self.table.base_deployment),
        }

    def _list_latency_limited_specs(self, specs: Sequence[ArtifactSpec]) -> list[ArtifactSpec]:
        return [spec for spec in specs if spec.is_latency_limited and not self._is_another_host(spec.target)]

    def _is_another_host(self, target: Target) -> bool:
        """Return whether `target` is local, and this host's processor differs from that of the sweep's host.

        A latency limit for the sweep's host does not apply to measurements on another processor.
        """
        stored_measurement = self._trials[BASELINE_TRIAL_ID].timings.get(self.table.target)
        if stored_measurement is None or not target.is_local or not target.runtime_spec.runs_on_host:
            return False
        return not stored_measurement.device.startswith(get_processor_name())

    def _create_artifact(self, name: str, format_name: str, **metrics: Any) -> Artifact:
        path = self._staging_directory / name
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        digests = {
            file.relative_to(self._staging_directory).as_posix(): compute_sha256(file) for file in files
        }
        size_bytes = sum(file.stat().st_size for file in files)
        return Artifact(name=name, format=format_name, bytes=size_bytes, sha256=digests, **metrics)
