"""Identifies the input files of sweeps, which a release never replaces."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slimcore.errors import SlimError
from slimcore.files import compute_sha256, is_same_file
from tracking.storage.sweep_directory import SweepDirectory


@dataclass(frozen=True, kw_only=True)
class SweepInput:
    """A sweep's base model or one of its references, or a single checkpoint that is released."""

    role: str
    path: Path
    """The recorded path. The file may have been moved since."""
    digest_prefix: str | None
    """The file's SHA-256, or the prefix of it that the sweep recorded."""


def list_inputs(directory: SweepDirectory) -> list[SweepInput]:
    """Return the inputs of the sweep in `directory`, of its sibling sweeps and of those in `./runs`.

    A released model can become the base model or a reference of a later sweep, which needs it to resume.
    """
    inputs = _list_sweep_inputs(directory)
    sweep_files = {*Path("runs").resolve().glob("*/sweep.json")}
    if not directory.root.is_remote:
        sweep_files.update(directory.local_directory.parent.glob("*/sweep.json"))
    for sweep_file in sorted(sweep_files - {directory.local_directory / "sweep.json"}):
        # A sweep that cannot be read must not block the release of another.
        with suppress(SlimError, OSError):
            inputs += _list_sweep_inputs(SweepDirectory(sweep_file.parent))
    return inputs


def describe_input(
    file: Path, inputs: Sequence[SweepInput], base_copy_digests: Mapping[str, str]
) -> str | None:
    """Return the role of `file` if it is one of `inputs`, by identity or, after a move, by content.

    Args:
        file: The path to identify.
        inputs: The result of `list_inputs`.
        base_copy_digests: The digests of released copies of a base model, by file name. Such a copy is
            not an input while the original is intact.
    """
    if not file.is_file():
        return None
    digest = compute_sha256(file)
    for candidate in inputs:
        if is_same_file(file, candidate.path):
            return candidate.role
        if candidate.digest_prefix and digest.startswith(candidate.digest_prefix):
            is_copy = base_copy_digests.get(file.name) == digest
            if not (is_copy and candidate.path.is_file() and compute_sha256(candidate.path) == digest):
                return candidate.role
    return None


def _list_sweep_inputs(directory: SweepDirectory) -> list[SweepInput]:
    sweep = directory.read_sweep()
    if sweep.checkpoint:
        return [
            SweepInput(role="the checkpoint to release", path=Path(sweep.checkpoint), digest_prefix=None),
            SweepInput(role="the base model", path=Path(sweep.model), digest_prefix=None),
        ]
    suffix = f"of the sweep in {directory.root.path}"
    inputs = [
        SweepInput(role=f"the base model {suffix}", path=Path(sweep.model), digest_prefix=sweep.model_digest)
    ]
    # A reference has a record, whose id contains its digest prefix, only once it has been scheduled.
    digest_prefixes: dict[str, str | None] = dict.fromkeys(sweep.settings.get("references", ()))
    with suppress(SlimError):
        for trial in directory.read_trials():
            if trial.reference:
                digest_prefixes[trial.reference] = trial.id.removeprefix("ref-")
    for path, prefix in digest_prefixes.items():
        inputs.append(SweepInput(role=f"a reference {suffix}", path=Path(path), digest_prefix=prefix))
    return inputs
