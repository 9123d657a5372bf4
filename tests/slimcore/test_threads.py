"""The thread settings of the single-stage functions."""

import os
import re
import subprocess
import sys

import pytest
import torch

import slimsweep
from slimcore.errors import SlimError
from slimcore.openmp import SPIN_COUNT, limit_openmp_spinning
from slimcore.yolo.checkpoint import save_checkpoint
from slimsweep.cli import app

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="requires a torch that uses libgomp")
def test_stage_function_loads_openmp_with_a_short_spin_count():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    script = "import os, slimsweep; slimsweep.finetune; assert 'GOMP_SPINCOUNT' not in os.environ"
    process = subprocess.run(
        [sys.executable, "-c", script],
        env=environment | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", process.stderr)) == {str(SPIN_COUNT)}


@pytest.mark.parametrize(("name", "value"), [("GOMP_SPINCOUNT", "5"), ("OMP_WAIT_POLICY", "ACTIVE")])
def test_user_openmp_settings_take_precedence(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    expected = dict(os.environ)
    with limit_openmp_spinning():
        assert os.environ == expected
    assert os.environ == expected


def test_threads_flag_sets_the_thread_count(build_stock_model, tmp_path):
    save_checkpoint(build_stock_model("yolo11n-cls"), tmp_path / "model.pt")
    files = [f"--model={tmp_path / 'model.pt'}", f"--out={tmp_path / 'pruned.pt'}"]
    app(["prune", *files, "--ratio=0", "--device=cpu", "--threads=2"], standalone_mode=False)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("command", ["sparsify", "finetune"])
def test_invalid_thread_count_is_rejected_before_any_file_is_read(command, tmp_path):
    arguments = [tmp_path / "model.pt", tmp_path / "data.yaml", tmp_path / "out.pt"]
    with pytest.raises(SlimError, match=r"threads must be a positive integer, got 1\.5"):
        getattr(slimsweep, command)(*arguments, threads=1.5)
    flags = [f"--{name}={path}" for name, path in zip(("model", "data", "out"), arguments, strict=True)]
    with pytest.raises(SlimError, match="threads must be a positive integer, got 0"):
        app([command, *flags, "--threads=0"], standalone_mode=False)
