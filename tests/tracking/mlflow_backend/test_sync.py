import hashlib
import json
import math
import shutil
import socket

import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.results import EpochMetrics
from tracking.mlflow_backend.sync import MlflowSynchronizer
from tracking.mlflow_backend.uri import to_sqlite_uri
from tracking.storage.sweep_directory import SweepDirectory


def get_runs(synchronizer):
    with synchronizer.store.open():
        runs = synchronizer.store.search_runs()
    runs_by_name = {run.info.run_name: run for run in runs}
    assert len(runs_by_name) == len(runs)
    return runs_by_name


def get_metric_history(synchronizer, name, key):
    points = synchronizer.store.client.get_metric_history(get_runs(synchronizer)[name].info.run_id, key)
    return [(point.step, point.value) for point in points]


def list_artifacts(synchronizer, name, path=None):
    run_id = get_runs(synchronizer)[name].info.run_id
    return [file.path for file in synchronizer.store.client.list_artifacts(run_id, path)]


WEIGHTS_PATH = "stages/finetune-0/attempt/t001.pt"


def store_weights(directory):
    manifest = {"file": WEIGHTS_PATH, "sha256": hashlib.sha256(b"weights").hexdigest()}
    (directory.root / "stages/finetune-0/manifest.json").write(json.dumps(manifest).encode())
    (directory.root / WEIGHTS_PATH).write(b"weights")


@pytest.fixture
def sweep(record_factory):
    return record_factory.create_sweep()


@pytest.fixture
def synchronizer(mlflow_directory, sweep):
    return MlflowSynchronizer(mlflow_directory, sweep, None)


def test_concurrent_first_sync_creates_one_parent_and_one_child(empty_database):
    directory = SweepDirectory(empty_database.parent)
    assert set(get_runs(MlflowSynchronizer(directory, directory.read_sweep(), None))) == {"ships", "base"}
    assert [path.name for path in empty_database.parent.parent.iterdir()] == [directory.root.name]


@pytest.mark.parametrize("store_type", ["sqlite", "server"])
def test_sync_creates_parent_run_and_child_run_per_trial(
    store_type, mlflow_directory, sweep, record_factory, request, capfd
):
    synchronizer = MlflowSynchronizer(
        mlflow_directory,
        sweep,
        request.getfixturevalue("mlflow_server_uri") if store_type == "server" else None,
    )
    capfd.readouterr()
    store_weights(mlflow_directory)
    for file in (mlflow_directory.report, mlflow_directory.csv, mlflow_directory.settings):
        file.write(b"text")
    trials = record_factory.create_trials()
    trials[1] = record_factory.create_trial("t001", 0.79, 5, weights=WEIGHTS_PATH)
    synchronizer.sync(trials, finished=True)

    runs = get_runs(synchronizer)
    parent, child = runs.pop("ships"), runs["t001"]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    assert {name for name, run in runs.items() if run.data.tags["pareto"] == "true"} == {
        "base",
        "t001",
        "t002",
    }
    assert [run.info.status for run in (parent, child, runs["t004"])] == ["FINISHED", "FINISHED", "FAILED"]
    assert runs["t004"].data.tags["reason"] == "The loss became NaN."
    assert child.data.params == {"sparsity": "0.01", "schedule": "cosine", "ratio": "0.5", "align": "8"}
    expected_metrics = {"map50_95": 0.79, "params": 500_000, "gflops": 2.5, "latency_ms": 5}
    assert child.data.metrics.items() >= expected_metrics.items()
    assert get_metric_history(synchronizer, "t001", "finetune/box") == [(1, 3), (2, 2), (3, 1)]
    assert list_artifacts(synchronizer, "t001", "weights") == ["weights/t001.pt"]
    assert list_artifacts(synchronizer, "ships") == ["report.html", "sweep.yaml", "trials.csv"]
    assert capfd.readouterr() == ("", "")


