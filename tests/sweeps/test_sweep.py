"""Real sweeps, through Ray and MLflow."""

import contextlib
import csv
import json
import logging
import os
import shutil
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

import slimsweep
from slimcore.errors import SlimError
from slimsweep.cli import app
from sweeps.planning.deadline import Deadline
from tests.conftest import SHORT_BENCHMARK_CLI
from tracking.storage.sweep_directory import SweepDirectory

SHORT_SWEEP_FLAGS = [
    *("--set", "sparse.epochs=2", "--set", "finetune.epochs=4"),
    *("--set", "search.ratio={low: 0.25, high: 0.6}", "--set", "stop_early=false"),
]
pytestmark = pytest.mark.starts_ray


def list_trials_with_status(out, status):
    return [
        trial for trial in SweepDirectory(out).read_trials() if trial.status == status and trial.id != "base"
    ]


def wait_for_exit(processes):
    """Ray's two idle agents spend a minute trying to report their head's death before they exit."""
    return psutil.wait_procs(processes, timeout=90)[1]


def read_tree_contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def sweep(trained_checkpoint_path, get_dataset_path, tmp_path_factory, run_cli, start_process):
    """Killed after 2 of 5 trials, moved, resumed from another directory, and raised to 7."""
    root = tmp_path_factory.mktemp("sweep")
    first_cwd, second_cwd, long_path = root / "first_cwd", root / "second_cwd", root / ("long" * 40)
    for directory in (first_cwd, second_cwd, long_path, root / "settings/Ultralytics"):
        directory.mkdir(parents=True)
    (first_cwd / "tracking.py").write_text("raise SystemExit('the user has a script of this name')")
    (root / "settings/Ultralytics/settings.json").write_text(
        '{"mlflow": true, "raytune": true, "clearml": true}'
    )
    data = shutil.copytree(get_dataset_path("detect").parent, root / "data") / "data.yaml"
    initial_contents = {
        directory: read_tree_contents(directory)
        for directory in (first_cwd, second_cwd, root / "data", root / "settings")
    }
    excluded_prefixes = ("RAY_", "YOLO_", "SLIMSWEEP_USERS", "OMP_")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    }
    environment |= {
        "TMPDIR": str(long_path),
        "YOLO_CONFIG_DIR": str(root / "settings"),
        "MLFLOW_RUN_ID": "0" * 32,
    }
    arguments = ["--model", trained_checkpoint_path, "--data", data, *SHORT_SWEEP_FLAGS]
    options = {"program": SHORT_BENCHMARK_CLI, "env": environment}

    driver = start_process(
        "run", *arguments, "--trials", 5, "--out", long_path / "first", cwd=first_cwd, **options
    )
    driver.wait_until(lambda: len(list_trials_with_status(long_path / "first", "complete")) >= 2)
    driver.wait_until(lambda: list_trials_with_status(long_path / "first", "running"))
    descendants = driver.children(recursive=True)
    observed = SimpleNamespace(commands=[], listening=set())
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            observed.commands.append(" ".join(process.cmdline()))
    for process in [driver, *descendants]:
        with contextlib.suppress(psutil.NoSuchProcess):
            observed.listening |= {
                c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN
            }
    driver.kill()
    driver.communicate()

    out = shutil.move(long_path / "first", root / "moved")
    observed.finished, observed.interrupted = (
        list_trials_with_status(out, "complete"),
        list_trials_with_status(out, "running"),
    )
    observed.written = {
        trial.weights: (out / trial.weights).stat().st_mtime_ns for trial in observed.finished
    }
    observed.output = run_cli(
        "run", *arguments, "--trials", 7, "--out", "../moved", cwd=second_cwd, **options
    )
    observed.survivors = wait_for_exit(descendants)
    return SimpleNamespace(
        out=out, data=data, arguments=arguments, initial_contents=initial_contents, **vars(observed)
    )


def read_csv_rows(out):
    return list(csv.DictReader((out / "trials.csv").read_text().splitlines()))


