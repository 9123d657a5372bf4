"""Sweeps on several Ray nodes that share no directory, with S3 and MLflow on PostgreSQL."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import slimsweep
from tests.conftest import SHORT_BENCHMARK_CLI
from tracking.storage.path import StoragePath
from tracking.storage.sweep_directory import SweepDirectory, SweepLockedError

pytestmark = pytest.mark.starts_ray

SHORT_SWEEP_FLAGS = ["search.sparsity=0", "search.criterion=gamma", "stop_early=false", "prune.measure=flops"]
SHORT_SWEEP_FLAGS = [
    f"--set={setting}" for setting in (*SHORT_SWEEP_FLAGS, "search.ratio={low: 0.2, high: 0.6}")
]


def list_finetuning_trials(out):
    return [
        trial
        for trial in SweepDirectory(out).read_trials()
        if trial.status == "running" and trial.curves.get("finetune")
    ]


def test_job_survives_node_loss_and_an_outage_and_is_released_from_another_machine(
    s3_uri,
    s3_server,
    mlflow_on_postgres,
    ray_cluster,
    trained_checkpoint_path,
    get_dataset_path,
    run_cli,
    start_process,
    tmp_path,
    monkeypatch,
):
    from mlflow import MlflowClient

    data = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "data")
    (StoragePath.from_uri(s3_uri) / "best.pt").write(trained_checkpoint_path.read_bytes())
    ray_cluster.start_head()
    nodes = [ray_cluster.add_node(name, cpus=1, hidden=data) for name in "ab"]
    run = [
        sys.executable,
        "-P",
        *SHORT_BENCHMARK_CLI,
        "run",
        "--model",
        f"{s3_uri}/best.pt",
        "--out",
        s3_uri,
        *SHORT_SWEEP_FLAGS,
    ]
    run += ["--data", f"{data}/data.yaml", "--trials=2", "--set=finetune.epochs=24"]
    run += [f"--set=tracking.uri={mlflow_on_postgres.uri}"]
    address = f"--address=http://127.0.0.1:{ray_cluster.dashboard}"
    job = start_process("job", "submit", address, "--", *run, program=("-m", "ray.scripts.scripts"))
    job.wait_until(lambda: len(list_finetuning_trials(s3_uri)) == 2)
    nodes[1].kill()
    with pytest.raises(SweepLockedError), SweepDirectory(s3_uri).lock():
        pass
    assert list_finetuning_trials(s3_uri)
    for action in ("kill", "start"):
        for server in (s3_server, mlflow_on_postgres):
            getattr(server, action)()
    output = job.communicate(timeout=300)[0]
    assert job.returncode == 0, output
    assert "2 at a time" in output
    assert "died. The trial resumes" in output
    assert [row.is_measured for row in slimsweep.results(s3_uri).rows] == [True] * 3, output
    assert "The worker of" in SweepDirectory(s3_uri).driver_log.read().decode()
    for name in "ab":
        assert len(list((ray_cluster.directory / name / "slimsweep/images").rglob("*.jpg"))) == 96 + 32 + 16
    client = MlflowClient(mlflow_on_postgres.uri)
    runs = client.search_runs([client.get_experiment_by_name("my sweep").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 4

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "laptop"))
    assert "t002" in slimsweep.report(s3_uri).read_text()
    picked = json.loads(run_cli("pick", s3_uri, "--max-map-drop=1", "--json").stdout)
    release_flags = ["--max-map-drop=1", "--allow-base", "--out", tmp_path / "release"]
    assert (
        "models:/my-sweep/1" in run_cli("release", s3_uri, *release_flags, program=SHORT_BENCHMARK_CLI).stdout
    )
    assert (tmp_path / "release/model.pt").read_bytes() == (
        StoragePath.from_uri(s3_uri) / picked["weights"]
    ).read()
    assert shlex.quote(s3_uri) in (tmp_path / "release/MODEL_CARD.md").read_text()


DECLARED_GPUS_SCRIPT = """
import os, ray, sweeps.execution.tune_adapter, tracking.storage.lease
from pathlib import Path
from slimsweep.cli import main

class Worker(sweeps.execution.tune_adapter.TrialTrainable):
    def setup(self, *arguments, **kwargs):
        import torch
        from slimcore.hardware import Hardware
        context = ray.get_runtime_context()
        assert "AWS_SECRET_ACCESS_KEY" not in str(context.runtime_env)
        (Path.home() / f"gpu {os.environ['CUDA_VISIBLE_DEVICES']} of {context.get_node_id()}").touch()
        acquire = Hardware.acquire
        Hardware.acquire = lambda _, cores: acquire("cpu", cores)
        torch.cuda.set_per_process_memory_fraction = float
        super().setup(*arguments, **kwargs)

