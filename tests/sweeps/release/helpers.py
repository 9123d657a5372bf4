"""Helpers of the release tests."""

import numpy as np

import slimsweep
from sweeps.pipeline.cache import StageCacheEntry
from tracking.storage.path import StoragePath

IMAGE = np.random.default_rng(0).random((1, 3, 64, 64), dtype=np.float32)
DEFAULT_FILE_NAMES = {"model.pt", "model.onnx", "release.json", "MODEL_CARD.md"}


def store_file(directory, key, name, content):
    stage = StageCacheEntry(directory.root, key)
    manifest = stage.write_file(name, lambda path: StoragePath.from_uri(path).write(content))
    return stage.write_manifest(manifest.model_copy(update={"digest": manifest.sha256})).file


def replace_evaluator(trial, evaluator):
    return trial.model_copy(update={"measures": trial.measures.model_copy(update={"evaluator": evaluator})})


def update_sweep(directory, **fields):
    directory.write_sweep(directory.read_sweep().model_copy(update=fields))


def run_release(directory, output_directory, **settings):
    return slimsweep.release(directory.root.path, output_directory, **settings)


def read_directory_contents(directory):
    return {file.name: file.is_dir() or file.read_bytes() for file in directory.iterdir()}
