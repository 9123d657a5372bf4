"""Locking of a release's output directory, and safe replacement of the files in it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from slimcore.errors import SlimError
from slimcore.files import compute_sha256, require_outside_sweep_storage, require_writable
from sweeps.release.inputs import describe_input, list_inputs
from tracking.records import BASELINE_TRIAL_ID
from tracking.release_manifest import MANIFEST_FILE_NAME, MODEL_CARD_FILE_NAME, ReleaseManifest
from tracking.storage.sweep_directory import SweepDirectory

MAX_MANIFEST_BYTES = 16 << 20


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it against other releases. If it is new and stays empty, it is removed.

    The lock is on the directory itself, so it needs no lock file and holds under any path to it.

    Raises:
        SlimError: The directory cannot be written, or another release holds the lock.
    """
    if directory.exists() and not directory.is_dir():
        raise SlimError(f"--out {directory} is a file. Pass a directory.")
    require_outside_sweep_storage(directory)
    require_writable(directory)
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing is not enough: a forked data loader process shares the descriptor.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            # The previous holder may have removed the directory between `open` and `flock`.
            is_locked = os.path.samestat(os.fstat(descriptor), directory.stat())
        except (BlockingIOError, FileNotFoundError):
            is_locked = False
        except OSError as error:
            raise SlimError(
                f"Cannot write to {directory}: {error.strerror}. Choose another --out."
            ) from error
        if not is_locked:
            raise SlimError(f"Another release is being written to {directory}. Choose another --out.")
        stack.callback(_remove_empty_directories, created_directories)
        yield


def read_manifest(directory: Path) -> ReleaseManifest | None:
    """Return the release in `directory`, or None if it has no `release.json` that slimsweep wrote."""
    path = directory / MANIFEST_FILE_NAME
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES:
        return None
    try:
        return ReleaseManifest.model_validate_json(path.read_bytes())
    except ValidationError:
        return None


@dataclass(frozen=True)
class ReleaseDirectory:
    """Installs a release's files, and deletes nothing but the unmodified files of the previous release."""

    path: Path
    artifact_names: Sequence[str]
    overwrite: bool
    previous: ReleaseManifest | None
    """The manifest that was in `path` when the release began."""
    sweep_directory: SweepDirectory
    """The sweep that is being released."""

    @property
    def _entry_names(self) -> tuple[str, ...]:
        return (*self.artifact_names, MANIFEST_FILE_NAME, MODEL_CARD_FILE_NAME)

    def check_output_directory(self) -> list[Path]:
        """Check that the release can be installed.

        Returns:
            The files of the previous release that `install_release_files` deletes.

        Raises:
            SlimError: A destination is a protected file, or a release exists and `overwrite` is not set.
        """
        if read_manifest(self.path) != self.previous:
            raise SlimError(f"Another release was written to {self.path} concurrently. Choose another --out.")
        inputs = list_inputs(self.sweep_directory)
        base_copy_digests = {}
        if self.previous and self.previous.row.trial == BASELINE_TRIAL_ID:
            base_copy_digests = self.previous.get_file_digests()
        replaceable_files = [
            file
            for file in self._list_unmodified_files()
            if not describe_input(file, inputs, base_copy_digests)
        ]
        for name in self._entry_names:
            for file in _list_files(self.path / name):
                if file in replaceable_files:
                    continue
                if role := describe_input(file, inputs, base_copy_digests):
                    raise SlimError(f"{file} is {role}, which is never replaced. Choose another --out.")
                raise SlimError(self._explain_conflict(file))
        if self.previous and not self.overwrite:
            raise SlimError(
                f"{self.path} already contains a release. Choose another --out, or add --overwrite."
            )
        return replaceable_files

    def install_release_files(self, staging_directory: Path) -> tuple[Path, ...]:
        """Copy the release in `staging_directory` into `path`. On failure, restore the previous release.

        Returns:
            The paths of the artifacts, the manifest and the model card.

        Raises:
            SlimError: `check_output_directory` fails, or the directory cannot be written.
        """
        destinations = tuple(self.path / name for name in self._entry_names)
        try:
            with tempfile.TemporaryDirectory(prefix=".", dir=self.path) as temporary, ExitStack() as rollback:

                def move(source: Path, destination: Path) -> None:
                    source.rename(destination)
                    rollback.callback(destination.rename, source)

                local_copy = Path(shutil.copytree(staging_directory, Path(temporary, "new")))
                # The old manifest is removed last and the new one is installed first, so that a manifest
                # lists every file that is present even if the process is killed.
                obsolete_files = sorted(
                    self.check_output_directory(), key=lambda file: file.name == MANIFEST_FILE_NAME
                )
                for index, file in enumerate(obsolete_files):
                    move(file, Path(temporary, str(index)))
                for directory in {*(file.parent for file in obsolete_files), *destinations} - {self.path}:
                    if directory.is_dir() and not any(directory.iterdir()):
                        move(directory, Path(temporary, f"empty-{directory.name}"))
                for name in (MANIFEST_FILE_NAME, *self.artifact_names, MODEL_CARD_FILE_NAME):
                    move(local_copy / name, self.path / name)
                rollback.pop_all()
        except OSError as error:
            raise SlimError(
                f"Cannot write to {self.path}: {error.strerror or error}. Choose another --out."
            ) from error
        return destinations

    def _list_unmodified_files(self) -> list[Path]:
        if not self.previous:
            return []
        digests = self.previous.get_file_digests()
        # Paths come from a directory listing, so a path in the manifest cannot escape the directory.
        artifact_names = {artifact.name for artifact in self.previous.artifacts}
        files = [self.path / MANIFEST_FILE_NAME]
        for entry in self.path.iterdir():
            if entry.name not in {*artifact_names, MODEL_CARD_FILE_NAME}:
                continue
            for file in _list_files(entry):
                if file.is_symlink() or not file.is_file():
                    continue
                expected_digest = digests.get(file.relative_to(self.path).as_posix())
                if expected_digest and compute_sha256(file) == expected_digest:
                    files.append(file)
                elif (
                    not expected_digest
                    and entry.name == MODEL_CARD_FILE_NAME
                    and _contains_digests(file, list(digests.values()))
                ):
                    # A manifest without `card_sha256` identifies its card by the digests in the card.
                    files.append(file)
        return files

    def _explain_conflict(self, file: Path) -> str:
        if file == self.path / MANIFEST_FILE_NAME:
            cause = "is damaged or was not written by slimsweep"
        elif self.previous and file.relative_to(self.path).as_posix() in self.previous.get_file_digests():
            cause = "was modified after it was released"
        else:
            cause = f"is not listed in a valid {MANIFEST_FILE_NAME}"
        return f"{file} {cause}, so it is never replaced. Choose another --out, or move that file."


def _list_files(path: Path) -> list[Path]:
    """Return `path` itself if it exists or, for a directory, its entries. Links are not followed."""
    if path.is_dir(follow_symlinks=False):
        return sorted(path.iterdir())
    return [path] if path.exists(follow_symlinks=False) else []


def _contains_digests(card_path: Path, digests: Sequence[str]) -> bool:
    content = card_path.read_bytes()
    return bool(digests) and all(digest.encode() in content for digest in digests)


def _remove_empty_directories(directories: Sequence[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
