"""`trust_model` in a stored sweep file takes effect only with the user's consent."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import slimsweep
from slimcore.errors import SlimError
from slimcore.yolo.checkpoint import load_checkpoint
from sweeps.config.schema import read_settings
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import detect_local_resources
from sweeps.planning.resume import write_sweep
from sweeps.trust import check_sweep_file
from tests.tracking.conftest import record_factory  # noqa: F401
from tracking.storage.sweep_directory import SweepDirectory

# ruff: noqa: F811 (the tests request the imported fixture)

pytestmark = pytest.mark.slow

MARKER = Path("unpickled")
UNTRUSTED_PATTERN = r"not trusted.*trust_model: true.*slimsweep trust"


class MarkerCreator:
    def __reduce__(self):
        return os.mkdir, (str(MARKER),)


@pytest.fixture(autouse=True)
def isolate_trust_records(tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.trust.get_cache_directory", lambda name: tmp_path / "cache" / name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def received_file(record_factory, trained_checkpoint_path):
    """The sweep file of a foreign sweep. Its model creates `MARKER`, and its dataset is missing."""
    directory = SweepDirectory("received")
    settings = {"model": "best.pt", "data": "missing/data.yaml", "trust_model": True}
    directory.write_sweep(record_factory.create_sweep(settings=settings | {"targets": {"host CPU": {}}}))
    payload = {"model": load_checkpoint(trained_checkpoint_path).model, "extra": MarkerCreator()}
    torch.save(payload, "received/best.pt")
    return directory.settings.path


@pytest.mark.parametrize("operation", [slimsweep.run, slimsweep.check])
def test_stored_trust_model_is_refused_without_consent(received_file, operation):
    with pytest.raises(SlimError, match=UNTRUSTED_PATTERN):
        operation(received_file, out="output")
    assert not MARKER.exists()


def test_false_override_uses_the_restricted_loader(received_file):
    with pytest.raises(SlimError, match=r"mkdir.*--trust-model"):
        slimsweep.check(received_file, settings={"trust_model": False})
    assert not MARKER.exists()


@pytest.mark.parametrize("consent", ["flag", "trusted directory", "trusted file", "own file"])
def test_consent_allows_the_checkpoint_to_run_code(received_file, consent):
    file, overrides = received_file, {}
    if consent == "flag":
        overrides = {"trust_model": True}
    elif consent == "own file":
        file = Path("own.yaml")
        file.write_text("model: received/best.pt\ndata: missing/data.yaml\ntrust_model: true\n")
    else:
        [description] = slimsweep.trust(file if consent == "trusted file" else "received")
        assert "trust_model" in description
    with pytest.raises(SlimError, match="missing/data"):
        slimsweep.check(file, settings=overrides)
    assert MARKER.exists()


def test_own_sweep_is_trusted_but_not_its_copy_or_a_replacement(trained_checkpoint_path, get_dataset_path):
    inputs = {"model": trained_checkpoint_path, "data": get_dataset_path("detect"), "trust_model": True}
    directory = SweepDirectory("own")
    plan = run_preflight(read_settings(None, inputs), [detect_local_resources()])
    sweep = write_sweep(directory, plan, None)
    assert yaml.safe_load(directory.settings.read())["trust_model"] is True
    check_sweep_file(directory.settings.path, {})

    shutil.copytree("own", "copy")
    directory.write_sweep(sweep.model_copy(update={"id": "another"}))
    for file in ("copy/sweep.yaml", "own/sweep.yaml"):
        with pytest.raises(SlimError, match=UNTRUSTED_PATTERN):
            check_sweep_file(file, {})
