"""Resolution of a dataset YAML's paths to images and their label files."""

import os
from dataclasses import dataclass
from pathlib import Path

from slimcore import offline
from slimcore.config.yaml_loader import YamlDocument
from slimcore.data.dataset_config import DatasetConfig
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.paths import (
    MAX_PATH_LENGTH,
    PathResolver,
    is_image,
    is_system_file,
    list_entries,
    list_images,
    parse_path,
)
from slimcore.data.text import read_lines
from slimcore.errors import SlimError

MAX_LIST_MIB = 256
MAX_LIST_LINES = 5_000_000
_NON_LABEL_FILE_NAMES = ("classes.txt", "labels.txt", "readme.txt")


@dataclass(frozen=True)
class ImageLabelPair:
    """An image and its label file. `label` is None if the file does not exist."""

    image: Path
    label: Path | None


class DatasetLayout:
    """Locates the images and label files of a dataset.

    Raises:
        SlimError: The first `train` entry does not exist under any candidate root.
    """

    def __init__(
        self,
        config: DatasetConfig,
        document: YamlDocument,
        warnings: DatasetWarnings,
        resolver: PathResolver | None = None,
    ) -> None:
        self._config, self._document, self._warnings = config, document, warnings
        self._resolver = resolver or PathResolver()
        self._label_directories: dict[Path, Path] = {}
        self.root = self._find_root()

    def list_pairs(self, split: str) -> list[ImageLabelPair]:
        """List the images of `split` with their label files, sorted by path string as in Ultralytics.

        Raises:
            SlimError: A configured path or a listed image does not exist.
        """
        pairs = []
        for index, entry in enumerate(self._config.list_split_entries(split)):
            path = self._locate_entry(self.root, entry)
            if path is None:
                raise self._create_missing_split_error(split, index, [self.root / parse_path(entry)])
            pairs += self._list_directory_pairs(path) if path.is_dir() else self._read_image_list(path, split)
        return sorted(pairs, key=lambda pair: str(pair.image))

    def list_split_sources(self, split: str) -> list[Path]:
        """Return the existing directories and image lists that are configured for `split`."""
        return [
            path
            for entry in self._config.list_split_entries(split)
            if (path := self._locate_entry(self.root, entry))
        ]

    def find_unconverted_label(self, image: Path) -> Path | None:
        """Find an XML or JSON annotation of `image`, as saved by labelImg, labelme and X-AnyLabeling."""
        directories = dict.fromkeys((image.parent, self.get_label_directory(image.parent)))
        files = (
            directory / f"{image.stem}{suffix}" for directory in directories for suffix in (".xml", ".json")
        )
        return next(filter(os.path.exists, files), None)

    def get_label_directory(self, image_directory: Path) -> Path:
        """Return `image_directory` with its last `images` component replaced by `labels`.

        If that path does not exist and `image_directory` contains label files, return `image_directory`.
        """
        if image_directory not in self._label_directories:
            parts = list(image_directory.parts)
            if indices := [index for index, part in enumerate(parts) if part.lower() == "images"]:
                parts[indices[-1]] = "labels"
            label_directory = self._resolver.find_path(Path(*parts))
            if not label_directory and image_directory.is_dir() and _list_label_files(image_directory):
                label_directory = image_directory
            self._label_directories[image_directory] = label_directory or Path(*parts)
        return self._label_directories[image_directory]

    def _find_root(self) -> Path:
        """Resolve `path`. The YAML's directory precedes the working directory, which may hold another
        dataset.
        """
        yaml_directory, path = self._document.path.parent, parse_path(self._config.path)
        roots = [yaml_directory / path]
        if not path.is_absolute() and set(path.parts) - {".."}:
            if yaml_directory.name == path.name:
                roots.append(yaml_directory)
            roots += [Path.cwd() / path, offline.get_user_datasets_directory().absolute() / path]
        train = self._config.list_split_entries("train")[0]
        for root in (*roots, yaml_directory):
            if (resolved := self._resolver.find_path(root)) and self._locate_entry(resolved, train):
                if root not in roots:
                    location = self._document.format_location("path")
                    self._warnings.add_warning(
                        f"{location}: `path` contains no images, so those in {yaml_directory} are used"
                    )
                return resolved.resolve()
        raise self._create_missing_split_error("train", 0, [root / parse_path(train) for root in roots])

    def _locate_entry(self, root: Path, entry: str) -> Path | None:
        path = parse_path(entry)
        candidates = [root / path]
        if path.parts[:1] == ("..",):
            # Roboflow writes `../train/images` for a directory that is a sibling of the YAML.
            candidates.insert(0 if "roboflow" in self._document.values else 1, root.joinpath(*path.parts[1:]))
        return self._resolver.find_first(*candidates)

    def _create_missing_split_error(self, split: str, index: int, searched_paths: list[Path]) -> SlimError:
        advice = f"Correct `{split}` or `path`."
        if self._document.values.get("download"):
            advice = (
                "Download the dataset first: `download` is code, and is never run. "
                f"If it is already downloaded, correct `{split}` or `path`."
            )
        candidates = " or ".join(dict.fromkeys(map(str, searched_paths)))
        return SlimError(
            f"{self._document.format_location(split, str(index))}: `{split}` is not at {candidates}. {advice}"
        )

    def _list_directory_pairs(self, directory: Path) -> list[ImageLabelPair]:
        # Ultralytics looks for labels next to a symlink's target. Also support linking only the images.
        pairs = self._match_labels(list_images(directory.resolve(), self._warnings))
        unresolved = Path(os.path.normpath(directory))
        if (
            unresolved != directory.resolve()
            and unresolved.is_dir()
            and not any(pair.label for pair in pairs)
        ):
            pairs = self._match_labels(list_images(unresolved, DatasetWarnings()))
        matched_labels = {pair.label for pair in pairs}
        for labels in sorted({label.parent for label in matched_labels if label}):
            for label in _list_label_files(labels):
                if label not in matched_labels:
                    self._warnings.count_occurrence("Label files without an image", str(label))
        return pairs

    def _read_image_list(self, file: Path, split: str) -> list[ImageLabelPair]:
        if is_image(file, DatasetWarnings()):
            return self._match_labels([Path(os.path.normpath(file))])
        images = []
        base_directories = (file.resolve().parent, self.root, Path.cwd())
        lines = read_lines(file, max_mib=MAX_LIST_MIB, max_lines=MAX_LIST_LINES, max_length=MAX_PATH_LENGTH)
        for line_number, line in enumerate(lines, 1):
            # Windows' "Copy as path" adds quotes.
            path = parse_path(line.strip().strip('"'))
            if not path.name or is_system_file(path.name):
                continue
            if not is_image(path, DatasetWarnings()):
                self._warnings.count_occurrence(
                    "Image list lines without a supported image suffix", f"{file}:{line_number}"
                )
            elif image := self._resolver.find_first(*_list_candidate_paths(path, base_directories)):
                images.append(image.parent.resolve() / image.name if ".." in path.parts else image)
            elif not line.startswith("#"):
                raise SlimError(
                    f"{file}:{line_number}: the {split} image {base_directories[0] / path} does not exist. "
                    "Correct or remove the line."
                )
        return self._match_labels(images)

    def _match_labels(self, images: list[Path]) -> list[ImageLabelPair]:
        expected_labels = [self.get_label_directory(image.parent) / f"{image.stem}.txt" for image in images]
        exact_labels = set(expected_labels)
        pairs = []
        for image, expected_label in zip(images, expected_labels, strict=True):
            label = self._resolver.find_path(expected_label)
            # If `a.jpg` and `A.jpg` both exist, `a.txt` belongs only to `a.jpg`.
            pairs.append(
                ImageLabelPair(image, label if label == expected_label or label not in exact_labels else None)
            )
        return pairs


def _list_candidate_paths(path: Path, base_directories: tuple[Path, ...]) -> list[Path]:
    candidates = [base / path for base in base_directories]
    if path.parts[0] == "data":
        # CVAT prefixes paths with a `data/` that its exports lack. The working directory stays last.
        candidates.insert(-1, base_directories[0].joinpath(*path.parts[1:]))
    return candidates


def _list_label_files(directory: Path) -> list[Path]:
    names = (entry.name for entry in list_entries(directory))
    return [
        directory / name
        for name in names
        if name.lower().endswith(".txt") and name.lower() not in _NON_LABEL_FILE_NAMES
    ]
