"""Measures how much sooner slimsweep reaches the final Pareto front of a plain Ray Tune sweep (the peer).

    python benchmarks/sweep.py --model best.pt --data data.yaml --json sweep.json

Fronts are compared by hypervolume in val mAP and log latency. The reference point is the base model's
latency and its mAP minus 0.1. `speedup` is the peer's time to its final hypervolume, divided by slimsweep's
time to the same value, from process start with an empty stage cache. `method_1` has the same results for
slimsweep restricted to the peer's method.

`--data` must be in the directory of its images.
The benchmark resumes from `--work`, and writes an SVG plot next to the JSON file. To measure new code
against the cached peer, delete `ours` in that directory.
"""

import json
import math
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import moocore
import recipes
import yaml
from jobs import Result, create_argument_parser, get_work_directory, measure_speedup
from plain_tune import PlainTuneSweep

from slimcore import api
from slimcore.hardware import Hardware
from slimcore.pruning.fisher_criterion import FISHER_IMAGE_COUNT
from slimcore.yolo import checkpoint
from slimcore.yolo.validation import evaluate_accuracy
from tracking.records import BASELINE_TRIAL_ID, TrialRecord
from tracking.storage.sweep_directory import SweepDirectory

PEER_SETTINGS = {"trials": 12, "sparse_epochs": 12, "finetune_epochs": 48}
METHOD_1_SETTINGS = {
    "search": {"criterion": "gamma", "mode": "channels", "levels": "keep"},
    "prune.measure": "channels",
    "sparse.epochs": PEER_SETTINGS["sparse_epochs"],
    "finetune": {
        "epochs": PEER_SETTINGS["finetune_epochs"],
        "distill": 0,
    },
    "trials": PEER_SETTINGS["trials"],
}
"""Uses the peer's epochs. Trials without sparse training are excluded from the front."""
STOCK_RECIPE = {"finetune.optimizer": "adamw", "finetune.lr": 0.002, "finetune.augment": 1}
REFERENCE_DROP = 0.1
STOP_MARGIN_FACTOR = 1.03
"""slimsweep is stopped at this multiple of the peer's hypervolume, as a margin for remeasured latencies."""


