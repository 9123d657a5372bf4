"""Local copies of models and datasets on S3. Only the objects that an input consists of are downloaded."""

import hashlib
import mimetypes
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyarrow import fs

from slimcore.data.dataset_config import SPLITS, find_dataset_yaml, read_dataset_config
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.discovery import DatasetLayout
from slimcore.data.paths import IMAGE_SUFFIXES, PathResolver, is_system_file, normalize_file_name
from slimcore.errors import SlimError
from slimcore.files import write_atomically
from slimcore.offline import get_cache_directory
from tracking.storage.path import S3_SCHEME, StorageError, StoragePath, TransientStorageError

_THREAD_COUNT = 16
_LABEL_SUFFIXES = (".txt", ".xml", ".json")
"""XML and JSON labels are not parsed, but the dataset warnings list them."""
_YAML_SUFFIXES = (".yaml", ".yml")
_CLASSIFICATION_SPLITS = ("train", "val", "validation", "valid", "test")


def download_file(source: StoragePath) -> Path:
    """Copy one object into the cache unless the copy is current, and return the copy's path.

    Raises:
        SlimError: `source` is a directory.
    """
    if source.get_file_type() != fs.FileType.File:
        raise SlimError(f"{source.path} is a directory. Pass the URI of a file in it.")
    bucket = _BucketCopy(source)
    bucket.find_path(bucket.source_path)
    bucket.download_selected()
    return bucket.source_path


def download_dataset(source: StoragePath) -> Path:
    """Copy a dataset into the cache, and delete cached files that are no longer part of it.

    Args:
        source: A dataset's YAML, a directory that contains one, or a classification directory.

    Returns:
        The local path that corresponds to `source`.

    Raises:
        SlimError: The dataset is invalid, or S3 cannot be read.
    """
    bucket = _BucketCopy(source)
    path = bucket.source_path
    bucket.find_path(path)
    is_directory = path.is_dir()
    has_class_directories = is_directory and _select_class_directories(bucket, path)
    try:
        _select_referenced_files(bucket, _find_remote_yaml(bucket, path))
    except StorageError:
        raise
    except SlimError as error:
        # The model's task decides how a directory is read, and a classifier needs no YAML.
        if not has_class_directories:
            raise SlimError(str(error).replace(f"{bucket.root.parent}/", S3_SCHEME)) from None
    bucket.download_selected()
    bucket.delete_unselected()
    return path


class _BucketCopy(PathResolver):
    """A local directory with the bucket's layout. Looking up a path in it selects the object for download.

    The dataset reader's `DatasetLayout` performs the lookups, so paths resolve as they do on a disk.
    """

    def __init__(self, source: StoragePath) -> None:
        super().__init__()
        key = source.path.removeprefix(S3_SCHEME)
        cache_directory = get_cache_directory(
            "s3", hashlib.sha256(source.path.encode()).hexdigest()[:16]
        ).resolve()
        if ".." in key.split("/"):
            raise SlimError(f"{source.path} contains `..`, which S3 does not resolve. Pass the full key.")
        self.root = cache_directory / key.partition("/")[0]
        self.source_path = cache_directory / key
        self._selected: dict[Path, fs.FileInfo] = {}
        self._directories: set[Path] = set()
        self._children: dict[Path, dict[str, fs.FileInfo]] = {}
        self._normalized_children: dict[Path, dict[str, fs.FileInfo]] = {}
        # The source's parents are known to exist, and a bucket's policy may forbid listing them.
        self._create_directory(self.root if self.source_path == self.root else self.source_path.parent)

    def find_path(self, path: Path) -> Path | None:
        """Resolve `path` in the bucket, and select it if it is an object. Return None if it is absent."""
        if not path.is_relative_to(self.root):
            return super().find_path(path)
        resolved_path = self.root
        for name in path.relative_to(self.root).parts:
            if resolved_path not in self._directories:
                return None
            if name == "..":
                resolved_path = resolved_path.parent
            elif resolved_path / name in self._directories:
                resolved_path /= name
            elif info := self._find_child(resolved_path, name):
                resolved_path /= info.base_name
                self._select_object(resolved_path, info)
            else:
                return None
        return resolved_path if resolved_path.is_relative_to(self.root) else None

    def list_children(self, directory: Path) -> dict[str, fs.FileInfo]:
        """Get the objects and subdirectories of a directory in the copy, by name."""
        if directory not in self._children:
            self._children[directory] = {
                info.base_name: info for info in self._get_storage_path(directory).list_entries()
            }
        return self._children[directory]

    def select_images(self, directory: Path) -> None:
        """Select the images under a directory, and any labels among them."""
        if directory not in self._directories:
            return
        location = self._get_storage_path(directory)
        for info in location.list_entries(recursive=True):
            names = f"{S3_SCHEME}{info.path}".removeprefix(f"{location.path}/").split("/")
            # `is_system_file` also matches `..`, so no key can escape the copy.
            if any(not name or is_system_file(name) for name in names):
                continue
            if not info.is_file or _is_image_or_label(info.base_name):
                self._select_object(directory.joinpath(*names), info)

    def select_labels(self, directory: Path) -> None:
        """Select the label files that are directly in a directory."""
        if directory in self._directories:
            for name, info in self.list_children(directory).items():
                if info.is_file and name.lower().endswith(_LABEL_SUFFIXES) and not is_system_file(name):
                    self._select_object(directory / name, info)

    def download_selected(self) -> None:
        """Download each selected object whose copy is missing or differs in size or modification time."""
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            list(pool.map(_download_object, self._selected, self._selected.values()))

    def delete_unselected(self) -> None:
        """Delete the cached files and directories that were not selected."""
        for directory, subdirectories, files in self.root.walk(top_down=False):
            for name in files:
                if directory / name not in self._selected:
                    (directory / name).unlink()
            for name in subdirectories:
                if directory / name not in self._directories:
                    (directory / name).rmdir()

    def _find_child(self, directory: Path, name: str) -> fs.FileInfo | None:
        is_yaml_directory = directory == self.source_path.parent and self.source_path in self._selected
        if directory in self.source_path.parents and not is_yaml_directory:
            return self._find_without_listing(directory / name)
        children = self.list_children(directory)
        if directory not in self._normalized_children:
            self._normalized_children[directory] = {
                normalize_file_name(child_name): info for child_name, info in children.items()
            }
        return children.get(name) or self._normalized_children[directory].get(normalize_file_name(name))

    def _find_without_listing(self, path: Path) -> fs.FileInfo | None:
        try:
            info = self._get_storage_path(path).get_info()
        except StorageError as error:
            if isinstance(error, TransientStorageError) or path == self.source_path:
                raise
            return None  # Outside the prefix that a policy allows, S3 refuses even keys that do not exist.
        return None if info.type == fs.FileType.NotFound else info

    def _select_object(self, path: Path, info: fs.FileInfo) -> None:
        if info.is_file:
            self._create_directory(path.parent)
            if path.is_dir() and path not in self._directories:
                StoragePath(str(path)).delete()
            self._selected[path] = info
        else:
            self._create_directory(path)

    def _create_directory(self, path: Path) -> None:
        if path not in self._directories:
            if path != self.root:
                self._create_directory(path.parent)
            if path.is_file():
                path.unlink()
            path.mkdir(parents=True, exist_ok=True)
            self._directories.add(path)

    def _get_storage_path(self, path: Path) -> StoragePath:
        return StoragePath(f"{S3_SCHEME}{path.relative_to(self.root.parent).as_posix()}")


