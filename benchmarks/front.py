"""Measures the speedup of slimsweep's models over the best competing method, at equal mAP.

    python benchmarks/front.py --model best.pt --data data.yaml --json front.json

`ours` is a default sweep. Each competing method selects its own input shape, trains for as many epochs as
the longest pipeline of a default sweep, and uses slimsweep's exporter and quantization. Drops and speedups
are relative to the base model's stock float32 export. Options and fronts are selected on val, and
`latency_gain` is interpolated on test. The benchmark resumes from `--work`, which both precisions can share.
To measure new code against the cached competing models, delete `sweep-fp32` or `sweep-int8` there.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import recipes
from competing_methods import COMPETING_METHODS, CompetingMethod, convert_result, estimate_speedup
from front_points import Point, find_bracketing_points, interpolate_front
from jobs import JobRunner, Result, create_argument_parser, get_work_directory, measure_speedup
from recipes import get_onnx_path, get_weights_path

import slimsweep
from slimcore import api
from slimcore.image_size import ImageSize, format_height_width
from slimcore.yolo import checkpoint
from sweeps.planning.input_shapes import list_smaller_sizes
from tracking.records import BASELINE_TRIAL_ID, TrialRecord
from tracking.storage.sweep_directory import SweepDirectory

MAX_MAP_DROP = 0.02
REPORTED_DROPS = (0.01, MAX_MAP_DROP, 0.05)
SIZE_STEP_FACTOR = 0.74
"""The ratio of FLOPs between a method's consecutive sizes. It reduces latency by about 20%."""
MAX_SIZE_COUNT = 5
SPLITS = ("val", "test")
SMALLER_INPUT = "smaller input"
"""The competing method that prunes nothing: the base model at a smaller shape, fine-tuned or unchanged."""


class FrontComparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.model, self.data = options.model.absolute(), options.data.absolute()
        self.jobs = JobRunner(get_work_directory(options), options.jobs)
        self.base = self.jobs.run(recipes.export_stock_model, model=self.model, data=self.data)
        self.precision: str = options.precision
        self.points: dict[str, list[Point]] = {}
        self.metadata: dict[str, dict[str, Any]] = {}
        epochs = slimsweep.check(model=self.model, data=self.data).epochs
        self.competing_epochs = epochs["sparse"] + 2 * epochs["finetune"]
        """The epochs of a trial that has a sparse stage and is extended."""
        imgsz = checkpoint.load_checkpoint(self.model).imgsz
        exported = self.jobs.run(recipes.resize_checkpoint, model=self.model, data=self.data, imgsz=imgsz)
        self.base_point = self._create_point(BASELINE_TRIAL_ID, get_onnx_path(exported), exported, "fp32")
        """The base model in slimsweep's float32 export, where every front starts."""

    def run_sweep(self) -> None:
        """Run the default sweep, and add its models as `ours`."""
        out = self.jobs.directory / f"sweep-{self.precision}"
        if not (out / "seconds").exists():
            resumed, start_time = out.exists(), time.monotonic()
            arguments = [f"--model={self.model}", f"--data={self.data}", f"--out={out}"]
            arguments += ["--set=keep_intermediates=true", f"--set=targets.cpu.precision={self.precision}"]
            subprocess.run([sys.executable, "-m", "slimsweep", "run", *arguments], check=True)
            (out / "seconds").write_text(json.dumps(None if resumed else time.monotonic() - start_time))
        trials = {trial.id: trial for trial in SweepDirectory(out).read_trials()}
        self.points["ours"] = [self.base_point]
        for trial in trials.values():
            if not (trial.measures and trial.onnx and trial.weights):
                continue
            result, weights = recipes.get_metrics(trial.measures), out / trial.weights
            if trial.id == BASELINE_TRIAL_ID and self.precision == "fp32":
                continue
            training: Result = {}
            # Another seed of an extended trial is one run, as long as both of its runs together.
            if pruned := trials[trial.extends or trial.id].pruned:
                training = {"model": out / pruned, "data": self.data, "teacher": self.model}
                training["epochs"] = len(trial.curves["finetune"])
            name = f"{trial.id} in INT8" if trial.id == BASELINE_TRIAL_ID else trial.id
            self._add_point("ours", name, weights, out / trial.onnx, result, training)
        pick = slimsweep.pick(out, max_map_drop=MAX_MAP_DROP).trial
        self.metadata["ours"] = {
            "pick": pick,
            "seconds": json.loads((out / "seconds").read_text()),
            "epochs": _count_pipeline_epochs(trials, pick),
        }

    def compare_input_shapes(self) -> dict[ImageSize, Path]:
        """Add the base model at smaller and smaller shapes, until it exceeds `MAX_MAP_DROP` on both splits.

        Returns:
            The base model's checkpoint at its own shape, and at each one that is within the limit on val.
        """
        base, dataset = api.load_model_and_dataset(self.model, self.data, imgsz=None, trust_model=False)
        self.points[SMALLER_INPUT], shapes = [self.base_point], {base.imgsz: self.model}
        deferred: tuple[str, Result] | None = None
        for imgsz in list_smaller_sizes(dataset, base.imgsz, checkpoint.get_input_stride(base.model)):
            name = format_height_width(imgsz)
            resized = self.jobs.run(recipes.resize_checkpoint, model=self.model, data=self.data, imgsz=imgsz)
            points = [self._add_competing_point(SMALLER_INPUT, f"{name}, untrained", resized, {})]
            # A shape that meets the limit untrained is trained only if no smaller shape meets it.
            if _is_within_limit(points[0], all):
                deferred = name, resized
            else:
                points.append(self._add_finetuned_shape(name, resized))
                deferred = None if _is_within_limit(points[1], all) else deferred
            if min(point.get_mean_drop("val") for point in points) <= MAX_MAP_DROP:
                shapes[imgsz] = get_weights_path(resized)
            if not any(_is_within_limit(point, any) for point in points):
                break
        if deferred:
            self._add_finetuned_shape(*deferred)
        self.metadata[SMALLER_INPUT] = {"shapes": list(shapes)}
        return shapes

    def bracket_drop_limit(self, name: str, method: CompetingMethod) -> None:
        """Add sizes until two neighbours bracket `MAX_MAP_DROP`, or `method` cannot be the fastest method."""
        self.points[name] = [self.base_point]
        try:
            self.metadata[name] = {"options": method.select_options()}
        except Exception as error:
            self.metadata[name] = {"cannot run": f"{type(error).__name__}: {error}"}
            return
        steps: list[int] = []
        while len(steps) < MAX_SIZE_COUNT:
            sizes = sorted(self.points[name][1:], key=lambda point: -point.gflops)
            if not sizes or _is_within_limit(sizes[-1], any):
                steps.append(max(steps, default=-1) + 1)
            elif (
                not _is_within_limit(sizes[0], all) and sizes[0].speedup > self._get_best_competing_speedup()
            ):
                steps.append(min(steps) - 1)
            else:
                return
            self.add_size(name, method, steps[-1])

    def add_size(self, name: str, method: CompetingMethod, step: int) -> None:
        flops_fraction = method.initial_flops_fraction * SIZE_STEP_FACTOR**step
        if size := method.plan_size(self.metadata[name]["options"], flops_fraction):
            ratio, training = size
            result = self.jobs.run(recipes.finetune_checkpoint, **training)
            self._add_competing_point(name, f"ratio {ratio}", result, training)

    def list_unconfirmed_points(self, seeds: int) -> list[Point]:
        """Return the bracketing points of ours and the best competitor that have fewer than `seeds` runs."""
        bracketing = (
            p
            for name in ("ours", self.get_best_competitor())
            for p in find_bracketing_points(self.points[name], MAX_MAP_DROP, "test")
        )
        return [point for point in bracketing if point.training and len(point.drops["val"]) < seeds]

    def run_extra_seeds(self, points: list[Point], seeds: int) -> None:
        """Fine-tune the same models with the remaining seeds."""
        runs = [
            (point, self.jobs.submit(recipes.finetune_checkpoint, **point.training, seed=seed))
            for seed, point in itertools.product(range(1, seeds), points)
        ]
        for point, run in runs:
            tuned = run.result()
            converted = convert_result(self.jobs, tuned, get_weights_path(tuned), self.data, self.precision)
            for split in SPLITS:
                point.drops[split].append(self.base[split] - converted[split])

    def measure_speedups(self) -> None:
        """Requires an idle machine. It includes our export of the base model, where every front starts."""
        for point in dict.fromkeys(itertools.chain(*self.points.values())):
            point.speedup = measure_speedup(point.onnx, get_onnx_path(self.base), precision=point.precision)

    def get_best_competitor(self, drop: float = MAX_MAP_DROP, split: str = "test") -> str:
        return max(
            (name for name in self.points if name != "ours"),
            key=lambda name: interpolate_front(self.points[name], drop, split)["speedup"],
        )

    def compute_results(self) -> Result:
        gains: Result = {split: {} for split in SPLITS}
        for split, drop in itertools.product(SPLITS, REPORTED_DROPS):
            metrics = {name: interpolate_front(points, drop, split) for name, points in self.points.items()}
            method = self.get_best_competitor(drop, split)
            gains[split][drop] = {
                "gain": metrics["ours"]["speedup"] / metrics[method]["speedup"],
                "best_rival": method,
            } | metrics
        pick = next(point for point in self.points["ours"] if point.name == self.metadata["ours"]["pick"])
        return {
            "latency_gain": gains["test"][MAX_MAP_DROP]["gain"],
            "precision": self.precision,
            "pick_speedup": pick.speedup,
            "competing_epochs": self.competing_epochs,
            "base": self.base,
            "at_drop": gains,
            "contenders": {
                name: self.metadata[name] | {"points": list(map(asdict, points))}
                for name, points in self.points.items()
            },
        }

    def _create_point(self, name: str, onnx_path: Path, result: Result, precision: str) -> Point:
        drops = {split: [self.base[split] - result[split]] for split in SPLITS}
        size = {"gflops": result["gflops"], "params": result["params"]}
        return Point(name=name, onnx=onnx_path, precision=precision, drops=drops, **size)

    def _add_point(
        self, method_name: str, name: str, weights: Path, onnx_path: Path, result: Result, training: Result
    ) -> Point:
        """Add a model in the benchmark's precision. `onnx_path` and `result` are those of float32."""
        if self.precision != "fp32":
            result = convert_result(self.jobs, result, weights, self.data, self.precision)
            onnx_path = get_onnx_path(result)
        point = self._create_point(name, onnx_path, result, self.precision)
        point.training = training
        self.points[method_name].append(point)
        return point

    def _add_competing_point(self, method_name: str, name: str, result: Result, training: Result) -> Point:
        point = self._add_point(
            method_name, name, get_weights_path(result), get_onnx_path(result), result, training
        )
        point.speedup = estimate_speedup(self.jobs, point.onnx, get_onnx_path(self.base), self.precision)
        print(f"{method_name}, {_format_point(point)}", flush=True)
        return point

    def _add_finetuned_shape(self, name: str, resized: Result) -> Point:
        training = {"model": get_weights_path(resized), "data": self.data, "epochs": self.competing_epochs}
        training |= recipes.STOCK_FINETUNE_SETTINGS
        tuned = self.jobs.run(recipes.finetune_checkpoint, **training)
        return self._add_competing_point(SMALLER_INPUT, name, tuned, training)

    def _get_best_competing_speedup(self) -> float:
        fronts = [points for name, points in list(self.points.items()) if name != "ours"]
        return max(point.speedup for point in itertools.chain(*fronts) if _is_within_limit(point, all))


