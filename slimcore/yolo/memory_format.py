"""Selection of the tensor memory format that a model runs in."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from slimcore.yolo.checkpoint import Network, get_input_channels, get_input_stride


def select_memory_format(model: Network) -> torch.memory_format:
    """Select channels-last if the model's inference, forward and backward passes run in it.

    Custom blocks often call `Tensor.view` on a feature map, which requires contiguous strides. The passes
    run on a copy with two small images, so the model and the random number generators are unchanged.
    The copy is on the CPU, because cuDNN takes seconds to plan the convolutions of a new shape.

    Args:
        model: An unfused model, on any device and in any mode.

    Returns:
        The format for the model's weights. Inputs must be contiguous if it is `torch.contiguous_format`.
    """
    input_size = 2 * get_input_stride(model)
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        probe = copy.deepcopy(model).to("cpu", torch.float32, memory_format=torch.channels_last)
        probe.requires_grad_(False)
        images = torch.rand(2, get_input_channels(model), input_size, input_size)
        images = images.contiguous(memory_format=torch.channels_last)
        try:
            probe.eval()(images)
            outputs = tree_leaves(probe.train()(images.requires_grad_()))
            sums = [output.sum() for output in outputs if torch.is_tensor(output) and output.requires_grad]
            torch.autograd.backward(sums)
        except Exception:
            # A failure that the format did not cause recurs in the caller, with its own traceback.
            return torch.contiguous_format
    return torch.channels_last
