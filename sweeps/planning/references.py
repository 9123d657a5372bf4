"""Reference checkpoints, which a sweep evaluates and benchmarks for comparison with its own models."""

from dataclasses import dataclass
from pathlib import Path

from slimcore.config.base import SettingError
from slimcore.data.dataset import Dataset
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError
from slimcore.files import compute_sha256
from slimcore.yolo import checkpoint
from slimcore.yolo.checkpoint import Checkpoint
from sweeps.config.schema import SweepSettings
from sweeps.execution.data_transfer import fetch_from_s3


@dataclass(frozen=True)
class ReferenceModel:
    """A reference checkpoint, and the path or URI that it was loaded from."""

    path: str
    model: Checkpoint
    """The checkpoint, at its own input size, or at the base model's if it records none."""


def read_references(
    settings: SweepSettings, base_model: Checkpoint, dataset: Dataset
) -> dict[str, ReferenceModel]:
    """Load `settings.references`, and check that each is comparable with `base_model` on `dataset`.

    Returns:
        The references by trial id, which is derived from the file's SHA-256.

    Raises:
        SettingError: A reference cannot be loaded, or its task or classes differ from those of `base_model`.
    """
    references = {}
    for index, source in enumerate(settings.references):
        try:
            local_path = Path(fetch_from_s3(source))
            model = checkpoint.load_checkpoint(local_path, trust=settings.trust_model)
            model = model.with_input_size(None if model.trained_imgsz else base_model.imgsz)
            require_comparable_model(model, base_model, dataset)
        except SlimError as error:
            raise SettingError(
                f"The reference {source} cannot be compared. {error}", ["references", str(index)]
            ) from error
        references[f"ref-{compute_sha256(local_path)[:6]}"] = ReferenceModel(source, model)
    return references


def require_comparable_model(model: Checkpoint, base_model: Checkpoint, dataset: Dataset) -> None:
    """Raise a `SlimError` unless `model` and `base_model` have the same task and classes in `dataset`."""
    if model.task != base_model.task:
        raise SlimError(f"Its task is {model.task}, but the base model's is {base_model.task}.")
    if model.dataset_requirements == base_model.dataset_requirements:
        return
    reference_dataset = read_dataset(
        dataset.source, model.dataset_requirements, accepted_digest=dataset.digest
    )
    if reference_dataset.digest != dataset.digest:
        raise SlimError("Its classes or its `single_cls` setting differ from the base model's.")
