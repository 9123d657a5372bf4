"""The same checkpoint and calibration images give the same bytes, in any process and at any time."""

import os
import subprocess
import sys
from pathlib import Path

from slimcore.api import load_model_and_dataset
from slimcore.export.exported_model import ExportedModel
from slimcore.export.formats import ExportFormat
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target
from slimcore.yolo.export import export_onnx

FORMATS = ["onnx:fp16", "onnx:int8", "openvino:fp32", "ncnn:fp32", "litert:int8"]


def write_exports(checkpoint_path, dataset_path, directory):
    model, dataset = load_model_and_dataset(checkpoint_path, dataset_path, imgsz=None, trust_model=False)
    del dataset.splits["train"][4:]
    directory.mkdir()
    export_onnx(model.model, directory / "model.onnx", model.imgsz)
    for export_format in map(ExportFormat.parse, FORMATS):
        client = TargetClient(Target(runtime=export_format.runtime))
        exported = ExportedModel(model, directory / "model.onnx", export_format, client, dataset)
        exported.write(directory / export_format.file_name)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_exports_are_byte_identical_across_processes(trained_checkpoint_path, get_dataset_path, tmp_path):
    inputs = [trained_checkpoint_path, get_dataset_path("detect")]
    write_exports(*inputs, tmp_path / "first")
    # The other process has another hash seed, and so iterates over sets in another order.
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    subprocess.run(
        [sys.executable, "-P", __file__, *inputs, tmp_path / "second"], env=environment, check=True
    )
    first, second = read_files(tmp_path / "first"), read_files(tmp_path / "second")
    assert len({path.parts[0] for path in first}) == len(FORMATS) + 1
    assert first.keys() == second.keys()
    assert [path for path in first if first[path] != second[path]] == []


if __name__ == "__main__":
    write_exports(*map(Path, sys.argv[1:]))