def test_resumed_sweep_has_the_requested_trial_count_and_retrains_none(sweep):
    trials = {trial.id: trial for trial in list_trials_with_status(sweep.out, "complete")}
    assert [row["trial"] for row in read_csv_rows(sweep.out)] == ["base", *(f"t00{n}" for n in range(1, 8))]
    assert len({tuple(trial.settings.values()) for trial in trials.values()}) == 7
    for before in sweep.finished:
        assert (trials[before.id].ended, trials[before.id].measures) == (before.ended, before.measures)
        assert (sweep.out / before.weights).stat().st_mtime_ns == sweep.written[before.weights]
    assert all(trials[before.id].settings == before.settings for before in sweep.interrupted)


def test_every_slot_gets_a_trial(sweep):
    if slimsweep.check(model=sweep.arguments[1], data=sweep.data).allocation.slots < 2:
        pytest.skip("this machine runs one trial at a time")
    # From before the kill, since an interrupted trial starts again.
    before = {trial.id: trial for trial in sweep.finished + sweep.interrupted}
    assert before["t002"].started < min(trial.ended for trial in sweep.finished)


def test_each_row_describes_its_saved_file(sweep, tmp_path):
    from ultralytics import YOLO

    base, *pruned = read_csv_rows(sweep.out)
    assert all(
        float(row["gflops"]) < float(base["gflops"]) and float(row["latency_ms"]) > 0 for row in pruned
    )
    assert all(float(row["ratio_reached"]) <= float(row["ratio"]) for row in pruned)
    best = max(pruned, key=lambda row: float(row["map50_95"]))
    model = YOLO(sweep.out / best["weights"])
    assert sum(parameter.numel() for parameter in model.model.parameters()) == int(best["params"])
    data = shutil.copytree(sweep.data.parent, tmp_path / "data") / "data.yaml"
    metrics = model.val(data=str(data), rect=False, plots=False, project=tmp_path, device="cpu")
    assert metrics.box.map == pytest.approx(float(best["map50_95"]), abs=1e-3)
    assert metrics.box.map > 0.2


def test_mlflow_has_one_finished_parent_run_and_one_child_per_trial(sweep):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{sweep.out}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("first").experiment_id])
    [parent] = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = {run.info.run_name: run for run in runs if run is not parent}
    assert len(runs) == 9
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]
    for row in read_csv_rows(sweep.out):
        run = children[row["trial"]]
        assert run.data.metrics["latency_ms"] == pytest.approx(float(row["latency_ms"]))
        assert run.data.tags["pareto"].lower() == row["pareto"].lower()
        assert client.list_artifacts(run.info.run_id)


def test_sweep_listens_on_loopback_only_and_never_starts_the_ray_api_server(sweep):
    assert sweep.listening
    assert sweep.listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert any("raylet" in line for line in sweep.commands)
    assert not [line for line in sweep.commands if "dashboard.py" in line or "UsageStats" in line]


def test_driver_log_covers_both_runs(sweep):
    driver_log = (sweep.out / "driver.log").read_text()
    assert driver_log.count("The driver has started") >= 2
    assert "t007 ends as complete" in driver_log


def test_killed_driver_leaves_no_process(sweep):
    assert sweep.survivors == []


def test_dataset_settings_and_working_directory_are_unchanged(sweep):
    assert {
        directory: read_tree_contents(directory) for directory in sweep.initial_contents
    } == sweep.initial_contents


def test_progress_is_plain_lines_without_a_terminal(sweep):
    assert sweep.output.stderr == ""
    assert "\x1b" not in sweep.output.stdout
    for text in (
        "t007  starting",
        "t007  finetune",
        "of 7 trials done",
        "t007  complete",
        "Pareto front",
        "report.html",
    ):
        assert text in sweep.output.stdout


