"""The stage cache. An entry's key is a hash of its inputs, so it is computed once and then shared.

The lock manager's process imports this module, so torch is imported only where a checkpoint is used.
"""

import functools
import hashlib
import tempfile
import uuid
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from slimcore.errors import SlimError
from slimcore.files import compute_sha256
from slimcore.image_size import ImageSize
from slimcore.latency.target import Target
from slimcore.results import (
    ConvertedEvaluation,
    EpochMetrics,
    EvaluationResult,
    LayerLatencyModel,
    LevelChange,
    ModelSize,
    PruneReport,
    Result,
)
from sweeps.pipeline.cache_keys import StageType, compute_cache_keys
from tracking.records import SweepRecord
from tracking.storage.integrity import (
    DamagedFileError,
    open_stored_file,
    read_manifest_fields,
    verify_stored_file,
)
from tracking.storage.path import StoragePath

if TYPE_CHECKING:
    from slimcore.yolo.checkpoint import Checkpoint


class InputModelStage(StageType):
    """A copy of one of the user's models."""

    name = "input"
    version = 1


class LayerProbeStage(StageType):
    """A target's layer latency model."""

    name = "probes"
    version = 1


class BaselineAnalysis(Result):
    """The properties of the baseline that the trials and the search space depend on."""

    batch: int
    gamma: float
    unneeded: LevelChange | None


class StageManifest(Result):
    """A stage's output. It is written last, so an entry with a manifest is complete."""

    file: str | None = None
    """Relative to the sweep's directory."""
    digest: str | None = None
    """Of the weights in `file`."""
    sha256: str | None = None
    """Of `file` itself. None if slimsweep 0.1.0 wrote it."""
    shape: str | None = None
    imgsz: ImageSize | None = None
    """The input shape of the checkpoint in `file`, which neither digest covers. None means the sweep's."""
    size: ModelSize | None = None
    curve: tuple[EpochMetrics, ...] = ()
    prune: PruneReport | None = None
    measures: EvaluationResult | None = None
    converted: ConvertedEvaluation | None = None
    batch: int | None = None
    survey: BaselineAnalysis | None = None
    times: LayerLatencyModel | None = None


@dataclass(frozen=True)
class StageCacheEntry:
    """The directory `stages/KEY` of the sweep in `root`. It need not exist."""

    root: StoragePath
    key: str

    @classmethod
    def from_inputs(cls, root: StoragePath, stage_type: type[StageType], *inputs: Any) -> "StageCacheEntry":
        """Find the entry for these inputs, under an equivalent older key if it is stored there."""
        entries = [cls(root, key) for key in compute_cache_keys(stage_type, inputs)]
        if len(entries) == 1:
            return entries[0]
        return next((entry for entry in entries if entry._directory.exists()), entries[0])

    @property
    def stage_name(self) -> str:
        return self.key.partition("-")[0]

    @property
    def _directory(self) -> StoragePath:
        return self.root / "stages" / self.key

    @property
    def resume_path(self) -> StoragePath:
        """The state of unfinished training, from which the next attempt resumes."""
        return self._directory / "resume.pt"

    def read_manifest(self) -> StageManifest | None:
        """Return None if the entry is incomplete, or if its file has been damaged or deleted."""
        manifest = self.read_unverified_manifest()
        if manifest and manifest.file:
            try:
                verify_stored_file(self.root, manifest.file)
            except DamagedFileError:
                return None
        return manifest

    def read_unverified_manifest(self) -> StageManifest | None:
        """Read the manifest without verifying its file. None if it is missing, invalid or empty."""
        try:
            manifest = StageManifest.model_validate_json((self._directory / "manifest.json").read())
        except (FileNotFoundError, ValidationError):
            return None
        return None if manifest == StageManifest() else manifest

    def invalidate(self) -> None:
        """Mark the entry as incomplete. Its files stay until it has been rebuilt."""
        (self._directory / "manifest.json").delete()

    def delete(self) -> None:
        self.invalidate()
        self._directory.delete()

    def write_file(self, name: str, writer: Callable[[Path], None]) -> StageManifest:
        """Create a file with `writer`, and return a manifest with its path and SHA-256."""
        # Each attempt has its own directory, in case an earlier attempt is still writing.
        file = f"stages/{self.key}/{uuid.uuid4().hex[:8]}/{name}"
        with (self.root / file).open_local_copy() as path:
            writer(path)
            (self.root / file).upload_from(path)
            return StageManifest(file=file, sha256=compute_sha256(path))

    def write_manifest(self, manifest: StageManifest) -> StageManifest:
        """Complete the entry, and delete its training state and the files of other attempts."""
        (self._directory / "manifest.json").write(manifest.model_dump_json(exclude_defaults=True).encode())
        for child in self._directory.list_children():
            if child.name != "manifest.json" and f"/{child.name}/" not in (manifest.file or ""):
                child.delete()
        return manifest


