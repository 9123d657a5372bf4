"""Compares the default sampler with Optuna's, in real sweeps with the same number of trials.

    python benchmarks/samplers.py --model best.pt --data data.yaml --json samplers.json

Drafts and the extension of the pick are off, so the sweeps differ only in the settings that they sample.
Each is scored by its hypervolume, as in benchmarks/sweep.py, and by its best speedup within each drop.
Latencies are measured again after the sweeps. The benchmark resumes from `--work`.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import moocore
from jobs import Result, create_argument_parser, get_work_directory, measure_speedup
from sweep import REFERENCE_DROP

from tracking.storage.sweep_directory import SweepDirectory

REPORTED_DROPS = (0.01, 0.02, 0.05)


def run_sweep(options: argparse.Namespace, out: Path, sampler: str, seed: int) -> None:
    settings = [f"sampler={sampler}", f"train.seed={seed}", "drafts=0", "extend_pick=false", *options.set]
    arguments = [f"--model={options.model}", f"--data={options.data}", f"--trials={options.trials}"]
    arguments += [f"--set={setting}" for setting in settings]
    subprocess.run([sys.executable, "-m", "slimsweep", "run", f"--out={out}", *arguments], check=True)


def score_sweep(directory: Path) -> Result:
    trials = SweepDirectory(directory).read_trials()
    base = trials[0]
    assert base.measures
    assert base.onnx
    models: list[Result] = [
        {
            "settings": trial.settings,
            "drop": base.measures.val.map50_95 - trial.measures.val.map50_95,
            "speedup": measure_speedup(directory / trial.onnx, directory / base.onnx, measurement_count=1),
        }
        for trial in trials
        if trial.measures and trial.onnx
    ]
    points = [[-model["drop"], math.log(model["speedup"])] for model in models]
    return {
        "hypervolume": moocore.hypervolume(points, ref=[-REFERENCE_DROP, 0], maximise=True),
        "speedups": {
            drop: max(model["speedup"] for model in models if model["drop"] <= drop)
            for drop in REPORTED_DROPS
        },
        "worker_seconds": sum(sum(trial.seconds.values()) for trial in trials),
        "models": models,
    }


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--samplers", nargs="+", default=["default", "tpe", "gp"])
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], help="a setting, as for `slimsweep run`")
    options = parser.parse_args()
    work, directories = get_work_directory(options), []
    for seed, sampler in itertools.product(range(options.seeds), options.samplers):
        directories.append(work / f"{sampler}-{seed}")
        run_sweep(options, directories[-1], sampler, seed)
    results = {directory.name: score_sweep(directory) for directory in directories}
    options.json.write_text(json.dumps(results, indent=1))
    for name, result in results.items():
        speedups = ", ".join(f"{speedup:.2f}× within {drop}" for drop, speedup in result["speedups"].items())
        print(f"{name:12} hypervolume {result['hypervolume']:.4f}, {speedups}")


if __name__ == "__main__":
    main()
