"""A classifier's own preprocessing steps.

This module imports torchvision, which takes seconds. Only `transforms.get_custom_transforms` imports it.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as tv
from torchvision.transforms import v2
from ultralytics.data import augment

from slimcore.errors import SlimError
from slimcore.image_size import ImageSize, get_height_width

Transform = Callable[[Any], Any]


class CustomTransforms:
    """A flat list of steps from a PIL image to a tensor. A checkpoint stores the result of `to_compose`."""

    def __init__(self, steps: Iterable[Transform]) -> None:
        self._steps: list[Any] = _flatten_steps(steps)

    def __call__(self, image: Any) -> Any:
        for step in self._steps:
            image = step(image)
        return image

    def __str__(self) -> str:
        # The default repr contains a memory address.
        return ", ".join(
            f"{type(step).__name__}({vars(step)})" if " at 0x" in repr(step) else repr(step)
            for step in self._steps
        )

    def is_stock(self) -> bool:
        """Return whether the steps are Ultralytics' resize and center crop."""
        steps = [step for step in self._steps if not _is_identity_normalization(step)]
        step_types = [type(step) for step in steps]
        if step_types == [augment.CenterCrop, augment.ToTensor]:  # Ultralytics 8.0
            return steps[0].h == steps[0].w
        if step_types != [tv.Resize, tv.CenterCrop, tv.ToTensor]:
            return False
        resize, crop, _ = steps
        is_bilinear = resize.interpolation == tv.InterpolationMode.BILINEAR
        return is_bilinear and tuple(crop.size) == (resize.size, resize.size)

    def check_steps(self) -> None:
        """Run the steps on a test image, and raise `TypeError` if the result is not a tensor."""
        for step in self._steps:
            if isinstance(step, tv.Resize):  # Older torchvision releases did not store these.
                vars(step).setdefault("max_size", None)
                vars(step).setdefault("antialias", True)
        if not isinstance(self(_create_probe_image()), torch.Tensor):
            raise TypeError(f"its transforms ({self}) do not return a tensor")

    def with_input_size(self, imgsz: ImageSize) -> "CustomTransforms":
        """Return transforms with the same field of view and an output of size `imgsz`."""
        old_height, old_width = self(_create_probe_image()).shape[-2:]
        height, width = get_height_width(imgsz)
        if (old_height, old_width) == (height, width):
            return self
        steps = copy.deepcopy(self._steps)
        for step in steps:
            size = getattr(step, "size", None)
            if isinstance(size, int):
                step.size = round(max(size * height / old_height, size * width / old_width))
            elif isinstance(size, list | tuple) and len(size) == 2:
                step.size = (round(size[0] * height / old_height), round(size[1] * width / old_width))
            elif isinstance(step, augment.CenterCrop | augment.ClassifyLetterBox):
                step.h, step.w = round(step.h * height / old_height), round(step.w * width / old_width)
        if CustomTransforms(steps)(_create_probe_image()).shape[-2:] != (height, width):
            steps.append(tv.Resize((height, width)))
        return CustomTransforms(steps)

    def with_augmentations(self, stock_augmentations: tv.Compose) -> "CustomTransforms":
        """Return these transforms with Ultralytics' flips, color changes and erasing.

        The random crop is omitted: it would remove the image regions that the custom transforms keep.
        """
        omitted = tv.RandomResizedCrop | tv.ToTensor | tv.Normalize
        *image_steps, erasing = (
            step for step in stock_augmentations.transforms if not isinstance(step, omitted)
        )
        image, index = _create_probe_image(), 0
        # Find the first step whose output is not a PIL image.
        for step in self._steps:
            image = step(image)
            if not isinstance(image, Image.Image):
                break
            index += 1
        return CustomTransforms([*self._steps[:index], *image_steps, *self._steps[index:], erasing])

    def get_normalization(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the combined mean and standard deviation of all `Normalize` steps, with shape (C, 1, 1)."""
        mean, std = torch.zeros(1, 1, 1), torch.ones(1, 1, 1)
        for step in filter(_is_normalization, self._steps):
            mean = mean + std * torch.as_tensor(step.mean).float().view(-1, 1, 1)
            std = std * torch.as_tensor(step.std).float().view(-1, 1, 1)
        return mean, std

    def without_normalization(self) -> "CustomTransforms":
        """Return the transforms for an export, which computes the normalization in its graph.

        Raises:
            SlimError: The transforms are not equivalent to an image in 0..1 followed by normalization.
        """
        remaining = CustomTransforms(step for step in self._steps if not _is_normalization(step))
        pixels, (mean, std) = remaining(_create_probe_image()), self.get_normalization()
        is_equivalent = torch.allclose(self(_create_probe_image()) * std + mean, pixels, atol=1e-3)
        if not is_equivalent or not torch.allclose(pixels, pixels.clamp(0, 1), atol=0.25):
            raise SlimError(
                f"The classifier's transforms ({self}) cannot be exported. They must "
                "produce an image with values from 0 to 1, optionally followed by Normalize."
            )
        return remaining

    def to_compose(self, imgsz: ImageSize) -> tv.Compose:
        """Return the steps in the form in which stock `predict` applies them at `imgsz`."""
        compose = tv.Compose(self.with_input_size(imgsz)._steps)
        shape = get_height_width(imgsz)
        if getattr(compose.transforms[0], "size", imgsz) not in (imgsz, shape, list(shape)):
            # Stock ignores transforms whose first step has another size. A nested Compose has no size.
            return tv.Compose([compose])
        return compose


def _flatten_steps(transforms: Iterable[Any]) -> list[Transform]:
    steps = []
    for transform in transforms:
        if type(transform).__name__ == "Compose":
            steps += _flatten_steps(transform.transforms)
        else:
            steps.append(transform)
    return steps


def _is_normalization(step: Any) -> bool:
    return isinstance(step, tv.Normalize | v2.Normalize)


def _is_identity_normalization(step: Any) -> bool:
    if not _is_normalization(step):
        return False
    return bool((torch.as_tensor(step.mean) == 0).all() and (torch.as_tensor(step.std) == 1).all())


def _create_probe_image() -> Image.Image:
    """Create a non-square RGB image of noise."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 80, 3), dtype=np.uint8))
