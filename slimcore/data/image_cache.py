"""Cache of decoded images in shared memory, used by all of a user's processes on one machine.

The cache is an anonymous file, which the kernel frees when the last process that maps it exits for any
reason. Images are decoded on first access. Concurrent writers of one image write identical bytes.
"""

import contextlib
import ctypes
import gc
import hashlib
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from slimcore.data.dataset import Dataset, Sample
from slimcore.image_size import ImageSize, compute_letterbox_scale, get_height_width
from slimcore.locks import acquire_file_lock

MAX_MEMORY_FRACTION = 0.4
"""A dataset is cached if its decoded size is at most this fraction of the machine's or container's memory."""
MAX_TOTAL_MEMORY_FRACTION = 0.6
"""The limit for all of a user's caches together. Each input size of a sweep has its own cache."""
_NAME_PREFIX = "slimsweep-"
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Some builds of Python have no os.memfd_create.
_LIBC = ctypes.CDLL(None)
_CLOSE_ON_EXEC = 1

Pixels = NDArray[Any]
ImageShapes = dict[str, tuple[int, int, int]]

_caches: weakref.WeakKeyDictionary[Dataset, dict[ImageSize, "SharedImageCache"]] = weakref.WeakKeyDictionary()


class SharedImageCache:
    """Decoded images in an anonymous shared file. Instances with equal `shapes` map the same file.

    Args:
        shapes: The decoded shape of each image, by the SHA-256 of its file.
    """

    def __init__(self, shapes: ImageShapes) -> None:
        self._shapes = dict(sorted(shapes.items()))
        # Each image is followed by a flag byte, which is set once its pixels have been written.
        end_offsets = np.cumsum([math.prod(shape) + 1 for shape in self._shapes.values()]).tolist()
        self._starts = dict(zip(self._shapes, [0, *end_offsets[:-1]], strict=True))
        name = _compute_cache_name(shapes)
        with acquire_file_lock("images"), os.fdopen(_open_shared_file(name), "r+b") as file:
            file.truncate(end_offsets[-1])
            self._bytes = np.frombuffer(mmap.mmap(file.fileno(), end_offsets[-1]), np.uint8)

    def get_image(self, sample: Sample, decode: Callable[[], Pixels]) -> Pixels:
        """Return a copy of the cached pixels of `sample`. On a cache miss, call `decode` and store the
        result.
        """
        shape, start = self._shapes[sample.sha256], self._starts[sample.sha256]
        end = start + math.prod(shape)
        if self._bytes[end]:
            return self._bytes[start:end].reshape(shape).copy()
        pixels = decode()
        if pixels.shape == shape and pixels.dtype == np.uint8:
            self._bytes[start:end] = pixels.ravel()
            self._bytes[end] = 1
        return pixels


def get_image_cache(dataset: Dataset, imgsz: ImageSize) -> SharedImageCache | None:
    """Return the cache of `dataset` at `imgsz`, or None if it is too large or memfd is unavailable.

    This process keeps the cache mapped for the lifetime of `dataset`, or until another size needs the memory.
    """
    caches_by_size = _caches.setdefault(dataset, {})
    if imgsz in caches_by_size:
        return caches_by_size[imgsz]
    shapes, memory_bytes = _compute_decoded_shapes(dataset, imgsz), _get_memory_limit()
    required_bytes = sum(map(math.prod, shapes.values()))
    if not hasattr(_LIBC, "memfd_create") or required_bytes > MAX_MEMORY_FRACTION * memory_bytes:
        return None
    max_other_bytes = MAX_TOTAL_MEMORY_FRACTION * memory_bytes - required_bytes
    if _count_other_cache_bytes(shapes) > max_other_bytes:
        caches_by_size.clear()
        gc.collect()  # A torch dataset and its transforms refer to each other, and hold their cache.
        if _count_other_cache_bytes(shapes) > max_other_bytes:
            return None
    caches_by_size[imgsz] = SharedImageCache(shapes)
    return caches_by_size[imgsz]


def compute_decoded_bytes(dataset: Dataset, imgsz: ImageSize) -> int:
    """Return the total size of the distinct images of `dataset` when decoded for `imgsz`."""
    return sum(map(math.prod, _compute_decoded_shapes(dataset, imgsz).values()))


def compute_resized_shape(shape: tuple[int, int], imgsz: ImageSize) -> tuple[int, int]:
    """Return the height and width of an image of `shape` that is scaled to fit in `imgsz`."""
    scale, (height, width) = compute_letterbox_scale(shape, imgsz), get_height_width(imgsz)
    return min(math.ceil(shape[0] * scale), height), min(math.ceil(shape[1] * scale), width)


def _compute_decoded_shapes(dataset: Dataset, imgsz: ImageSize) -> ImageShapes:
    """Classification images keep their size, for cropping. Others are scaled to fit in `imgsz`."""

    def compute_shape(height: int, width: int) -> tuple[int, int, int]:
        if dataset.task != "classify":
            height, width = compute_resized_shape((height, width), imgsz)
        return height, width, dataset.channels

    return {
        sample.sha256: compute_shape(*sample.shape) for split in dataset.splits.values() for sample in split
    }


def _get_memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _compute_cache_name(shapes: ImageShapes) -> str:
    return _NAME_PREFIX + hashlib.sha256(repr(dict(sorted(shapes.items()))).encode()).hexdigest()[:32]


def _count_other_cache_bytes(shapes: ImageShapes) -> int:
    """Return the total size of this user's open caches, excluding the one for `shapes`."""
    sizes = {}
    for name, link in _iterate_shared_files():
        with contextlib.suppress(OSError):
            sizes[name] = link.stat().st_size
    sizes.pop(_compute_cache_name(shapes), None)
    return sum(sizes.values())


def _open_shared_file(name: str) -> int:
    """Return a descriptor of the memfd `name` if a process of this user has it open, or else create it."""
    for open_name, link in _iterate_shared_files():
        if open_name == name:
            with contextlib.suppress(OSError):
                return os.open(link, os.O_RDWR)
    return _LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC)


def _iterate_shared_files() -> Iterator[tuple[str, Path]]:
    """Yield the name and the /proc link of each cache descriptor that a process of this user has open."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            descriptors = Path(f"/proc/{pid}/fd")
            if descriptors.stat().st_uid != os.getuid():
                continue
            for link in descriptors.iterdir():
                with contextlib.suppress(OSError):
                    target = str(link.readlink())
                    if target.startswith(f"/memfd:{_NAME_PREFIX}"):
                        yield target.removeprefix("/memfd:").removesuffix(" (deleted)"), link
