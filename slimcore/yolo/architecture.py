"""Construction of an untrained network from an architecture YAML, custom or stock (yolo11n.yaml)."""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ultralytics.data.augment import classify_transforms
from ultralytics.nn import tasks
from ultralytics.utils import DEFAULT_CFG_DICT

from slimcore.config.base import SettingError
from slimcore.config.yaml_loader import read_mapping
from slimcore.data.dataset import Dataset, DatasetRequirements
from slimcore.errors import SlimError
from slimcore.image_size import ImageSizeArgument, get_height_width
from slimcore.yolo.checkpoint import MODEL_CLASSES, Checkpoint, Network, require_prunable


def is_architecture(path: Path) -> bool:
    """Return whether `path` has a YAML suffix. The file need not exist."""
    return path.suffix.lower() in {".yaml", ".yml"}


def compute_architecture_digest(model: Network) -> str:
    """Hash the model's architecture configuration, excluding its file name."""
    return hashlib.sha256(repr(model.yaml | {"yaml_file": None}).encode()).hexdigest()


@dataclass(frozen=True)
class Architecture:
    """A parsed architecture YAML."""

    path: Path
    config: dict[str, Any]

    @classmethod
    def from_file(cls, path: Path) -> "Architecture":
        """Read `path`, or the stock architecture of that name if no such file exists.

        Raises:
            SlimError: The architecture does not exist, is malformed or has a head that cannot be pruned.
        """
        if path.is_file():
            config = read_mapping(path)
            config.setdefault("scale", tasks.guess_model_scale(path))
        else:
            try:
                config = tasks.yaml_model_load(path if path.parent == Path() else path.absolute())
            except FileNotFoundError as error:
                raise SettingError(
                    f"The model {path} is neither a file nor a stock architecture.", ["model"]
                ) from error
        head_layers = config.get("head")
        if not (config.get("backbone") and head_layers and isinstance(head_layers[-1], list)):
            raise SlimError(
                f"{path} has no `backbone` and `head`. Specify an architecture YAML or a .pt file."
            )
        require_prunable(path, tasks.guess_model_task(config), str(config["head"][-1][2:3]).strip("[']"))
        return cls(path, {"nc": 1} | config | {"yaml_file": path.name})

    @property
    def dataset_requirements(self) -> DatasetRequirements:
        return DatasetRequirements(task=tasks.guess_model_task(self.config))

    def build_model(self, dataset: Dataset, *, imgsz: ImageSizeArgument | None, seed: int = 0) -> Checkpoint:
        """Build a randomly initialized network for the dataset's classes, channels and keypoints.

        Raises:
            SlimError: Ultralytics cannot build the architecture.
        """
        task = dataset.task
        keypoint_options = (
            {"data_kpt_shape": list(dataset.kpt_shape)} if dataset.kpt_shape and task == "pose" else {}
        )
        torch.manual_seed(seed)
        try:
            model = MODEL_CLASSES[task](
                copy.deepcopy(self.config),
                ch=dataset.channels,
                nc=len(dataset.names),
                verbose=False,
                **keypoint_options,
            )
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise SlimError(f"Ultralytics cannot build {self.path} ({cause}). Fix its layers.") from error
        model.names, model.nc = dict(dataset.names), len(dataset.names)
        args = DEFAULT_CFG_DICT | {"task": task, "model": self.path.name, "data": dataset.source.name}
        if task == "classify":
            args["imgsz"] = 224
        if task == "pose":
            model.kpt_shape = keypoint_options["data_kpt_shape"]
            model.kpt_oks_sigmas = list(dataset.oks_sigmas) or None
        checkpoint = Checkpoint(model.eval(), args).with_input_size(imgsz)
        if task == "classify":
            # For a rectangle, stock `predict` replaces these square transforms by its own.
            model.transforms = classify_transforms(max(get_height_width(checkpoint.imgsz)))
        return checkpoint
