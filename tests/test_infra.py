"""Validates the files in infra/ with their tools and schemas, without starting any service."""

import json
import os
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "POSTGRES_PASSWORD", "RAY_AUTH_TOKEN")


def run_compose_config(secrets):
    program = shutil.which("docker-compose") or pytest.skip("needs docker-compose on the PATH")
    command = [
        program,
        "--env-file",
        os.devnull,
        "-f",
        ROOT / "infra/compose.yaml",
        "config",
        "--format=json",
    ]
    return subprocess.run(command, env=dict.fromkeys(secrets, "value"), capture_output=True, text=True)


def test_compose_file_is_valid_and_binds_only_loopback():
    process = run_compose_config(SECRETS)
    assert process.returncode == 0, process.stderr
    ports = [
        port
        for service in json.loads(process.stdout)["services"].values()
        for port in service.get("ports", ())
    ]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3


def test_compose_file_builds_its_image_once_and_raises_the_open_file_limit():
    services = json.loads(run_compose_config(SECRETS).stdout)["services"]
    assert [service["image"] for service in services.values() if "build" in service] == ["slimsweep"]
    assert (services["ray"]["image"], services["ray"]["pull_policy"]) == ("slimsweep", "never")
    assert services["ray"]["ulimits"]["nofile"]["soft"] >= 65536


def test_cluster_launcher_logs_in_to_the_registry_and_only_its_workers_select_gpus():
    config = yaml.safe_load((ROOT / "infra/ray-aws.yaml").read_text())
    docker, [login_command] = config["docker"], config["initialization_commands"]
    assert login_command.split()[-1] == docker["image"].partition("/")[0]
    assert "--ulimit nofile=65536:65536" in docker["run_options"]
    assert "--env NVIDIA_VISIBLE_DEVICES=all" in docker["worker_run_options"]
    assert "NVIDIA_VISIBLE_DEVICES=" not in (ROOT / "infra/Dockerfile").read_text()


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_file_requires_each_secret(missing):
    assert missing in run_compose_config(set(SECRETS) - {missing}).stderr


def test_dockerfile_copies_every_package_installs_valid_extras_and_drops_root():
    dockerfile = pytest.importorskip("dockerfile", reason="the Dockerfile parser has no aarch64 wheel")
    steps = {
        step.cmd.upper(): step.original for step in dockerfile.parse_file(str(ROOT / "infra/Dockerfile"))
    }
    assert set(steps) <= {name.upper() for name in dockerfile.all_cmds()}
    assert steps["USER"] == "USER slimsweep"
    extras = (ROOT / "infra/Dockerfile").read_text().partition("/source[")[2].partition("]")[0].split(",")
    assert set(extras) <= set(PROJECT["project"]["optional-dependencies"])
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {f"!{name}" for name in packages} <= set(
        (ROOT / "infra/Dockerfile.dockerignore").read_text().split()
    )


@pytest.mark.slow
def test_kuberay_job_has_valid_pods_and_entrypoint():
    import ray
    import typer

    from slimsweep.cli import app

    job = yaml.safe_load((ROOT / "infra/kuberay-job.yaml").read_text())["spec"]
    cluster = job["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    _, name, *arguments = shlex.split(job["entrypoint"])
    context = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert context.params["out"].startswith("s3://")


@pytest.mark.slow
def test_cluster_launcher_config_matches_ray_schema():
    import jsonschema
    import ray

    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((ROOT / "infra/ray-aws.yaml").read_text()), schema)
