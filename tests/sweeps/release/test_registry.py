import hashlib
import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import slimsweep
from slimcore.errors import SlimError
from slimsweep.cli import app
from tests.sweeps.release.helpers import (
    DEFAULT_FILE_NAMES,
    read_directory_contents,
    run_release,
    update_sweep,
)
from tracking.mlflow_backend.sync import MlflowSynchronizer
from tracking.registered_version import RegisteredVersion
from tracking.storage.sweep_directory import SweepDirectory


def read_release_history(client, model_name, metric_name):
    [run] = client.search_runs([client.get_experiment_by_name(f"{model_name} releases").experiment_id])
    return sorted(
        (point.step, point.value) for point in client.get_metric_history(run.info.run_id, metric_name)
    )


@pytest.mark.parametrize("backend", ["sqlite", "server"])
def test_release_writes_and_registers_model_that_predicts(
    backend,
    completed_sweep,
    output_directory,
    expected_results,
    trained_checkpoint_path,
    predict,
    request,
    monkeypatch,
):
    uri = request.getfixturevalue("mlflow_server_uri") if backend == "server" else None
    working_directory = output_directory.with_name("working")
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    released = run_release(completed_sweep, output_directory, tracking_uri=uri, alias="production")

    files = read_directory_contents(output_directory)
    assert (released.row.trial, released.name, released.version) == ("t001", "ships-2-v1", 1)
    assert {file.name for file in released.files} == set(files) == DEFAULT_FILE_NAMES
    assert released.artifacts[1].map50_95 == pytest.approx(expected_results["score"], abs=1e-4)
    assert json.loads(files["release.json"])["artifacts"][1]["latency_ms"] > 0
    assert files["model.pt"] == trained_checkpoint_path.read_bytes()
    assert hashlib.sha256(files["model.onnx"]).hexdigest().encode() in files["MODEL_CARD.md"]
    assert read_directory_contents(working_directory) == {}

    synchronizer = MlflowSynchronizer(completed_sweep, completed_sweep.read_sweep(), uri)
    with synchronizer.store.open():
        assert {run.info.status for run in synchronizer.store.search_runs()} == {"FINISHED"}
    synchronizer.sync(completed_sweep.read_trials(), finished=True)
    client = synchronizer.store.client
    version = client.get_model_version(released.name, "1")
    expected_tags = {
        "input_shape": "1x3x64x64",
        "data_digest": expected_results["dataset"].digest,
        "test_map50_95": f"{released.row.test_map50_95:.4g}",
    }
    assert version.tags.items() >= expected_tags.items()
    assert f"{expected_tags['test_map50_95']} on test" in version.description
    assert read_release_history(client, released.name, "latency_ms") == [(1, 5)]
    run = client.get_run(client.get_model_version_by_alias(released.name, "production").run_id)
    assert (run.info.run_name, run.info.lifecycle_stage) == ("t001", "active")
    np.testing.assert_allclose(
        predict(synchronizer.store.uri, released), expected_results["output"], atol=1e-3
    )


def test_release_uses_registry_of_moved_sweep_directory(
    completed_sweep, output_directory, expected_results, predict, tmp_path
):
    first = run_release(completed_sweep, output_directory, unmeasured=True)
    moved = SweepDirectory(shutil.move(completed_sweep.root.path, tmp_path / "moved #1"))
    assert run_release(moved, tmp_path / "again", unmeasured=True).version == 2
    uri = MlflowSynchronizer(moved, moved.read_sweep(), None).store.uri
    np.testing.assert_allclose(predict(uri, first), expected_results["output"], atol=1e-3)
    assert not completed_sweep.root.exists()


def test_release_reports_unreachable_registry_before_export(completed_sweep, output_directory, free_port):
    messages = []
    with pytest.raises(SlimError, match=r"does not answer.*--tracking-uri") as raised:
        run_release(
            completed_sweep,
            output_directory,
            tracking_uri=f"http://ann:s3cret@127.0.0.1:{free_port}",
            announce=messages.append,
        )
    assert (output_directory.exists(), messages) == (False, [])
    assert "s3cret" not in str(raised.value)


def test_release_keeps_files_if_registration_fails(completed_sweep, output_directory):
    def delete_experiment(message):
        if message.startswith("Writing"):
            store = MlflowSynchronizer(completed_sweep, completed_sweep.read_sweep(), None).store
            with store.open():
                store.client.delete_experiment(store.experiment_id)

    with pytest.raises(SlimError, match=r"The files are in .* not registered.* was deleted"):
        run_release(completed_sweep, output_directory, unmeasured=True, announce=delete_experiment)
    assert set(read_directory_contents(output_directory)) == DEFAULT_FILE_NAMES