def _find_remote_yaml(bucket: _BucketCopy, source: Path) -> Path:
    """Apply `find_dataset_yaml` to empty placeholder files, so that only its result is downloaded."""
    candidates = [source]
    if source.is_dir():
        candidates = _list_yaml_files(bucket, [source])
        if not candidates:
            children = bucket.list_children(source).items()
            names = [name for name, info in children if not info.is_file and not is_system_file(name)]
            candidates = _list_yaml_files(bucket, [source / name for name in names])
    with tempfile.TemporaryDirectory() as scratch_directory:
        placeholder = Path(scratch_directory, source.name)
        if source.is_dir():
            placeholder.mkdir()
        for candidate in candidates:
            file = placeholder / candidate.relative_to(source)
            file.parent.mkdir(exist_ok=True)
            file.touch()
        try:
            return source / find_dataset_yaml(placeholder).relative_to(placeholder)
        except SlimError as error:
            raise SlimError(str(error).replace(str(placeholder), str(source))) from None


def _list_yaml_files(bucket: _BucketCopy, directories: Iterable[Path]) -> list[Path]:
    return [
        directory / name
        for directory in directories
        for name, info in bucket.list_children(directory).items()
        if info.is_file and name.lower().endswith(_YAML_SUFFIXES) and not is_system_file(name)
    ]


def _select_class_directories(bucket: _BucketCopy, root: Path) -> bool:
    """Select `train/CLASS/*` and the other splits, if `root` has that layout, and return whether it does."""
    train = bucket.find_path(root / "train")
    if not train or not train.is_dir():
        return False
    class_names = {name.lower() for name, info in bucket.list_children(train).items() if not info.is_file}
    if class_names <= {"images", "labels"}:
        return False
    bucket.find_path(root / ".ndjson.yaml")
    for split in _CLASSIFICATION_SPLITS:
        if directory := bucket.find_path(root / split):
            bucket.select_images(directory)
    return True


def _select_referenced_files(bucket: _BucketCopy, yaml_file: Path) -> None:
    bucket.find_path(yaml_file)
    bucket.download_selected()
    layout = DatasetLayout(*read_dataset_config(yaml_file), DatasetWarnings(), bucket)
    sources = {split: layout.list_split_sources(split) for split in SPLITS}
    directories = [path for paths in sources.values() for path in paths if path.is_dir()]
    for directory in directories:
        bucket.select_images(directory)
    # `DatasetLayout.list_pairs` reads the image lists and walks the image directories.
    bucket.download_selected()
    for split in SPLITS:
        try:
            pairs = layout.list_pairs(split)
        except SlimError as error:
            if split != "test" or isinstance(error, StorageError):
                raise
            continue  # The reader skips a test split that is incomplete, with a warning.
        for image_directory in {pair.image.parent for pair in pairs}:
            if any(image_directory.is_relative_to(directory) for directory in sources[split]):
                bucket.select_labels(layout.get_label_directory(image_directory))
        for image in (pair.image for pair in pairs if pair.label is None):
            for directory in (image.parent, layout.get_label_directory(image.parent)):
                for suffix in _LABEL_SUFFIXES:
                    bucket.find_path(directory / f"{image.stem}{suffix}")


def _is_image_or_label(name: str) -> bool:
    """Unsupported image formats are included, because the dataset warnings list them."""
    suffix = Path(name).suffix.lower()
    if suffix in IMAGE_SUFFIXES or suffix in (".jfif", *_LABEL_SUFFIXES):
        return True
    return (mimetypes.guess_file_type(name)[0] or "").startswith("image/")


def _download_object(file: Path, info: fs.FileInfo) -> None:
    if not file.exists() or (file.stat().st_size, file.stat().st_mtime_ns) != (info.size, info.mtime_ns):
        with write_atomically(file) as temporary_path:
            temporary_path.write_bytes(StoragePath(f"{S3_SCHEME}{info.path}").read())
            os.utime(temporary_path, ns=(info.mtime_ns, info.mtime_ns))
