"""Reading and writing Ultralytics checkpoints."""

import copy
import hashlib
import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ultralytics
from torch import nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import Conv
from ultralytics.utils import DEFAULT_CFG_DICT
from ultralytics.utils.torch_utils import is_qat

from slimcore.config.base import SettingError
from slimcore.data.dataset import DatasetRequirements
from slimcore.errors import SlimError
from slimcore.files import write_atomically
from slimcore.image_size import (
    ImageSize,
    ImageSizeArgument,
    create_image_size,
    format_image_size,
    parse_image_size,
    round_up_image_size,
)
from slimcore.results import Task
from slimcore.yolo import upgrade
from slimcore.yolo.transforms import check_transforms, store_transforms
from slimcore.yolo.unpickling import read_pickle, require_resolved

Network = Any
"""An `ultralytics.nn.tasks.BaseModel`. Its attributes are set at run time, so it has no useful type."""

MODEL_CLASSES: dict[Task, type] = {
    "detect": tasks.DetectionModel,
    "obb": tasks.OBBModel,
    "segment": tasks.SegmentationModel,
    "pose": tasks.PoseModel,
    "classify": tasks.ClassificationModel,
}
_METRIC_KEYS: dict[Task, str] = {
    "detect": "metrics/mAP50-95(B)",
    "obb": "metrics/mAP50-95(B)",
    "segment": "metrics/mAP50-95(M)",
    "pose": "metrics/mAP50-95(P)",
    "classify": "metrics/accuracy_top1",
}
_RECTANGULAR_INPUT_KEY = "has_rectangular_input"
"""Marks a file whose `imgsz` is the height and width of its input."""
_STOCK_TRAINING_MESSAGE = (
    "This model was pruned by slimsweep. Ultralytics' train() would rebuild it at full size and drop "
    "its weights. Train it with `slimsweep finetune` instead."
)


