"""Detection of Triton support, which requires a recent GPU and a C compiler."""

import functools
import logging

import torch

from slimcore.errors import format_error

logger = logging.getLogger(__name__)


@functools.cache
def supports_triton(device: torch.device) -> bool:
    """Return whether a kernel compiles and launches on `device`. A failure is logged once."""
    if device.type != "cuda":
        return False
    try:
        from slimcore.training.kernels import apply_bias_silu

        features = torch.zeros(1, 16, 2, 2, device=device, dtype=torch.float16)
        apply_bias_silu(features, torch.zeros(16, device=device, dtype=torch.float16))
    except Exception as error:
        logger.warning("Triton is unusable (%s). Training uses slower, unfused kernels.", format_error(error))
        return False
    return True