def _count_pipeline_epochs(trials: dict[str, TrialRecord], trial_id: str) -> int:
    """Count the epochs behind a trial's weights, including the sparse stage of a trial that it extends."""
    trial = trials[trial_id]
    curves = trials[trial.extends or trial_id].curves | trial.curves
    return sum(map(len, curves.values()))


def _is_within_limit(point: Point, reduce: Any) -> bool:
    return reduce(point.get_mean_drop(split) <= MAX_MAP_DROP for split in SPLITS)


def _format_point(point: Point) -> str:
    drops = ", ".join(f"{split} {-point.get_mean_drop(split):+.3f}" for split in SPLITS)
    return f"{point.name}: {point.speedup:.2f}×, {point.gflops:.3f} GFLOPs, {drops}"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--seeds", type=int, default=3, help="the number of runs for each point that determines the gain"
    )
    parser.add_argument(
        "--precision", choices=("fp32", "int8"), default="fp32", help="the target's precision"
    )
    parser.add_argument(
        "--methods", nargs="*", choices=COMPETING_METHODS, default=COMPETING_METHODS, help="default: all"
    )
    parser.add_argument("--jobs", type=int, help="concurrent jobs (default: one per core, or one on a GPU)")
    parser.add_argument(
        "--no-sweep", action="store_true", help="only cache the competing models, which needs no idle machine"
    )
    options = parser.parse_args()
    comparison = FrontComparison(options)
    print(f"Each competing model trains for {comparison.competing_epochs} epochs.", flush=True)
    if not options.no_sweep:
        comparison.run_sweep()
    arguments = {
        "jobs": comparison.jobs,
        "data": comparison.data,
        "reference": get_onnx_path(comparison.base),
        "epochs": comparison.competing_epochs,
        "precision": comparison.precision,
        "shapes": comparison.compare_input_shapes(),
    }
    methods = {name: COMPETING_METHODS[name](**arguments) for name in options.methods}
    with ThreadPoolExecutor() as threads:
        list(threads.map(comparison.bracket_drop_limit, methods, methods.values()))
    if options.no_sweep:
        return
    comparison.measure_speedups()
    while True:
        results = comparison.compute_results()
        options.json.write_text(json.dumps(results, indent=1, default=str, ensure_ascii=False))
        if not (points := comparison.list_unconfirmed_points(options.seeds)):
            break
        print(
            f"The gain is {results['latency_gain']:.2f} so far. Confirming {len(points)} points.", flush=True
        )
        comparison.run_extra_seeds(points, options.seeds)
    for name, points in comparison.points.items():
        print(
            f"{name} {comparison.metadata[name]}",
            *(f"  {_format_point(point)}" for point in points),
            sep="\n",
        )
    for drop, metrics in results["at_drop"]["test"].items():
        print(
            f"At a drop of {drop} on test, ours is {metrics['gain']:.2f}× as fast as {metrics['best_rival']}."
        )


if __name__ == "__main__":
    main()