@dataclass(frozen=True)
class Checkpoint:
    """A network with its training arguments."""

    model: Network
    args: dict[str, Any]
    """The training arguments, merged over Ultralytics' defaults."""
    recorded_score: float | None = None
    """The task's metric as Ultralytics' trainer stored it in the file."""
    trained_imgsz: ImageSize | None = None
    """The input size in the file's training arguments."""

    @property
    def task(self) -> Task:
        return self.args["task"]

    @property
    def imgsz(self) -> ImageSize:
        """The input size, with each side rounded up to a multiple of the model's stride."""
        return round_up_image_size(self.args["imgsz"], get_input_stride(self.model))

    @property
    def params(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def dataset_requirements(self) -> DatasetRequirements:
        classes = self.args["classes"]
        kpt_shape = getattr(self.model.model[-1], "kpt_shape", None)
        return DatasetRequirements(
            task=self.task,
            names=dict(self.model.names),
            channels=get_input_channels(self.model),
            kpt_shape=(kpt_shape[0], kpt_shape[1]) if kpt_shape else None,
            single_cls=bool(self.args["single_cls"]),
            classes=None if classes is None else tuple([classes] if isinstance(classes, int) else classes),
        )

    def with_input_size(self, imgsz: ImageSizeArgument | None) -> "Checkpoint":
        """Return a checkpoint that shares this network, with input size `imgsz`. None keeps the current size.

        Every stage runs at the input size of the checkpoint that it receives.

        Raises:
            SettingError: `imgsz` is malformed, or a side is not a multiple of the model's stride.
        """
        if imgsz is None:
            return replace(self, args=self.args | {"imgsz": self.imgsz})
        try:
            requested = parse_image_size(imgsz)
        except ValueError as error:
            raise SettingError(f"imgsz: {error}", ["imgsz"]) from None
        rounded = round_up_image_size(requested, get_input_stride(self.model))
        if requested != rounded:
            raise SettingError(
                f"imgsz {format_image_size(requested)} is not a multiple of the model's stride. "
                f"Use {format_image_size(rounded)}.",
                ["imgsz"],
            )
        return replace(self, args=self.args | {"imgsz": requested})


def get_input_channels(model: Network) -> int:
    return model.yaml.get("channels", 3)


def get_unpruned_strides(model: Network) -> list[int]:
    """Return `model.stride` as it was before any detection level was removed."""
    return [int(stride) for stride in getattr(model, "unpruned_strides", model.stride)]


def get_input_stride(model: Network) -> int:
    """Return the number that the input's height and width must be a multiple of.

    Level removal does not change it, so a pruned model and its teacher accept the same inputs.
    """
    return max(32, *get_unpruned_strides(model))


def load_checkpoint(path: Path, *, trust: bool = False) -> Checkpoint:
    """Read a checkpoint as a trainable float32 network.

    Args:
        trust: Whether the pickle may import modules and run code.

    Raises:
        SlimError: The file cannot be read or its model cannot be pruned. The message names the cause.
    """
    if not path.is_file():
        raise SettingError(
            f"The model {path} is not a file. Specify the path of a .pt checkpoint.", ["model"]
        )
    if path.suffix.lower() != ".pt":
        raise SlimError(f"{path} is not a .pt checkpoint. Exports cannot be pruned: use the original .pt.")
    payload = read_pickle(path, trust=trust)
    model = upgrade.extract_model(payload)
    fields = payload if isinstance(payload, dict) else {}
    train_args = upgrade.convert_train_args(fields.get("train_args"))
    _require_supported(path, model, fields, train_args)
    task = _prepare_model(path, model)
    if "imgsz" in train_args:
        train_args["imgsz"] = _convert_stored_image_size(train_args["imgsz"], fields)
    model.args = DEFAULT_CFG_DICT | train_args | {"task": task}
    return Checkpoint(model, dict(model.args), _get_recorded_score(fields, task), train_args.get("imgsz"))


def _convert_stored_image_size(stored: Any, fields: dict[str, Any]) -> ImageSize:
    """Return the size that a model was trained at. Given a list, Ultralytics trains at its longest side."""
    sides = [int(side) for side in np.ravel(stored)]
    if fields.get(_RECTANGULAR_INPUT_KEY) is True:
        return create_image_size(sides[0], sides[-1])
    return max(sides)


def _require_supported(path: Path, model: Any, fields: dict[str, Any], train_args: dict[str, Any]) -> None:
    if "ocr" in str(fields.get("format")):
        require_prunable(path, "ocr", "text recognition")
    if model is not None:
        if fields.get("modelopt") or is_qat(model):
            raise SlimError(f"{path} was trained with quantization. Prune the float model, then quantize.")
        upgrade.remove_training_state(model)
        require_resolved(path, model)
    if not isinstance(model, tasks.BaseModel):
        raise SlimError(f"{path} holds no Ultralytics model. Use the best.pt or last.pt of a training run.")
    if getattr(model.model[-1], "multi_label", False):
        raise SlimError(f"{path} is a multi-label classifier. Only single-label classifiers can be pruned.")
    if train_args.get("tile"):
        raise SlimError(
            f"{path} was trained with tile={train_args['tile']}, and tiled training and scoring are not "
            "supported. Use a model that was trained on full images or on a dataset of tiles."
        )


def _prepare_model(path: Path, model: Network) -> Task:
    """Convert a deserialized model in place, check that it runs, and return its task."""
    task = tasks.guess_model_task(model)
    require_prunable(path, task, type(model.model[-1]).__name__)
    if type(model) is tasks.DetectionModel:
        # Stock predicts with any head in this class, but the class selects the loss.
        model.__class__ = MODEL_CLASSES[task]
    model.save_as_float16 = any(parameter.element_size() == 2 for parameter in model.parameters())
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise SlimError(f"{path} has weights that are NaN or infinite. Use an earlier checkpoint.")
    try:
        model.float().eval()
        upgrade.add_missing_attributes(model)
        upgrade.reset_head(model)
        check_transforms(model)
        input_size = 2 * get_input_stride(model)
        upgrade.convert_batch_norms(model, torch.zeros(1, get_input_channels(model), input_size, input_size))
    except Exception as error:
        raise SlimError(
            f"The model in {path} fails on a test image with Ultralytics {ultralytics.__version__} "
            f"({type(error).__name__}: {error}). If it comes from a fork, put that fork on PYTHONPATH."
        ) from error
    _require_batch_norms(path, model)
    if getattr(model, "end2end", False):
        # Stock val() and export() use the one-to-many head unless they are asked otherwise.
        model.end2end = False
    return task


def _require_batch_norms(path: Path, model: Network) -> None:
    for name, module in model.named_modules():
        norm = getattr(module, "bn", None)
        if isinstance(module, Conv) and norm is not None and getattr(norm, "running_var", None) is None:
            raise SlimError(
                f"{name}.bn in {path} is {norm}, which has no running statistics, so Ultralytics cannot "
                "fuse it for inference. Use a model whose Conv blocks use BatchNorm."
            )
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()) or model.is_fused():
        raise SlimError(f"{path} is fused, so it has no BatchNorm scales to rank. Use the unfused best.pt.")


