"""The rules in conftest.py that assign tests to tiers and to xdist groups."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import SLOW_DIRECTORIES, SLOW_FIXTURES

TESTS_DIRECTORY = Path(__file__).parent
EXAMPLE_MODULES = {
    "first/test_example.py": """
import subprocess, sys, pytest
def test_fast(): pass
def test_imports_ray(): import ray
def test_subprocess_imports_ray(): subprocess.run([sys.executable, "-c", "import ray"], check=True)
def test_uses_slow_fixture(trained_checkpoint_path): pass
@pytest.mark.slow
def test_marked_slow(): pass
""",
    "second/test_example.py": "def test_same_stem(): pass",
    "second/test_sweep.py": "import pytest, ray\npytestmark = [pytest.mark.starts_ray]",
    "stored/test_directory.py": "import ray\ndef test_in_slow_directory(): pass",
}


def test_slow_fixtures_and_directories_exist():
    source = "".join(path.read_text() for path in TESTS_DIRECTORY.rglob("conftest.py"))
    assert set(re.findall(r"@pytest\.fixture.*\ndef (\w+)", source)) >= SLOW_FIXTURES
    assert [name for name in SLOW_DIRECTORIES if not (TESTS_DIRECTORY / name).is_dir()] == []


@pytest.mark.slow
def test_fast_option_deselects_slow_tests_and_fails_on_a_ray_import(tmp_path):
    shutil.copy(TESTS_DIRECTORY / "conftest.py", tmp_path)
    shutil.copytree(TESTS_DIRECTORY / "ray_stub", tmp_path / "ray_stub")
    for name, source in EXAMPLE_MODULES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    command = [sys.executable, "-m", "pytest", "--fast", "--import-mode=importlib", "-rA"]
    environment = os.environ | {"PYTHONPATH": str(TESTS_DIRECTORY.parent)}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert set(re.findall(r"(?m)^(PASSED|FAILED|ERROR) \S*?(\w+)(?: |$)", output)) == {
        ("PASSED", "test_fast"),
        ("PASSED", "test_same_stem"),
        ("FAILED", "test_imports_ray"),
        ("FAILED", "test_subprocess_imports_ray"),
    }
    assert "A fast test must not import Ray" in output

    # `make test` runs these after the fast tier.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "slow",
        "--import-mode=importlib",
        "-q",
        "--collect-only",
    ]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert set(re.findall(r"::(\w+)", output)) == {
        "test_uses_slow_fixture",
        "test_marked_slow",
        "test_in_slow_directory",
    }
