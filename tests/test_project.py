"""Import boundaries, offline defaults, the public API and the wheel."""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from PIL import ImageFont

import slimsweep

ROOT = Path(__file__).parents[1]
PACKAGES = ("slimsweep", "slimcore", "sweeps", "tracking")
ULTRALYTICS_NODE_TYPES = (ast.Import, ast.ImportFrom, ast.Attribute, ast.Subscript, ast.Call, ast.JoinedStr)
ULTRALYTICS_INTERNALS = re.compile(
    r"""
    ^(import\ .*\b|from\ )ultralytics\b
    | ^[\w.]*(find_spec|import_module|__import__)\('ultralytics
    | ^[\w.]+\.model\[
    | ^\w+(\.\w+)*\.model\.model$(?<!^self\.model\.model)
    | ^[\w.]*model\.(yaml|stride)$
    | (\.|attr\(\w+,\ ')(end2end|reg_max|assigner|init_criterion|one2one|one2many|cv\d|dfl)('.*)?$
    | ^f'model\.\{\w*index
    """,
    re.VERBOSE,
)


def run_python(script, **options):
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def list_modules(package):
    return [
        ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in (ROOT / package).rglob("[a-z]*.py")
    ]


@pytest.mark.parametrize(
    ("imported", "absent"),
    [
        (list_modules("slimcore"), {"ray", "optuna", "mlflow", "sweeps", "tracking"}),
        (list_modules("slimcore/data"), {"torch", "ultralytics"}),
        (list_modules("tracking"), {"torch", "ray", "sweeps"}),
        (["slimsweep.cli"], {"torch", "ray", "mlflow", "numpy"}),
        (["sweeps.api", "sweeps.config.schema"], {"torch", "ray", "mlflow"}),
        (["sweeps.execution.controller", "sweeps.execution.stepper"], {"ray", "mlflow"}),
        (["slimcore.api", "sweeps.planning.preflight"], {"torchvision", "ray"}),
        (["sweeps.pipeline.locks"], {"torch"}),
    ],
    ids=["slimcore", "data", "tracking", "--help", "pick", "controller", "check", "locks"],
)
def test_packages_do_not_import_forbidden_modules(imported, absent):
    loaded = run_python(f"import json, sys, {', '.join(imported)}; print(json.dumps(list(sys.modules)))")
    assert not absent.intersection(loaded)


def find_ultralytics_internals(source):
    """Return the line numbers in `source` that import Ultralytics, or depend on its networks' structure."""
    line_numbers = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ULTRALYTICS_NODE_TYPES) and ULTRALYTICS_INTERNALS.search(ast.unparse(node)):
            line_numbers.add(node.lineno)
    return sorted(line_numbers)


def test_ultralytics_internals_are_confined_to_slimcore_yolo():
    violations = [
        f"{path.relative_to(ROOT)}:{line_number}"
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        if not path.is_relative_to(ROOT / "slimcore/yolo")
        for line_number in find_ultralytics_internals(path.read_text())
    ]
    assert violations == []


@pytest.mark.parametrize(
    "source",
    [
        "import os, ultralytics.nn",
        "from ultralytics import YOLO",
        "importlib.util.find_spec('ultralytics')",
        "model.model[-1]",
        "checkpoint.model.model",
        "model.yaml.get('channels')",
        "model.stride.max()",
        "getattr(head, 'end2end', False)",
        "head.reg_max",
        "f'model.{index}'",
    ],
)
def test_boundary_check_detects_each_kind_of_violation(source):
    assert find_ultralytics_internals(source) == [1]


@pytest.mark.parametrize("package", PACKAGES[1:])
def test_importing_a_package_disables_telemetry_and_downloads(package, tmp_path):
    expected = {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "ORT_DISABLE_TELEMETRY": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    # No library is imported here, so none can run with the variables unset.
    script = f"import json, os, {package}; print(json.dumps(dict(os.environ)))"
    environment = run_python(
        script, env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "YOLO_CONFIG_DIR": "/user-config"}
    )
    assert expected.items() <= environment.items()
    assert Path(environment["YOLO_CONFIG_DIR"]).is_relative_to(tmp_path)
    fonts = Path(environment["YOLO_CONFIG_DIR"]).glob("Ultralytics/Arial*.ttf")
    assert [ImageFont.truetype(font).getname()[0] for font in fonts] == ["DejaVu Sans"] * 2
    assert package != "tracking" or environment["MLFLOW_MODEL_CATALOG_URI"] == ""


def test_public_names_are_callable():
    assert all(callable(getattr(slimsweep, name)) for name in slimsweep.__all__)


def test_public_functions_have_inspectable_signatures():
    for name in set(slimsweep.__all__) - {"LimitError", "SlimError"}:
        assert inspect.signature(getattr(slimsweep, name)).parameters


def test_wheel_contains_every_package_file(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    sources = (
        path for package in PACKAGES for path in (ROOT / package).rglob("*.*") if path.suffix != ".pyc"
    )
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert wheel_files == {path.relative_to(ROOT).as_posix() for path in sources}
