"""The file layout and the metadata of a converted model, as stock `YOLO(path)` reads them."""

import json
from pathlib import Path
from typing import Any

import yaml

from slimcore.config.yaml_loader import read_mapping
from slimcore.errors import SlimError
from slimcore.image_size import get_height_width, parse_image_size

_METADATA_FILE_NAME = "metadata.yaml"


def write_exported_model(files: dict[str, bytes], metadata: dict[str, Any], path: Path) -> None:
    """Write a converted model to `path`, which is a directory if the model has several files.

    Args:
        files: The content of each file, by suffix.
        metadata: Written as a TensorRT engine's header or as `metadata.yaml`. An ONNX or `.tflite` file
            already contains it.
        path: The output file or directory.
    """
    if ".engine" in files:
        header = json.dumps(metadata).encode()
        path.write_bytes(len(header).to_bytes(4, "little") + header + files[".engine"])
    elif len(files) == 1:
        [content] = files.values()
        path.write_bytes(content)
    else:
        path.mkdir()
        stem = "model.ncnn" if ".param" in files else "model"
        for suffix, content in files.items():
            (path / f"{stem}{suffix}").write_bytes(content)
        metadata_yaml = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
        (path / _METADATA_FILE_NAME).write_text(metadata_yaml, encoding="utf-8")


def read_input_shape(directory: Path) -> list[int]:
    """Return the batch size, channel count, height and width from the metadata of an exported directory.

    Raises:
        SlimError: The metadata is missing or invalid, or its batch size is not 1.
    """
    path = directory / _METADATA_FILE_NAME
    metadata = read_mapping(path)
    try:
        height, width = get_height_width(parse_image_size(metadata.get("imgsz")))
    except ValueError as error:
        raise SlimError(f"{path} has an invalid `imgsz`: {error}") from None
    batch_size, channel_count = metadata.get("batch", 1), metadata.get("channels", 3)
    if batch_size != 1:
        raise SlimError(f"{path} has batch={batch_size!r}. Export the model with batch=1.")
    if not isinstance(channel_count, int) or channel_count < 1:
        raise SlimError(f"{path} has channels={channel_count!r}. Expected a positive integer.")
    return [1, channel_count, height, width]