def test_damaged_weights_are_reported_and_not_uploaded_or_picked(
    synchronizer, mlflow_directory, sweep, record_factory
):
    trials = [
        record_factory.create_trial("base"),
        record_factory.create_trial("t001", 0.8, 5, weights=WEIGHTS_PATH),
    ]
    mlflow_directory.write_sweep(sweep)
    for trial in trials:
        mlflow_directory.write_trial(trial)
    store_weights(mlflow_directory)
    (mlflow_directory.root / WEIGHTS_PATH).write(b"weighs")
    synchronizer.sync(trials)
    assert list_artifacts(synchronizer, "t001") == []
    assert f"{WEIGHTS_PATH} is damaged" in get_runs(synchronizer)["t001"].data.tags["weights_error"]
    with pytest.raises(SlimError, match=f"{WEIGHTS_PATH} is damaged"):
        slimsweep.pick(mlflow_directory.root.path)
    warnings = []
    slimsweep.report(mlflow_directory.root.path, warn=warnings.append)
    assert [f"{WEIGHTS_PATH} is damaged" in warning for warning in warnings] == [True]

    store_weights(mlflow_directory)
    MlflowSynchronizer(mlflow_directory, sweep, None).sync(trials)
    assert list_artifacts(synchronizer, "t001", "weights") == ["weights/t001.pt"]
    assert "weights_error" not in get_runs(synchronizer)["t001"].data.tags


@pytest.mark.parametrize("command", ["run", "release"])
def test_reevaluated_scores_replace_logged_ones(
    synchronizer, mlflow_directory, sweep, record_factory, command
):
    synchronizer.sync(
        [record_factory.create_trial("base", 0.75), record_factory.create_trial("t001", 0.7, 5)],
        finished=True,
    )
    run_id = get_runs(synchronizer)["base"].info.run_id
    trials = []
    for trial in (record_factory.create_trial("base", 0.56), record_factory.create_trial("t001", 0.55, 5)):
        measures = trial.measures.model_copy(update={"evaluator": "new", "test": None})
        trials.append(trial.model_copy(update={"measures": measures}))
    for trial in trials:
        mlflow_directory.write_trial(trial)
    if command == "run":
        MlflowSynchronizer(mlflow_directory, sweep, None).sync(trials)
    else:
        MlflowSynchronizer(mlflow_directory, sweep, None).get_trial_run(trials[1])
    baseline, child = get_runs(synchronizer)["base"], get_runs(synchronizer)["t001"]
    assert (baseline.info.run_id, baseline.data.tags["evaluator"]) == (run_id, "new")
    assert (baseline.data.metrics["map50_95"], child.data.metrics["map50_95"]) == (0.56, 0.55)
    assert math.isnan(baseline.data.metrics["test_map50_95"])


def test_parent_run_has_metrics_of_baseline_and_current_pick(synchronizer, record_factory):
    trials = record_factory.create_trials()
    synchronizer.sync(trials)
    parent = get_runs(synchronizer)["ships"].data
    expected = {"trials/complete": 3, "trials/failed": 1, "base/map50_95": 0.8, "pick/speedup": 2}
    assert parent.metrics.items() >= expected.items()
    assert parent.tags["pick"] == "t001"
    synchronizer.sync([record_factory.create_trial("base", 0.9), *trials[1:]])
    parent = get_runs(synchronizer)["ships"].data
    assert (parent.tags["pick"], math.isnan(parent.metrics["pick/speedup"])) == ("none", True)


def test_get_trial_run_ends_parent_run_unless_driver_logs_to_it(
    synchronizer, mlflow_directory, record_factory
):
    trials = record_factory.create_trials()[:2]
    for trial in trials:
        mlflow_directory.write_trial(trial)
    with mlflow_directory.lock():
        synchronizer.get_trial_run(trials[1])
        assert get_runs(synchronizer)["ships"].info.status == "FINISHED"
        synchronizer.sync(trials)
        synchronizer.get_trial_run(trials[1])
        assert get_runs(synchronizer)["ships"].info.status == "RUNNING"
    synchronizer.get_trial_run(trials[1])
    assert get_runs(synchronizer)["ships"].info.status == "FINISHED"


def test_password_added_to_sweep_file_is_not_uploaded(synchronizer, mlflow_directory):
    mlflow_directory.settings.write(b"tracking: {uri: 'http://ann:s3cret@127.0.0.1'}")
    synchronizer.sync([])
    (uploaded,) = mlflow_directory.local_directory.glob("mlartifacts/*/artifacts/sweep.yaml")
    assert uploaded.read_text() == "finetune:\n  epochs: 3\n"


def test_sync_appends_curves_without_duplicates_across_drivers(
    synchronizer, mlflow_directory, sweep, record_factory
):
    synchronizer.sync(
        [record_factory.create_unfinished_trial("t001", "running", curves=record_factory.create_curves(3))]
    )
    first_run = get_runs(synchronizer)["t001"]
    assert first_run.info.status == get_runs(synchronizer)["ships"].info.status == "RUNNING"
    for _ in range(2):
        MlflowSynchronizer(mlflow_directory, sweep, None).sync([record_factory.create_trial("t001")])
    assert get_runs(synchronizer)["t001"].info.run_id == first_run.info.run_id
    assert get_metric_history(synchronizer, "t001", "finetune/box") == [(1, 3), (2, 2), (3, 1)]
    assert get_metric_history(synchronizer, "t001", "latency_ms") == [(0, 10)]


