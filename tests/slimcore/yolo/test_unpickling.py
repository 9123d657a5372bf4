import argparse
import pathlib
import pickle
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from ultralytics import YOLO
from ultralytics.nn import tasks
from ultralytics.nn.modules import block
from ultralytics.utils import IterableSimpleNamespace, loss

import slimsweep
from slimcore.errors import SlimError
from slimcore.yolo import checkpoint
from slimcore.yolo.unpickling import read_pickle


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def define_global(monkeypatch, module_name, name, value):
    """Make `value` picklable as `module_name.name` until `monkeypatch` is undone."""
    parts = module_name.split(".")
    for length in range(1, len(parts) + 1):
        if (prefix := ".".join(parts[:length])) not in sys.modules:
            monkeypatch.setitem(sys.modules, prefix, types.ModuleType(prefix))
    value.__module__, value.__qualname__ = module_name, name
    monkeypatch.setattr(sys.modules[module_name], name, value, raising=False)
    return value


def save_like_dill(model, path, monkeypatch):
    load_type = define_global(monkeypatch, "dill._dill", "_load_type", lambda _: set)
    torch.save({"model": model, "type": Call(load_type, "set")}, path)


def save_with_old_module_paths(model, path, monkeypatch):
    namespace = type("IterableSimpleNamespace", (types.SimpleNamespace,), {})
    define_global(monkeypatch, "ultralytics.yolo.utils", namespace.__name__, namespace)
    model.args = namespace(imgsz=64)
    model.criterion = define_global(
        monkeypatch, loss.__name__, "WiseLoss", type("WiseLoss", (nn.Module,), {})
    )()
    torch.save({"model": model, "train_args": model.args}, path)


def save_with_foreign_values(model, path, _):
    model.class_weights = np.ones(2)
    train_args = argparse.Namespace(
        data=Call(pathlib.WindowsPath, "C:/data.yaml"), lr0=np.float32(1), box=None
    )
    torch.save({"model": model, "train_args": train_args, "fitness": np.zeros(3)}, path)


def save_without_attributes(model, path, _):
    del model.names, model.stride, model.yaml, model.args
    for module in model.modules():
        vars(module).pop("recompute_scale_factor", None)
    torch.save({"model": model, "train_args": None}, path)


def save_without_checksums(model, path, _):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"model": model}, path)
    finally:
        torch.serialization.set_crc32_options(True)


def save_with_criterion(model, path, _):
    model.args = IterableSimpleNamespace(**model.args)
    model.criterion, model.names = model.init_criterion(), list(model.names.values())
    torch.save({"model": model}, path)


@pytest.mark.parametrize(
    "save",
    [
        save_like_dill,
        save_with_old_module_paths,
        save_with_foreign_values,
        save_without_attributes,
        save_with_criterion,
        save_without_checksums,
        pytest.param(
            lambda model, path, _: torch.save({"model": nn.DataParallel(model)}, path), id="parallel"
        ),
        pytest.param(lambda model, path, _: torch.save({"model": torch.compile(model)}, path), id="compiled"),
        pytest.param(lambda model, path, _: torch.save(model, path), id="bare"),
    ],
)
def test_checkpoint_variant_is_loaded_and_pruned(
    trained_checkpoint_path, compute_outputs, tmp_path, monkeypatch, save
):
    model = checkpoint.load_checkpoint(trained_checkpoint_path).model
    expected = compute_outputs(model)
    with monkeypatch.context() as patch:
        save(model, tmp_path / "model.pt", patch)
    for trust in (False, True):
        assert_close(
            compute_outputs(checkpoint.load_checkpoint(tmp_path / "model.pt", trust=trust).model), expected
        )
    assert slimsweep.prune(tmp_path / "model.pt", tmp_path / "pruned.pt", imgsz=64).ratio_reached > 0.2
    assert len(YOLO(tmp_path / "pruned.pt").predict(np.zeros((64, 64, 3), np.uint8))) == 1


@pytest.mark.parametrize("trust", [False, True])
def test_error_names_the_missing_block_of_a_fork(trained_checkpoint_path, tmp_path, monkeypatch, trust):
    model = checkpoint.load_checkpoint(trained_checkpoint_path).model
    with monkeypatch.context() as patch:
        model.model[1].act = define_global(patch, block.__name__, "Gate", type("Gate", (nn.Identity,), {}))()
        torch.save({"model": model}, tmp_path / "model.pt")
    with pytest.raises(SlimError, match=r"needs ultralytics\.nn\.modules\.block\.Gate.*fork"):
        checkpoint.load_checkpoint(tmp_path / "model.pt", trust=trust)