def test_changed_model_dataset_or_setting_is_refused(sweep, trained_checkpoint_path, tmp_path):
    before = read_tree_contents(sweep.out / "trials")
    relabelled = shutil.copytree(sweep.data.parent, tmp_path / "data")
    next((relabelled / "labels/train").iterdir()).write_text("0 0.5 0.5 0.2 0.2\n")
    slimsweep.prune(trained_checkpoint_path, tmp_path / "other.pt")
    for change, cause in [
        ({"model": tmp_path / "other.pt"}, "another model"),
        ({"data": relabelled / "data.yaml"}, "other images or labels"),
        ({"finetune.epochs": 5}, "finetune.epochs = 4, not 5"),
        ({"train.batch": 8}, "train.batch = 16, not 8"),
        ({"imgsz": 96}, "imgsz = 64, not 96"),
        ({"prune.measure": "channels"}, "prune.measure = latency, not channels"),
    ]:
        with pytest.raises(SlimError, match=cause):
            slimsweep.run(sweep.out / "sweep.yaml", out=sweep.out, settings=change)
    assert read_tree_contents(sweep.out / "trials") == before


def test_resuming_from_the_stored_sweep_file_changes_no_record(sweep):
    before = read_tree_contents(sweep.out / "trials")
    assert len(slimsweep.run(sweep.out / "sweep.yaml", out=sweep.out, quiet=True).rows) == 8
    assert read_tree_contents(sweep.out / "trials") == before


def test_pick_selects_the_fastest_model_within_the_limits(sweep, run_cli):
    picked = json.loads(run_cli("pick", sweep.out, "--max-map-drop", 1, "--json").stdout)
    assert picked["latency_ms"] == min(float(row["latency_ms"]) for row in read_csv_rows(sweep.out))
    assert "the closest is" in run_cli("pick", sweep.out, "--max-params", 10, status=1).stderr
    assert "Weights:" in run_cli("pick", sweep.out).stdout


