"""Runs the commands of the pages "Meet a frame budget" and "Protect a class"."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import slimsweep
from slimcore.errors import LimitError, SlimError
from slimcore.latency import client
from slimcore.yolo.evaluator import get_evaluator_version
from slimsweep.cli import app
from tests.conftest import SHORT_BENCHMARK_CLI
from tests.sweeps.release.helpers import run_release, update_sweep

CLASS_NAME = "0-block"
"""The synthetic dataset's substitute for the pages' `person`."""
PAGE_COMMANDS = {
    "frame-budget.md": {"latency", "run", "pick", "release"},
    "protect-a-class.md": {"run", "pick", "release"},
}


def list_commands(page_name, *command_names):
    text = (Path(__file__).parents[3] / "docs" / page_name).read_text().replace("person", CLASS_NAME)
    commands = [shlex.split(line) for line in re.findall(r"(?m)^    slimsweep (.*)", text)]
    assert {command[0] for command in commands} == PAGE_COMMANDS[page_name]
    return [command for command in commands if command[0] in command_names]


@pytest.fixture
def run_page(tmp_path, monkeypatch, capsys):
    """A function that runs a page's `pick` and `release` commands on a sweep, and returns their outputs."""
    monkeypatch.chdir(tmp_path)

    def run_page(page_name, directory):
        outputs = []
        for command in list_commands(page_name, "pick", "release"):
            arguments = [directory.root.path if word == "runs/ships" else word for word in command]
            assert not app(arguments, standalone_mode=False)
            outputs.append(capsys.readouterr().out)
        return outputs

    return run_page


@pytest.mark.starts_ray
def test_run_commands_store_their_limits_and_the_recall(
    run_cli, trained_checkpoint_path, get_dataset_path, tmp_path
):
    shutil.copytree(get_dataset_path("detect").parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(trained_checkpoint_path, tmp_path / "best.pt")
    flags = ["--trials=1", "--set=finetune.epochs=1", "--set=stop_early=false", "--set=imgsz=64"]
    flags += ["--set=resources.parallel=1"]
    [budget_command], [recall_command] = (
        list_commands(page_name, "run") for page_name in ("frame-budget.md", "protect-a-class.md")
    )

    run_cli(*budget_command, *flags, program=SHORT_BENCHMARK_CLI, cwd=tmp_path)
    limits = slimsweep.results(tmp_path / "runs/ships").limits
    assert (limits.max_latency_ms, limits.max_map_drop, limits.get_preference()) == (8, None, "accuracy")

    run_cli(*recall_command, *flags, program=SHORT_BENCHMARK_CLI, cwd=tmp_path)
    assert slimsweep.results(tmp_path / "runs/ships").limits.min_recall == {CLASS_NAME: 0.8}
    baseline = next(csv.DictReader((tmp_path / "runs/ships/trials.csv").read_text().splitlines()))
    assert baseline["conf"] == "0.2"
    assert float(baseline[f"class_recall[{CLASS_NAME}]"]) > 0.5


def test_check_rejects_min_recall_of_unknown_class(trained_checkpoint_path, get_dataset_path):
    with pytest.raises(SlimError, match=f"class `0-blok`.*Did you mean `{CLASS_NAME}`"):
        slimsweep.check(
            model=trained_checkpoint_path,
            data=get_dataset_path("detect"),
            settings={"limits.min_recall": {"0-blok": 0.9}},
        )


def test_latency_command_ends_with_the_time_to_subtract(
    trained_checkpoint_path, get_dataset_path, monkeypatch, capsys
):
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    paths = {"best.pt": trained_checkpoint_path, "data.yaml": get_dataset_path("detect")}
    [command] = list_commands("frame-budget.md", "latency")
    app([str(paths.get(word, word)) for word in command], standalone_mode=False)
    assert re.search(r"\nFor --max-latency-ms, subtract \d+\.\d\d ms", capsys.readouterr().out)


def test_frame_budget_commands_select_the_documented_models(create_sweep, run_page):
    outputs = run_page("frame-budget.md", create_sweep(pi={}, orin={}))
    assert [re.search(r"t\d+ is the (most accurate|fastest)", output)[0] for output in outputs] == [
        "t001 is the most accurate",
        "t001 is the most accurate",
        "t001 is the most accurate",
        "t002 is the most accurate",
        "t001 is the fastest",
    ]
    assert "Drop in mAP50-95: 0.0100 on val (standard error 0.0000), 0.0100 on test" in outputs[1]


def test_protect_a_class_commands_evaluate_a_stored_sweep_and_release_its_recall(
    create_sweep, run_page, expected_results, output_directory
):
    directory = create_sweep(evaluator="ultralytics 8.0.0")
    update_sweep(directory, class_names=tuple(expected_results["dataset"].names.values()))
    picked, _, lower_threshold_json, _ = run_page("protect-a-class.md", directory)
    assert f"Recall of {CLASS_NAME}: " in picked

    checkpoint, export = json.loads((output_directory / "release.json").read_text())["artifacts"]
    recall = checkpoint["deployment"]["classes"][CLASS_NAME]["recall"]
    assert json.loads(lower_threshold_json)["deployment"]["classes"][CLASS_NAME]["recall"] >= recall >= 0.8
    assert export["deployment"]["classes"][CLASS_NAME]["recall"] == recall
    assert (export["deployment"]["conf"], export["restoring_conf"]) == (0.2, 0.2)
    assert "as `predict(conf=0.2)` runs" in (output_directory / "MODEL_CARD.md").read_text()


def test_release_refuses_test_drop_beyond_noise(completed_sweep, output_directory):
    update_sweep(completed_sweep, evaluator=get_evaluator_version())
    for trial, folds in zip(completed_sweep.read_trials(), [(0.8, 0.8), (0.735, 0.745)], strict=False):
        test = trial.measures.test.model_copy(update={"map50_95": sum(folds) / 2, "folds": folds})
        measures = trial.measures.model_copy(update={"test": test})
        completed_sweep.write_trial(trial.model_copy(update={"measures": measures}))
    with pytest.raises(LimitError, match=r"test split, t001 has a drop of 0\.0600 .* error of 0\.0050"):
        run_release(completed_sweep, output_directory, max_map_drop=0.049, unmeasured=True)
    assert not output_directory.exists()
    released = run_release(
        completed_sweep, output_directory, trial="t001", max_map_drop=0.051, unmeasured=True
    )
    assert released.row.test_map_drop == 0.06


def test_pick_confirms_stored_tracking_uri_before_it_evaluates(create_sweep, free_port, monkeypatch):
    directory = create_sweep(evaluator="ultralytics 8.0.0")
    update_sweep(directory, tracking_uri=f"http://127.0.0.1:{free_port}/mlflow", is_tracking_uri_exact=False)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "secret")
    with pytest.raises(SlimError, match="login was not sent"):
        slimsweep.pick(directory.root.path, min_recall={"ship": 0.5})