def test_error_names_a_missing_module_once_trusted(trained_checkpoint_path, tmp_path, monkeypatch):
    model = checkpoint.load_checkpoint(trained_checkpoint_path).model
    with monkeypatch.context() as patch:
        model.model[1].act = define_global(patch, "my_blocks", "Gate", type("Gate", (nn.Identity,), {}))()
        torch.save({"model": model}, tmp_path / "model.pt")
    with pytest.raises(SlimError, match=r"my_blocks\.Gate.*--trust-model"):
        checkpoint.load_checkpoint(tmp_path / "model.pt")
    with pytest.raises(SlimError, match=r"my_blocks\.Gate.*PYTHONPATH"):
        checkpoint.load_checkpoint(tmp_path / "model.pt", trust=True)


def test_error_names_the_attribute_that_a_modified_block_lacks(trained_checkpoint_path, tmp_path):
    model = checkpoint.load_checkpoint(trained_checkpoint_path).model
    del model.model[0].act
    torch.save({"model": model}, tmp_path / "model.pt")
    with pytest.raises(SlimError, match="'Conv' object has no attribute 'act'"):
        checkpoint.load_checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pickle_protocol": pickle.HIGHEST_PROTOCOL}, "pickle protocol"),
        ({"_use_new_zipfile_serialization": False}, "legacy non-zip format"),
    ],
)
def test_format_unsupported_by_restricted_loader_requires_trust(
    trained_checkpoint_path, tmp_path, options, cause
):
    model = checkpoint.load_checkpoint(trained_checkpoint_path).model
    torch.save({"model": model}, tmp_path / "model.pt", **options)
    with pytest.raises(SlimError, match=f"{cause}.*--trust-model"):
        checkpoint.load_checkpoint(tmp_path / "model.pt")
    loaded = checkpoint.load_checkpoint(tmp_path / "model.pt", trust=True)
    assert checkpoint.compute_weights_digest(loaded.model) == checkpoint.compute_weights_digest(model)


def test_untrusted_file_calls_no_function_or_constructor(trained_checkpoint_path, tmp_path):
    model, marker = checkpoint.load_checkpoint(trained_checkpoint_path).model, tmp_path / "marker"

    def save_with(extra):
        torch.save({"model": model, "extra": extra}, tmp_path / "model.pt")

    save_with(Call(torch.save, 1, str(marker)))
    assert checkpoint.load_checkpoint(tmp_path / "model.pt").task == "detect"
    for extra in (
        Call(open, str(marker), "w"),
        Call(tasks.DetectionModel, "yolov8n.yaml"),
        Call(getattr, marker, "touch"),
    ):
        save_with(extra)
        with pytest.raises(SlimError, match="--trust-model"):
            checkpoint.load_checkpoint(tmp_path / "model.pt")
    assert not marker.exists()


def test_zipped_checkpoint_is_identified(trained_checkpoint_path, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.write(trained_checkpoint_path, "weights/best.pt")
    with pytest.raises(SlimError, match="zip archive"):
        checkpoint.load_checkpoint(tmp_path / "model.pt")


def test_multi_label_and_tiled_models_are_rejected(build_stock_model, tmp_path):
    model = build_stock_model("yolov8n-cls").model
    torch.save({"model": model, "train_args": {"tile": 320}}, tmp_path / "model.pt")
    with pytest.raises(SlimError, match="tile=320"):
        checkpoint.load_checkpoint(tmp_path / "model.pt")
    model.model[-1].multi_label = True
    torch.save({"model": model}, tmp_path / "model.pt")
    with pytest.raises(SlimError, match="multi-label"):
        checkpoint.load_checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize("trust", [False, True])
def test_tensor_with_checksum_mismatch_is_rejected(tmp_path, trust):
    path, weights = tmp_path / "model.pt", torch.arange(64.0)
    torch.save({"weights": weights}, path)
    assert_close(read_pickle(path, trust=trust)["weights"], weights)
    path.write_bytes(path.read_bytes().replace(weights.numpy().tobytes(), (-weights).numpy().tobytes()))
    with pytest.raises(SlimError, match=r"damaged \(Bad CRC-32"):
        read_pickle(path, trust=trust)


def test_archive_without_checksums_is_read(tmp_path):
    save_without_checksums(torch.ones(3), tmp_path / "model.pt", None)
    assert_close(read_pickle(tmp_path / "model.pt", trust=False)["model"], torch.ones(3))
