"""`check` predicts `run`: it has the same flags, and resolves the same MLflow store."""

import json
import shutil

import pytest
import typer
from typer.testing import CliRunner

import slimsweep
from slimcore.errors import SlimError
from slimsweep.cli import app
from sweeps.config.schema import read_settings
from sweeps.console.tables import format_preflight_report
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import detect_local_resources
from sweeps.planning.resume import write_sweep
from sweeps.planning.tracking_store import describe_tracking, resolve_tracking
from tests.tracking.conftest import (  # noqa: F401
    empty_database,
    free_port,
    mlflow_server_uri,
    record_factory,
    sweep_directory,
)
from tracking.limits import Limits
from tracking.mlflow_backend.location import get_release_uri
from tracking.mlflow_backend.uri import get_stored_uri

# ruff: noqa: F811 (the tests request the imported fixtures)

PASSWORD = "s3cret"
UNREAD_INPUTS = {"model": "best.pt", "data": "data.yaml"}


@pytest.fixture
def inputs(trained_checkpoint_path, get_dataset_path):
    return {"model": trained_checkpoint_path, "data": get_dataset_path("detect")}


def test_check_has_every_flag_of_run():
    commands = typer.main.get_command(app).commands
    run_flags, check_flags = ([option.opts for option in commands[name].params] for name in ("run", "check"))
    assert run_flags == check_flags
    assert ["--out"] in check_flags


def test_check_prints_store_from_environment_and_writes_nothing(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///team.db")
    flags = [f"--{name}={path}" for name, path in inputs.items()]
    result = CliRunner().invoke(app, ["check", *flags, "--out=runs/may", "--max-map-drop=0.02", "--verbose"])
    assert "Limits  --max-map-drop 0.02; the pick is the fastest model within them\nMLflow" in result.stdout
    assert f"MLflow  sqlite:///{tmp_path}/team.db (from MLFLOW_TRACKING_URI), experiment may" in result.stdout
    assert not list(tmp_path.iterdir())


def test_check_states_that_a_latency_limit_excludes_preprocessing_and_nms(inputs):
    report = slimsweep.check(**inputs, max_latency_ms=4)
    output = "\n".join(format_preflight_report(report))
    assert "Limits  --max-latency-ms 4; the pick is the most accurate model within them" in output
    assert "latency excludes preprocessing and NMS" in output
    assert "Limits" not in "\n".join(format_preflight_report(report.model_copy(update={"limits": Limits()})))


def test_command_list_has_no_truncated_summary():
    command_list = CliRunner().invoke(app, ["--help"]).stdout.partition("Commands:")[2]
    assert "latency" in command_list
    assert "..." not in command_list


def test_sweep_records_environment_uri_and_check_validates_resume(
    inputs, sweep_directory, mlflow_server_uri, tmp_path, monkeypatch
):
    uri = mlflow_server_uri.replace("//", f"//ann:{PASSWORD}@")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    settings = resolve_tracking(read_settings(None, inputs), None, sweep_directory)
    assert settings.tracking.uri == uri
    sweep = write_sweep(sweep_directory, run_preflight(settings, [detect_local_resources()]), None)
    assert (sweep.tracking_uri, sweep.settings["tracking"]["uri"]) == (mlflow_server_uri, None)
    assert get_stored_uri(sweep) == get_release_uri(sweep, None) == uri
    assert PASSWORD not in describe_tracking(settings, sweep_directory, sweep).model_dump_json()
    assert not [file for file in sweep_directory.local_directory.iterdir() if PASSWORD in file.read_text()]

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert slimsweep.check(**inputs, out=sweep_directory.root.path).tracking.uri == mlflow_server_uri
    data = shutil.copytree(inputs["data"].parent, tmp_path / "data")
    (data / "labels/train/00000.txt").write_text("")
    with pytest.raises(SlimError, match="contains a sweep with other images or labels"):
        slimsweep.check(model=inputs["model"], data=data, out=sweep_directory.root.path)


def test_setting_overrides_environment(sweep_directory, record_factory, tmp_path, monkeypatch):
    setting, variable, flag = (f"sqlite:///{tmp_path}/{name}.db" for name in ("setting", "variable", "flag"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", variable)
    settings = read_settings(None, UNREAD_INPUTS | {"tracking.uri": setting})
    assert resolve_tracking(settings, None, sweep_directory).tracking.uri == setting
    sweep = record_factory.create_sweep(tracking_uri=setting)
    assert (get_release_uri(sweep, None), get_release_uri(sweep, flag)) == (setting, flag)
    assert get_release_uri(record_factory.create_sweep(), None) == variable


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("./mlruns", "is a file store"),
        (f"postgresql://ann:{PASSWORD}@127.0.0.1/db", "through `mlflow server`"),
        (f"http://ann:{PASSWORD}/x@127.0.0.1", "percent-encoded"),
        (f"http://ann:{PASSWORD}@127.0.0.1:PORT", "does not answer"),
    ],
)
@pytest.mark.parametrize("command", ["check", "run"])
def test_unusable_environment_uri_is_named_without_password(
    command, uri, cause, free_port, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("PORT", str(free_port)))
    result = CliRunner().invoke(app, [command, "--model=best.pt", "--data=data.yaml", "--json"])
    error = json.loads(result.stdout)
    assert (result.exit_code, error["exit_code"]) == (1, 1)
    assert cause in error["error"]
    assert "MLFLOW_TRACKING_URI" in error["error"]
    assert PASSWORD not in result.output
    assert not list(tmp_path.iterdir())


def test_registered_model_name_is_validated():
    with pytest.raises(SlimError, match=r"tracking\.registered_model: An MLflow model name must"):
        read_settings(None, UNREAD_INPUTS | {"tracking.registered_model": "../ships"})