def find_input_stage(root: StoragePath, model_digest: str, imgsz: ImageSize) -> StageCacheEntry:
    """Return the entry that holds one of the user's models."""
    return StageCacheEntry.from_inputs(root, InputModelStage, model_digest, imgsz)


def find_probes_stage(
    root: StoragePath, target: Target, device_name: str, imgsz: ImageSize
) -> StageCacheEntry:
    """Return the entry that holds the layer latency model of `target` on the device `device_name`."""
    return StageCacheEntry.from_inputs(root, LayerProbeStage, target, device_name, imgsz)


def find_sweep_stage(
    root: StoragePath,
    sweep: SweepRecord,
    stage_type: type[StageType],
    *inputs: Any,
    imgsz: ImageSize | None = None,
) -> StageCacheEntry:
    """Return the entry that a trial of `sweep` uses for these inputs, with a model of input shape `imgsz`."""
    input_key = find_input_stage(root, sweep.model_digest, sweep.imgsz).key
    shape_inputs = list_shape_inputs(imgsz, sweep.imgsz)
    return StageCacheEntry.from_inputs(root, stage_type, input_key, sweep.data_digest, *inputs, *shape_inputs)


def list_shape_inputs(imgsz: ImageSize | None, sweep_imgsz: ImageSize | None) -> list[ImageSize]:
    """Return the cache inputs for a model's input shape. The key of the sweep's input covers its own."""
    if imgsz is None or imgsz == sweep_imgsz:
        return []
    return [imgsz]


def save_stage_checkpoint(entry: StageCacheEntry, model: "Checkpoint", **fields: Any) -> StageManifest:
    """Write `model` into `entry`, and return its manifest with the additional `fields`."""
    from slimcore.yolo import checkpoint

    manifest = entry.write_file("model.pt", functools.partial(checkpoint.save_checkpoint, model))
    return StageManifest(
        file=manifest.file,
        sha256=manifest.sha256,
        digest=checkpoint.compute_weights_digest(model.model),
        shape=checkpoint.compute_shape_digest(model.model),
        imgsz=model.imgsz,
        **fields,
    )


def load_stored_checkpoint(root: StoragePath, file: str, *, trust: bool) -> "Checkpoint":
    """Verify and load a checkpoint from the stage cache.

    Args:
        root: The sweep's directory.
        file: A path relative to `root`.
        trust: Whether the checkpoint may run its own code.

    Raises:
        DamagedFileError: The file is missing, or does not match its manifest.
    """
    from slimcore.yolo import checkpoint

    with open_stored_file(root, file) as path:
        try:
            loaded = checkpoint.load_checkpoint(path, trust=trust)
        except SlimError as error:
            if _has_damaged_headers(path, trust=trust):
                raise DamagedFileError((root / file).path, "has a damaged archive header") from error
            raise
    manifest = read_manifest_fields(root, file)
    if "sha256" in manifest:
        return loaded
    # The digest of slimsweep 0.1.0. It starts from the stored shape digest, because a new one would
    # depend on how the installed torch and Ultralytics print a module.
    digest = hashlib.sha256(manifest.get("shape", "").encode())
    for tensor in loaded.model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    if digest.hexdigest()[:20] != manifest.get("digest"):
        raise DamagedFileError((root / file).path, "is damaged: its weights differ from what was written")
    return loaded


def _has_damaged_headers(path: Path, *, trust: bool) -> bool:
    """Whether an unreadable checkpoint loads once its ZIP headers, which no CRC covers, are rewritten."""
    from slimcore.yolo import checkpoint

    with tempfile.TemporaryDirectory() as directory:
        repacked = Path(directory, path.name)
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(repacked, "w") as destination:
            for name in source.namelist():
                destination.writestr(name, source.read(name))
        try:
            checkpoint.load_checkpoint(repacked, trust=trust)
        except SlimError:
            return False
    return True
