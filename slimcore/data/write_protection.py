"""Rejection of output paths inside a dataset's directories."""

from collections.abc import Iterable
from pathlib import Path

from slimcore.data.class_directories import find_dataset_directory
from slimcore.data.dataset_config import SPLITS, find_dataset_yaml, read_dataset_config
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.discovery import DatasetLayout
from slimcore.data.paths import list_entries, parse_path
from slimcore.errors import SlimError
from slimcore.results import Task

_CLASSIFICATION_SPLITS = {"train", "val", "valid", "validation", "test"}


def require_outside_dataset(
    output_directory: Path, source: str | Path, task: Task, inputs: Iterable[Path] = ()
) -> None:
    """Check that creating files in `output_directory` does not write into a dataset.

    The directories of images and labels are always rejected. So is the rest of the dataset's root, except
    for its `runs` directory, unless that root is also a project directory: one that contains the working
    directory or one of `inputs`.

    Args:
        output_directory: The directory that the command creates files in. It need not exist.
        source: The dataset, as passed to `read_dataset`. If it cannot be located, nothing is rejected.
        task: The task of the model, which determines the dataset's layout.
        inputs: The command's other inputs, such as the model.

    Raises:
        SlimError: `output_directory` is part of the dataset.
    """
    try:
        root, directories = _locate_dataset(source if isinstance(source, Path) else parse_path(source), task)
    except (SlimError, OSError):
        # A command that needs the dataset reports the cause when it reads it.
        return
    output_directory = output_directory.resolve()
    # Images directly in the root, or a root below a directory named `images`, fall under the root's rule.
    protected = sorted(directory for directory in directories if not root.is_relative_to(directory))
    has_images = any(directory.is_relative_to(root) for directory in directories)
    is_project = any(path.resolve().is_relative_to(root) for path in (Path.cwd(), *inputs))
    if has_images and not is_project and not output_directory.is_relative_to(root / "runs"):
        protected.insert(0, root)
    for directory in protected:
        if output_directory.is_relative_to(directory):
            raise SlimError(
                f"Cannot write to {output_directory}: it is part of the dataset {source}. "
                f"Choose a path outside {directory}."
            )


def _locate_dataset(source: Path, task: Task) -> tuple[Path, set[Path]]:
    """Return the dataset's root and its directories of images and labels, resolved. No image is read."""
    if task == "classify":
        root = find_dataset_directory(source)
        names = [entry.name for entry in list_entries(root) if entry.name.lower() in _CLASSIFICATION_SPLITS]
        return root, {(root / name).resolve() for name in names}
    file = find_dataset_yaml(source)
    layout = DatasetLayout(*read_dataset_config(file.parent.resolve() / file.name), DatasetWarnings())
    image_directories: set[Path] = set()
    for split in SPLITS:
        sources = layout.list_split_sources(split)
        image_directories.update(path for path in sources if path.is_dir())
        if not all(path.is_dir() for path in sources):
            image_directories.update(pair.image.parent for pair in layout.list_pairs(split))
    directories: set[Path] = set()
    for images in image_directories | {directory.resolve() for directory in image_directories}:
        for directory in (images, layout.get_label_directory(images)):
            directories.add(directory)
            directories.update(
                path for path in directory.parents if path.name.lower() in {"images", "labels"}
            )
    return layout.root, {directory.resolve() for directory in directories}
