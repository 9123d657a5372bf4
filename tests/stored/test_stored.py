"""Each archive here was written by the slimsweep of its format version, and is never regenerated.

It holds a tiny detector, its generated dataset, a sweep with a reference and two targets, and a release.
The sweep's report is left out for its size.
"""

import csv
import tarfile
from pathlib import Path

import numpy as np
import pytest

import slimsweep
from tracking.mlflow_backend.sync import MlflowSynchronizer
from tracking.records import FORMAT_VERSION
from tracking.storage.sweep_directory import SweepDirectory


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(filter="data")
    assert SweepDirectory("sweep").read_sweep().format == request.param


def read_csv_rows():
    return list(csv.DictReader(Path("sweep/trials.csv").read_text().splitlines()))


def test_table_and_report_are_rebuilt_completely(stored):
    before, examples = read_csv_rows(), SweepDirectory("sweep").read_sweep().examples
    page = slimsweep.report("sweep").read_text()
    assert [row["status"] for row in before] == ["complete"] * 4
    assert all(old.items() <= new.items() for old, new in zip(before, read_csv_rows(), strict=True))
    assert [example.jpeg in page for example in examples] == [True] * 4


def test_release_replaces_the_stored_one_and_mlflow_keeps_both(stored):
    import mlflow

    release = slimsweep.release("sweep", "release", trial="t002", data="data", max_map_drop=1, overwrite=True)
    assert release.version == 2
    assert {file.name for file in Path("release").iterdir()} == {file.name for file in release.files}
    directory = SweepDirectory("sweep")
    store = MlflowSynchronizer(directory, directory.read_sweep(), None).store
    with store.open():
        assert len(store.search_runs()) == 5
    mlflow.set_tracking_uri(store.uri)
    try:
        first = mlflow.pyfunc.load_model("models:/sweep@production")
    finally:
        mlflow.set_tracking_uri(None)
    assert first.predict({"images": np.zeros((1, 3, 64, 64), np.float32)})["output0"].shape[:2] == (1, 6)


def test_resume_trains_nothing(stored):
    inputs = {"model": "best.pt", "data": "data/data.yaml", "settings": {"references": ["other.pt"]}}
    before = [(trial.ended, trial.weights) for trial in SweepDirectory("sweep").read_trials()]
    slimsweep.run("sweep/sweep.yaml", out="sweep", quiet=True, **inputs)
    assert [(trial.ended, trial.weights) for trial in SweepDirectory("sweep").read_trials()] == before


def test_stored_sweep_converts_to_study_and_data_frame(stored):
    table = slimsweep.results("sweep")
    expected = [(row.settings, [row.map50_95, row.latency_ms]) for row in table.rows[1:]]
    assert len(expected) == 2
    assert [(trial.params, trial.values) for trial in table.study.trials] == expected
    assert set(table.to_pandas().columns) >= read_csv_rows()[0].keys()
