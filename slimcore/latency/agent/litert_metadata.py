"""The metadata in the zip archive at the end of a `.tflite` file."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path

METADATA_FILE_NAME = "metadata.json"
X_ROWS_KEY = "normalized_x_rows"
"""The first output's rows that are divided by the input's width. The row after each is by its height."""


def read_normalized_x_rows(path: Path) -> list[int]:
    """Return the value of `X_ROWS_KEY`, or an empty list for a file from another converter."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        if METADATA_FILE_NAME not in archive.namelist():
            return []
        return json.loads(archive.read(METADATA_FILE_NAME)).get(X_ROWS_KEY, [])
