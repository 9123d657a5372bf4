"""Ablation of the default recipe: prunes and fine-tunes once with each component disabled.

    python benchmarks/levers.py --model best.pt --data data.yaml --json levers.json

Every variant uses the same `--ratio` and the same total number of epochs, except that `extended` fine-tunes
the default recipe's result again. Variants that change only the training share one pruned model. The
benchmark resumes from `--work`.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import recipes
from jobs import JobRunner, Result, create_argument_parser, get_work_directory, measure_speedup
from recipes import get_onnx_path, get_weights_path

from slimcore.yolo import checkpoint

DEFAULT_VARIANT, EXTENDED_VARIANT = "the default recipe", "extended"
DEFAULT_PRUNE_SETTINGS = {
    "measure": "latency",
    "criterion": "fisher",
    "mode": "combined",
    "levels": "stage",
    "align": 16,
}
PRUNE_VARIANTS: dict[str, dict[str, Any]] = {
    "levels kept": {"levels": "keep"},
    "blocks kept": {"mode": "channels"},
    "γ, after sparse training": {"criterion": "gamma"},
    "per FLOP": {"measure": "flops"},
}
TRAINING_VARIANTS: dict[str, dict[str, Any]] = {
    "another seed": {"seed": 1},
    "no distillation": {"distill": 0},
    "full augmentation": {"augment": 1},
    "AdamW": {"optimizer": "adamw"},
    "no echo": {"echo": 1},
    EXTENDED_VARIANT: {},
}


def run_variant(jobs: JobRunner, options: argparse.Namespace, times: Result, name: str) -> Result:
    inputs = {"model": options.model, "data": options.data}
    default = DEFAULT_PRUNE_SETTINGS | {"ratio": options.ratio, "times": times}
    settings, start, sparse_epochs = default | PRUNE_VARIANTS.get(name, {}), options.model, 0
    if settings["criterion"] == "gamma":
        sparse_epochs = round(recipes.SPARSE_EPOCH_FRACTION * options.epochs)
        start = get_weights_path(
            jobs.run(recipes.train_sparse_model, **inputs, strength=0.8, epochs=sparse_epochs)
        )
    if settings["measure"] == "flops":
        pruned, base = (
            jobs.run(recipes.prune_checkpoint, **inputs, **default),
            jobs.run(recipes.export_stock_model, **inputs),
        )
        settings["ratio"] = round(1 - pruned["gflops"] / base["gflops"], 3)
    pruned = (
        run_variant(jobs, options, times, DEFAULT_VARIANT)
        if name == EXTENDED_VARIANT
        else jobs.run(recipes.prune_checkpoint, **inputs | {"model": start}, **settings)
    )
    training = {"epochs": options.epochs - sparse_epochs, "teacher": options.model} | TRAINING_VARIANTS.get(
        name, {}
    )
    return jobs.run(
        recipes.finetune_checkpoint, model=get_weights_path(pruned), data=options.data, **training
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--ratio", type=float, default=0.84)
    parser.add_argument("--epochs", type=int, default=48)
    variants = [*PRUNE_VARIANTS, *TRAINING_VARIANTS]
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants, help="default: all")
    options = parser.parse_args()
    jobs = JobRunner(get_work_directory(options))
    times = jobs.run(recipes.measure_layer_latencies, imgsz=checkpoint.load_checkpoint(options.model).imgsz)[
        "times"
    ]
    names = [DEFAULT_VARIANT, *options.variants]
    with ThreadPoolExecutor(len(names)) as threads:
        rows = dict(
            zip(names, threads.map(lambda name: run_variant(jobs, options, times, name), names), strict=True)
        )
    default = rows[DEFAULT_VARIANT]
    rows["stock export"] = default | jobs.run(recipes.export_stock_model, model=get_weights_path(default))
    reference = get_onnx_path(jobs.run(recipes.export_stock_model, model=options.model, data=options.data))
    for name, row in rows.items():
        row["speedup"] = measure_speedup(get_onnx_path(row), reference, measurement_count=1)
        print(f"{name:28} val {row['val']:.3f}  test {row['test']:.3f}  {row['speedup']:.2f}×")
    options.json.write_text(json.dumps(rows, indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main()