@pytest.mark.parametrize("started", [1.7e9, 1.8e9])
def test_restarted_trial_replaces_its_child_run(synchronizer, record_factory, started):
    synchronizer.sync(
        [record_factory.create_unfinished_trial("t001", "failed", reason="Out of memory.")], finished=True
    )
    synchronizer.sync(
        [
            record_factory.create_unfinished_trial(
                "t001", "running", started=started, curves=record_factory.create_curves(9)
            )
        ]
    )
    assert get_metric_history(synchronizer, "t001", "finetune/box") == [(1, 9)]
    assert "reason" not in get_runs(synchronizer)["t001"].data.tags
    assert get_runs(synchronizer)["t001"].info.status == "RUNNING"


def test_resumed_failed_trial_clears_reason_tag(synchronizer, record_factory):
    synchronizer.sync(
        [
            record_factory.create_unfinished_trial(
                "t001", "failed", reason="Out of memory.", curves=record_factory.create_curves(3)
            )
        ]
    )
    synchronizer.sync([record_factory.create_trial("t001")])
    run = get_runs(synchronizer)["t001"]
    assert (run.info.status, run.data.tags.get("reason")) == ("FINISHED", None)


def test_unwritable_artifact_store_error_names_destination(synchronizer, mlflow_directory):
    (mlflow_directory.root / "mlartifacts").write(b"a file instead of the directory")
    mlflow_directory.report.write(b"report")
    with pytest.raises(SlimError, match=r"cannot store report\.html at file:"):
        synchronizer.sync([])


def test_sync_updates_pareto_tag_and_latency_after_remeasurement(synchronizer, record_factory):
    def sync_and_read_results(timings):
        synchronizer.sync(
            [
                record_factory.create_trial("base"),
                record_factory.create_trial("t001", 0.7, 5),
                record_factory.create_trial("t002", 0.75, timings=timings),
            ]
        )
        runs = get_runs(synchronizer)
        tags = [runs[name].data.tags["pareto"] for name in ("t001", "t002")]
        return tags, runs["t002"].data.metrics.get("latency_ms")

    assert sync_and_read_results({}) == (["true", "false"], None)
    assert sync_and_read_results(record_factory.create_timings(6)) == (["true", "true"], 6)
    assert sync_and_read_results(record_factory.create_timings(4)) == (["false", "true"], 4)


def test_final_sync_terminates_runs_of_killed_driver(synchronizer, mlflow_directory, sweep, record_factory):
    running = [record_factory.create_unfinished_trial(name, "running") for name in ("t001", "t002")]
    synchronizer.sync(running)
    resumed = sweep.model_copy(update={"trials": 7, "model": "/moved/best.pt"})
    MlflowSynchronizer(mlflow_directory, resumed, None).sync(running[:1], finished=True)
    runs = get_runs(synchronizer)
    assert [run.info.status for run in runs.values()] == ["KILLED"] * 3
    assert runs["ships"].data.tags["trials"] == "7"


def test_sync_of_unchanged_records_does_not_open_store(synchronizer, record_factory, monkeypatch):
    synchronizer.sync(record_factory.create_trials())
    monkeypatch.setattr(synchronizer.store, "open", lambda: pytest.fail("opened the store"))
    synchronizer.sync(record_factory.create_trials())


def test_report_upload_is_throttled_until_final_sync(synchronizer, mlflow_directory, record_factory):
    synchronizer.sync([])
    mlflow_directory.report.write(b"report")
    synchronizer.sync(record_factory.create_trials()[:1])
    assert list_artifacts(synchronizer, "ships") == []
    synchronizer.sync(record_factory.create_trials()[:1], finished=True)
    assert list_artifacts(synchronizer, "ships") == ["report.html"]


def test_sync_accepts_special_characters_nan_and_long_tags(mlflow_directory, record_factory):
    name = 'it\'s "ships" <b> 船 % `x`'
    synchronizer = MlflowSynchronizer(
        mlflow_directory, record_factory.create_sweep(name=name, experiment=name), None
    )
    curves = {"sparse": (EpochMetrics(epoch=1, values={"metrics/mAP50(B)": 0.5, "box": float("nan")}),)}
    for _ in range(2):
        synchronizer.sync(
            [record_factory.create_unfinished_trial("t001", "failed", curves=curves, reason="x" * 20_000)],
            finished=True,
        )
    assert set(get_runs(synchronizer)) == {name, "t001"}
    assert get_metric_history(synchronizer, "t001", "sparse/metrics/mAP50_B") == [(1, 0.5)]


