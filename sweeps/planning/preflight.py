"""Validates a sweep's inputs before Ray starts, and builds its plan."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from slimcore.api import load_model_and_dataset
from slimcore.config.stage_settings import TrainingStageName
from slimcore.data.dataset import Dataset
from slimcore.data.dataset_warnings import list_val_size_warnings
from slimcore.data.image_cache import compute_decoded_bytes
from slimcore.data.summary import SplitSummary, summarize_dataset
from slimcore.errors import SlimError, sanitize_utf8
from slimcore.files import compute_sha256
from slimcore.image_size import ImageSize
from slimcore.latency.client import TargetClient
from slimcore.pruning.pruner import analyze_prunable_channels
from slimcore.results import BenchmarkEnvironment, Result, Task
from slimcore.yolo.architecture import compute_architecture_digest, is_architecture
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.export import count_gflops, export_onnx
from slimcore.yolo.toolchains import describe_unsupported_architecture
from sweeps.config.loader import attach_setting_key
from sweeps.config.schema import SweepSettings
from sweeps.config.search_space import SEARCHABLE_SECTIONS, get_bounds_or_choices
from sweeps.execution.data_transfer import fetch_from_s3
from sweeps.latency.connections import check_commands, connect_targets
from sweeps.planning.activations import resolve_activations
from sweeps.planning.budget import SweepBudget, plan_budget
from sweeps.planning.estimation import CostEstimate, Workload
from sweeps.planning.hardware_defaults import resolve_hardware_defaults
from sweeps.planning.input_shapes import resolve_input_shapes
from sweeps.planning.references import ReferenceModel, read_references
from sweeps.planning.resources import NodeResources, TrialResources, allocate_resources
from sweeps.planning.warm_start import load_warm_start, require_same_task
from tracking.analysis.artifact_latency import format_precision_warning
from tracking.limits import Limits
from tracking.mlflow_backend.location import TrackingLocation
from tracking.mlflow_backend.uri import check_server
from tracking.records import SweepRecord, WarmStart, format_imgsz_setting

logger = logging.getLogger(__name__)


class PreflightReport(Result):
    """The result of `slimsweep check`. The field names are the keys of its `--json` output."""

    model: str
    task: Task
    imgsz: ImageSize
    params: int
    gflops: float
    prunable_share: float
    """The prunable fraction of the model's BatchNorm channels, maximized over the search space."""
    whole_blocks: tuple[str, ...]
    """The modules that cannot be pruned."""
    references: tuple[str, ...]
    data_root: str
    splits: dict[str, SplitSummary]
    notes: tuple[str, ...]
    """The dataset warnings."""
    targets: dict[str, BenchmarkEnvironment]
    limits: Limits
    epochs: dict[str, int]
    batch: int
    trials: int | None
    """The trial count, or None if only `time` limits it."""
    drafts: int
    time: str | None
    allocation: TrialResources
    estimate: CostEstimate
    decoded_bytes: int
    """The size of all decoded images. Each node caches them in memory if they fit."""
    searched_shapes: tuple[str, ...] = ()
    """The choices of the input shape, as `HEIGHTxWIDTH`. There are none if it is fixed."""
    searched_activations: tuple[str, ...] = ()
    """The choices of `activation`. There are none if it is fixed."""
    warm_start: str | None = None
    prior_trials: int = 0
    """The number of trials that `warm_start` contributes to the search."""
    tracking: TrackingLocation | None = None
    """It depends on the sweep's directory, so `check` and `run` add it."""


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """The validated inputs and resolved settings of a sweep."""

    settings: SweepSettings
    """The settings with every default that depends on the inputs or the hardware resolved."""
    model: Checkpoint
    model_digest: str
    references: dict[str, ReferenceModel]
    dataset: Dataset
    target_clients: dict[str, TargetClient]
    budget: SweepBudget
    warm_start: WarmStart | None
    report: PreflightReport

    @property
    def resized_shapes(self) -> list[str]:
        """The searched input shapes other than the base model's, at which it is evaluated too."""
        base_shape = format_imgsz_setting(self.model.imgsz)
        return [shape for shape in self.report.searched_shapes if shape != base_shape]

    @property
    def from_scratch(self) -> bool:
        """Whether `model` is an untrained architecture, which the sweep trains first."""
        return "base" in self.report.epochs


