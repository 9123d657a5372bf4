"""Environment overrides that disable the libraries' network access and isolate the user's settings.

The libraries read these variables at import time, so each package that uses one imports `slimcore` first.
Child processes inherit the variables.
"""

import contextlib
import os
from pathlib import Path

import platformdirs

from slimcore.yolo import environment

ENVIRONMENT_OVERRIDES = {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_USER_CONFIG_VARIABLE = "SLIMSWEEP_USERS_YOLO_CONFIG_DIR"


def apply_environment_overrides() -> None:
    """Set `ENVIRONMENT_OVERRIDES`, and point `YOLO_CONFIG_DIR` at slimsweep's cache directory."""
    os.environ.update(ENVIRONMENT_OVERRIDES)
    os.environ.setdefault(
        _USER_CONFIG_VARIABLE, os.environ.get("YOLO_CONFIG_DIR", platformdirs.user_config_dir())
    )
    os.environ["YOLO_CONFIG_DIR"] = str(get_cache_directory())
    os.environ.setdefault("YOLO_VERBOSE", "false")
    with contextlib.suppress(OSError):
        environment.install_fonts(get_cache_directory())


def get_cache_directory(*parts: str) -> Path:
    """Return the path of `parts` under slimsweep's user cache directory, without creating it."""
    return Path(platformdirs.user_cache_dir("slimsweep"), *parts)


def get_user_datasets_directory() -> Path:
    """Return `datasets_dir` from the user's own Ultralytics settings, without modifying them."""
    return environment.read_datasets_directory(Path(os.environ[_USER_CONFIG_VARIABLE]).expanduser())
