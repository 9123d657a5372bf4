"""The version of the code that computes scores. Scores are comparable only if it is equal."""

import functools
import hashlib
from pathlib import Path

import ultralytics

_SOURCE_PATTERNS = ("stages.py", "deployment_counts.py", "data/*.py", "export/*.py", "yolo/*.py")
"""Every module of slimcore that a score depends on: data loading, conversion, inference and the metrics."""


def get_evaluator_version() -> str:
    """Return Ultralytics' version and a digest of slimcore's evaluation code."""
    return (
        f"ultralytics {ultralytics.__version__}, slimcore {compute_source_digest(Path(__file__).parents[1])}"
    )


@functools.cache
def compute_source_digest(package_directory: Path) -> str:
    """Hash the evaluation modules in `package_directory`, independently of their line endings."""
    digest = hashlib.sha256()
    for pattern in _SOURCE_PATTERNS:
        for path in sorted(package_directory.glob(pattern)):
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]
