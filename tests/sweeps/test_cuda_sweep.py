"""A sweep through Ray on a real GPU."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

import slimsweep
from slimcore.training import loop
from slimcore.yolo import checkpoint

pytestmark = [
    pytest.mark.starts_ray,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

EPOCH_COUNT = 300
FAULTY_ACTIVATION = """
import os
from pathlib import Path

import torch

from slimcore.training import loop

loop.train_model.__kwdefaults__["save_every"] = 0.2


class FaultyActivation(torch.nn.SiLU):
    def forward(self, x):
        directory = Path(os.environ["FAULT_DIRECTORY"])
        if x.is_cuda and x.requires_grad and (directory / "sweep/trials/t001.json").exists():
            if not (directory / "has_failed").exists():
                (directory / "has_failed").touch()
                torch.empty(1 << 42, device=x.device)
        return super().forward(x)
"""


def read_record(directory, trial_id):
    return json.loads((directory / f"sweep/trials/{trial_id}.json").read_text())


def test_a_sweep_survives_gpu_memory_exhaustion_and_resumes_after_a_kill(
    trained_model_and_dataset, get_dataset_path, tmp_path, monkeypatch
):
    (tmp_path / "faulty_activation.py").write_text(FAULTY_ACTIVATION)
    # Importing the module changes this default. The patch restores it.
    monkeypatch.setitem(loop.train_model.__kwdefaults__, "save_every", 60.0)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("FAULT_DIRECTORY", str(tmp_path))
    from faulty_activation import FaultyActivation

    trained_model_and_dataset[0].model.model[1].act = FaultyActivation()
    checkpoint.save_checkpoint(trained_model_and_dataset[0], tmp_path / "model.pt")
    settings = {
        "search": "{ratio: [0.3, 0.4], sparsity: 0, align: 8, criterion: gamma}",
        "finetune.epochs": EPOCH_COUNT,
        "resources.parallel": 1,
        "stop_early": False,
    }
    command = [sys.executable, "-m", "slimsweep", "run", "--trials=2", "--trust-model"]
    command += [
        f"--model={tmp_path}/model.pt",
        f"--data={get_dataset_path('detect')}",
        f"--out={tmp_path}/sweep",
    ]
    command += [f"--set={key}={value}" for key, value in settings.items()]

    with subprocess.Popen(command) as driver:
        while driver.poll() is None and not any(tmp_path.glob("sweep/stages/finetune-*/resume.pt")):
            time.sleep(0.05)
        assert driver.poll() is None
        descendants = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert read_record(tmp_path, "t001")["status"] == "failed"
    assert "out of memory" in read_record(tmp_path, "t001")["reason"]
    [state_file] = tmp_path.glob("sweep/stages/finetune-*/resume.pt")
    saved_curve = torch.load(state_file, map_location="cpu")["curve"]

    subprocess.run(command, check=True)
    rows = slimsweep.results(tmp_path / "sweep").rows
    assert [(row.status, row.epochs) for row in rows[1:]] == [("complete", EPOCH_COUNT)] * 2
    assert all(row.map50 > 0.6 for row in rows)
    assert read_record(tmp_path, "t002")["curves"]["finetune"][: len(saved_curve)] == saved_curve
