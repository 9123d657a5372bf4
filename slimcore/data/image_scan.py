"""Parallel reading of image headers, cached in the user's cache directory."""

import contextlib
import errno
import hashlib
import os
import stat
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import TypeAdapter

from slimcore.data.image_validation import MAX_IMAGE_MIB, ImageHeader, read_image_header
from slimcore.errors import SlimError
from slimcore.files import write_atomically
from slimcore.offline import get_cache_directory

_CACHE_VERSION = 2
"""Increment this when `read_image_header` changes what it returns or accepts."""
_CACHE_ADAPTER = TypeAdapter(dict[str, ImageHeader])
_THREAD_COUNT = 8
"""Reading and hashing release the GIL, and network file systems have high latency."""


def scan_images(root: Path, images: Iterable[Path]) -> dict[Path, ImageHeader]:
    """Return the header of each image. Only images that changed since the last scan of `root` are opened.

    Raises:
        SlimError: An image is invalid. The message describes the first one and counts the others.
    """
    name = hashlib.sha256(os.fsencode(root)).hexdigest()[:32]
    cache_path = get_cache_directory(f"images-v{_CACHE_VERSION}", f"{name}.json")
    keys = {image: _compute_cache_key(image) for image in images}
    cached_headers = _load_cache(cache_path)
    failures = []
    if uncached_images := [image for image, key in keys.items() if key not in cached_headers]:
        # Pillow warns about large images and malformed metadata. Neither requires action by the user.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREAD_COUNT) as executor:
            for image, result in zip(
                uncached_images, executor.map(_try_read_header, uncached_images), strict=True
            ):
                if isinstance(result, ImageHeader):
                    cached_headers[keys[image]] = result
                else:
                    failures.append((image, result))
        # Save before raising, so that the next run does not read the valid images again.
        _save_cache(cache_path, {key: cached_headers[key] for key in keys.values() if key in cached_headers})
    if failures:
        (_, first_error), *other_failures = failures
        message = str(first_error)
        if other_failures:
            examples = ", ".join(str(image) for image, _ in other_failures[:3])
            message += f" Other unusable images: {len(other_failures):,}, such as {examples}"
        raise SlimError(message)
    return {image: cached_headers[key] for image, key in keys.items()}


def _compute_cache_key(image: Path) -> str:
    try:
        status = image.stat()
    except OSError as error:
        advice = "Check the permissions of its directory, and the disk."
        if error.errno in (errno.ENOENT, errno.ELOOP):
            advice = "Repair the link, or remove it."
        raise SlimError(f"{image} cannot be read: {error.strerror}. {advice}") from None
    if not stat.S_ISREG(status.st_mode):
        raise SlimError(f"{image} is not a regular file. Replace or remove it.")
    if status.st_size > MAX_IMAGE_MIB << 20:
        raise SlimError(f"{image} is over the limit of {MAX_IMAGE_MIB} MiB. Split it into tiles.")
    # Copy tools preserve mtime, but cannot preserve ctime.
    return f"{os.fsencode(image)!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _try_read_header(image: Path) -> ImageHeader | SlimError:
    try:
        return read_image_header(image)
    except SlimError as error:
        return error


def _load_cache(cache_path: Path) -> dict[str, ImageHeader]:
    try:
        return _CACHE_ADAPTER.validate_json(cache_path.read_bytes())
    except (OSError, ValueError):
        return {}


def _save_cache(cache_path: Path, headers: dict[str, ImageHeader]) -> None:
    """Write the cache atomically, because trials on one node save it concurrently."""
    with contextlib.suppress(OSError), write_atomically(cache_path) as temporary_path:
        temporary_path.write_bytes(_CACHE_ADAPTER.dump_json(headers))
