"""The schema of `release.json`."""

from pathlib import Path

from slimcore.files import RELEASE_MANIFEST_NAME
from slimcore.latency.frame_time import FrameTime
from slimcore.results import Result
from tracking.analysis.deployment import DeploymentMetrics
from tracking.analysis.result_row import ResultRow
from tracking.registered_version import Registration

CHECKPOINT_FILE_NAME = "model.pt"
MODEL_CARD_FILE_NAME = "MODEL_CARD.md"
MANIFEST_FILE_NAME = RELEASE_MANIFEST_NAME


class Artifact(Result):
    """A released file or directory that stock `YOLO(...)` loads. Unmeasured metrics are None."""

    name: str
    format: str
    bytes: int
    sha256: dict[str, str]
    """SHA-256 digest of each file, keyed by its path relative to the release directory."""
    map50_95: float | None = None
    map_drop: float | None = None
    deployment: DeploymentMetrics | None = None
    """Precision and recall on val, at the release's confidence threshold."""
    restoring_conf: float | None = None
    """The highest threshold, up to the release's, at which the file has the baseline's mean recall."""
    latency_ms: float | None = None
    latency_p95_ms: float | None = None
    """None if the measurement was noisy."""
    speedup: float | None = None
    """Speedup over the baseline on the same target, at that target's configured precision."""
    frame_time: FrameTime | None = None
    """Preprocessing, inference and NMS together on that target, for this file and the baseline."""
    frame_time_error: str | None = None
    """Why a measured file has no `frame_time`."""
    target: str | None = None
    conditions: str | None = None
    stock_precision: str | None = None
    """The precision in which stock Ultralytics runs the file on that target, if not that of `conditions`."""
    float_layers: tuple[str, ...] = ()
    """The sensitive layers that an INT8 file keeps in floating point."""


class ReleaseManifest(Result):
    """The content of `release.json`. Fields that older releases lack have defaults."""

    trial: str
    row: ResultRow
    """Metrics of the released checkpoint, after any additional fine-tuning."""
    metric: str
    evaluator: str | None = None
    """Version of the evaluator that computed all scores. None if the sweep did not record it."""
    why: str
    """The selection reason. It states whether the model is the unpruned baseline."""
    warnings: tuple[str, ...] = ()
    """What to know before deploying the model, as `pick` prints it."""
    finetune_epochs: int | None
    class_names: tuple[str, ...] = ()
    """Class names embedded in the artifacts, which are those of the base model."""
    remaining_strides: tuple[int, ...] = ()
    """The strides of the head if detection levels were removed, in the order of the output's anchors."""
    preprocessing: str | None = None
    """Image preprocessing that the exports require, if it differs from stock Ultralytics' transforms."""
    arguments: tuple[str, ...] = ()
    """Arguments of `slimsweep release` that reproduce this release."""
    versions: dict[str, str]
    """Package versions on the machine that built the artifacts."""
    artifacts: tuple[Artifact, ...]
    card_sha256: str | None = None
    """SHA-256 digest of the model card, so that a later release does not overwrite an edited card."""

    def get_file_digests(self) -> dict[str, str]:
        """Return the SHA-256 digest of every listed file, keyed by its path in the release directory."""
        digests = {name: digest for artifact in self.artifacts for name, digest in artifact.sha256.items()}
        if self.card_sha256:
            digests[MODEL_CARD_FILE_NAME] = self.card_sha256
        return digests


class Release(ReleaseManifest):
    """A release's manifest, with its file paths and its entry in the MLflow model registry."""

    files: tuple[Path, ...]
    name: str
    """Name of the registered model."""
    version: int
    registration: Registration
    """The version's tags, the registry's URI, and the version that `--alias` replaced."""
