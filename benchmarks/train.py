"""Training speed beside stock Ultralytics, and the accuracy of device augmentation and of larger batches.

    python benchmarks/train.py --model yolov8n.yaml --data data.yaml --imgsz 640 --json speed.json
    python benchmarks/train.py --model best.pt --data data.yaml --measure accuracy --json accuracy.json

Each measures the model pruned to a quarter of its FLOPs. Each run has a fresh process, and runs that are
already in the JSON file are skipped.

speed: images per second of wall time over the second half of a run, without validation. Ours fine-tunes
with Muon and a teacher. Stock has neither, and gets its RAM cache, every core and mixed precision.
accuracy: our fine-tune with device augmentation and with Ultralytics' own, at equal epochs.
These two use the checkpoint's full augmentation.
batch: the accuracy of the default fine-tune at each batch size, with a fixed and a scaled learning rate.
"""

import argparse
import functools
import json
import math
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import joblib
import psutil
import torch
from stock_trainer import train_stock

from slimcore import api, stages
from slimcore.config.stage_settings import FinetuneSettings, PruneSettings, TrainSettings
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.pruning.pruner import prune_model
from slimcore.training.augmentation import image_pool
from slimcore.training.batch_size import scale_learning_rate
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.validation import evaluate_accuracy

Metrics = dict[str, float]
Run = Callable[[argparse.Namespace], Metrics]

ACCURACY_EPOCHS = 30
CLOUD_NODE_CORES = 4
STREAMING_FACTOR = 10
LONG_RUN_EPOCHS = 100
"""The speed runs stop early in a schedule of this length, before its first validation."""


def load_models(options: argparse.Namespace) -> tuple[Checkpoint, Checkpoint, Dataset]:
    base, dataset = api.load_model_and_dataset(
        options.model, options.data, imgsz=options.imgsz, trust_model=False
    )
    return base, prune_model(base, PruneSettings(ratio=options.ratio, align=16))[0], dataset


