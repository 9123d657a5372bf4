"""The entry point that times a model file on a target: the network, whole frames, or a sustained load."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimcore.data.image_cache import Pixels
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError
from slimcore.export.conversion import ConvertedModel
from slimcore.export.exported_model import iterate_frame_inputs
from slimcore.export.native_model import NativeModel, read_native_model, resolve_target
from slimcore.files import PathArgument
from slimcore.image_size import ImageSizeArgument
from slimcore.latency.client import TargetClient
from slimcore.latency.command_client import create_target_client
from slimcore.latency.disturbance import is_disturbed
from slimcore.latency.frame_time import DEFAULT_CONF, FrameTimeMeasurement
from slimcore.latency.sustained import parse_sustained_duration
from slimcore.results import LatencyMeasurement
from slimcore.yolo.checkpoint import Checkpoint, load_checkpoint
from slimcore.yolo.export import export_onnx
from slimcore.yolo.frames import get_frame_settings, read_val_frames
from slimcore.yolo.toolchains import describe_unsupported_architecture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ModelFile:
    path: Path
    native_model: NativeModel | None

    @property
    def is_export(self) -> bool:
        return bool(self.native_model) or (self.path.suffix.lower() == ".onnx" and self.path.is_file())


def latency(
    model: PathArgument,
    *,
    base: PathArgument | None = None,
    data: PathArgument | None = None,
    conf: float | None = None,
    sustained: str | float | None = None,
    imgsz: ImageSizeArgument | None = None,
    trust_model: bool = False,
    **settings: Any,
) -> LatencyMeasurement:
    """Measure the latency of a checkpoint, an ONNX or `.tflite` file, or an NCNN or OpenVINO directory.

    Args:
        base: The baseline model, whose runs are interleaved with those of `model`. Defaults to `model`.
        data: A dataset. The frame time of the checkpoint `model` is then measured on its val images, and
            the result is a `FrameTimeMeasurement`.
        conf: The confidence threshold for the frame time. Defaults to that of stock `predict`.
        sustained: A duration such as `60s`, or seconds. `model` then runs for that long without a pause,
            and the result is a `SustainedMeasurement`.
        **settings: Fields of `Target`. An already converted model implies `runtime` and `precision`.
            With `profile`, a warning is logged if the toolchain does not accept `model`, as in `prune`.
    """
    if data is not None and sustained is not None:
        raise SlimError("--data and --sustained are separate measurements. Run one command for each.")
    if data is None and conf is not None:
        raise SlimError("--conf applies to the frame time, which requires --data.")
    if conf is not None and not 0 < conf < 1:
        raise SlimError(f"--conf must be greater than 0 and less than 1, got {conf}.")
    sustained_s = None if sustained is None else parse_sustained_duration(sustained)
    model_path = Path(model).expanduser()
    base_path = Path(base).expanduser() if base else model_path
    # The baseline comes first, and is omitted if it is the model.
    paths = [model_path] if base_path.absolute() == model_path.absolute() else [base_path, model_path]
    files = [_ModelFile(path, read_native_model(path)) for path in paths]
    client = create_target_client(resolve_target(settings, files[-1].native_model, files[0].native_model))
    if data is not None or sustained_s is not None:
        client.require_continuous_runs()
    profile_name = client.target.profile
    if profile_name != "none" and files[-1].is_export:
        raise SlimError(
            f"profile={profile_name} is checked against a checkpoint, but {model_path} is an export. "
            "Pass the .pt file, or omit --profile."
        )
    if data is not None and (export := next((file for file in reversed(files) if file.is_export), None)):
        raise SlimError(
            f"--data requires a checkpoint, but {export.path} is an export. Pass the .pt file. "
            "A release's model card has the frame time of each export."
        )
    checkpoints = {
        file.path: load_checkpoint(file.path, trust=trust_model).with_input_size(imgsz)
        for file in files
        if not file.is_export
    }
    if model_path in checkpoints and (
        warning := describe_unsupported_architecture(checkpoints[model_path], profile_name)
    ):
        logger.warning(warning)
    if data is not None:
        return _measure_frame_time(client, checkpoints, data, conf or DEFAULT_CONF)
    models = [
        _convert_export(client, file)
        if file.is_export
        else _convert_checkpoint(client, checkpoints[file.path])
        for file in files
    ]
    measurement = client.measure_converted_models(models)
    if sustained_s is None:
        return measurement
    return client.measure_sustained_latency(models[-1], measurement, sustained_s)


def _measure_frame_time(
    client: TargetClient, checkpoints: dict[Path, Checkpoint], data: PathArgument, conf: float
) -> FrameTimeMeasurement:
    """Time the last of `checkpoints` on the val images of `data`, with the first as its baseline."""
    paths = list(checkpoints)
    baseline, model = checkpoints[paths[0]], checkpoints[paths[-1]]
    settings = get_frame_settings(model, conf)
    if get_frame_settings(baseline, conf) != settings:
        raise SlimError(
            f"With --data, --base must have the task and the class count of {paths[-1]}: "
            f"{settings.task}, {settings.class_count}."
        )
    frames = read_val_frames(read_dataset(data, model.dataset_requirements))
    models = [_convert_checkpoint(client, checkpoint, frames) for checkpoint in checkpoints.values()]
    measurement = client.measure_converted_models(models)
    frame_time = client.measure_frame_time(models[-1], models[0], frames, settings)
    if is_disturbed(measurement):
        frame_time = frame_time.as_upper_bound()
    return FrameTimeMeasurement(**dict(measurement), frame_time=frame_time)


def _convert_export(client: TargetClient, file: _ModelFile) -> ConvertedModel:
    return file.native_model.converted if file.native_model else client.convert_model(file.path)


def _convert_checkpoint(
    client: TargetClient, checkpoint: Checkpoint, frames: Sequence[Pixels] | None = None
) -> ConvertedModel:
    """The time of NMS depends on the outputs, so INT8 is calibrated on `frames` if they are given."""
    with tempfile.TemporaryDirectory() as directory:
        onnx_path = Path(directory, "model.onnx")
        export_onnx(checkpoint.model, onnx_path, checkpoint.imgsz)
        if frames is None:
            return client.convert_model(onnx_path)
        return client.convert_model(onnx_path, iterate_frame_inputs(onnx_path, frames, checkpoint.task))
