"""The layout of a classification dataset: `train/CLASS/image.jpg`, and the same for val and test."""

from pathlib import Path

from slimcore import offline
from slimcore.config.base import SettingError
from slimcore.config.yaml_loader import read_document
from slimcore.data.compatibility import format_class_names, get_single_class_names, normalize_class_name
from slimcore.data.dataset import DatasetRequirements
from slimcore.data.dataset_config import reject_archive
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.paths import PathResolver, is_image, list_entries, list_images
from slimcore.errors import SlimError, sanitize_utf8

ClassifiedImages = list[tuple[Path, int]]


def find_dataset_directory(source: Path) -> Path:
    """Resolve `source` against the working directory, then against Ultralytics' datasets directory.

    Raises:
        SlimError: `source` is an archive or is not a directory.
    """
    for directory in (source, offline.get_user_datasets_directory() / source):
        if directory.is_dir():
            return directory.resolve()
    reject_archive(source)
    raise SettingError(
        f"{source.absolute()} is not a directory. A classification model needs one that contains "
        "train/ and val/, each with one image directory per class.",
        ["data"],
    )


def read_class_directories(
    root: Path, requirements: DatasetRequirements, warnings: DatasetWarnings
) -> tuple[dict[int, str], dict[str, ClassifiedImages]]:
    """List the images of a classification dataset.

    Returns:
        The class names by id, and the (image, class id) pairs of each split.

    Raises:
        SlimError: A required split is missing or empty, an image has no class, or the classes do not match
            `requirements`.
    """
    directories = _find_split_directories(root, warnings)
    platform_names = _read_platform_class_names(root)
    classes = list(platform_names.values()) or _list_class_names(directories["train"])
    names, class_ids = _map_class_ids(directories["train"], classes, requirements, warnings)
    splits = {}
    for split, directory in directories.items():
        classified: ClassifiedImages = []
        for name in _list_class_names(directory):
            images = sorted(list_images(directory / name, warnings), key=lambda p: (str(p.parent), p.name))
            class_name = normalize_class_name(platform_names.get(name, name))
            if images and class_name not in class_ids and not requirements.single_cls:
                raise SlimError(
                    f"{directory / name}: {name!r} is not one of the classes "
                    f"{format_class_names(class_ids)}. "
                    "Rename or remove the directory."
                )
            classified += [(image, class_ids.get(class_name, 0)) for image in images]
        files = (directory / entry.name for entry in list_entries(directory) if not entry.is_dir())
        unclassified_images = [file for file in files if is_image(file, warnings)]
        if split == "test" and not classified:
            warnings.add_warning(f"The test split is skipped. {directory} has no images in class directories")
        elif unclassified_images:
            raise SlimError(
                f"{unclassified_images[0]} has no class. Move it into a class directory, or remove it."
            )
        elif not classified:
            raise SlimError(f"{directory} has no images. Put them in one directory per class.")
        else:
            splits[split] = classified
    return names, splits


def _find_split_directories(root: Path, warnings: DatasetWarnings) -> dict[str, Path]:
    resolver = PathResolver()
    train, test = resolver.find_path(root / "train"), resolver.find_path(root / "test")
    val = resolver.find_first(root / "val", root / "validation", root / "valid")
    if test and not val:
        warnings.add_warning(f"{root} has no val directory, so {test.name} is used as the val split")
        val, test = test, None
    if not train or not val:
        # Ultralytics would split at random, and val would then contain images that the model was trained on.
        raise SlimError(
            f"{root} has no {'val' if train else 'train'} directory. "
            "Split the images into train/ and val/, each with one directory per class."
        )
    directories = {"train": train, "val": val}
    if test:
        directories["test"] = test
    return directories


def _list_class_names(directory: Path) -> list[str]:
    return [entry.name for entry in list_entries(directory) if entry.is_dir()]


def _read_platform_class_names(root: Path) -> dict[str, str]:
    """Map the numbered directories of an Ultralytics Platform export to the names in its `.ndjson.yaml`."""
    file = root / ".ndjson.yaml"
    if not file.is_file():
        return {}
    document = read_document(file, as_text=("names",))
    names = document.values.get("names")
    if not isinstance(names, dict) or not all(isinstance(names.get(n), str) for n in range(len(names))):
        raise SlimError(
            f"{document.format_location('names')}: `names` must map ids to names, as in {{0: cat, 1: dog}}. "
            "Export the dataset again."
        )
    return {f"{index:06d}": names[index] for index in range(len(names))}


def _map_class_ids(
    train: Path, directories: list[str], requirements: DatasetRequirements, warnings: DatasetWarnings
) -> tuple[dict[int, str], dict[str, int]]:
    """Return the class names by id, and the class id of each normalized directory name.

    Directories are matched to the model's classes by name, or by order if no name matches.
    """
    if not directories:
        raise SlimError(f"{train} has no class directories. Put the images in one directory per class.")
    if requirements.single_cls:
        return get_single_class_names(requirements), {}
    ids_by_order = {normalize_class_name(name): cls for cls, name in enumerate(directories)}
    if len(ids_by_order) < len(directories):
        raise SlimError(
            f"{train} has class directories whose names are equal after Unicode normalization. "
            "Merge or rename them."
        )
    if requirements.names is None:
        for name in directories:
            if sanitize_utf8(name) != name:
                raise SlimError(f"{train / name} is not a valid class name: it is not UTF-8. Rename it.")
        return dict(enumerate(directories)), ids_by_order
    ids_by_head = {normalize_class_name(name): cls for cls, name in sorted(requirements.names.items())}
    if ids_by_head.keys() >= ids_by_order.keys():
        return requirements.names, ids_by_head
    if ids_by_head.keys().isdisjoint(ids_by_order) and len(directories) == len(requirements.names):
        # ImageNet's directories are named by synset id, such as n01440764, and its models use class names.
        warnings.add_warning(
            f"{train}: the directories {format_class_names(directories)} are mapped to the model's "
            f"{format_class_names(ids_by_head)}"
        )
        return requirements.names, ids_by_order
    raise SlimError(
        f"{train} has {len(directories)} classes, "
        f"with {format_class_names(name for name in ids_by_order if name not in ids_by_head)} "
        f"not among the model's {len(requirements.names)} {format_class_names(ids_by_head)}. "
        "Rename the directories, or train the model on this dataset first."
    )
