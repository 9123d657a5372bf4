"""The Makefile's installation targets and their scripts. Nothing is downloaded."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
create_venv = runpy.run_path(str(ROOT / "infra/create_venv.py"))["create_venv"]
pin_versions = runpy.run_path(str(ROOT / "infra/pin_versions.py"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the files that installation reads, as the working directory."""
    shutil.copytree(ROOT / "infra", tmp_path / "infra")
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_pins():
    return dict(line.split("==") for line in Path("constraints.txt").read_text().splitlines()[1:])


def read_caps():
    lines = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    return {Requirement(line).name: line.partition("<=")[2] for line in lines if "<=" in line}


def run_make(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    command = ["make", f"PYTHON={sys.executable}", "VENV=.venv", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_constraints_are_portable_pins_that_satisfy_every_requirement(project):
    pins = read_pins()
    for name, version in pins.items():
        assert re.fullmatch(r"[a-z0-9-]+==[\w.]+", f"{name}=={version}")
        assert not re.search("nvidia|cuda|triton|slimsweep", name)
    for requirement in pin_versions["read_requirements"]():
        assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)])
    assert read_caps().items() <= pins.items()


def test_image_and_ci_install_with_the_constraints_and_the_projects_python():
    dockerfile = (ROOT / "infra/Dockerfile").read_text()
    assert dockerfile.count("pip install") == dockerfile.count("--constraint /source/constraints.txt") > 0
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-" in dockerfile
    assert "!constraints.txt" in (ROOT / "infra/Dockerfile.dockerignore").read_text().split()
    ci_script = (ROOT / ".ci/run").read_text()
    assert "\nmake install\n" in ci_script
    assert "pip " not in ci_script


def test_list_uncapped_drops_caps_and_keeps_floors_and_extras(project, capsys):
    Path("pyproject.toml").write_text(
        '[project]\nname = "example"\ndependencies = ["ray[tune]>=2,<=2.5"]\n'
        '[project.optional-dependencies]\ncloud = ["boto3"]\n'
        'other = ["x"]\ndev = ["example[cloud]", "pytest"]'
    )
    pin_versions["list_uncapped"]()
    assert capsys.readouterr().out.split() == ["ray[tune]>=2", "pytest", "boto3"]


def test_write_pins_records_installed_versions_and_raises_caps(project):
    original_caps = read_caps()
    Path("pyproject.toml").write_text(re.sub(r"<=[\d.]+", "<=0.1", Path("pyproject.toml").read_text()))
    Path("constraints.txt").write_text("obsolete==1\n")
    pin_versions["write_pins"]()
    assert read_caps() == {name: metadata.version(name).partition("+")[0] for name in original_caps}
    pins = read_pins()
    assert read_caps().items() <= pins.items()
    assert {"pip", "hatchling", "sympy", "aiohttp"} <= set(pins)
    assert not re.search("obsolete|nvidia|cuda|triton|slimsweep", " ".join(pins))


def test_collect_installed_versions_omits_the_cuda_build(tmp_path, monkeypatch):
    (tmp_path / "example-1.0.dist-info").mkdir()
    (tmp_path / "example-1.0.dist-info/METADATA").write_text(
        "Name: example\nVersion: 1.0+cu126\nRequires-Dist: nvidia-cublas-cu12==12.6\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert pin_versions["collect_installed_versions"]([Requirement("example")]) == {"example": "1.0"}


@pytest.mark.parametrize("path", [".venv", ".venv/lib/data", ".venv/.hidden"])
def test_install_refuses_a_path_that_is_not_a_virtual_environment(project, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("user data")
    result = run_make("install")
    assert result.returncode != 0
    assert ".venv exists and is not a virtual environment" in result.stderr
    assert Path(path).read_text() == "user data"


@pytest.mark.parametrize("interpreter", ["#!/bin/sh\necho cpython-312-x86_64-linux-gnu", None])
def test_create_venv_replaces_another_or_a_missing_python(tmp_path, monkeypatch, interpreter):
    monkeypatch.setattr(venv.EnvBuilder, "_setup_pip", lambda *_: None)
    (tmp_path / "lib/python3.12").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "pyvenv.cfg").write_text("version = 3.12.0\n")
    (tmp_path / "notes.txt").write_text("user data")
    if interpreter is None:
        (tmp_path / "bin/python").symlink_to("uninstalled")
    else:
        (tmp_path / "bin/python").write_text(interpreter)
        (tmp_path / "bin/python").chmod(0o755)
    create_venv(tmp_path)
    output = subprocess.check_output([tmp_path / "bin/python", "-c", "import sys; print(sys.version)"])
    assert output.decode().strip() == sys.version
    assert not (tmp_path / "lib/python3.12").exists()
    assert (tmp_path / "notes.txt").read_text() == "user data"


@pytest.fixture
def pip_log(project):
    """The arguments of each call to a fake pip, in an environment that sees this one's other packages."""
    venv.create(".venv", symlinks=True)
    [site_packages] = Path(".venv/lib").glob("*/site-packages")
    (site_packages / "parent.pth").write_text(str(metadata.distribution("pytest").locate_file("")))
    (site_packages / "pip").mkdir()
    (site_packages / "pip/__init__.py").touch()
    (site_packages / "pip/__main__.py").write_text(
        "import sys; print(*sys.argv[1:], file=open('pip.log', 'a'))"
    )
    return project / "pip.log"


def test_install_runs_pip_with_the_constraints_only_when_an_input_changed(pip_log):
    assert run_make("install").returncode == 0
    calls = pip_log.read_text().splitlines()
    assert calls
    assert all("--constraint constraints.txt" in call for call in calls)
    assert run_make("install").returncode == 0
    assert pip_log.read_text().splitlines() == calls
    assert run_make("install", "--what-if=constraints.txt").returncode == 0
    assert pip_log.read_text().splitlines() == calls * 2


@pytest.mark.parametrize("tests_pass", [False, True])
def test_upgrade_rewrites_the_constraints_only_after_the_contract_tests_pass(pip_log, tests_pass):
    Path("constraints.txt").write_text("# header\nobsolete==1\n")
    Path(".venv/.installed").touch()
    Path("wrap").write_text(f'echo "$@" >> wrap.log; exit {0 if tests_pass else 1}')
    result = run_make("upgrade", "WRAP=sh wrap")
    assert (result.returncode == 0) == tests_pass, result.stderr
    assert ("obsolete" not in read_pins()) == tests_pass
    assert Path(".venv/.installed").exists() == tests_pass
    [wrapped_command] = Path("wrap.log").read_text().splitlines()
    assert "-m pytest" in wrapped_command


def test_supported_ranges_include_the_versions_of_gpu_images(project):
    specifiers = {item.name: item.specifier for item in pin_versions["read_requirements"]()}
    for name, version in {"torch": "2.11.0+cu128", "onnxruntime": "1.30.0", "onnx": "1.23.0"}.items():
        assert specifiers[name].contains(version)
