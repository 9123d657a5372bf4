"""The methods that benchmarks/front.py compares with. Each selects its options in short runs."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import recipes
from jobs import JobRunner, Result, measure_speedup
from recipes import STOCK_FINETUNE_SETTINGS, get_onnx_path, get_weights_path
from torch_pruning_adapter import IMPORTANCES, prune_with_torch_pruning

from slimcore.image_size import ImageSize, count_pixels

MAX_INITIAL_FLOPS_FRACTION = 0.3
"""The largest fraction of the base model's FLOPs that remains while options are selected."""
MIN_INITIAL_RATIO = 0.4
"""The fraction of FLOPs that is pruned at the smallest input shape while options are selected."""
SCREENING_EPOCH_FRACTION = 1 / 8
"""The fraction of the epochs that each candidate option is trained for."""
MAP_PER_SPEED_DOUBLING = 0.05
"""The mAP that a 2× speedup is equivalent to, when options are compared."""
Options = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CompetingMethod:
    jobs: JobRunner
    data: Path
    reference: Path
    """The base model's stock export."""
    epochs: int
    precision: str
    shapes: dict[ImageSize, Path]
    """The base model at each input shape that a method may select. The first has the base model's shape."""

    @property
    def initial_flops_fraction(self) -> float:
        """The fraction of the base model's FLOPs at which options, including the shape, are compared."""
        smallest_area = min(map(self._compute_area_fraction, self.shapes))
        return min(MAX_INITIAL_FLOPS_FRACTION, (1 - MIN_INITIAL_RATIO) * smallest_area)

    def select_options(self) -> Options:
        raise NotImplementedError

    def prepare_training(self, model: Path, options: Options, ratio: float) -> Options:
        """Remove `ratio` of the FLOPs of `model`. Return the arguments of `recipes.finetune_checkpoint`."""
        raise NotImplementedError

    def plan_size(self, options: Options, flops_fraction: float) -> tuple[float, Options] | None:
        """Return the ratio and the training that leave `flops_fraction` of the base model's FLOPs.

        Returns:
            None if the input shape in `options` alone leaves no more than that.
        """
        ratio = round(1 - flops_fraction / self._compute_area_fraction(options["imgsz"]), 3)
        if ratio <= 0:
            return None
        return ratio, self.prepare_training(self.shapes[options["imgsz"]], options, ratio)

    def _compute_area_fraction(self, imgsz: ImageSize) -> float:
        return count_pixels(imgsz) / count_pixels(next(iter(self.shapes)))

    def _search_options(self, best: Options, *choices: tuple[str, tuple[Any, ...]]) -> Options:
        """Optimize the input shape and then one option at a time by val score, starting from `best`."""

        def compute_score(options: Options) -> float:
            size = self.plan_size(options, self.initial_flops_fraction)
            assert size
            training = size[1] | {"epochs": math.ceil(self.epochs * SCREENING_EPOCH_FRACTION)}
            tuned = self.jobs.run(recipes.finetune_checkpoint, **training)
            converted = convert_result(self.jobs, tuned, get_weights_path(tuned), self.data, self.precision)
            speedup = estimate_speedup(self.jobs, get_onnx_path(converted), self.reference, self.precision)
            return converted["val"] + MAP_PER_SPEED_DOUBLING * math.log2(speedup)

        for name, values in (("imgsz", tuple(self.shapes)), *choices):
            with ThreadPoolExecutor() as threads:
                scores = list(threads.map(compute_score, [best | {name: value} for value in values]))
            best = best | {name: values[scores.index(max(scores))]}
        return best


class NetworkSlimming(CompetingMethod):
    """Method 1: sparse training, one threshold on γ, fine-tuning."""

    def select_options(self) -> Options:
        return self._search_options(
            {"align": 16, "strength": 0.8}, ("strength", (0.6, 0.8, 1.0)), ("align", (8, 16, 32))
        )

    def prepare_training(self, model: Path, options: Options, ratio: float) -> Options:
        sparse_epochs = math.ceil(self.epochs * recipes.SPARSE_EPOCH_FRACTION)
        sparse = self.jobs.run(
            recipes.train_sparse_model,
            model=model,
            data=self.data,
            strength=options["strength"],
            epochs=sparse_epochs,
        )
        pruned = self.jobs.run(
            recipes.prune_checkpoint,
            model=get_weights_path(sparse),
            data=self.data,
            ratio=ratio,
            align=options["align"],
        )
        return {
            "model": get_weights_path(pruned),
            "data": self.data,
            "epochs": self.epochs - sparse_epochs,
        } | STOCK_FINETUNE_SETTINGS


class TorchPruning(CompetingMethod):
    def select_options(self) -> Options:
        return self._search_options(
            {"align": 16, "importance": "LAMP"}, ("importance", tuple(IMPORTANCES)), ("align", (8, 16, 32))
        )

    def prepare_training(self, model: Path, options: Options, ratio: float) -> Options:
        pruned = self.jobs.run(
            prune_with_torch_pruning,
            model=model,
            data=self.data,
            ratio=ratio,
            importance=options["importance"],
            align=options["align"],
        )
        return {
            "model": get_weights_path(pruned),
            "data": self.data,
            "epochs": self.epochs,
        } | STOCK_FINETUNE_SETTINGS


COMPETING_METHODS: dict[str, Callable[..., CompetingMethod]] = {
    "method 1": NetworkSlimming,
    "Torch-Pruning": TorchPruning,
}


def convert_result(jobs: JobRunner, result: Result, weights: Path, data: Path, precision: str) -> Result:
    """Return the result of the checkpoint `weights` in `precision`. `result` has its float32 metrics."""
    if precision == "fp32":
        return result
    return jobs.run(recipes.quantize_checkpoint, model=weights, data=data, float_score=result["val"])


def estimate_speedup(jobs: JobRunner, model: Path, reference: Path, precision: str) -> float:
    """Measure while other jobs run. It only guides the search, and reported speedups are remeasured."""
    return jobs.run(measure_speedup_once, model=model, reference=reference, precision=precision)["speedup"]


def measure_speedup_once(_: Path, model: Path, reference: Path, precision: str) -> Result:
    return {"speedup": measure_speedup(model, reference, measurement_count=1, precision=precision)}
