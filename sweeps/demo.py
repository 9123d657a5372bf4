"""A small end-to-end sweep on a synthetic dataset, which requires no download."""

import tempfile
from pathlib import Path

from slimcore.data.synthetic import generate
from slimcore.errors import SlimError
from sweeps import api
from sweeps.planning.output_directory import check_new_sweep_directory, require_local_path
from tracking.analysis.results_table import ResultsTable
from tracking.storage.sweep_directory import SweepDirectory

DEMO_ARCHITECTURE = Path(__file__).with_name("demo-model.yaml")
DEMO_SETTINGS = {
    "imgsz": 96,
    "trials": 6,
    "base.epochs": 24,
    "sparse.epochs": 6,
    "finetune.epochs": 12,
}


def demo(out: str | Path = "runs/demo", *, quiet: bool = False) -> ResultsTable:
    """Generate a dataset of shapes, train a small YOLOv8 on it, and run a sweep on that model.

    Args:
        out: The local directory for the dataset and the sweep. A previous demo in it is resumed.
        quiet: Whether to suppress console output.

    Returns:
        The sweep's results.

    Raises:
        SlimError: `out` is not a local directory, or contains another sweep or conflicting files.
    """
    require_local_path(out)
    sweep_directory = SweepDirectory(out)
    if not sweep_directory.has_sweep():
        check_new_sweep_directory(sweep_directory)
    elif Path(sweep_directory.read_sweep().model).name != DEMO_ARCHITECTURE.name:
        raise SlimError(
            f"{sweep_directory.local_directory} contains a sweep other than the demo. Choose another --out."
        )
    data_path = sweep_directory.local_directory / "shapes" / "data.yaml"
    if not data_path.exists():
        _generate_dataset(data_path.parent)
    return api.run(model=DEMO_ARCHITECTURE, data=data_path, out=out, settings=DEMO_SETTINGS, quiet=quiet)


def _generate_dataset(directory: Path) -> None:
    """Create `directory` in one rename, so that an interrupted demo leaves no partial dataset there."""
    if directory.exists(follow_symlinks=False):
        raise SlimError(
            f"{directory} exists, and is not the demo's complete dataset. Choose another --out, or move it."
        )
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as temporary:
        staging_directory = Path(temporary, directory.name)
        generate(staging_directory, train=256, val=96, test=96, imgsz=DEMO_SETTINGS["imgsz"])
        staging_directory.rename(directory)
