"""Whether the driver keeps many slots busy, and what a trial costs it as their number grows.

    python benchmarks/scale.py --sweep runs/ships --json scale.json --faster 10

The driver, search, scheduler, stage cache, records, report, MLflow and Ray are the real ones. In place of
its work, each stage sleeps for as long as it took in a recorded sweep, over `--faster`. A slot is busy only
inside a stage that it computes, from the start of the first trial to the end of the last. Workers are warm
by then. Latency measurements pause no slot, as on a cluster of GPUs. Each slot needs about 0.6 GB of memory.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from replay import Recording, replay_trials

import slimsweep
from sweeps.execution import cluster
from sweeps.planning.resources import NodeResources
from tracking.storage.sweep_directory import SweepDirectory


def run_benchmark(options: argparse.Namespace, trials: int) -> dict[str, Any]:
    recording, process = Recording(options.sweep, options.faster), psutil.Process()
    samples: list[tuple[float, float, int]] = []

    def sample_usage() -> None:
        while True:
            samples.append((time.time(), time.process_time(), process.memory_info().rss))
            time.sleep(0.5)

    with (
        tempfile.TemporaryDirectory() as directory,
        replay_trials(recording, options.slots, Path(directory, "workers")),
        mock.patch.object(
            cluster, "detect_local_resources", return_value=NodeResources(cpus=options.slots, gpus=0)
        ),
        cluster.connect_cluster(None),
    ):
        threading.Thread(target=sample_usage, daemon=True).start()
        settings = {
            "imgsz": recording.sweep.imgsz,
            "resources.cpus": 1,
            "finetune.epochs": len(recording.complete_trials[0].curves["finetune"]),
        }
        inputs: dict[str, Any] = {"model": recording.sweep.model, "data": recording.sweep.data}
        slimsweep.run(out=directory, trials=trials, settings=settings, quiet=True, **inputs)
        exit_time = time.time()
        records = [trial for trial in SweepDirectory(directory).read_trials() if trial.is_searched]
    start_time, end_time = min(trial.started for trial in records), max(trial.ended or 0 for trial in records)
    cpu_times = [cpu for sample_time, cpu, _ in samples if sample_time >= start_time]
    busy_s = sum(
        seconds for trial in records for stage, seconds in trial.seconds.items() if stage != "starting"
    )
    slot_s = options.slots * (end_time - start_time)
    occupied_s = sum((trial.ended or 0) - trial.started for trial in records)
    drain_s = sum(
        end_time - ended for ended in sorted(trial.ended or 0 for trial in records)[-options.slots :]
    )
    return {
        "trials": trials,
        "complete": sum(trial.status == "complete" for trial in records),
        "seconds": end_time - start_time,
        "busy": busy_s / slot_s,
        "idle_within_trials": (occupied_s - busy_s) / slot_s,
        "idle_between_trials": (slot_s - occupied_s - drain_s) / slot_s,
        "idle_after_last_start": drain_s / slot_s,
        "driver_cpu_seconds_per_trial": (cpu_times[-1] - cpu_times[0]) / trials,
        "driver_megabytes": max(rss for *_, rss in samples) // 10**6,
        "closing_seconds": exit_time - end_time,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sweep", type=Path, required=True)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--trials", type=int, nargs="+", default=[100, 1000])
    parser.add_argument(
        "--faster", type=float, default=1, help="above 1, the driver has less time for a trial"
    )
    options, results = parser.parse_args(), []
    trial_s = statistics.mean(sum(trial.seconds.values()) for trial in Recording(options.sweep, 1).trials)
    minutes = sum(options.trials) * trial_s / options.faster / options.slots / 60
    print(
        f"About {minutes:.0f} min of trials, plus the start of {options.slots} workers for each run",
        flush=True,
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for trials in options.trials:
            results.append(pool.submit(run_benchmark, options, trials).result())
            print(results[-1], flush=True)
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
