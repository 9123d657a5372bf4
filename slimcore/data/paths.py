"""Case- and Unicode-insensitive path lookup, so that datasets from Windows and macOS load on any system."""

import mimetypes
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.errors import SlimError

IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "avif bmp dng heic heif jp2 jpeg jpg mpo png tif tiff webp".split()  # noqa: SIM905
)
MAX_PATH_LENGTH = 4096
MAX_DIRECTORY_DEPTH = 32
MAX_DIRECTORY_VISITS = 100
"""Per directory. Symlinks between directories can multiply the paths to each one exponentially."""
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def parse_path(text: str) -> Path:
    """Parse a user-supplied path: accept backslashes, expand `~`, and drop outer whitespace and NUL."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/").replace("\0", "")))  # noqa: PTH111


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden or tool-generated, such as `._a.jpg` or `.ipynb_checkpoints`."""
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def is_image(path: Path, warnings: DatasetWarnings) -> bool:
    """Return whether Ultralytics supports the suffix of `path`. Other image formats add a warning."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    # Browsers on Windows save JPEG as .jfif, which is missing from some systems' MIME tables.
    if path.suffix.lower() == ".jfif" or (mimetypes.guess_type(path.name)[0] or "").startswith("image/"):
        warnings.count_occurrence("Images skipped until they are converted to JPEG or PNG", str(path))
    return False


def list_images(directory: Path, warnings: DatasetWarnings) -> list[Path]:
    """List the images under `directory` recursively, in unspecified order, following symlinks."""
    return [file for file in _walk_files(directory, (), Counter()) if is_image(file, warnings)]


def _walk_files(directory: Path, ancestors: tuple[Path, ...], visit_counts: Counter[Path]) -> Iterator[Path]:
    if (resolved := directory.resolve()) in ancestors:
        return
    if len(ancestors) > MAX_DIRECTORY_DEPTH:
        raise SlimError(
            f"{directory} is over the limit of {MAX_DIRECTORY_DEPTH} nested directories. Flatten them."
        )
    visit_counts[resolved] += 1
    if visit_counts[resolved] > MAX_DIRECTORY_VISITS:
        raise SlimError(
            f"{resolved} is reached through symlinks over the limit of {MAX_DIRECTORY_VISITS} times. "
            "Remove the symlinks."
        )
    for entry in list_entries(directory):
        if entry.is_dir():
            yield from _walk_files(directory / entry.name, (*ancestors, resolved), visit_counts)
        else:
            yield directory / entry.name


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """List the entries of `directory`, sorted by name and excluding system files."""
    try:
        with os.scandir(directory) as entries:
            return sorted(
                (entry for entry in entries if not is_system_file(entry.name)), key=lambda entry: entry.name
            )
    except OSError as error:
        raise SlimError(f"{directory} cannot be listed: {error.strerror}. Check its permissions.") from None


class PathResolver:
    """Resolves paths, ignoring case and Unicode form if no name matches exactly.

    Otherwise `img_1.jpg` with the label file `IMG_1.TXT` would be treated as background. Directory listings
    are cached, so use one instance per dataset read.
    """

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def find_path(self, path: Path) -> Path | None:
        """Return the existing path that matches the absolute `path`, or None."""
        if os.path.lexists(path):
            return path
        current = next(filter(os.path.lexists, path.parents), path.parent)
        for name in path.parts[len(current.parts) :]:
            if (child := self._find_child_path(current, name)) is None:
                return None
            current = child
        return current

    def find_first(self, *paths: Path) -> Path | None:
        """Return the match of the first of `paths` that has one, or None."""
        return next(filter(None, map(self.find_path, paths)), None)

    def _find_child_path(self, directory: Path, name: str) -> Path | None:
        if os.path.lexists(directory / name):
            return directory / name
        if not directory.is_dir():
            return None
        if directory not in self._listings:
            self._listings[directory] = {
                normalize_file_name(entry.name): entry.name for entry in list_entries(directory)
            }
        match = self._listings[directory].get(normalize_file_name(name))
        return directory / match if match else None


def normalize_file_name(name: str) -> str:
    """Normalize a file name for comparison without case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()
