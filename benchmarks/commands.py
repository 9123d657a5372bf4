"""Measures the duration of each command and of its Python function, on small and on large inputs.

    python benchmarks/commands.py --model best.pt --data data.yaml --sweep runs/ships --json commands.json

The small inputs are the arguments: a detection model, its dataset and a finished sweep. The large inputs are
generated from them: many images, many trials, and 80 classes on 640 px frames. A command's duration is the
minimum over `--repeats` processes. A function is called in this process, so its duration excludes imports.
"""

import argparse
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import joblib
import large_inputs
import psutil

import slimsweep
from slimcore.yolo import checkpoint
from tracking.storage.sweep_directory import SweepDirectory

COMMAND = [sys.executable, "-P", "-m", "slimsweep"]
MAX_REPEATED_SECONDS = 10
"""A longer measurement is not repeated."""
SHORT_SWEEP_SETTINGS = (
    "finetune.epochs=1",
    "search.sparsity=0",
    "search.criterion=gamma",
    "stop_early=false",
)
Case = tuple[str, str, list[Any], dict[str, Any]]
"""A label, the command, its arguments and its flags."""


def iterate_cases(options: argparse.Namespace, work_directory: Path) -> Iterator[Case]:
    small = {"model": options.model, "data": options.data}
    many_class_directory = options.json.with_suffix(".work").absolute() / "many-classes"
    large = large_inputs.generate_many_class_inputs(many_class_directory, **small)
    many_class_sweep = many_class_directory / "sweep"
    if not (many_class_sweep / "report.html").exists():
        settings = (*SHORT_SWEEP_SETTINGS, "search.ratio=0.3", "min_baseline_score=0")
        flags = [f"--set={setting}" for setting in (*settings, f"imgsz={large_inputs.FRAME_SIZE}")]
        run_command("run", *flags, **large, out=many_class_sweep, trials=1)
    sweeps = {
        "small": shutil.copytree(options.sweep, work_directory / "sweep"),
        "large": large_inputs.generate_sweep(work_directory / "trials", many_class_sweep, options.trials),
    }
    for size, directory in sweeps.items():
        yield f"status, {size}", "status", [directory], {}
        yield f"pick, {size}", "pick", [directory], {"max_map_drop": 0.02}
        yield f"report, {size}", "report", [directory], {}
    yield "check, many images", "check", [], small | {"data": generate_large_dataset(options, options.images)}
    output = {"out": work_directory / "out.pt", "overwrite": True}
    for size, inputs, directory in (("small", small, sweeps["small"]), ("large", large, many_class_sweep)):
        release_flags = {"out": work_directory / "release", "overwrite": True, "trial": "t001"}
        yield f"release, {size}", "release", [directory], release_flags
        yield f"check, {size}", "check", [], inputs
        yield f"latency, {size}", "latency", [inputs["model"]], {}
        yield f"prune, {size}", "prune", [], {"model": inputs["model"]} | output
        yield f"Fisher step, {size}", "prune", [], inputs | output | {"criterion": "fisher", "ratio": 0.1}
        yield f"sparsify, {size}", "sparsify", [], inputs | output | {"epochs": 1}
        yield f"finetune, {size}", "finetune", [], inputs | output | {"epochs": 1}


def generate_large_dataset(options: argparse.Namespace, image_count: int) -> Path:
    model = checkpoint.load_checkpoint(options.model)
    directory = options.json.with_suffix(".work").absolute() / f"{image_count}-images"
    return large_inputs.generate_dataset(directory, image_count, model.model.names)


def measure_seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
        if durations[-1] > MAX_REPEATED_SECONDS:
            break
    return min(durations)


def build_command_line(name: str, *arguments: Any, **flags: Any) -> list[str]:
    command_line = [*COMMAND, name, *map(str, arguments)]
    for key, value in flags.items():
        flag = f"--{key.replace('_', '-')}"
        command_line.append(flag if value is True else f"{flag}={value}")
    return command_line


def run_command(name: str, *arguments: Any, **flags: Any) -> None:
    subprocess.run(build_command_line(name, *arguments, **flags), check=True, stdout=subprocess.DEVNULL)


