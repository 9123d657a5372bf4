"""The wall time of a sweep through Ray, and its time in each stage.

    python benchmarks/gpu_sweep.py --model yolo11n.yaml --imgsz 416 --data data.yaml --json sweep.json

An architecture YAML is trained first, outside the timing. The base model and the sweep go in a directory
beside the JSON file. A second call resumes both, and adds its time to the sweep's.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import slimsweep
from tracking.storage.sweep_directory import SweepDirectory


def run_cli(*arguments: object) -> float:
    """Run a slimsweep command, and return its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "slimsweep", *map(str, arguments)], check=True)
    return time.perf_counter() - start_time


def summarize_sweep(directory: Path) -> dict[str, Any]:
    stage_seconds: dict[str, float] = defaultdict(float)
    for trial in SweepDirectory(directory).read_trials():
        for stage, seconds in trial.seconds.items():
            stage_seconds[stage] += seconds
    fields = {"trial", "status", "epochs", "map50_95", "test_map50_95", "gflops", "latency_ms", "pareto"}
    return {
        "stage_seconds": stage_seconds,
        "trials": [
            row.model_dump(include=fields) | row.settings for row in slimsweep.results(directory).rows
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--imgsz", type=int, default=640, help="for an architecture YAML")
    parser.add_argument("--set", action="append", default=[], help="a setting, as for `slimsweep run`")
    options = parser.parse_args()
    directory, model = options.json.with_suffix(".work"), options.model
    results: dict[str, Any] = (
        json.loads(options.json.read_text()) if options.json.exists() else {"seconds": 0}
    )
    if model.suffix != ".pt":
        model = directory / "base.pt"
        if not model.exists():
            inputs: tuple[object, ...] = (
                "--model",
                options.model,
                "--data",
                options.data,
                "--imgsz",
                options.imgsz,
            )
            results["base_seconds"] = run_cli("finetune", *inputs, "--out", model)
    settings = (f"--set={setting}" for setting in options.set)
    start_time = time.perf_counter()
    try:
        run_cli("run", "--model", model, "--data", options.data, "--out", directory / "sweep", *settings)
    finally:
        results["seconds"] += time.perf_counter() - start_time
        options.json.write_text(json.dumps(results, indent=1))
    results |= summarize_sweep(directory / "sweep")
    options.json.write_text(json.dumps(results, indent=1))
    stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in results["stage_seconds"].items())
    print(f"The sweep took {results['seconds']:.0f} s. Seconds in its workers: {stages}")


if __name__ == "__main__":
    main()
