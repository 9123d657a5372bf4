"""Runs long benchmark jobs in a process pool, and caches each result so that a benchmark can resume."""

import argparse
import hashlib
import json
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import joblib
import torch

from slimcore.export.conversion import convert_model
from slimcore.files import write_atomically
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target

Result = dict[str, Any]
MEASUREMENT_COUNT = 2


class JobRunner:
    def __init__(self, directory: Path, worker_count: int | None = None) -> None:
        """By default one job runs on each core, or one on the GPU."""
        self.directory = directory
        self.worker_count = worker_count or (1 if torch.cuda.is_available() else joblib.cpu_count())
        cores = max(1, joblib.cpu_count() // self.worker_count)
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(self.worker_count, context, _limit_cores, (cores,))
        self._futures: dict[Path, Future[Result]] = {}
        self._lock = threading.Lock()

    def submit(self, job: Callable[..., Result], **arguments: Any) -> Future[Result]:
        """Call `job(directory, **arguments)`, unless it is cached. The result has a `directory` key."""
        key = hashlib.sha256(json.dumps(arguments, sort_keys=True, default=str).encode()).hexdigest()[:12]
        directory = self.directory / f"{job.__name__}-{key}"
        with self._lock:
            if directory not in self._futures and (directory / "result.json").exists():
                self._futures[directory] = Future()
                self._futures[directory].set_result(json.loads((directory / "result.json").read_text()))
            elif directory not in self._futures:
                self._futures[directory] = self._pool.submit(_run_and_cache, job, directory, arguments)
            return self._futures[directory]

    def run(self, job: Callable[..., Result], **arguments: Any) -> Result:
        return self.submit(job, **arguments).result()


def _limit_cores(cores: int) -> None:
    os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)


def _run_and_cache(job: Callable[..., Result], directory: Path, arguments: dict[str, Any]) -> Result:
    directory.mkdir(parents=True, exist_ok=True)
    start_time = time.monotonic()
    result = job(directory, **arguments) | {
        "directory": str(directory),
        "seconds": time.monotonic() - start_time,
    }
    with write_atomically(directory / "result.json") as temporary_path:
        temporary_path.write_text(json.dumps(result, default=str))
    return result


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments of every resumable benchmark of a model."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "data", "json"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument(
        "--work", type=Path, help="the cache directory (default: the JSON path with suffix .work)"
    )
    return parser


def get_work_directory(options: argparse.Namespace) -> Path:
    return (options.work or options.json.with_suffix(".work")).absolute()


def measure_speedup(
    onnx: Path, reference: Path, measurement_count: int = MEASUREMENT_COUNT, precision: str = "fp32"
) -> float:
    """Return the median speedup of `onnx` in `precision` over `reference` in float32, in interleaved runs."""
    client = TargetClient(Target.parse({"precision": precision}))
    runtime = client.target.runtime
    models = [convert_model(reference, runtime, "fp32"), convert_model(onnx, runtime, precision)]
    measurements = (client.measure_converted_models(models) for _ in range(measurement_count))
    return statistics.median(
        measurement.base_median_ms / measurement.median_ms for measurement in measurements
    )
