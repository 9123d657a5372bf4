"""Checks a network against what an NPU toolchain requires of its architecture."""

from pathlib import Path

from ultralytics.nn.modules import OBB, Classify, Detect, Pose, Segment
from ultralytics.utils.export.imx import MCT_CONFIG

from slimcore.profiles import PROFILES, STANDARD_STRIDES
from slimcore.yolo.checkpoint import Checkpoint, Network
from slimcore.yolo.export import fuse_model
from slimcore.yolo.topology import get_level_strides

_HAILO_HEAD_TYPES = (Detect, Segment, Pose, OBB, Classify)
_HAILO_FAMILIES = ("yolov8", "yolo11", "yolo26")
_HAILO_BOX_BIN_COUNTS = (1, 16)


def describe_unsupported_architecture(checkpoint: Checkpoint, profile_name: str) -> str | None:
    """Return a warning if the toolchain does not accept this model, whatever is pruned, or else None."""
    if profile_name == "none":
        return None
    if profile_name == "imx500":
        cause = _find_imx500_incompatibility(checkpoint)
    elif profile_name == "hailo":
        cause = _find_hailo_incompatibility(checkpoint.model) or _find_level_incompatibility(
            checkpoint.model, profile_name
        )
    else:
        cause = _find_level_incompatibility(checkpoint.model, profile_name)
    if cause is None:
        return None
    return f"The model's architecture does not meet `profile: {profile_name}`: {cause}."


def _find_level_incompatibility(model: Network, profile_name: str) -> str | None:
    strides = tuple(get_level_strides(model))
    if strides in ((), STANDARD_STRIDES):
        return None
    return f"its head has the strides {list(strides)}, but {PROFILES[profile_name].requirement}"


def _find_imx500_incompatibility(checkpoint: Checkpoint) -> str | None:
    model = fuse_model(checkpoint.model)
    task_configs = MCT_CONFIG["YOLO11" if "C2PSA" in str(model) else "YOLOv8"]
    if checkpoint.task not in task_configs:
        return f"Ultralytics' IMX500 export does not support the task `{checkpoint.task}`"
    # The exporter counts the modules of a wrapper, which replaces the model's own root module.
    module_count = len(list(model.modules()))
    if module_count not in task_configs[checkpoint.task]["n_layers"]:
        return f"it has {module_count} modules when fused, but {PROFILES['imx500'].requirement}"
    return None


def _find_hailo_incompatibility(model: Network) -> str | None:
    head = model.model[-1]
    if type(head) not in _HAILO_HEAD_TYPES:
        return f"Ultralytics' Hailo export does not support its {type(head).__name__} head"
    if not _has_hailo_family(model):
        return "Ultralytics' Hailo export requires a YAML that identifies it as YOLOv8, YOLO11 or YOLO26"
    if isinstance(head, Detect) and head.reg_max not in _HAILO_BOX_BIN_COUNTS:
        return f"it has {head.reg_max} box bins, but Ultralytics' Hailo export requires 16, or 1 for YOLO26"
    return None


def _has_hailo_family(model: Network) -> bool:
    """The exporter reads the family from the YAML's file name, or without one from its blocks."""
    if file_name := getattr(model, "yaml_file", None) or model.yaml.get("yaml_file"):
        return Path(file_name).stem.lower().startswith(_HAILO_FAMILIES)
    block_names = {str(layer[2]) for section in ("backbone", "head") for layer in model.yaml.get(section, [])}
    return "C2f" in block_names or {"C3k2", "C2PSA"} <= block_names
