import gc
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.yolo.checkpoint import save_checkpoint
from slimsweep.cli import main
from sweeps.config.schema import read_settings
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import detect_local_resources
from sweeps.planning.resume import write_sweep
from tracking.storage.sweep_directory import SweepDirectory


@pytest.fixture
def inputs(trained_checkpoint_path, get_dataset_path):
    return {"model": trained_checkpoint_path, "data": get_dataset_path("detect")}


@pytest.fixture
def input_flags(inputs):
    return [f"--{name}={path}" for name, path in inputs.items()]


def test_version_flag_prints_installed_version(run_cli):
    assert run_cli("--version").stdout.split() == ["slimsweep", version("slimsweep")]


def test_check_json_reports_counts_and_plan(run_cli, input_flags):
    report = json.loads(run_cli("check", *input_flags, "--json", "--set", "finetune.epochs=7").stdout)
    assert [split["images"] for split in report["splits"].values()] == [96, 32, 16]
    assert report["splits"]["train"]["objects"] >= 96
    assert (report["epochs"]["finetune"], report["imgsz"], report["prunable_share"]) == (7, 64, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "search.ratio=[0.5, 2]"], "`search.ratio` is 2"),
        (["--time", "90"], "with a unit"),
        (["--set", "targets.pi.provider=cuda"], "The target pi cannot be used. onnxruntime failed"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--set", "search.align=[8"], "--set search.align"),
        (["missing.yaml"], "missing.yaml"),
        (["--set", "resources.cpus=4096"], "asks for 4096 CPUs"),
        (["--set", "imgsz=100"], "Use 128"),
        (["--set", "prune.exempt=[model.99]"], "matches no layer"),
        (["--model", "missing.pt"], "missing.pt is not a file"),
        (["--reference", "missing.pt"], "missing.pt cannot be compared"),
        (["--model", "yolov8n-obb.yaml"], "labels"),
    ],
)
def test_run_with_invalid_input_prints_one_line_and_writes_nothing(
    input_flags, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["slimsweep", "run", *input_flags, *arguments, "--out", "sweep"])
    monkeypatch.setattr(gc, "set_threshold", lambda threshold: None)
    with pytest.raises(SystemExit) as raised:
        main()
    [line] = raised.value.code.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "line", "cause"),
    [
        ({"model": "bets.pt"}, 1, "bets.pt is not a file"),
        ({"model": "models/custom.yaml"}, 1, "custom.yaml"),
        ({"data": "sets/data.yaml"}, 2, "data.yaml does not exist"),
        ({"references": "\n  - missing.pt"}, 4, "missing.pt cannot be compared"),
        ({"resources": "{cpus: 4096}"}, 3, "asks for 4096 CPUs"),
        ({"targets": "\n  local: {}\n  pi: {provider: cuda}"}, 5, "The target pi cannot be used"),
        ({"imgsz": 100}, 3, "Use 128"),
        ({"prune": "\n  exempt: [model.99]"}, 4, "matches no layer"),
    ],
)
def test_preflight_error_reports_sweep_file_line(inputs, tmp_path, overrides, line, cause):
    entries = inputs | overrides
    file = tmp_path / "custom.yaml"
    file.write_text("".join(f"{key}: {value}\n" for key, value in entries.items()))
    with pytest.raises(SlimError, match=f"^{re.escape(str(file))}:{line}: .*{cause}"):
        slimsweep.check(file)


def test_preflight_sanitizes_non_utf8_image_names(trained_checkpoint_path, get_dataset_path, tmp_path):
    data = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "data")
    for file in list(data.glob("*/val/*")):
        file.rename(file.with_name(os.fsdecode("船".encode("gbk") + b"\xff") + file.name))
    label = min((data / "labels/val").iterdir())
    label.write_text(label.read_text() * 2)
    plan = run_preflight(
        read_settings(None, {"model": trained_checkpoint_path, "data": data}), [detect_local_resources()]
    )
    assert "labels/val/???00000.txt" in plan.report.model_dump_json()
    sweep_directory = SweepDirectory(tmp_path / "sweep")
    write_sweep(sweep_directory, plan, None)
    assert {example.name[:3] for example in sweep_directory.read_sweep().examples} == {"???"}


def test_check_resolves_bare_name_in_ultralytics_datasets_directory(get_dataset_path, monkeypatch):
    monkeypatch.setattr(
        "slimcore.offline.get_user_datasets_directory", lambda: get_dataset_path("classify").parent
    )
    report = slimsweep.check(
        model="yolov8n-cls.yaml", data=get_dataset_path("classify").name, settings={"imgsz": 64}
    )
    assert report.data_root == str(get_dataset_path("classify"))


def test_check_connects_to_cluster_only_in_ray_job(inputs, monkeypatch):
    with socket.socket() as unreachable_socket:
        unreachable_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unreachable_socket.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", address)
        assert slimsweep.check(**inputs).allocation.slots
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
        with pytest.raises(SlimError, match=f"No Ray cluster answers at {address}"):
            slimsweep.check(**inputs)


@pytest.mark.parametrize(
    ("name", "names", "cause"),
    [
        ("yolov8n-obb", None, "Its task is obb"),
        ("yolov8n", {0: "1-disc", 1: "0-block"}, "is class 0 in the dataset"),
    ],
)
def test_check_rejects_incompatible_reference(inputs, build_stock_model, tmp_path, name, names, cause):
    reference = build_stock_model(name)
    reference.model.names = names or reference.model.names
    save_checkpoint(reference, tmp_path / "other.pt")
    with pytest.raises(SlimError, match=f"other.pt cannot be compared.*{cause}"):
        slimsweep.check(**inputs, settings={"references": [tmp_path / "other.pt"]})


def test_run_preserves_foreign_file_in_output_directory(trained_checkpoint_path, get_dataset_path, tmp_path):
    (tmp_path / "sweep.yaml").write_text("# user content")
    with pytest.raises(SlimError, match=r"has a sweep\.yaml"):
        slimsweep.run(model=trained_checkpoint_path, data=get_dataset_path("detect"), out=tmp_path)
    assert (tmp_path / "sweep.yaml").read_text() == "# user content"


def test_stage_commands_run_without_ray_or_mlflow(trained_checkpoint_path, get_dataset_path, tmp_path):
    data = ["--data", get_dataset_path("detect")]
    commands = [
        ["sparsify", "--model", trained_checkpoint_path, *data, "--epochs", 1, "--schedule", "step",
         "--out", "s.pt"],
        ["prune", "--model", "s.pt", "--ratio", 0.5, "--measure", "flops", "--align", 8,
         "--criterion", "gamma", "--exempt", "model.0", "--exempt", "model.1", "--keep-head",
         "--out", "p.pt"],
        ["finetune", "--model", "p.pt", *data, "--epochs", 1, "--out", "f.pt"],
        ["latency", "f.pt", "--base", trained_checkpoint_path],
    ]  # fmt: skip
    script = (
        "import json, sys; sys.modules.update(ray=None, mlflow=None, optuna=None)\n"
        "from slimsweep.cli import app\n"
        "for arguments in json.loads(sys.argv[1]): app(arguments, standalone_mode=False)"
    )
    commands_json = json.dumps([list(map(str, arguments)) for arguments in commands])
    process = subprocess.run(
        [sys.executable, "-c", script, commands_json], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert ["model.1", "32", "32"] in [line.split() for line in process.stdout.splitlines()]
    for text in (
        "gamma_small",
        "Safe limit",
        "50.0% was requested",
        "f.pt: val",
        "ms p95 on host CPU",
        "× as fast",
    ):
        assert text in process.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.pt", "p.pt", "s.pt"]