sweeps.execution.tune_adapter.TrialTrainable = Worker
tracking.storage.lease.HEARTBEAT_INTERVAL_S = 0.5
main()
"""


def upload_directory(directory, uri):
    for file in directory.rglob("*.*"):
        (StoragePath.from_uri(uri) / str(file.relative_to(directory))).write(file.read_bytes())


def test_autoscaler_adds_gpus_and_a_driver_killed_on_s3_loses_no_result(
    s3_uri, ray_cluster, trained_checkpoint_path, get_dataset_path, start_process
):
    """The GPUs are only declared, so the trials that are placed on them compute on the CPU."""
    upload_directory(get_dataset_path("detect").parent, f"{s3_uri}/data")
    ray_cluster.start_autoscaling(CPU=1, GPU=1)
    arguments = [
        "run",
        "--model",
        trained_checkpoint_path,
        "--data",
        f"{s3_uri}/data/data.yaml",
        "--out",
        f"{s3_uri}/out",
        *SHORT_SWEEP_FLAGS,
    ]
    arguments += ["--set=finetune.epochs=8", "--set=resources={cpus: 1, gpus: 1, parallel: 2}"]
    arguments += ["--trials=3", "--address", ray_cluster.address]

    def get_end_times():
        return {
            trial.id: trial.ended for trial in SweepDirectory(f"{s3_uri}/out").read_trials() if trial.ended
        }

    driver = start_process(*arguments, program=("-c", DECLARED_GPUS_SCRIPT))
    driver.wait_until(
        lambda: len(get_end_times()) >= 2 and len(list((ray_cluster.directory / "head").glob("gpu 0 *"))) == 2
    )
    driver.kill()
    assert "2 at a time, each with 1 CPU and 1 GPU" in driver.communicate()[0]
    before = get_end_times()
    assert len(before) < 4
    driver = start_process(*arguments, program=("-c", DECLARED_GPUS_SCRIPT))
    output = driver.communicate(timeout=300)[0]
    assert driver.returncode == 0, output
    assert before.items() <= get_end_times().items()
    assert [row.is_measured for row in slimsweep.results(f"{s3_uri}/out").rows] == [True] * 4


OFF_MAIN_THREAD_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from slimsweep.cli import main
ThreadPoolExecutor().submit(main).result()
"""


def test_worker_death_and_ctrl_c_lose_no_trial_on_an_existing_cluster(
    start_process, trained_checkpoint_path, get_dataset_path, tmp_path
):
    import ray

    from sweeps.execution import cluster

    def list_workers():
        # A worker has the first process title during a call, and the second between calls.
        titles = ("ray::_Inner", "ray::TrialTrain")
        return [p for p in psutil.Process().children(recursive=True) if p.name().startswith(titles)]

    with cluster.connect_cluster(None):
        arguments = [
            "run",
            "--model",
            trained_checkpoint_path,
            "--data",
            get_dataset_path("detect"),
            "--out",
            tmp_path,
            *SHORT_SWEEP_FLAGS,
        ]
        arguments += [
            "--trials=1",
            "--set=finetune.epochs=32",
            "--address",
            ray.get_runtime_context().gcs_address,
        ]
        # Ray gives its head this resource.
        targets = "{head: {resource: 'node:__internal_head__'}, intel: {runtime: openvino}}"
        arguments += [f"--set=targets={targets}", "--set=resources={cpus: 1, parallel: 1}"]
        driver = start_process(*arguments)
        [first] = driver.wait_until(lambda: list_finetuning_trials(tmp_path))
        [worker] = list_workers()
        worker.kill()
        driver.wait_until(
            lambda: any(trial.started > first.started for trial in list_finetuning_trials(tmp_path))
        )
        [worker] = list_workers()
        driver.send_signal(signal.SIGINT)
        output = driver.communicate(timeout=120)[0]
        assert driver.returncode == 130
        assert "The worker of t001 died" in output
        assert "Run the same command to resume" in output
        assert "Traceback" not in output
        assert psutil.wait_procs([worker], timeout=60)[1] == []
        driver = start_process(*arguments, program=("-c", OFF_MAIN_THREAD_SCRIPT))
        output = driver.communicate(timeout=300)[0]
        assert driver.returncode == 0, output
        assert not [job for job in ray._private.state.jobs() if "--trials" in job["Entrypoint"]]
    rows = slimsweep.results(tmp_path).rows
    assert [(row.is_measured, row.target, list(row.elsewhere)) for row in rows] == [
        (True, "head", ["intel"])
    ] * 2


SIGTERM_HANDLER_SCRIPT = """
import signal
from sweeps.execution import cluster
signal.signal(signal.SIGTERM, lambda *_: print("handled by the caller", flush=True))
with cluster.connect_cluster(None):
    signal.raise_signal(signal.SIGTERM)
    input()
"""


