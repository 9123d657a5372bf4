"""How Ultralytics stores and names a network's layers."""

from torch import nn

from slimcore.yolo.checkpoint import Network


def list_layers(model: Network) -> list[nn.Module]:
    """Return the numbered layers in execution order. The last is the head."""
    return list(model.model)


def get_layer_name(index: int) -> str:
    """Return the name that `named_modules()` gives the numbered layer at `index`."""
    return f"model.{index}"


def strip_conv_suffix(name: str) -> str:
    """Return the name of the `Conv` block that wraps the convolution `name`, or `name` if it has none."""
    return name.removesuffix(".conv")
