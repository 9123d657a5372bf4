"""Integrity checks of image files. Formats that have an end marker are checked without decoding."""

import contextlib
import errno
import hashlib
import mmap
import re
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from slimcore.errors import SlimError

MAX_IMAGE_MIB = 1024
MAX_PIXELS = 175_000_000
"""Slightly below the size at which Pillow, and therefore Ultralytics, rejects an image."""
MIN_IMAGE_SIZE = 10
MAX_PAGES = 1024
MAX_TOTAL_PAGE_PIXELS = 1_000_000_000

_LARGE_IMAGE_PIXELS = 25_000_000
_LARGE_IMAGE_LOCK = threading.Lock()
"""Serializes the decoding of large images across threads, as one may take 700 MB."""
_SUPPORTED_FORMATS = ("JPEG", "MPO", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000", "HEIF")
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)


class ImageHeader(NamedTuple):
    """The dimensions of an image after EXIF rotation, and the digest of its file."""

    height: int
    width: int
    channels: int
    sha256: str


def read_image_header(path: Path) -> ImageHeader:
    """Validate an image file and return its header.

    Raises:
        SlimError: The file is unreadable, corrupt, in an unsupported format or outside the size limits.
    """
    try:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            with Image.open(file) as image:
                _check_format_and_size(path, image)
                channels = _count_channels(image)
                height, width = _get_oriented_shape(path, image)
                _check_not_truncated(image, file)
            return ImageHeader(height, width, channels, sha256)
    except SlimError:
        raise
    except Image.DecompressionBombError:
        raise _create_size_error(path) from None
    except MemoryError:
        raise SlimError(f"{path} does not fit in memory. Split it into tiles.") from None
    except PermissionError:
        raise SlimError(f"{path} cannot be read. Check its permissions.") from None
    # Pillow's decoders raise many exception types for a corrupt file.
    except Exception as error:
        # A corrupt offset makes seek() fail with EINVAL. Any other errno is unrelated to the content.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise SlimError(f"{path} cannot be read: {error.strerror}.") from None
        if path.suffix.lower() in (".heic", ".heif", ".dng"):
            raise SlimError(f"{path} cannot be decoded. Convert it to JPEG or PNG.") from None
        raise SlimError(f"{path} is truncated, damaged or not an image. Replace or remove it.") from None


def _check_format_and_size(path: Path, image: Image.Image) -> None:
    if image.format not in _SUPPORTED_FORMATS:
        raise SlimError(
            f"{path} is a {image.format} file, regardless of its suffix. Convert it to JPEG or PNG."
        )
    if image.width * image.height > MAX_PIXELS:
        raise _create_size_error(path)
    if image.format == "TIFF":
        _check_pages(path, image)
    if min(image.size) < MIN_IMAGE_SIZE:
        size = f"{image.width}×{image.height}"
        raise SlimError(
            f"{path} is {size} pixels, but the minimum is {MIN_IMAGE_SIZE} per side. Replace or remove it."
        )


def _check_pages(path: Path, image: Image.Image) -> None:
    pixels = 0
    for page_number, page in enumerate(ImageSequence.Iterator(image), 1):
        pixels += page.width * page.height
        if page_number > MAX_PAGES or pixels > MAX_TOTAL_PAGE_PIXELS:
            raise SlimError(
                f"{path} is over the limit of {MAX_PAGES:,} pages, "
                f"or {MAX_TOTAL_PAGE_PIXELS:,} pixels in total. "
                "Split it."
            )
    image.seek(0)


def _create_size_error(path: Path) -> SlimError:
    return SlimError(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Split it into tiles.")


def _count_channels(image: Image.Image) -> int:
    """Return the channel count. A multispectral image is a TIFF with one grayscale page per band."""
    bands = len(image.getbands())
    return getattr(image, "n_frames", 1) if image.format == "TIFF" and bands == 1 else bands


def _get_oriented_shape(path: Path, image: Image.Image) -> tuple[int, int]:
    # Pillow would decode the entire PNG to look for EXIF data after the pixel data.
    has_exif = image.format != "PNG" or "exif" in image.info
    if not has_exif or _read_orientation(image) not in _TRANSPOSED_ORIENTATIONS:
        return image.height, image.width
    if image.format not in ("TIFF", "WEBP"):
        return image.width, image.height
    # Whether TIFF and WebP are rotated depends on the version of OpenCV, which decodes them for training.
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise EOFError
    return pixels.shape[0], pixels.shape[1]


def _read_orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(_EXIF_ORIENTATION_TAG)
    except Exception:
        # Corrupt metadata does not affect the pixels, and the decoder also ignores it.
        return None


def _check_not_truncated(image: Image.Image, file: BinaryIO) -> None:
    if image.format in ("JPEG", "MPO"):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.rfind(b"\xff\xd9", _find_jpeg_scan_start(data)) < 0:
                raise EOFError
    elif image.format == "PNG":
        image.verify()
    else:
        is_large = image.width * image.height > _LARGE_IMAGE_PIXELS
        page_count = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        with _LARGE_IMAGE_LOCK if is_large else contextlib.nullcontext():
            for page in range(page_count):
                image.seek(page)
                image.load()
            image.close()


def _find_jpeg_scan_start(data: mmap.mmap) -> int:
    """Return the offset of the scan data. An EXIF thumbnail before it has its own end marker."""
    position = 2
    while segment := _JPEG_SEGMENT.search(data, position):
        position = segment.start(2) + max(2, int.from_bytes(segment[2]))
        if segment[1] == b"\xda":
            return position
    raise EOFError