def test_latency_remeasures_a_finished_sweep_and_adds_a_target(
    sweep, ssh_target, run_cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    # A measurement that the other test process disturbs would be repeated.
    monkeypatch.setattr("slimcore.latency.disturbance.MAX_SLOWDOWN", float("inf"))
    out, name = shutil.copytree(sweep.out, tmp_path / "copy"), "=pi <4>/'a'"
    slimsweep.retime(out)
    slimsweep.retime(out, target=name, **ssh_target.target)
    for before, after in zip(read_csv_rows(sweep.out), read_csv_rows(out), strict=True):
        assert before["map50_95"] == after["map50_95"]
        assert before["latency_ms"] != after["latency_ms"] != after[f"latency_ms[{name}]"]
    # In this process, because the CSV's drift correction depends on the patched `MAX_SLOWDOWN`.
    pick_arguments = ["pick", str(out), "--target", name, "--max-map-drop=1", "--json"]
    picked = json.loads(CliRunner().invoke(app, pick_arguments, catch_exceptions=False).stdout)
    assert picked["latency_ms"] == min(float(row[f"latency_ms[{name}]"]) for row in read_csv_rows(out))
    assert (picked["target"], picked["pareto"]) == (name, True)
    assert "another name" in run_cli("latency", out, "--target", name, "--threads", 2, status=1).stderr

    # A run without the target keeps it and its measurements, and only missing ones are then measured.
    directory = SweepDirectory(out)
    slimsweep.run(sweep.out / "sweep.yaml", out=out, quiet=True)
    base, *others = directory.read_trials()
    directory.write_trial(base.model_copy(update={"timings": {"host CPU": base.timings["host CPU"]}}))
    assert slimsweep.retime(out, target=name).base.is_measured
    assert directory.read_trials()[1:] == others

    ssh_target.stop()
    before = read_tree_contents(out / "trials")
    assert "cannot be used" in run_cli("latency", out, "--target", name, status=1).stderr
    with pytest.raises(SlimError, match="Connection refused"):
        slimsweep.check(out / "sweep.yaml")
    assert read_tree_contents(out / "trials") == before


def test_sweep_reports_the_cause_if_every_trial_fails(
    run_cli, trained_checkpoint_path, get_dataset_path, tmp_path
):
    arguments = [
        "--model",
        trained_checkpoint_path,
        "--data",
        get_dataset_path("detect"),
        *SHORT_SWEEP_FLAGS,
        "--set",
        "sparse.lr=1e30",
    ]
    arguments += ["--set", "search.sparsity=0.01", "--set", "prune.measure=flops"]
    arguments += ["--set", "resources.parallel=1", "--trials", 2, "--out", tmp_path, "--json"]
    process = run_cli("run", *arguments, status=1, program=SHORT_BENCHMARK_CLI)
    assert "Every trial failed. t001: sparse: Training reached NaN" in process.stderr
    assert json.loads(process.stdout)["error"].startswith("Every trial failed")
    assert f"MLflow  sqlite:///{tmp_path}/mlflow.db" in process.stderr
    assert slimsweep.status(tmp_path).state == "failed"
    assert "Traceback" in (tmp_path / "trials/t001.log").read_text()
    driver_log = (tmp_path / "driver.log").read_text()
    assert (tmp_path / "trials/t001.log").read_text() in driver_log
    assert "SlimError: Every trial failed" in driver_log
    assert [(row["status"], row["pareto"]) for row in read_csv_rows(tmp_path)[1:]] == [
        ("failed", "False")
    ] * 2


def test_dominated_trial_is_stopped_at_a_rung_and_tune_callbacks_see_it(
    trained_checkpoint_path, get_dataset_path, tmp_path
):
    """The third trial is the largest, and has a sparsity that destroys its accuracy."""
    from ray.tune import Callback

    search = {
        "sparsity": [0, 1e-6, 5],
        "ratio": [0.7, 0.75, 0.45],
        "align": 8,
        "criterion": "gamma",
        "levels": "keep",
    }
    settings = {"search": search, "sparse.epochs": 2, "finetune.epochs": 8, "prune.measure": "flops"}
    settings["resources.parallel"] = 1
    inputs = {
        "model": trained_checkpoint_path,
        "data": get_dataset_path("detect"),
        "out": tmp_path,
        "settings": settings,
        "quiet": True,
    }
    results = {}

    class ResultCollector(Callback):
        def on_trial_result(self, *, trial, result, **_):
            results[str(trial)] = (trial.config, result)

    table = slimsweep.run(trials=3, callbacks=[ResultCollector()], **inputs)
    assert [row.status for row in table.rows] == ["complete"] * 3 + ["stopped"]
    assert "is no slower" in table.rows[3].reason
    assert not table.rows[3].pareto
    assert list(results) == [row.trial for row in table.rows]
    config, result = results["t001"]
    assert table.rows[1].settings.items() <= config.items()
    assert (result["map50_95"], result["params"]) == (table.rows[1].map50_95, table.rows[1].params)
    assert any("latency_ms" in result for _, result in results.values())
    assert slimsweep.run(trials=3, **inputs) == table


def test_model_over_the_limits_is_not_finetuned_and_pick_inherits_them(
    run_cli, trained_checkpoint_path, get_dataset_path, tmp_path
):
    limit = round(
        0.6 * slimsweep.check(model=trained_checkpoint_path, data=get_dataset_path("detect")).gflops, 4
    )
    arguments = [
        "--model",
        trained_checkpoint_path,
        "--data",
        get_dataset_path("detect"),
        "--trials",
        2,
        "--out",
        tmp_path,
    ]
    arguments += [
        "--set",
        "search={ratio: [0.2, 0.6], sparsity: 0, align: 8, criterion: gamma, levels: keep}",
        "--set",
        "prune.measure=flops",
    ]
    arguments += ["--set", "finetune.epochs=2", "--max-gflops", limit, "--max-map-drop", 1, "--verbose"]
    assert "is waiting for its latency on host CPU" in run_cli("run", *arguments).stdout
    high_ratio, low_ratio = sorted(
        SweepDirectory(tmp_path).read_trials()[1:], key=lambda trial: -trial.settings["ratio"]
    )
    assert (high_ratio.status, low_ratio.status, low_ratio.curves) == ("complete", "stopped", {})
    assert low_ratio.reason.endswith(f"over --max-gflops {limit}")
    assert f"within --max-map-drop 1 --max-gflops {limit}" in run_cli("pick", tmp_path).stdout
    assert [path.parts[-3].split("-")[0] for path in sorted(tmp_path.glob("stages/*/*/*.pt"))] == [
        "finetune",
        "input",
    ]


def test_expired_deadline_keeps_the_drafts_and_leaves_the_rest_resumable(
    trained_checkpoint_path, get_dataset_path, tmp_path, monkeypatch, capsys
):
    """Each trial also logs a warning in its worker, which the driver must show once."""
    from sweeps.execution import tune_adapter
    from sweeps.pipeline.runner import TrialPipeline

    class WarningPipeline(TrialPipeline):
        def run(self):
            logging.getLogger("slimcore.training.state").warning("Training runs eagerly.")
            yield from super().run()

    class WarningTrainable(tune_adapter.TrialTrainable):
        pipeline_type = WarningPipeline

    def get_remaining_seconds(_):
        return (
            0
            if list_trials_with_status(tmp_path, "complete") and list_trials_with_status(tmp_path, "running")
            else 3600
        )

    monkeypatch.setattr(tune_adapter, "TrialTrainable", WarningTrainable)
    monkeypatch.setattr(Deadline, "get_remaining_seconds", get_remaining_seconds)
    settings = {"finetune.epochs": 12, "drafts": 1, "stop_early": False, "search.sparsity": 0}
    settings |= {"resources.parallel": 1, "search.criterion": "gamma", "prune.measure": "flops"}
    inputs = {
        "model": trained_checkpoint_path,
        "data": get_dataset_path("detect"),
        "out": tmp_path,
        "settings": settings,
    }
    table = slimsweep.run(time="1h", **inputs)
    assert [(row.trial, row.epochs) for row in table.rows] == [("base", None), ("t001", 3)]
    assert table.rows[1].is_measured
    assert list_trials_with_status(tmp_path, "running")
    assert capsys.readouterr().out.count("Warning: Training runs eagerly.") == 1
    assert (tmp_path / "driver.log").read_text().count("Training runs eagerly.") == 1


def test_classifier_from_yaml_is_tracked_without_leaking_the_server_password(
    run_cli, start_process, get_dataset_path, tmp_path
):
    from mlflow import MlflowClient

    backbone = "backbone: [[-1, 1, Conv, [16, 3, 2]], [-1, 1, Conv, [32, 3, 2]], [-1, 1, C2f, [32, true]]]\n"
    (tmp_path / "net.yaml").write_text(f"{backbone}head: [[-1, 1, Classify, [nc]]]")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    options = {"program": ("-m", "mlflow"), "cwd": tmp_path, "env": environment, "start_new_session": True}
    server = start_process(
        "server", "--port", port, "--workers", 1, "--uvicorn-opts=--no-access-log", **options
    )
    try:
        server.wait_until(
            lambda: any(c.laddr.port == port and c.status == "LISTEN" for c in psutil.net_connections())
        )
        arguments = [
            "--model",
            "net.yaml",
            "--data",
            get_dataset_path("classify"),
            "--trials",
            2,
            "--out",
            "out",
        ]
        arguments += [
            *SHORT_SWEEP_FLAGS,
            "--set",
            "imgsz=32",
            "--set",
            "base.epochs=20",
            "--set",
            "prune.measure=flops",
        ]
        process = run_cli(
            "run", *arguments, "--set", f"tracking.uri=http://me:s3cret@127.0.0.1:{port}", cwd=tmp_path
        )
        client = MlflowClient(f"http://127.0.0.1:{port}")
        assert len(client.search_runs([client.get_experiment_by_name("out").experiment_id])) == 4
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    base = read_csv_rows(tmp_path / "out")[0]
    assert float(base["map50"]) == float(base["map50_95"]) > 0.6
    assert "top-1" in process.stdout
    assert "s3cret" not in process.stdout + process.stderr
    assert not [name for name, content in read_tree_contents(tmp_path).items() if b"s3cret" in content]

    (tmp_path / "net.yaml").write_text((tmp_path / "net.yaml").read_text().replace("true", "false"))
    assert "another model" in run_cli("run", *arguments, cwd=tmp_path, status=1).stderr