def run_preflight(
    settings: SweepSettings, nodes: Sequence[NodeResources], previous: SweepRecord | None = None
) -> SweepPlan:
    """Validate the inputs and targets, and resolve the settings that depend on them.

    Args:
        settings: The sweep's settings.
        nodes: The resources of each node that can run trials.
        previous: The stored sweep, when resuming. It supplies the trial count, the epochs, the searched
            shapes, the warm start and the hardware's defaults if `settings` does not set them.

    Raises:
        SlimError: An input, a target or the tracking server is unusable, or the resources are insufficient.
    """
    with attach_setting_key("warm_start"):
        warm_start = load_warm_start(settings, previous)
    settings = settings.model_copy(update={"warm_start": warm_start and warm_start.source})
    if settings.tracking.uri:
        with attach_setting_key("tracking", "uri"):
            check_server(settings.tracking.uri)
    with connect_targets(settings.targets) as clients:
        with attach_setting_key("model"):
            model_path = Path(fetch_from_s3(settings.model))
        with attach_setting_key("data"):
            data_path = fetch_from_s3(settings.data, is_dataset=True)
        model, dataset = load_model_and_dataset(
            model_path,
            data_path,
            imgsz=settings.imgsz,
            trust_model=settings.trust_model,
            seed=settings.train.seed,
            accepted_digest=previous.data_digest if previous else None,
        )
        val_objects = summarize_dataset(dataset)["val"].classes
        settings.limits.validate_names(
            [name for name, count in val_objects.items() if count], settings.targets
        )
        references = read_references(settings, model, dataset)
    with attach_setting_key("warm_start"):
        require_same_task(warm_start, model.task)
    for profile in settings.list_profiles():
        if warning := describe_unsupported_architecture(model, profile.name):
            logger.warning(warning)
    for target_name, client in clients.items():
        if stock_precision := client.find_other_stock_precision(client.target.precision):
            logger.warning(format_precision_warning(target_name, "an exported model", stock_precision))
    settings = resolve_activations(settings, model.model, previous)
    if previous:
        settings = _restore_search_dimensions(settings, previous)
    settings = resolve_input_shapes(settings, model, dataset, previous)
    from_scratch = is_architecture(model_path)
    if len(dataset.splits["train"]) < 2:
        raise SlimError(
            f"{dataset.source} has 1 training image, but BatchNorm requires at least 2. Add images."
        )
    check_commands(clients, lambda path: export_onnx(model.model, path, model.imgsz))
    prunable_fraction, pinned_modules = _analyze_prunable_fraction(model, settings)
    has_sparse_trials = any(get_bounds_or_choices(settings.get_search_dimensions()["sparsity"]))
    workload = Workload(
        model=model,
        gflops=count_gflops(model.model, model.imgsz),
        dataset=dataset,
        train=settings.train,
        sparse_trial_fraction=1 / 3 if has_sparse_trials else 0,
    )
    batch_size = previous.settings["train"]["batch"] if previous else settings.train.batch
    allocation = allocate_resources(settings, nodes, lambda: workload.estimate_gpu_memory_bytes(batch_size))
    settings = resolve_hardware_defaults(
        settings, workload, allocation, previous, warm_start=warm_start, from_scratch=from_scratch
    )
    workload = replace(workload, train=settings.train)
    training_stages = get_args(TrainingStageName) if from_scratch else ("sparse", "finetune")
    budget = plan_budget(settings, training_stages, workload, allocation, previous)
    stage_settings = {
        stage: getattr(settings, stage).model_copy(update={"epochs": epochs})
        for stage, epochs in budget.epochs.items()
    }
    activations = get_bounds_or_choices(settings.get_search_dimensions().get("activation"))
    report = PreflightReport(
        model=settings.model,
        task=model.task,
        imgsz=model.imgsz,
        params=model.params,
        gflops=workload.gflops,
        prunable_share=prunable_fraction,
        whole_blocks=pinned_modules,
        references=settings.references,
        data_root=sanitize_utf8(str(dataset.root)),
        splits=summarize_dataset(dataset),
        notes=dataset.warnings + list_val_size_warnings(len(dataset.splits["val"])),
        targets={name: client.conditions for name, client in clients.items()},
        limits=settings.limits,
        epochs=budget.epochs,
        batch=settings.train.batch,
        trials=budget.trials,
        drafts=budget.drafts,
        time=settings.time,
        allocation=allocation,
        estimate=budget.estimate,
        searched_shapes=settings.search.get("imgsz", ()),
        searched_activations=activations if len(activations) > 1 else (),
        warm_start=settings.warm_start,
        prior_trials=len(warm_start.trials) if warm_start else 0,
        decoded_bytes=compute_decoded_bytes(dataset, model.imgsz),
    )
    resolved_values = {"imgsz": model.imgsz, "drafts": budget.drafts, "extend_pick": budget.extend_pick}
    return SweepPlan(
        settings=settings.model_copy(update=stage_settings | resolved_values),
        model=model,
        model_digest=compute_architecture_digest(model.model) if from_scratch else compute_sha256(model_path),
        references=references,
        dataset=dataset,
        target_clients=clients,
        budget=budget,
        warm_start=warm_start,
        report=report,
    )


def _restore_search_dimensions(settings: SweepSettings, previous: SweepRecord) -> SweepSettings:
    """Keep each previously searched setting as a dimension, so that every trial records its value."""
    fixed_values = {
        name: getattr(getattr(settings, SEARCHABLE_SECTIONS[name]), name)
        for name in previous.settings["search"]
        if name in SEARCHABLE_SECTIONS and name not in settings.get_search_dimensions()
    }
    return settings.model_copy(update={"search": settings.search | fixed_values})


def _analyze_prunable_fraction(model: Checkpoint, settings: SweepSettings) -> tuple[float, tuple[str, ...]]:
    """Analyze `model` under every searched combination of `mode` and `keep_head`.

    Returns:
        The largest prunable fraction of the BatchNorm channels, and the modules that cannot be pruned.

    Raises:
        SlimError: A combination leaves no prunable channel.
    """
    choices = {
        name: get_bounds_or_choices(dimension)
        for name, dimension in settings.get_search_dimensions().items()
        if name in {"mode", "keep_head"}
    }
    fractions = []
    for values in itertools.product(*choices.values()):
        _, prune_settings = settings.resolve_trial_settings(dict(zip(choices, values, strict=True)))
        graph, prunable_set = analyze_prunable_channels(model.model, prune_settings)
        fractions.append(prunable_set.channel_count / sum(len(norm.channels) for norm in graph.norms))
    return max(fractions), graph.pinned_modules