def measure_concurrent_commands(options: argparse.Namespace, directory: Path) -> dict[str, float]:
    """Return the duration of two simultaneous fine-tunes, by default and with half of the cores each."""

    def run_pair(**flags: Any) -> None:
        flags |= {"model": options.model, "data": options.data, "epochs": 1, "overwrite": True}
        with ThreadPoolExecutor(2) as threads:
            list(
                threads.map(
                    lambda name: run_command("finetune", out=directory / name, **flags), ("a.pt", "b.pt")
                )
            )

    return {
        "default": round(measure_seconds(run_pair), 2),
        "half of the cores": round(
            measure_seconds(lambda: run_pair(threads=max(1, joblib.cpu_count() // 2))), 2
        ),
    }


def measure_startup(options: argparse.Namespace, out: Path) -> dict[str, float]:
    """Return the duration of preflight, and the seconds from its end to the first training step."""
    durations, start_time = {}, time.perf_counter()
    arguments = build_command_line("run", model=options.model, data=options.data, out=out)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as sweep:
        for line in sweep.stdout or ():
            if line.startswith("Plan"):
                durations["run, preflight"] = time.perf_counter() - start_time
            elif line.split()[1:2] in (["sparse"], ["finetune"]) and len(durations) == 1:
                durations["run, then to the first step"] = (
                    time.perf_counter() - start_time - durations["run, preflight"]
                )
                sweep.send_signal(signal.SIGINT)
    return durations


def measure_ui_startup(directory: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = build_command_line("ui", directory, port=listener.getsockname()[1])
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        duration = measure_seconds(lambda: next(line for line in server.stdout or () if "http://" in line))
        server.send_signal(signal.SIGINT)
    return duration


def measure_latency_spread(options: argparse.Namespace, out: Path) -> dict[str, float]:
    """Return the relative range of ten latency measurements, taken while trials train on every core."""
    base, *pruned_models = (
        options.sweep / t.onnx for t in SweepDirectory(options.sweep).read_trials() if t.onnx
    )
    model = min(pruned_models, key=os.path.getsize)
    arguments = build_command_line("run", "--set=drafts=0", model=options.model, data=options.data, out=out)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as sweep:
        training = (line for line in sweep.stdout or () if line.split()[1:2] == ["finetune"])
        for _ in range(2):
            next(training)
        measurements = []
        for _ in range(10):
            measurements.append(slimsweep.latency(model, base=base))
            time.sleep(1)
        sweep.send_signal(signal.SIGINT)
        sweep.communicate()
    metrics = {
        "median_ms": [measurement.median_ms for measurement in measurements],
        "share": [measurement.latency_ratio for measurement in measurements],
    }
    return {name: round(max(values) / min(values) - 1, 3) for name, values in metrics.items()}


def measure_worker_megabytes(options: argparse.Namespace, data: Path, out: Path, trials: int) -> list[int]:
    """Return the single worker's peak private memory in each trial, which excludes the image cache."""
    flags = [f"--set={setting}" for setting in (*SHORT_SWEEP_SETTINGS, f"resources.cpus={os.cpu_count()}")]
    peaks: dict[int, int] = {}
    arguments = build_command_line("run", *flags, model=options.model, data=data, out=out, trials=trials)
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL) as sweep:
        while sweep.poll() is None:
            started_count = len(list(out.glob("trials/t*.json")))
            peaks[started_count] = max(
                peaks.get(started_count, 0), *map(_get_private_megabytes, sweep.children(recursive=True)), 0
            )
            time.sleep(0.25)
    return [peaks[started_count] for started_count in sorted(peaks) if started_count]


def _get_private_megabytes(process: psutil.Process) -> int:
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return (memory.rss - memory.shared) // 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "data", "sweep", "json"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--images", type=int, default=15_000)
    parser.add_argument("--trials", type=int, default=1_000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument(
        "--only", default="", help="run only the measurements whose labels match this pattern"
    )
    options = parser.parse_args()
    # Subprocesses are stopped with SIGINT, which they would ignore if this script ran in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    results: dict[str, Any] = json.loads(options.json.read_text()) if options.json.exists() else {}

    def record_measurement(label: str, measure: Callable[[], Any]) -> None:
        if re.match(options.only, label):
            results[label] = measure()
            print(f"{label:28} {json.dumps(results[label])}", flush=True)
            options.json.write_text(json.dumps(results, indent=1))

    def measure_command_and_function(
        name: str, arguments: list[Any], flags: dict[str, Any]
    ) -> dict[str, float]:
        process = functools.partial(run_command, name, *arguments, **flags)
        function = functools.partial(getattr(slimsweep, name), *arguments, **flags)
        # The first check of a dataset fills the cache that later checks read.
        first = {"first": measure_seconds(process)} if name == "check" else {}
        times = {
            "command": measure_seconds(process, options.repeats),
            "function": measure_seconds(function, 2),
        }
        return {label: round(duration, 2) for label, duration in (first | times).items()}

    with tempfile.TemporaryDirectory() as scratch:
        work_directory = Path(scratch)
        os.environ["XDG_CACHE_HOME"] = str(work_directory / "cache")
        record_measurement("help", lambda: round(measure_seconds(lambda: run_command("--help"), 5), 2))
        for label, name, arguments, flags in iterate_cases(options, work_directory):
            record_measurement(label, functools.partial(measure_command_and_function, name, arguments, flags))
        record_measurement("two at once", lambda: measure_concurrent_commands(options, work_directory))
        record_measurement("ui", lambda: round(measure_ui_startup(work_directory / "sweep"), 2))
        record_measurement("run", lambda: measure_startup(options, work_directory / "run"))
        record_measurement(
            "spread of timings", lambda: measure_latency_spread(options, work_directory / "steady")
        )
        record_measurement(
            "memory by trial",
            lambda: measure_worker_megabytes(options, options.data, work_directory / "many", 12),
        )
        for image_count in (options.images // 10, options.images):
            data = generate_large_dataset(options, image_count)
            record_measurement(
                f"memory, {image_count} images",
                functools.partial(
                    measure_worker_megabytes, options, data, work_directory / str(image_count), 1
                ),
            )


if __name__ == "__main__":
    main()
