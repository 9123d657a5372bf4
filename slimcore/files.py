"""Atomic writes, file digests, and preconditions on output paths."""

import hashlib
import os
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slimcore.errors import SlimError

PathArgument = str | Path

RELEASE_MANIFEST_NAME = "release.json"
SWEEP_STORAGE_NAMES = ("stages", "trials", "mlartifacts")
"""The subdirectories of a sweep that only the sweep itself writes to."""


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Truncate the name so that the prefix cannot make it exceed the file system's limit.
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}-{path.name[-50:]}")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact_archive(path: Path) -> bool:
    """Return whether `path` is a zip file whose checksums match, which `torch.load` does not verify."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except PermissionError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
        # A corrupt header can specify any offset, compression method or encoding.
        return False


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether both paths lead to one existing file, through any symbolic or hard links."""
    return first.exists() and second.exists() and first.samefile(second)


def require_writable(directory: Path) -> None:
    """Check that files can be created in `directory`, without creating it.

    Raises:
        SlimError: A file cannot be created. The message includes the operating system's reason.
    """
    existing_ancestor = next(
        path for path in (directory, *directory.absolute().parents) if os.path.lexists(path)
    )
    try:
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        raise SlimError(f"Cannot write to {directory}: {error.strerror}. Choose another --out.") from error


def require_outside_sweep_storage(path: Path) -> None:
    """Check that `path` is not among the stages, trial records or MLflow artifacts of any sweep.

    Raises:
        SlimError: `path` is inside a directory that a sweep manages.
    """
    # Check both forms: a symlink may point into the storage, and the storage may itself be a symlink.
    for candidate in (path.resolve(), Path(os.path.normpath(path.absolute()))):
        for directory in (candidate, *candidate.parents):
            if directory.name in SWEEP_STORAGE_NAMES and (directory.parent / "sweep.json").is_file():
                raise SlimError(
                    f"Cannot write to {path}: the sweep in {directory.parent} manages {directory.name}/. "
                    "Choose another --out."
                )