def test_release_rejects_registered_model_with_other_classes(completed_sweep, output_directory):
    run_release(completed_sweep, output_directory, unmeasured=True, alias="production")
    completed_sweep.write_sweep(
        completed_sweep.read_sweep().model_copy(update={"class_names": ("car", "bus")})
    )
    snapshot, messages = read_directory_contents(output_directory), []
    for name, advice in [(None, "Give --name"), ("ships-2-v1", "Choose another --name")]:
        with pytest.raises(SlimError, match=f"other classes. {advice}"):
            run_release(
                completed_sweep,
                output_directory,
                name=name,
                alias="production",
                overwrite=True,
                announce=messages.append,
            )
    assert (read_directory_contents(output_directory), messages) == (snapshot, [])
    assert (
        run_release(completed_sweep, output_directory, unmeasured=True, name="cars", overwrite=True).version
        == 1
    )


@pytest.mark.parametrize("has_versions", [False, True])
def test_release_adds_to_foreign_model_only_if_empty_or_named(
    completed_sweep, output_directory, has_versions
):
    store = MlflowSynchronizer(completed_sweep, completed_sweep.read_sweep(), None).store
    with store.open():
        store.client.create_registered_model("ships-2-v1")
        if has_versions:
            store.client.create_model_version("ships-2-v1", "foreign-source")
    if has_versions:
        with pytest.raises(SlimError, match="Give --name"):
            run_release(completed_sweep, output_directory, unmeasured=True)
    name = "ships-2-v1" if has_versions else None
    assert (
        run_release(completed_sweep, output_directory, unmeasured=True, name=name, overwrite=True).version
        == 1 + has_versions
    )


def test_sweeps_share_registered_model_and_alias_shows_replaced_version(
    completed_sweep, expected_results, predict, tmp_path
):
    settings = completed_sweep.read_sweep().settings | {"tracking": {"registered_model": "ships"}}
    for month in ("may", "june"):
        directory = SweepDirectory(shutil.copytree(completed_sweep.root.path, tmp_path / "runs" / month))
        update_sweep(directory, id=month, name=month, experiment=month, settings=settings)
    first = slimsweep.release(tmp_path / "runs/may", tmp_path / "first", unmeasured=True, alias="production")
    assert (first.name, first.version, first.registration.replaced) == ("ships", 1, None)

    runs_directory = shutil.move(tmp_path / "runs", tmp_path / "moved")
    arguments = ["release", f"{runs_directory}/june", f"--out={tmp_path / 'second'}", "--overwrite"]
    arguments += ["--unmeasured", "--alias=production"]
    output = CliRunner().invoke(app, [*arguments, "--trial=t002"]).stdout
    assert "The alias production moved from version 1 to version 2." in output
    rows = [line.split() for line in output.splitlines()]
    assert ["sweep", "may", "june"] in rows
    assert ["ms", "5", "2"] in rows
    registration = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["registration"]
    assert registration["tracking_uri"] == f"sqlite:///{runs_directory}/ships.registry/mlflow.db"
    assert (registration["replaced"]["version"], registration["replaced"]["metrics"]["speedup"]) == (2, 5)

    from mlflow import MlflowClient

    client = MlflowClient(registration["tracking_uri"])
    assert read_release_history(client, "ships", "latency_ms") == [(1, 5), (2, 2), (3, 5)]
    np.testing.assert_allclose(
        predict(registration["tracking_uri"], first), expected_results["output"], atol=1e-3
    )


def test_release_uses_environment_uri_and_charts_earlier_versions(
    completed_sweep, output_directory, empty_database, tmp_path, monkeypatch
):
    from mlflow import MlflowClient

    uri = f"sqlite:///{shutil.copy(empty_database, tmp_path / 'team.db')}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    client = MlflowClient(uri)
    client.create_registered_model("ships")
    client.create_model_version(
        "ships", "source", tags={"map50_95": "0.5", "latency_ms": "8", "params": "many"}
    )
    client.set_registered_model_alias("ships", "production", "1")
    options = {"unmeasured": True, "name": "ships", "alias": "production", "overwrite": True}
    registration = run_release(completed_sweep, output_directory, **options).registration
    assert registration.replaced.metrics == {"map50_95": 0.5, "latency_ms": 8}
    assert "val split" in registration.registered.list_measurement_differences(registration.replaced)
    assert read_release_history(client, "ships", "latency_ms") == [(1, 8), (2, 5)]

    client.delete_experiment(client.get_experiment_by_name("ships releases").experiment_id)
    messages = []
    assert run_release(completed_sweep, output_directory, announce=messages.append, **options).version == 3
    assert "not in the chart of releases" in messages[-1]


def test_numeric_tags_are_metrics_except_names():
    version = RegisteredVersion.from_tags("3", {"mean_recall": "0.5", "target": "4090", "gflops": "nan"})
    assert (version.version, version.metrics, version.tags) == (3, {"mean_recall": 0.5}, {"target": "4090"})


def test_versions_in_different_precisions_are_not_comparable():
    tags = {"val_digest": "ab", "evaluator": "1", "target": "pi", "score_precision": "fp32"}
    version = RegisteredVersion.from_tags(1, tags)
    assert RegisteredVersion.from_tags(2, tags).list_measurement_differences(version) == []
    int8_version = RegisteredVersion.from_tags(2, tags | {"score_precision": "int8"})
    assert int8_version.list_measurement_differences(version) == ["precision"]
