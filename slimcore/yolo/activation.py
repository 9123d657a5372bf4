"""Replaces a network's smooth activations by ReLU."""

from torch import nn

from slimcore.yolo.checkpoint import Network

SMOOTH_ACTIVATION_TYPES = (nn.SiLU, nn.Mish, nn.GELU, nn.Hardswish, nn.ELU)
"""A sigmoid is omitted, because it is a gate or a probability, which ReLU does not approximate."""


def replace_activations_with_relu(model: Network) -> None:
    """Replace the activations in place. The model then requires fine-tuning.

    Ultralytics' blocks share one activation instance between models, so it is never modified. A shared
    instance gets a shared replacement, which keeps the module count that the IMX500 export checks.
    """
    replacements: dict[nn.Module, nn.ReLU] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        # A pose head's flow model is a part of the loss, and is not exported.
        if not isinstance(module, SMOOTH_ACTIVATION_TYPES) or ".flow_model." in name:
            continue
        if module not in replacements:
            relu = nn.ReLU(inplace=getattr(module, "inplace", False)).train(module.training)
            # A numbered layer has its index and its sources.
            vars(relu).update({key: value for key, value in vars(module).items() if key in {"i", "f"}})
            replacements[module] = relu
        model.set_submodule(name, replacements[module])
