"""Runs the commands of docs/ci.md and docs/retraining.md, adding only flags that shorten or relax them.

Each sweep directory starts as a copy of a finished sweep of slimsweep 0.1.0, so `run` resumes without Ray.
"""

import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import yaml
from typer.testing import CliRunner

from slimcore.data.synthetic import generate
from slimsweep.cli import app
from tracking.storage.sweep_directory import SweepDirectory

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
# The stored models are too small for a reliable speedup, and have 8 val images.
EXTRA_FLAGS = {"release": ["--max-map-drop=1", "--allow-base"], "finetune": ["--epochs=1", "--device=cpu"]}


def read_section(page_name, heading):
    sections = re.split(r"(?m)^#+ ", (DOCS_DIRECTORY / page_name).read_text())
    [section] = [section for section in sections if section.startswith(f"{heading}\n")]
    return section


def run_section(page_name, heading):
    """Write the section's sweep file over the stored settings, and return the output of its last command."""
    section = read_section(page_name, heading)
    if match := re.search(r"(?s)```yaml\n(.*?)```", section):
        settings = yaml.safe_load(Path("sweep/sweep.yaml").read_text()) | {"references": []}
        del settings["targets"]["two threads"]
        Path("sweep.yaml").write_text(yaml.safe_dump(settings | yaml.safe_load(match[1])))
    for line in re.findall(r"(?m)^    slimsweep (.*)", section):
        command, _, output_file = line.partition(" > ")
        arguments = shlex.split(command)
        result = CliRunner().invoke(
            app, arguments + EXTRA_FLAGS.get(arguments[0], []), catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        if output_file:
            Path(output_file).write_text(result.stdout)
    return result.stdout


def test_pages_release_consecutive_versions_of_one_registered_model(tmp_path, monkeypatch):
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(filter="data")
    shutil.rmtree("release")
    for name in ("ships", "may", "june"):
        shutil.copytree("sweep", f"runs/{name}")

    run_section("ci.md", "Gating a release in CI")
    status, release = (json.loads(Path(name).read_text()) for name in ("run.json", "release.json"))
    assert (status["state"], status["trials"]["complete"]) == ("finished", 2)
    assert status["tracking"]["uri"] == release["registration"]["tracking_uri"]
    assert (release["name"], release["version"]) == ("ships", 1)
    assert SweepDirectory("runs/ships").read_sweep().is_finished

    assert "moved from version 1 to version 2" in run_section("retraining.md", "Retraining")

    generate(tmp_path / "new", train=40, val=1, test=1)
    for file in tmp_path.glob("new/*/train/0003*"):
        shutil.copy(file, Path("data", file.relative_to(tmp_path / "new")))
    stored_trials = SweepDirectory("runs/may").read_trials()
    output = run_section("retraining.md", "Release an earlier sweep after the data has grown")
    assert "models:/ships/3" in output
    assert (
        "trained on 24 images. The release used a copy with 34"
        in Path("release-may/MODEL_CARD.md").read_text()
    )
    assert SweepDirectory("runs/may").read_trials() == stored_trials

    assert "moved from version 2 to version 4" in run_section("retraining.md", "Release a single checkpoint")
    assert Path("release-refreshed/model.pt").read_bytes() == Path("refreshed.pt").read_bytes()
