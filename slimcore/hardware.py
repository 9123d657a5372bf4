"""The device and cores that one job may use, and the precision that suits them."""

import ctypes
import platform
from dataclasses import dataclass

import joblib
import torch

from slimcore.errors import SlimError

MAX_LOADER_WORKERS = 15


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: torch.device
    cores: int

    @classmethod
    def acquire(cls, device: str | None = None, cores: int | None = None) -> "Hardware":
        """Select a device and set torch's thread count. The defaults are the first GPU if any, and all cores.

        Raises:
            SlimError: `device` is invalid, absent, or cannot run a kernel, or `cores` is not positive.
        """
        if cores is not None and (not isinstance(cores, int) or cores < 1):
            raise SlimError(f"threads must be a positive integer, got {cores!r}.")
        try:
            torch_device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        except RuntimeError as error:
            raise SlimError(f"{device!r} is not a device. Use cpu, cuda or cuda:N.") from error
        gpus = torch.cuda.device_count()
        if torch_device.type != "cpu" and (torch_device.type != "cuda" or (torch_device.index or 0) >= gpus):
            raise SlimError(f"The device {device} is not available: torch sees {gpus} CUDA devices. Use cpu.")
        hardware = cls(device=torch_device, cores=cores or joblib.cpu_count())
        torch.set_num_threads(
            1 if torch_device.type == "cuda" else hardware.cores - hardware.loader_worker_count
        )
        if torch_device.type == "cuda":
            if problem := diagnose_gpu(torch_device.index or 0):
                raise SlimError(f"{problem} To train without it, use the device cpu.")
            torch.cuda.set_device(torch_device.index or 0)
        elif platform.libc_ver()[0] == "glibc":
            _disable_malloc_trimming()
        return hardware

    @property
    def loader_worker_count(self) -> int:
        """The number of data loader processes."""
        return min(MAX_LOADER_WORKERS, self.cores - 1 if self.device.type == "cuda" else self.cores // 6)

    def select_dtype(self, precision: str = "auto") -> torch.dtype:
        """Resolve `precision` to the training dtype. Emulated bfloat16 is slower than float32."""
        if precision != "auto":
            return getattr(torch, precision)
        if self.device.type == "cuda":
            return (
                torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
            )
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def diagnose_gpu(index: int) -> str | None:
    """Run a kernel on a CUDA device. If that fails, return the cause and the driver or build needed."""
    try:
        (torch.ones(1, device=torch.device("cuda", index)) + 1).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". Please")[0].rstrip(".")
        return f"torch {torch.__version__} cannot run a kernel on GPU {index} ({cause}). {_get_remedy(index)}"
    return None


def _get_remedy(index: int) -> str:
    if not torch.cuda.is_initialized():
        return (
            f"Install an NVIDIA driver that supports CUDA {torch.version.cuda}, "
            "or a build of torch for the CUDA version that nvidia-smi shows."
        )
    major, minor = torch.cuda.get_device_capability(index)
    architectures = torch.cuda.get_arch_list()
    if not any(name.startswith(f"sm_{major}") and name <= f"sm_{major}{minor}" for name in architectures):
        return f"Install a build of torch for sm_{major}{minor}. This one has {', '.join(architectures)}."
    return "Check with nvidia-smi that the GPU is healthy, has free memory and is not in exclusive use."


def _disable_malloc_trimming() -> None:
    """Stop glibc from unmapping each step's activations, which costs page faults in the next step."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)