def _get_recorded_score(fields: dict[str, Any], task: Task) -> float | None:
    metrics = upgrade.convert_to_plain(fields.get("train_metrics"))
    score = metrics.get(_METRIC_KEYS[task]) if isinstance(metrics, dict) else None
    return float(score) if isinstance(score, int | float) and 0 <= score <= 1 else None


def require_prunable(path: Path, task: str, head: str) -> None:
    """Raise a SlimError if `task` or the head class named `head` is unsupported."""
    # These heads take text prompts or require a dedicated trainer.
    if task not in MODEL_CLASSES or head.startswith(("RTDETR", "World", "YOLOE")):
        raise SlimError(
            f"{path} has a {head} head, which cannot be pruned. "
            f"Use a YOLO model for {', '.join(MODEL_CLASSES)}."
        )


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a file that stock `YOLO(path)` loads, in the precision of the file that the model came from.

    It calls `round_weights` on `checkpoint.model`, so later scores and digests are those of the file.
    """
    round_weights(checkpoint.model)
    model = copy.deepcopy(checkpoint.model).to("cpu", memory_format=torch.contiguous_format).eval()
    model.requires_grad_(False)
    for tensor in _get_float16_tensors(model):
        tensor.data = tensor.data.half()
    upgrade.reset_head(model)
    store_transforms(model, checkpoint.imgsz)
    model.args, model.criterion = checkpoint.args, None
    payload = {
        "model": model,
        "train_args": checkpoint.args,
        "epoch": -1,
        "version": ultralytics.__version__,
        "license": "AGPL-3.0 (https://ultralytics.com/license)",
    }
    if not isinstance(checkpoint.imgsz, int):
        payload[_RECTANGULAR_INPUT_KEY] = True
    write_tensors(payload, path)


def round_weights(model: Network) -> None:
    """Round the weights in place to the values that `save_checkpoint` stores. Their dtype is unchanged."""
    for tensor in _get_float16_tensors(model):
        tensor.data.copy_(tensor.data.half())


def _get_float16_tensors(model: Network) -> list[torch.Tensor]:
    """List the tensors that are saved as float16. One that would overflow stays float32."""
    if not getattr(model, "save_as_float16", False):
        return []
    tensors = [*model.parameters(), *model.buffers()]
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.half().isfinite().all()]


def write_tensors(payload: Any, path: Path) -> None:
    """Serialize `payload` with `torch.save`, and write it to `path` atomically."""
    # Serialize to memory first: torch's file writer reports a full disk as an obscure internal error.
    torch.save(payload, content := io.BytesIO())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.getbuffer())


def disable_ultralytics_training(model: Network) -> None:
    """Make stock `train()` fail with an explanation. It resolves the YAML's first module name first."""
    model.yaml.setdefault("backbone", [[-1, 1, None, []]])[0][2] = _STOCK_TRAINING_MESSAGE


def compute_shape_digest(model: Network) -> str:
    """Hash the network's structure, excluding the values of its weights."""
    layer_sources = [layer.f for layer in model.model]
    return hashlib.sha256(f"{model}{layer_sources}".encode()).hexdigest()[:20]


def compute_weights_digest(model: Network) -> str:
    """Hash the network's structure and the values of its weights and buffers."""
    digest = hashlib.sha256(compute_shape_digest(model).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:20]
