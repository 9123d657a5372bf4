"""Reads and writes the preprocessing in a classifier's `transforms` attribute. Any other model has none."""

from typing import TYPE_CHECKING, Any

import torch
from ultralytics.nn.tasks import ClassificationModel

from slimcore.image_size import ImageSize

if TYPE_CHECKING:
    from slimcore.yolo.custom_transforms import CustomTransforms


def get_custom_transforms(model: Any) -> "CustomTransforms | None":
    """Return a classifier's stored transforms, or None if they are the stock resize and center crop."""
    stored = getattr(model, "transforms", None)
    if stored is None or not isinstance(model, ClassificationModel):
        return None
    from slimcore.yolo.custom_transforms import CustomTransforms  # torchvision takes seconds to import.

    transforms = CustomTransforms([stored])
    return None if transforms.is_stock() else transforms


def check_transforms(model: Any) -> None:
    """Run a classifier's custom transforms on a test image, so that invalid ones fail at load time."""
    if transforms := get_custom_transforms(model):
        transforms.check_steps()


def store_transforms(model: Any, imgsz: ImageSize) -> None:
    """Store a classifier's custom transforms in the form in which stock `predict` applies them at `imgsz`."""
    if transforms := get_custom_transforms(model):
        model.transforms = transforms.to_compose(imgsz)


def get_normalization(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean and standard deviation that normalize the input of `model`, with shape (C, 1, 1)."""
    if transforms := get_custom_transforms(model):
        return transforms.get_normalization()
    return torch.zeros(1, 1, 1), torch.ones(1, 1, 1)


def convert_normalization(images: torch.Tensor, source_model: Any, target_model: Any) -> torch.Tensor:
    """Convert images that are normalized for `source_model` to the normalization of `target_model`."""
    source_mean, source_std = get_normalization(source_model)
    target_mean, target_std = get_normalization(target_model)
    if torch.equal(source_mean, target_mean) and torch.equal(source_std, target_std):
        return images
    scale, shift = source_std / target_std, (source_mean - target_mean) / target_std
    return images * scale.to(images) + shift.to(images)


def get_export_transforms(model: Any) -> "CustomTransforms | None":
    """Return the custom transforms without normalization, which an export computes in its graph.

    Raises:
        SlimError: The transforms are not equivalent to an image in 0..1 followed by normalization.
    """
    transforms = get_custom_transforms(model)
    return transforms.without_normalization() if transforms else None


def describe_export_preprocessing(model: Any, imgsz: ImageSize) -> str | None:
    """Describe the input of a classifier's export, or return None if stock preprocessing is correct."""
    transforms = get_export_transforms(model)
    if transforms is None or transforms.is_stock():
        return None
    stock_step = "a centre crop" if isinstance(imgsz, int) else "a bilinear resize"
    return (
        f"Preprocess each RGB image with {transforms.with_input_size(imgsz)}, without "
        f"normalization. Stock Ultralytics applies {stock_step} to the input of an export instead."
    )
