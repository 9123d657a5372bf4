"""Runs the README's commands verbatim, adding only flags that shorten them."""

import csv
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from ultralytics import YOLO

import slimsweep
from slimsweep.cli import app
from sweeps import demo

pytestmark = pytest.mark.starts_ray

ROOT = Path(__file__).parents[1]
README_COMMANDS = [
    shlex.split(line, comments=True)
    for line in re.findall(r"(?m)^    (\S.*)", (ROOT / "README.md").read_text())
]


def test_run_ui_and_release_commands_produce_a_release(
    run_cli, trained_checkpoint_path, get_dataset_path, tmp_path
):
    shutil.copytree(get_dataset_path("detect").parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(trained_checkpoint_path, tmp_path / "best.pt")
    slimsweep.prune(trained_checkpoint_path, tmp_path / "small.pt", ratio=0.1)
    run, ui, release = (words[1:] for words in README_COMMANDS if words[0] == "slimsweep")

    output = run_cli(
        *run, "--trials=1", "--set=finetune.epochs=4", "--reference=small.pt", cwd=tmp_path
    ).stdout
    assert re.search(r"Pareto front.*small\.pt.*\nPick: \w.*Report: \S+report\.html", output, re.DOTALL)
    rows = list(csv.DictReader((tmp_path / "runs/ships/trials.csv").read_text().splitlines()))
    assert [row["reference"] for row in rows] == ["", "", str(tmp_path / "small.pt")]
    assert float(rows[2]["gflops"]) < float(rows[0]["gflops"])
    assert float(rows[2]["latency_ms"]) > 0

    with socket.create_server(("127.0.0.1", 0)) as listener:
        ui_command = [sys.executable, "-u", "-m", "slimsweep", *ui, f"--port={listener.getsockname()[1]}"]
    with subprocess.Popen(ui_command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            with urllib.request.urlopen(server.stdout.readline().strip()) as page:
                assert b"MLflow" in page.read()
        finally:
            server.terminate()

    # The one short trial need not satisfy the limit.
    assert "models:/ships/1" in run_cli(*release, "--allow-base", cwd=tmp_path).stdout
    manifest = json.loads((tmp_path / "release/release.json").read_text())
    assert manifest["trial"] == slimsweep.pick(tmp_path / "runs/ships", max_map_drop=0.02).trial
    for artifact in manifest["artifacts"]:
        assert artifact["map_drop"] <= 0.02
        assert (
            len(YOLO(tmp_path / "release" / artifact["name"]).predict(np.zeros((64, 64, 3), np.uint8))) == 1
        )


def test_make_targets_run_the_demo_and_the_tests():
    fast_tier = ["-m", "pytest", "-n2", "--fast"]
    expected_arguments = {
        "demo": [["demo"]],
        "test": [fast_tier, ["-m", "pytest", "-n2", "-m", "slow", "--durations=25"]],
        "test-fast": [fast_tier],
    }
    targets = [words[1] for words in README_COMMANDS if words[0] == "make"]
    assert {"demo", "test"} <= set(targets) <= set(expected_arguments)
    for target, expected in expected_arguments.items():
        output = subprocess.check_output(
            ["make", target, "--dry-run", "--silent", "WRAP="], cwd=ROOT, text=True
        )
        assert [line.split()[1:] for line in output.splitlines()[-len(expected) :]] == expected


def test_demo_measures_its_trials_and_writes_a_report(tmp_path, monkeypatch):
    overrides = {"imgsz": 64, "trials": 1, "base.epochs": 1, "finetune.epochs": 1, "search.ratio": 0.2}
    monkeypatch.setattr(
        demo,
        "DEMO_SETTINGS",
        demo.DEMO_SETTINGS
        | overrides
        | {"stop_early": False, "min_baseline_score": 0, "resources.parallel": 1},
    )
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.1)
    monkeypatch.chdir(tmp_path)
    app(["demo"], standalone_mode=False)
    assert [row.is_measured for row in slimsweep.results("runs/demo").rows] == [True, True]
    assert (tmp_path / "runs/demo/report.html").exists()
