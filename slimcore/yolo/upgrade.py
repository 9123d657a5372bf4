"""Conversion of a deserialized model and its training arguments to the form that the other modules expect."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import nn
from ultralytics.nn import tasks
from ultralytics.nn.autobackend import check_class_names, default_class_names
from ultralytics.nn.modules import Classify, Detect
from ultralytics.utils import DEFAULT_CFG_DICT
from ultralytics.utils.torch_utils import unwrap_model

from slimcore.yolo.unpickling import Placeholder

_WRAPPER_CLASS_NAMES = {"OptimizedModule", "DataParallel", "DistributedDataParallel"}
_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def extract_model(stored: Any) -> Any:
    """Return the Ultralytics model inside a checkpoint, without wrappers, or None if there is none."""
    model = stored
    if isinstance(stored, dict):
        model = stored.get("model") if stored.get("ema") is None else stored["ema"]
    if not isinstance(model, nn.Module):
        return None
    wrapper, model = model, unwrap_model(model)
    if hasattr(model, "student_model"):
        model._remove_feature_hooks()
        model = unwrap_model(model.student_model)
    if isinstance(getattr(model, "model", None), tasks.BaseModel):  # A pickled `YOLO` object.
        model = model.model
    if "names" in vars(wrapper):
        model.names = wrapper.names
    return model


def remove_training_state(model: Any) -> None:
    """Remove the loss, the trainer's attributes and the wrappers around single layers."""
    for name in ("criterion", "args"):
        if hasattr(model, name):
            delattr(model, name)
    for name, value in list(vars(model).items()):
        if isinstance(value, Placeholder) and name != "transforms":
            delattr(model, name)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child).__name__ in _WRAPPER_CLASS_NAMES:
                layer = unwrap_model(child)
                vars(layer).update({key: value for key, value in vars(child).items() if key in {"i", "f"}})
                setattr(parent, name, layer)


def add_missing_attributes(model: Any) -> None:
    """Add the attributes that older releases of Ultralytics and torch did not store."""
    head = model.model[-1]
    if not isinstance(getattr(model, "yaml", None), dict):
        model.yaml = {}
    if "ch" in model.yaml:
        model.yaml.setdefault("channels", model.yaml["ch"])
    model.stride = torch.as_tensor(getattr(model, "stride", getattr(head, "stride", [32]))).float()
    if not getattr(model, "names", None):
        class_count = head.linear.out_features if isinstance(head, Classify) else head.nc
        model.names = default_class_names(nc=class_count)
    model.names = check_class_names(model.names if isinstance(model.names, dict) else list(model.names))
    for module in model.modules():
        if isinstance(module, nn.Upsample):
            vars(module).setdefault("recompute_scale_factor", None)
        if isinstance(module, nn.GELU):
            vars(module).setdefault("approximate", "none")


def reset_head(model: Any) -> None:
    """Clear the export flags and the cached anchors, which the head recomputes for each input size."""
    head = model.model[-1]
    if isinstance(head, Detect | Classify):
        for name in ("export", "format", "xyxy", "shape", "anchors", "strides"):
            vars(head).pop(name, None)


def convert_batch_norms(model: nn.Module, images: torch.Tensor) -> None:
    """Replace each module that computes a 2D batch normalization by an affine `nn.BatchNorm2d`.

    This covers synchronized, frozen and non-affine variants. It runs `model` on `images` in any case.
    """
    replacements: dict[nn.Module, nn.BatchNorm2d] = {}

    def convert(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs[0].ndim != 4:
            return
        norm = nn.BatchNorm2d(inputs[0].shape[1], getattr(module, "eps", 1e-5)).eval().requires_grad_(False)
        norm.momentum = getattr(module, "momentum", norm.momentum)
        for name in _BATCH_NORM_TENSORS:
            if (tensor := getattr(module, name, None)) is not None:
                getattr(norm, name).copy_(tensor.flatten())
        features = torch.randn(inputs[0].shape, generator=torch.Generator().manual_seed(0))
        if torch.allclose(norm(features), module.forward(features), rtol=1e-3, atol=1e-3):
            replacements[module] = norm

    hooks = [
        module.register_forward_pre_hook(convert) for module in model.modules() if _is_norm_variant(module)
    ]
    with torch.no_grad():
        model(images)
    for hook in hooks:
        hook.remove()
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            vars(replacements[module]).update(
                {key: value for key, value in vars(module).items() if key in {"i", "f"}}
            )
            model.set_submodule(name, replacements[module])


def _is_norm_variant(module: nn.Module) -> bool:
    if isinstance(module, nn.BatchNorm2d) and module.weight is not None and module.bias is not None:
        return False
    return isinstance(getattr(module, "running_var", None), torch.Tensor)


def convert_train_args(train_args: Any) -> dict[str, Any]:
    """Return the stored training arguments as plain values. Those without a usable value are omitted."""
    converted = convert_to_plain(train_args)
    if not isinstance(converted, dict):
        return {}
    args = {
        name: value
        for name, value in converted.items()
        if value is not None or not isinstance(DEFAULT_CFG_DICT.get(name), int | float)
    }
    sizes = args.get("imgsz") if isinstance(args.get("imgsz"), list | tuple) else [args.get("imgsz")]
    if not sizes or not all(isinstance(size, int | float) and size > 0 for size in sizes):
        args.pop("imgsz", None)
    return args


def convert_to_plain(value: Any) -> Any:
    """Convert namespaces, OmegaConf nodes, paths and NumPy scalars to built-in types, others to None."""
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): convert_to_plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [convert_to_plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    attributes = getattr(value, "__dict__", {})
    if type(value).__name__.endswith("Namespace"):
        internal_names = vars(Placeholder()).keys()
        return convert_to_plain({key: item for key, item in attributes.items() if key not in internal_names})
    # Releases up to 8.0.11 store OmegaConf containers and value nodes.
    return convert_to_plain(attributes.get("_content", attributes.get("_val")))
