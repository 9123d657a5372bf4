"""Validation and writing of the output checkpoint of `sparsify`, `prune` and `finetune`."""

import os
import pickletools
import uuid
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from slimcore.data.write_protection import require_outside_dataset
from slimcore.errors import SlimError
from slimcore.files import (
    RELEASE_MANIFEST_NAME,
    is_same_file,
    require_outside_sweep_storage,
    require_writable,
)
from slimcore.results import Task
from slimcore.yolo import checkpoint
from slimcore.yolo.checkpoint import Checkpoint


@dataclass(frozen=True)
class CheckpointOutput:
    """A stage command's `--out`, validated up front so that an invalid path cannot waste a training run."""

    path: Path
    inputs: Mapping[str, Path]
    """The checkpoints that the command reads, by role."""
    overwrite: bool

    @classmethod
    def from_arguments(
        cls, out: str | Path, *, overwrite: bool, **inputs: str | Path | None
    ) -> "CheckpointOutput":
        """Validate the arguments of a stage command.

        Args:
            out: The file to write.
            overwrite: Whether to replace a checkpoint that slimsweep wrote earlier.
            **inputs: The checkpoints that the command reads, by role, such as `teacher`.

        Raises:
            SlimError: `out` cannot be written, or writing it would replace a file that must be kept.
        """
        path = Path(out).expanduser()
        if path.parts[:1] == ("s3:",):
            raise SlimError("--out must be a path on this machine. Upload the checkpoint afterwards.")
        if path.suffix != ".pt" or os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise)
            raise SlimError(
                f"--out {path} must be a file name that ends in .pt, or Ultralytics will not load it."
            )
        paths = {role: Path(value).expanduser() for role, value in inputs.items() if value}
        output = cls(path, paths, overwrite)
        require_outside_sweep_storage(path.parent)
        require_writable(path.parent)
        output._require_replaceable()
        return output

    def require_outside_dataset(self, data: str | Path, task: Task) -> None:
        """Raise a SlimError if the file would be written into the dataset `data`."""
        require_outside_dataset(self.path.parent, data, task, self.inputs.values())

    def save(self, model: Checkpoint) -> None:
        """Write `model`.

        Raises:
            SlimError: A file that must be kept has appeared at `path` since it was checked. The model is
                then saved under another name, which the message gives.
        """
        try:
            self._require_replaceable()
        except SlimError as error:
            alternative = self.path.with_stem(f"{self.path.stem[:50]}-{uuid.uuid4().hex[:8]}")
            checkpoint.save_checkpoint(model, alternative)
            raise SlimError(
                f"{self.path} was written by another process while this command ran, and is kept. "
                f"The result is in {alternative}."
            ) from error
        checkpoint.save_checkpoint(model, self.path)

    def _require_replaceable(self) -> None:
        path = self.path
        try:
            path.lstat()
        except FileNotFoundError:
            return
        except OSError as error:
            raise SlimError(f"Cannot write to {path}: {error.strerror}. Choose another --out.") from error
        for role, source in self.inputs.items():
            if is_same_file(path, source):
                raise SlimError(
                    f"--out {path} is the input {role}, which is always kept. Choose another --out."
                )
        if path.name == "model.pt" and path.with_name(RELEASE_MANIFEST_NAME).exists():
            raise SlimError(f"--out {path} is part of a release. Choose another --out.")
        if path.is_symlink() or not _is_own_checkpoint(path):
            raise SlimError(
                f"--out {path} exists and was not written by slimsweep, so it is never replaced. "
                "Choose another --out, or move that file."
            )
        if not self.overwrite:
            raise SlimError(f"{path} exists. Choose another --out, or add --overwrite.")


def _is_own_checkpoint(path: Path) -> bool:
    """Return whether `checkpoint.save_checkpoint` wrote `path`. The pickle is parsed, never executed.

    It serializes to memory, so torch names the archive `archive` instead of after the file. Its first
    key is `model`, whereas Ultralytics' checkpoints begin with `epoch` or `date`.
    """
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as stream:
            strings = [argument for _, argument, _ in pickletools.genops(stream) if isinstance(argument, str)]
    except (OSError, zipfile.BadZipFile, KeyError, ValueError):
        return False
    return strings[:1] == ["model"] and {"train_args", "license"} <= set(strings)