def test_sigterm_stops_cleanly_and_next_run_removes_what_sigkill_left(
    start_process, trained_checkpoint_path, get_dataset_path, tmp_path
):
    def find_agents(driver):
        return [child for child in driver.children(recursive=True) if child.name().endswith("Agent")]

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    killed = start_process(program=("-c", SIGTERM_HANDLER_SCRIPT), stdin=subprocess.PIPE)
    assert killed.stdout.readline() == "handled by the caller\n"
    agents = killed.wait_until(lambda: find_agents(killed))
    abandoned_scratch = Path(agents[0].cwd())
    for agent in agents:
        agent.suspend()  # Otherwise it would exit by itself after a minute.
    killed.kill()
    killed.wait()

    arguments = [
        "--model",
        trained_checkpoint_path,
        "--data",
        get_dataset_path("detect"),
        "--out",
        tmp_path,
        *SHORT_SWEEP_FLAGS,
    ]
    arguments += ["--trials=1", "--set=finetune.epochs=200", "--set=resources={cpus: 1, parallel: 1}"]
    driver = start_process("run", *arguments, start_new_session=True)
    driver.wait_until(lambda: list_finetuning_trials(tmp_path))
    assert not abandoned_scratch.exists()
    assert not any(map(is_alive, agents))

    children, scratch = driver.children(recursive=True), Path(find_agents(driver)[0].cwd())
    [raylet] = [child for child in children if child.name() == "raylet"]
    assert os.getpgid(raylet.pid) != driver.pid
    # `timeout` signals the process, and then its group.
    driver.terminate()
    os.killpg(driver.pid, signal.SIGTERM)
    output = driver.communicate(timeout=120)[0]
    assert driver.returncode == 143, output
    assert output.splitlines()[-1] == "Interrupted. Run the same command to resume.", output
    assert "Traceback" not in output
    assert not scratch.exists()
    assert not any(map(is_alive, psutil.wait_procs(children, timeout=5)[1]))
    assert [trial.status for trial in SweepDirectory(tmp_path).read_trials()] == ["complete", "running"]


def test_dataset_on_s3_equals_the_local_one_and_follows_its_changes(
    s3_uri, trained_checkpoint_path, get_dataset_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    local, remote = get_dataset_path("detect").parent, StoragePath.from_uri(s3_uri)
    upload_directory(local, s3_uri)
    report = slimsweep.check(model=trained_checkpoint_path, data=f"{s3_uri}/data.yaml")
    assert report.splits == slimsweep.check(model=trained_checkpoint_path, data=local / "data.yaml").splits
    cached_file = Path(report.data_root, "images/val/00000.jpg")
    inode = cached_file.stat().st_ino
    (remote / "images/train/00000.jpg").delete()
    (remote / "labels/val/00000.txt").write(b"")
    changed = slimsweep.check(model=trained_checkpoint_path, data=f"{s3_uri}/data.yaml").splits
    assert (changed["train"].images, changed["val"].backgrounds, cached_file.stat().st_ino) == (95, 1, inode)


def test_repeated_out_of_memory_kills_end_in_a_one_line_error(
    trained_checkpoint_path, get_dataset_path, run_cli, tmp_path
):
    arguments = [
        "--model",
        trained_checkpoint_path,
        "--data",
        get_dataset_path("detect"),
        "--out",
        tmp_path,
        *SHORT_SWEEP_FLAGS,
    ]
    environment = os.environ | {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}
    process = run_cli("run", *arguments, "--set=resources.parallel=1", status=1, env=environment, timeout=180)
    assert process.stdout.count("The worker of base died") == 2
    assert (
        process.stderr.splitlines()[-1]
        == "Error: The base model failed (its worker died: it ran out of memory)"
    )


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to mount a small disk")
def test_full_disk_ends_the_sweep_with_its_cause_and_loses_nothing(
    trained_checkpoint_path, get_dataset_path, run_cli, start_process, tmp_path
):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", tmp_path], check=True)
    try:
        arguments = [
            "run",
            "--model",
            trained_checkpoint_path,
            "--data",
            get_dataset_path("detect"),
            "--out",
            tmp_path / "out",
            *SHORT_SWEEP_FLAGS,
        ]
        arguments += ["--trials=2", "--set=finetune.epochs=6", "--set=resources.parallel=1"]
        driver = start_process(*arguments)
        driver.wait_until(lambda: len(SweepDirectory(tmp_path / "out").read_trials()) == 3)
        finished = SweepDirectory(tmp_path / "out").read_trials()[1]
        # A trial's record still fits, but no model does.
        while driver.poll() is None:
            with contextlib.suppress(OSError), (tmp_path / "filler").open("ab", buffering=0) as filler:
                filler.write(bytes(max(0, shutil.disk_usage(tmp_path).free - 100_000)))
            time.sleep(0.05)
        output = driver.communicate()[0]
        assert driver.returncode == 1
        assert "No space left on device" in output.splitlines()[-1]
        assert "Traceback" not in output
        (tmp_path / "filler").unlink()
        run_cli(*arguments)
        assert [row.is_measured for row in slimsweep.results(tmp_path / "out").rows] == [True] * 3
        assert SweepDirectory(tmp_path / "out").read_trials()[1].ended == finished.ended
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
