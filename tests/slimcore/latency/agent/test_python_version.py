"""The agent runs on Python 3.8. Ruff checks its syntax, but not what a module evaluates on import."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from slimcore.latency import agent

IMPORT_SCRIPT = """
import importlib, pathlib, sys, types
from unittest import mock
package_directory = pathlib.Path(sys.argv[1])
for name, path in {"slimcore": package_directory, "slimcore.latency": package_directory / "latency"}.items():
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(path)]
for name in "numpy onnxruntime openvino ncnn ai_edge_litert ai_edge_litert.interpreter".split():
    sys.modules[name] = mock.MagicMock()
for path in package_directory.glob("latency/agent/[a-z]*.py"):
    importlib.import_module("slimcore.latency.agent." + path.stem)
    print(path.stem)
"""
"""The runtimes are mocks, as they are not installed for that interpreter."""


def test_every_agent_module_imports_on_python_3_8():
    program = shutil.which("python3.8") or pytest.skip("needs python3.8 on the PATH")
    # With pyenv, `program` is a shim that runs only a selected version.
    environment = os.environ | {"PYENV_VERSION": "3.8"}
    if subprocess.run([program, "--version"], env=environment, capture_output=True).returncode:
        pytest.skip("python3.8 does not start")
    package_directory = Path(agent.__file__).parents[2]
    process = subprocess.run(
        [program, "-I", "-B", "-c", IMPORT_SCRIPT, package_directory],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert {"main", "frames"} <= set(process.stdout.split())
