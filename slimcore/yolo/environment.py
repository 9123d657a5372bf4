"""Access to the files in Ultralytics' package and configuration directory.

This module imports neither Ultralytics nor torch, so that a dataset can be validated without them.
"""

import importlib.util
import json
import shutil
from pathlib import Path

from slimcore.files import write_atomically

_CONFIG_SUBDIRECTORY = "Ultralytics"
FONT_NAMES = ("Arial.ttf", "Arial.Unicode.ttf")


def install_fonts(config_directory: Path) -> None:
    """Copy matplotlib's default font to each of `FONT_NAMES`, which Ultralytics downloads even offline.

    Args:
        config_directory: The value of `YOLO_CONFIG_DIR`.
    """
    for name in FONT_NAMES:
        font = config_directory / _CONFIG_SUBDIRECTORY / name
        if font.exists() and font.stat().st_size:
            continue
        if source := _find_package_file("matplotlib", "mpl-data/fonts/ttf/DejaVuSans.ttf"):
            with write_atomically(font) as temporary_path:
                shutil.copyfile(source, temporary_path)


def read_datasets_directory(config_directory: Path) -> Path:
    """Return Ultralytics' `datasets_dir` setting, or `./datasets` if its settings file is unreadable.

    Args:
        config_directory: The value of `YOLO_CONFIG_DIR`.
    """
    settings_path = config_directory / _CONFIG_SUBDIRECTORY / "settings.json"
    try:
        return Path(json.loads(settings_path.read_bytes())["datasets_dir"])
    except (OSError, ValueError, KeyError, TypeError):
        return Path("datasets").resolve()


def find_stock_dataset(name: str) -> Path | None:
    """Return the dataset YAML that Ultralytics bundles as `name`, such as `DOTAv1` or `DOTAv1.yaml`."""
    for file_name in (name, f"{name}.yaml"):
        if path := _find_package_file("ultralytics", f"cfg/datasets/{file_name}"):
            return path
    return None


def _find_package_file(package: str, relative_path: str) -> Path | None:
    """Locate a data file without importing `package`."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent / relative_path
    return path if path.is_file() else None