class SweepComparison:
    def __init__(self, model: Path, data: Path, work: Path) -> None:
        self.model, self.data, self.work = model, data, work
        base, dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=False)
        self.reference_map = (
            evaluate_accuracy(base, dataset, "val", Hardware.acquire()).map50_95 - REFERENCE_DROP
        )
        self.train_image_count = len(dataset.splits["train"])
        checkpoint.save_checkpoint(base, work / "base/model.pt")
        recipes.export_checkpoint(work / "base")

    def run_peer(self) -> list[Result]:
        results_path, dataset_copy = self.work / "peer.json", self.work / "data"
        if not dataset_copy.exists():
            # Ultralytics' trainer writes cache files next to the labels.
            temporary_directory = dataset_copy.with_suffix(".partial")
            shutil.copytree(
                self.data.parent, temporary_directory, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
            dataset_config = yaml.safe_load(self.data.read_bytes()) | {"path": str(dataset_copy)}
            (temporary_directory / self.data.name).write_text(yaml.safe_dump(dataset_config))
            temporary_directory.rename(dataset_copy)
        if not results_path.exists():
            peer = PlainTuneSweep(
                model=self.model,
                data=dataset_copy / self.data.name,
                directory=self.work / "peer",
                seed=0,
                **PEER_SETTINGS,
            )
            results_path.write_text(json.dumps(peer.run()))
        trials = sorted(json.loads(results_path.read_text()), key=lambda trial: trial["ended"])
        for count, trial in enumerate(trials, 1):
            trial.setdefault("images_so_far", sum(result["images"] for result in trials[:count]))
            if "speedup" not in trial:
                trial["speedup"] = self._measure_speedup(recipes.get_onnx_path(trial))
        results_path.write_text(json.dumps(trials))
        return trials

    def run_slimsweep(self, name: str, settings: dict[str, Any], target_hypervolume: float) -> list[Result]:
        """An interrupted run is restarted, because its stage cache would not be empty."""
        out, results_path = self.work / "ours" / name, self.work / "ours" / f"{name}.json"
        if not results_path.exists():
            shutil.rmtree(out, ignore_errors=True)
            models = self._run_until(name, out, settings, target_hypervolume)
            results_path.write_text(
                json.dumps(
                    [result | {"speedup": self._measure_speedup(out / result["onnx"])} for result in models]
                )
            )
        return json.loads(results_path.read_text())

    def compute_hypervolume(self, models: Sequence[Result]) -> float:
        points = [[self.reference_map, 0], *([model["val"], math.log(model["speedup"])] for model in models)]
        return float(moocore.hypervolume(points, ref=[self.reference_map, 0], maximise=True))

    def compute_curve(self, models: Sequence[Result]) -> list[Result]:
        keys = ("ended", "images_so_far", "val", "speedup", "settings")
        return [
            {name: model[name] for name in keys} | {"hypervolume": self.compute_hypervolume(models[:count])}
            for count, model in enumerate(models, 1)
        ]

    def _run_until(
        self, name: str, out: Path, settings: dict[str, Any], target_hypervolume: float
    ) -> list[Result]:
        flags = [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]
        inputs = ["--model", str(self.model), "--data", str(self.data), "--out", str(out)]
        models: dict[str, Result] = {}

        def is_eligible(trial: TrialRecord) -> bool:
            return not name.startswith("method-1") or bool(trial.settings["sparsity"])

        start_time, is_running = time.monotonic(), True
        with subprocess.Popen([sys.executable, "-m", "slimsweep", "run", *inputs, *flags]) as sweep:
            while is_running and self.compute_hypervolume(list(models.values())) < target_hypervolume:
                time.sleep(1)
                is_running, trials = sweep.poll() is None, SweepDirectory(out).read_trials()
                progress = {
                    "ended": time.monotonic() - start_time,
                    "images_so_far": self._count_trained_images(trials),
                }
                for trial in trials:
                    if (
                        trial.id not in {BASELINE_TRIAL_ID, *models}
                        and trial.measures
                        and trial.timings
                        and is_eligible(trial)
                    ):
                        [timing] = trial.timings.values()
                        metrics = {"val": trial.measures.val.map50_95, "speedup": 1 / timing.latency_ratio}
                        models[trial.id] = (
                            progress | metrics | {"onnx": trial.onnx, "settings": trial.settings}
                        )
            if sweep.poll():
                raise RuntimeError(f"The sweep in {out} failed.")
            sweep.send_signal(signal.SIGINT)
        return list(models.values())

    def _count_trained_images(self, trials: Sequence[TrialRecord]) -> int:
        """Count the images of all backward passes. A stage that trials share counts once."""
        curves = {str(curve[0]): len(curve) for trial in trials for curve in trial.curves.values() if curve}
        fisher_reports = (trial.prune for trial in trials if trial.settings.get("criterion") == "fisher")
        steps = {step for report in fisher_reports if report for step in report.steps[1:]}
        # A pruning step measures importance twice if it removes a block. Every step is counted twice.
        return sum(curves.values()) * self.train_image_count + 2 * FISHER_IMAGE_COUNT * len(steps)

    def _measure_speedup(self, onnx: Path) -> float:
        return measure_speedup(onnx, self.work / "base/model.onnx")


def compare_curves(peer: list[Result], runs: list[list[Result]]) -> Result:
    """Return medians over the seeds. A run that never reaches the peer's hypervolume counts as 0."""
    target_hypervolume = peer[-1]["hypervolume"]
    peer_point, *our_points = (
        next((point for point in run if point["hypervolume"] >= target_hypervolume), None)
        for run in (peer, *runs)
    )
    assert peer_point

    def compute_ratios(key: str) -> list[float]:
        return [peer_point[key] / point[key] if point else 0 for point in our_points]

    return {
        "speedup": statistics.median(compute_ratios("ended")),
        "speedups": compute_ratios("ended"),
        "fewer_images": statistics.median(compute_ratios("images_so_far")),
        "peer_level": peer_point,
        "ours_level": our_points,
        "ours": runs,
    }


def plot_curves(curves: dict[str, list[list[Result]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (name, runs) in enumerate(curves.items()):
        for run in runs:
            times, volumes = ([0, *(point[key] for point in run)] for key in ("ended", "hypervolume"))
            label = name if run is runs[0] else None
            axes.step([seconds / 60 for seconds in times], volumes, f"C{index}.-", where="post", label=label)
    axes.axhline(curves["plain Ray Tune"][0][-1]["hypervolume"], color="grey", linestyle=":")
    axes.set(xlabel="minutes", ylabel="hypervolume", xlim=0, ylim=0)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--seeds", type=int, default=1, help="the number of default sweeps; the peer uses seed 0"
    )
    parser.add_argument(
        "--whole", action="store_true", help="continue after exceeding the peer's hypervolume"
    )
    parser.add_argument(
        "--strict", action="store_true", help="give method 1 the peer's optimizer and augmentation"
    )
    parser.add_argument("--no-method-1", action="store_true", help="compare only the default sweep")
    options = parser.parse_args()
    # Subprocesses are stopped with SIGINT, which they would ignore if this script ran in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    work = get_work_directory(options)
    comparison = SweepComparison(options.model.absolute(), options.data.absolute(), work)
    peer = comparison.compute_curve(comparison.run_peer())
    target_hypervolume = math.inf if options.whole else STOP_MARGIN_FACTOR * peer[-1]["hypervolume"]
    default = [
        comparison.compute_curve(comparison.run_slimsweep(f"seed-{n}", {"train.seed": n}, target_hypervolume))
        for n in range(options.seeds)
    ]
    results: Result = compare_curves(peer, default) | {"peer": peer}
    curves, comparisons = {"slimsweep": default, "plain Ray Tune": [peer]}, {"defaults": results}
    if not options.no_method_1:
        name = "method-1-strict" if options.strict else "method-1"
        settings = METHOD_1_SETTINGS | (STOCK_RECIPE if options.strict else {})
        method_1 = [comparison.compute_curve(comparison.run_slimsweep(name, settings, target_hypervolume))]
        curves["slimsweep, method 1"] = method_1
        results["method_1"] = comparisons["method 1"] = compare_curves(peer, method_1)
    options.json.write_text(json.dumps(results, indent=1))
    plot_curves(curves, options.json.with_suffix(".svg"))
    for name, result in comparisons.items():
        print(f"{name}: {result['speedup']:.1f}× sooner, on {result['fewer_images']:.1f}× fewer images")


if __name__ == "__main__":
    main()
