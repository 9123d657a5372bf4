"""The peer of benchmarks/sweep.py: Ray Tune and `OptunaSearch`, with method 1 on Ultralytics' trainer.

It reuses slimsweep's penalty, pruning, evaluation, export, sparsity strengths and input shapes.
"""

import hashlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import stock_trainer
from jobs import Result
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from slimcore import api, stages
from slimcore.config.stage_settings import (
    FitSettings,
    PruneSettings,
    PruningScopeSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.files import write_atomically
from slimcore.hardware import Hardware
from slimcore.image_size import parse_image_size
from slimcore.pruning.pruner import analyze_prunable_channels, prune_model
from slimcore.training.sparsity import SparsityPenalty
from slimcore.yolo import checkpoint
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.export import export_onnx
from slimcore.yolo.validation import evaluate_accuracy
from sweeps.config.search_space import DEFAULT_SEARCH
from sweeps.execution import cluster
from sweeps.planning.input_shapes import list_smaller_sizes
from sweeps.planning.resources import detect_local_resources
from sweeps.search.space import SPARSITY_STRENGTHS
from sweeps.search.successive_halving import list_rung_epochs
from tracking.records import format_imgsz_setting

SEARCH_SPACE = {
    "strength": tune.choice(SPARSITY_STRENGTHS[1:]),
    "schedule": tune.choice(DEFAULT_SEARCH["schedule"]),
    "ratio": tune.uniform(*DEFAULT_SEARCH["ratio"].values()),
    "align": tune.choice(DEFAULT_SEARCH["align"]),
}
BATCH_SIZE = TrainSettings().batch


@dataclass(frozen=True, kw_only=True)
class PlainTuneSweep:
    model: Path
    data: Path
    directory: Path
    trials: int
    sparse_epochs: int
    finetune_epochs: int
    seed: int

    def run(self) -> list[Result]:
        """Return each trial's result, with its end time in seconds as `ended`. Results are cached."""
        node = detect_local_resources()
        slot_count = node.gpus or node.cpus
        resources = {"cpu": node.cpus // slot_count, "gpu": min(node.gpus, 1)}
        search = OptunaSearch(metric=["val", "latency_ms"], mode=["max", "min"], seed=self.seed)
        base, dataset = api.load_model_and_dataset(self.model, self.data, imgsz=None, trust_model=False)
        sizes = [
            base.imgsz,
            *list_smaller_sizes(dataset, base.imgsz, checkpoint.get_input_stride(base.model)),
        ]
        # This directory is not on the workers' import path.
        for module in (sys.modules[__name__], stock_trainer):
            ray.cloudpickle.register_pickle_by_value(module)
        with cluster.connect_cluster(None) as scratch:
            grid = tune.Tuner(
                tune.with_resources(lambda config: self._get_or_run_trial(config), resources),
                param_space=SEARCH_SPACE | {"imgsz": tune.choice(list(map(format_imgsz_setting, sizes)))},
                tune_config=tune.TuneConfig(
                    search_alg=search,
                    num_samples=self.trials,
                    max_concurrent_trials=slot_count,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(storage_path=str(scratch), verbose=0),
            ).fit()
            if grid.errors:
                raise grid.errors[0]
            results = [self._get_or_run_trial(trial.config) for trial in grid]
        slot_end_times = [0.0] * slot_count
        for result in results:
            slot = slot_end_times.index(min(slot_end_times))
            slot_end_times[slot] += result["seconds"]
            result["ended"] = slot_end_times[slot]
        return results

    def _get_or_run_trial(self, config: dict[str, Any]) -> Result:
        directory = (
            self.directory / hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12]
        )
        if not (directory / "result.json").exists():
            result = self._run_trial(directory, **config) | {"settings": config, "directory": str(directory)}
            with write_atomically(directory / "result.json") as temporary_path:
                temporary_path.write_text(json.dumps(result))
        return json.loads((directory / "result.json").read_text())

    def _run_trial(
        self, directory: Path, strength: float, schedule: Any, ratio: float, align: int, imgsz: str
    ) -> Result:
        assigned = ray.get_runtime_context().get_assigned_resources()
        hardware = Hardware.acquire("cuda" if assigned.get("GPU") else "cpu", int(assigned["CPU"]))
        # A single-core trial is measured in CPU time, which excludes contention.
        clock = time.process_time if hardware.cores == 1 else time.monotonic
        start_time, excluded_seconds, rung_scores = clock(), [], {}

        def train_model(
            start: Checkpoint, callbacks: dict[str, Callable[[Any], None]], **arguments: Any
        ) -> Any:
            common_arguments = {
                "batch": BATCH_SIZE,
                "threads": hardware.cores - hardware.loader_worker_count,
                "seed": self.seed,
            }
            return stock_trainer.train_stock(
                start, self.data, hardware, callbacks=callbacks, **common_arguments, **arguments
            )

        base, dataset = api.load_model_and_dataset(
            self.model, self.data, imgsz=parse_image_size(imgsz), trust_model=False
        )
        sparse = SparseSettings(epochs=self.sparse_epochs, schedule=schedule)
        unit_sparsity = stages.compute_sparsity_coefficient(
            stages.compute_median_gamma(base.model), dataset, sparse, TrainSettings()
        )
        channels = analyze_prunable_channels(base.model, PruningScopeSettings())[1].channels

        def register_penalty(trainer: Any) -> None:
            penalty = SparsityPenalty(
                trainer.model,
                channels,
                sparsity=strength * unit_sparsity,
                schedule=schedule,
                beta_factor=sparse.beta_factor,
            )
            trainer.optimizer.register_step_pre_hook(
                lambda *_: apply_penalty(penalty, trainer.epoch / trainer.epochs)
            )

        def record_rung_score(trainer: Any) -> None:
            """Record scores for benchmarks/stopping.py. Their time is excluded from the peer's."""
            if (epoch := trainer.epoch + 1) in list_rung_epochs(trainer.epochs):
                before, averaged = clock(), Checkpoint(trainer.ema.ema, base.args)
                rung_scores[epoch] = evaluate_accuracy(averaged, dataset, "val", hardware).map50_95
                excluded_seconds.append(clock() - before)

        sgd = {"epochs": self.sparse_epochs, "optimizer": "SGD", "lr0": sparse.lr}
        adamw = {"epochs": self.finetune_epochs, "optimizer": "AdamW", "lr0": FitSettings().lr}
        model = train_model(base, {"on_train_start": register_penalty}, **sgd)
        model = prune_model(model, PruneSettings(ratio=ratio, align=align, measure="channels"))[0]
        model = train_model(model, {"on_train_epoch_end": record_rung_score}, **adamw)
        checkpoint.save_checkpoint(model, directory / "model.pt")
        export_onnx(model.model, directory / "model.onnx", model.imgsz)
        return {
            "val": evaluate_accuracy(model, dataset, "val", hardware).map50_95,
            "latency_ms": _measure_latency_ms(directory / "model.onnx"),
            "images": (self.sparse_epochs + self.finetune_epochs) * len(dataset.splits["train"]),
            "rung_scores": rung_scores,
            "seconds": clock() - start_time - sum(excluded_seconds),
        }


def apply_penalty(penalty: SparsityPenalty, completed_fraction: float) -> None:
    penalty.set_progress(completed_fraction)
    penalty.add_to_gradients()


def _measure_latency_ms(model: Path) -> float:
    """Return the latency objective of the peer's search. Reported latencies are remeasured when idle."""
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {image.name: np.zeros(image.shape, np.float32) for image in session.get_inputs()}
    durations_ms = []
    for _ in range(200):
        start_time = time.perf_counter()
        session.run(None, feed)
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(durations_ms)
