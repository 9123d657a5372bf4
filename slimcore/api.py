"""File-to-file entry points of the individual stages. None of them imports Ray or MLflow."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from slimcore import stages
from slimcore.config.base import parse_settings_groups
from slimcore.config.stage_settings import (
    FinetuneSettings,
    FitSettings,
    PruneSettings,
    PruningScopeSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.data.dataset import Dataset
from slimcore.data.dataset_warnings import describe_transposed_input
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError
from slimcore.files import PathArgument
from slimcore.hardware import Hardware
from slimcore.image_size import ImageSizeArgument
from slimcore.latency.client import TargetClient
from slimcore.latency.layer_model import measure_layer_latency_model
from slimcore.latency.target import Target
from slimcore.outputs import CheckpointOutput
from slimcore.plugins import CRITERIA
from slimcore.profiles import PROFILES, ProfileSettings
from slimcore.pruning import pruner
from slimcore.pruning.level_analysis import find_removable_levels
from slimcore.results import EvaluationResult, PruneReport
from slimcore.training.loop import TrainingProgress, TrainingRun
from slimcore.yolo import checkpoint
from slimcore.yolo.architecture import Architecture, is_architecture
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.toolchains import describe_unsupported_architecture

ProgressCallback = Callable[[TrainingProgress], None]

logger = logging.getLogger(__name__)


def load_model_and_dataset(
    model: PathArgument,
    data: PathArgument,
    *,
    imgsz: ImageSizeArgument | None,
    trust_model: bool,
    seed: int = 0,
    accepted_digest: str | None = None,
) -> tuple[Checkpoint, Dataset]:
    """Load a model, and read a dataset that is validated against it.

    Args:
        model: A checkpoint, or an architecture YAML, which gives an untrained model.
        data: The dataset's YAML file or directory.
        imgsz: The input size: the side of a square, or height and width. None keeps the model's.
        trust_model: Whether the checkpoint may import modules and run code.
        seed: Seeds the initial weights of an architecture.
        accepted_digest: Passed to `read_dataset`.
    """
    path = Path(model).expanduser()
    if is_architecture(path):
        architecture = Architecture.from_file(path)
        dataset = read_dataset(data, architecture.dataset_requirements, accepted_digest=accepted_digest)
        loaded = architecture.build_model(dataset, imgsz=imgsz, seed=seed)
    else:
        loaded = checkpoint.load_checkpoint(path, trust=trust_model).with_input_size(imgsz)
        dataset = read_dataset(data, loaded.dataset_requirements, accepted_digest=accepted_digest)
    if warning := describe_transposed_input(dataset, loaded.imgsz):
        logger.warning(warning)
    return loaded, dataset


def sparsify(
    model: PathArgument,
    data: PathArgument,
    out: PathArgument,
    *,
    imgsz: ImageSizeArgument | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust_model: bool = False,
    overwrite: bool = False,
    watch: ProgressCallback | None = None,
    **settings: Any,
) -> EvaluationResult:
    """Train `model` on `data` with the L1 sparsity penalty, and save it to `out`.

    Args:
        threads: The number of CPU cores to use. By default all.
        watch: Called with each progress update.
        **settings: Fields of `SparseSettings`, `PruningScopeSettings` and `TrainSettings`.

    Returns:
        The accuracy and size of the saved model.
    """
    sparse, scope, training = parse_settings_groups(
        settings, SparseSettings, PruningScopeSettings, TrainSettings
    )
    output = CheckpointOutput.from_arguments(out, overwrite=overwrite, model=model)
    hardware = Hardware.acquire(device, threads)
    input_model, dataset = load_model_and_dataset(
        model, data, imgsz=imgsz, trust_model=trust_model, seed=training.seed
    )
    output.require_outside_dataset(data, input_model.task)
    trained_model = input_model
    if sparse.sparsity != 0:
        trained_model = run_training(
            stages.sparsify_model(input_model, dataset, sparse, scope, training, hardware), watch
        )
    output.save(trained_model)
    return stages.evaluate_model(trained_model, dataset, hardware, training.batch)


def prune(
    model: PathArgument,
    out: PathArgument,
    *,
    data: PathArgument | None = None,
    imgsz: ImageSizeArgument | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust_model: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> PruneReport:
    """Prune the checkpoint `model`, and save it to `out`.

    Args:
        data: The dataset. Required if the criterion or `levels` uses labels.
        threads: The number of CPU cores to use. By default all.
        **settings: Fields of `PruneSettings`, `ProfileSettings` and `TrainSettings`. With
            `measure="latency"`, latency is measured on the local CPU.

    Returns:
        The report of what was removed.
    """
    prune_settings, profile_settings, training = parse_settings_groups(
        settings, PruneSettings, ProfileSettings, TrainSettings
    )
    profile = PROFILES[profile_settings.profile]
    for name, value in prune_settings:
        if conflict := profile.describe_conflict(name, [value]):
            raise SlimError(conflict)
    output = CheckpointOutput.from_arguments(out, overwrite=overwrite, model=model)
    hardware = Hardware.acquire(device, threads)
    requires_dataset = prune_settings.levels != "keep" or CRITERIA[prune_settings.criterion].requires_dataset
    if requires_dataset and data is None:
        setting = (
            f"levels: {prune_settings.levels}"
            if prune_settings.levels != "keep"
            else f"criterion: {prune_settings.criterion}"
        )
        raise SlimError(f"`{setting}` needs the labels of a dataset. Pass --data.")
    input_model = checkpoint.load_checkpoint(Path(model).expanduser(), trust=trust_model).with_input_size(
        imgsz
    )
    if warning := describe_unsupported_architecture(input_model, profile.name):
        logger.warning(warning)
    if data:
        output.require_outside_dataset(data, input_model.task)
    dataset = read_dataset(data, input_model.dataset_requirements) if data and requires_dataset else None
    removable_levels = None
    if dataset and prune_settings.levels != "keep":
        removable_levels = find_removable_levels(input_model, dataset, hardware)
    latency_model = None
    if prune_settings.measure == "latency":
        latency_model = measure_layer_latency_model(TargetClient(Target()), input_model.imgsz)
    context = pruner.PruningContext(
        dataset=dataset,
        removable_levels=removable_levels,
        latency_model=latency_model,
        training=training,
        hardware=hardware,
    )
    pruned, report = pruner.prune_model(input_model, prune_settings, context)
    output.save(pruned)
    return report


def finetune(
    model: PathArgument,
    data: PathArgument,
    out: PathArgument,
    *,
    teacher: PathArgument | None = None,
    imgsz: ImageSizeArgument | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust_model: bool = False,
    overwrite: bool = False,
    watch: ProgressCallback | None = None,
    **settings: Any,
) -> EvaluationResult:
    """Fine-tune a checkpoint or train an architecture on `data`, and save the result to `out`.

    Args:
        teacher: A checkpoint to distill from. Not allowed for an architecture.
        threads: The number of CPU cores to use. By default all.
        watch: Called with each progress update.
        **settings: Fields of `TrainSettings`, and of `FinetuneSettings` or, for an architecture,
            `FitSettings`.

    Returns:
        The accuracy and size of the saved model.
    """
    is_untrained = is_architecture(Path(model))
    if is_untrained and teacher:
        raise SlimError(
            "--teacher is for a pruned checkpoint. An architecture is trained on its labels alone."
        )
    fit_settings, training = parse_settings_groups(
        settings, FitSettings if is_untrained else FinetuneSettings, TrainSettings
    )
    output = CheckpointOutput.from_arguments(out, overwrite=overwrite, model=model, teacher=teacher)
    hardware = Hardware.acquire(device, threads)
    input_model, dataset = load_model_and_dataset(
        model, data, imgsz=imgsz, trust_model=trust_model, seed=training.seed
    )
    output.require_outside_dataset(data, input_model.task)
    base = checkpoint.load_checkpoint(Path(teacher).expanduser(), trust=trust_model) if teacher else None
    trainer = (
        stages.train_from_scratch if is_untrained else functools.partial(stages.finetune_model, base=base)
    )
    trained_model = run_training(trainer(input_model, dataset, fit_settings, training, hardware), watch)
    output.save(trained_model)
    return stages.evaluate_model(trained_model, dataset, hardware, training.batch)


def run_training(
    training: TrainingRun,
    watch: ProgressCallback | None = None,
    *,
    out_of_memory_advice: str = "Lower --batch, and raise --accumulate.",
) -> Checkpoint:
    """Run `training` to completion and return the trained checkpoint.

    Args:
        training: The training generator.
        watch: Called with each progress update.
        out_of_memory_advice: The remedy that the calling command offers, for the error message.

    Raises:
        SlimError: The GPU ran out of memory.
    """
    while True:
        try:
            progress = next(training)
        except StopIteration as stop:
            return stop.value
        except torch.OutOfMemoryError as error:
            raise SlimError(f"The GPU is out of memory. {out_of_memory_advice}") from error
        if watch:
            watch(progress)