@pytest.mark.parametrize("experiment", ["ships", "Default"])
def test_sync_ignores_mlflow_environment_and_working_directory(
    mlflow_directory, record_factory, tmp_path, monkeypatch, experiment
):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
    mlflow_directory.report.write(b"report")
    synchronizer = MlflowSynchronizer(
        mlflow_directory, record_factory.create_sweep(experiment=experiment), None
    )
    synchronizer.sync(record_factory.create_trials()[:2], finished=True)
    assert len(get_runs(synchronizer)) == 3
    assert len(list(mlflow_directory.local_directory.glob("mlartifacts/*/artifacts/report.html"))) == 1
    assert list((tmp_path / "cwd").iterdir()) == []


def test_copied_directory_uses_its_own_artifact_root(synchronizer, mlflow_directory, sweep, tmp_path):
    mlflow_directory.report.write(b"old")
    synchronizer.sync([], finished=True)
    copy = SweepDirectory(shutil.copytree(mlflow_directory.root.path, tmp_path / "copy #2"))
    copy.report.write(b"new")
    MlflowSynchronizer(copy, sweep, None).sync([], finished=True)
    for directory, content in ((mlflow_directory, b"old"), (copy, b"new")):
        (report,) = directory.local_directory.glob("mlartifacts/*/artifacts/report.html")
        assert report.read_bytes() == content


def test_sweeps_share_one_sqlite_database(mlflow_directory, record_factory, tmp_path):
    uri = to_sqlite_uri(mlflow_directory.local_directory / "mlflow.db")
    synchronizers = [
        MlflowSynchronizer(SweepDirectory(tmp_path / name), record_factory.create_sweep(), uri)
        for name in "ab"
    ]
    for count, synchronizer in enumerate(synchronizers, 1):
        synchronizer.sync(record_factory.create_trials()[:count], finished=True)
    assert [len(get_runs(synchronizer)) for synchronizer in synchronizers] == [2, 3]


def test_sync_logs_missing_data_after_server_outage(
    sweep_directory, sweep, record_factory, mlflow_server_uri, monkeypatch
):
    synchronizer = MlflowSynchronizer(
        sweep_directory, sweep, mlflow_server_uri.replace("//", "//ann:s3cret@")
    )
    synchronizer.sync(
        [record_factory.create_unfinished_trial("t001", "running", curves=record_factory.create_curves(3))]
    )

    def raise_connection_refused(*_):
        raise ConnectionRefusedError

    with monkeypatch.context() as outage:
        outage.setattr(socket.socket, "sendall", raise_connection_refused)
        with pytest.raises(SlimError, match="does not answer") as raised:
            synchronizer.sync(record_factory.create_trials())
    assert "s3cret" not in str(raised.value)

    synchronizer.sync(record_factory.create_trials(), finished=True)
    assert len(get_runs(synchronizer)) == 6
    assert get_metric_history(synchronizer, "t001", "finetune/box") == [(1, 3), (2, 2), (3, 1)]
    assert "s3cret" not in repr(get_runs(synchronizer))


def test_damaged_database_error_names_file(sweep_directory, sweep):
    (sweep_directory.root / "mlflow.db").write(b"not a database" * 100)
    with pytest.raises(SlimError, match=r"mlflow\.db cannot be used.*move it away"):
        MlflowSynchronizer(sweep_directory, sweep, None).sync([])


def test_sync_logs_recall_under_a_distinct_legal_key_for_each_class(synchronizer, record_factory):
    names = ["traffic light", "a/b", "a?b", "..", "船", "x" * 300]
    classes = {name: (10, 0.8, {0.905: index + 1}) for index, name in enumerate(names)}
    synchronizer.sync([record_factory.create_detector_trial("base", 0.8, 10, classes, [(60, 21)])])
    metrics = get_runs(synchronizer)["base"].data.metrics
    recalls = [value for key, value in metrics.items() if key.startswith("class_recall/")]
    assert sorted(recalls) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    keys = ("conf", "mean_recall", "size_recall/small", "class_recall/traffic light", "class_precision/船")
    assert [metrics[key] for key in keys] == [0.25, 0.35, 0.35, 0.1, 1]