def count_epochs(options: argparse.Namespace, dataset: Dataset) -> int:
    return min(LONG_RUN_EPOCHS // 5, 2 * math.ceil(options.images / 2 / len(dataset.splits["train"])))


def measure_our_speed(
    options: argparse.Namespace, *, core_count: int | None = None, is_streaming: bool = False, **settings: Any
) -> Metrics:
    if core_count:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    hardware, training = Hardware.acquire(options.device), TrainSettings(**settings)
    base, pruned, dataset = load_models(options)
    image_count, epoch_count = len(dataset.splits["train"]), count_epochs(options, dataset)
    if is_streaming:
        image_pool.count_pool_slots = lambda dataset, imgsz, device: image_count // STREAMING_FACTOR
    finetune = FinetuneSettings(epochs=LONG_RUN_EPOCHS, augment=1, echo=1)
    end_times = {0: time.perf_counter()}
    with closing(stages.finetune_model(pruned, dataset, finetune, training, hardware, base=base)) as run:
        while epoch_count not in end_times:
            end_times.setdefault(len(next(run).curve), time.perf_counter())
    seconds = end_times[epoch_count] - end_times[epoch_count // 2]
    return {
        "images_per_s": epoch_count // 2 * (image_count - image_count % training.batch) / seconds,
        "first_epoch_s": end_times[1] - end_times[0],
    } | measure_memory()


def measure_stock_speed(options: argparse.Namespace, *, batch: int) -> Metrics:
    hardware = Hardware(device=torch.device(options.device), cores=joblib.cpu_count())
    _, pruned, dataset = load_models(options)
    epoch_count, end_times = count_epochs(options, dataset), []
    with tempfile.TemporaryDirectory() as directory:
        # Stock writes caches beside the labels.
        copy = shutil.copytree(options.data.parent, Path(directory, "data"), copy_function=shutil.copyfile)
        end_times.append(time.perf_counter())
        train_stock(
            pruned,
            copy / options.data.name,
            hardware,
            epochs=epoch_count,
            batch=batch,
            threads=hardware.cores if options.device == "cpu" else None,
            callbacks={"on_train_epoch_end": lambda _: end_times.append(time.perf_counter())},
            optimizer="AdamW",
            lr0=0.002,
            close_mosaic=0,
        )
    seconds = end_times[epoch_count] - end_times[epoch_count // 2]
    return {
        "images_per_s": epoch_count // 2 * len(dataset.splits["train"]) / seconds,
        "first_epoch_s": end_times[1] - end_times[0],
    } | measure_memory()


def measure_memory() -> Metrics:
    return {
        "gpu_mb": torch.cuda.max_memory_reserved() / 1e6 if torch.cuda.is_available() else 0,
        "host_mb": psutil.Process().memory_info().rss / 1e6,
    }


def measure_accuracy(options: argparse.Namespace, finetune: FinetuneSettings, **settings: Any) -> Metrics:
    hardware = Hardware.acquire(options.device, max(1, joblib.cpu_count() // options.jobs))
    base, pruned, dataset = load_models(options)
    training = TrainSettings(**settings)
    trained = api.run_training(
        stages.finetune_model(pruned, dataset, finetune, training, hardware, base=base)
    )
    splits = dataset.splits.keys() - {"train"}
    return {split: evaluate_accuracy(trained, dataset, split, hardware).map50_95 for split in sorted(splits)}


def list_accuracy_variants(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return the arguments of `measure_accuracy` for each variant that `options.measure` compares."""
    if options.measure == "accuracy":
        finetune = FinetuneSettings(epochs=options.epochs or ACCURACY_EPOCHS, augment=1)
        return {name: {"finetune": finetune, "augmentation": name} for name in ("device", "ultralytics")}
    variants, default_lr = {}, FinetuneSettings().lr
    for batch in options.batches:
        for lr in (default_lr, scale_learning_rate(default_lr, TrainSettings().batch, batch)):
            finetune = FinetuneSettings(epochs=options.epochs, lr=lr)
            variants[f"batch {batch}, lr {lr:.2g}"] = {"finetune": finetune, "batch": batch}
    return variants


def plan_runs(options: argparse.Namespace) -> dict[str, Run]:
    if options.measure != "speed":
        return {
            f"{name}, seed {seed}": functools.partial(measure_accuracy, **arguments, seed=seed)
            for seed in range(options.seeds)
            for name, arguments in list_accuracy_variants(options).items()
        }
    runs: dict[str, Run] = {}
    for batch in options.batches:
        runs[f"ours, batch {batch}"] = functools.partial(measure_our_speed, batch=batch)
        runs[f"stock, batch {batch}"] = functools.partial(measure_stock_speed, batch=batch)
    variant = functools.partial(measure_our_speed, batch=options.batches[0])
    if options.device == "cpu":
        return runs | {"ours, device augmentation": functools.partial(variant, augmentation="device")}
    return runs | {
        f"ours, {CLOUD_NODE_CORES} cores": functools.partial(variant, core_count=CLOUD_NODE_CORES),
        f"ours, dataset {STREAMING_FACTOR}× the pool": functools.partial(variant, is_streaming=True),
    }


def summarize_results(results: dict[str, Metrics], measure: str) -> str:
    def select_values(prefix: str, metric: str) -> list[float]:
        return [metrics[metric] for name, metrics in results.items() if name.startswith(prefix)]

    if measure == "speed":
        ours, stock = (max(select_values(f"{name}, batch", "images_per_s")) for name in ("ours", "stock"))
        return f"At its best batch size, ours is {ours / stock:.2f}× as fast as stock at its best."
    variants = dict.fromkeys(name.rpartition(", seed")[0] for name in results)
    return "\n".join(
        f"Mean val mAP50-95 with {name}: {statistics.mean(select_values(f'{name}, seed', 'val')):.4f}"
        for name in variants
    )


def use_fork_loaders() -> None:
    """Stock's loader processes then start as quickly as ours."""
    multiprocessing.set_start_method("fork", force=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="a YAML in the directory of its images")
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--measure", choices=["speed", "accuracy", "batch"], default="speed")
    parser.add_argument("--ratio", type=float, default=0.75, help="the fraction of FLOPs to remove")
    parser.add_argument("--imgsz", type=int)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64, 128], help="speed and batch")
    parser.add_argument("--images", type=int, default=9000, help="speed: the least images in a run")
    parser.add_argument("--epochs", type=int, help="accuracy and batch: epochs in a run")
    parser.add_argument("--seeds", type=int, default=3, help="accuracy and batch: runs of each variant")
    parser.add_argument("--jobs", type=int, default=1, help="accuracy and batch: concurrent runs")
    options = parser.parse_args()
    results = json.loads(options.json.read_text()) if options.json.exists() else {}
    runs = {name: run for name, run in plan_runs(options).items() if name not in results}
    print(f"{len(runs)} runs are pending.", flush=True)
    job_count = 1 if options.measure == "speed" else options.jobs
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(job_count, context, use_fork_loaders, max_tasks_per_child=1) as pool:
        for name, future in {name: pool.submit(run, options) for name, run in runs.items()}.items():
            results[name] = future.result()
            options.json.write_text(json.dumps(results, indent=1))
            print(f"{name:28}", *(f" {key} {value:.4g}" for key, value in results[name].items()), flush=True)
    print(summarize_results(results, options.measure))


if __name__ == "__main__":
    main()
