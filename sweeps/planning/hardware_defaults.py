"""Resolves the training settings whose defaults depend on the hardware."""

from typing import Any

from slimcore.image_size import count_pixels, parse_image_size
from slimcore.stages import CPU_ECHO_FACTOR
from slimcore.training.batch_size import compute_default_learning_rate
from sweeps.config.schema import SweepSettings
from sweeps.config.search_space import AUTO
from sweeps.planning.estimation import Workload
from sweeps.planning.resources import TrialResources
from tracking.records import SweepRecord, WarmStart

MAX_GPU_BATCH_SIZE = 64
"""A larger batch is hardly faster, since the fixed cost of a step is then small."""
MIN_STEPS_PER_EPOCH = 32
"""The default batch is raised only while an epoch keeps this many optimizer steps."""
_STEP_DEPENDENT_FIELDS = {"batch", "accumulate", "epochs", "lr", "optimizer"}
"""A user who sets one of these has chosen it for the step count of the default batch size."""


def resolve_hardware_defaults(
    settings: SweepSettings,
    workload: Workload,
    allocation: TrialResources,
    previous: SweepRecord | None,
    *,
    warm_start: WarmStart | None,
    from_scratch: bool,
) -> SweepSettings:
    """Resolve `train.batch`, `finetune.lr` and `finetune.echo`, unless the user set them.

    A resumed sweep keeps its stored values, so that its trials stay comparable.
    """
    train, finetune = settings.train, settings.finetune
    batch_size, lr, echo = train.batch, finetune.lr, 1 if allocation.gpus else CPU_ECHO_FACTOR
    if previous:
        batch_size, lr = previous.settings["train"]["batch"], previous.settings["finetune"]["lr"]
        echo = previous.settings["finetune"]["echo"] or echo
    elif not from_scratch and _has_default_schedule(settings) and _is_memory_predictable(settings, workload):
        batch_size = _select_batch_size(workload, allocation, warm_start)
        lr = compute_default_learning_rate(batch_size)
    finetune_values: dict[str, Any] = {"echo": finetune.echo or echo}
    if "lr" not in finetune.model_fields_set:
        finetune_values["lr"] = lr
    if "batch" not in train.model_fields_set:
        train = train.model_copy(update={"batch": batch_size})
    return settings.model_copy(
        update={"train": train, "finetune": finetune.model_copy(update=finetune_values)}
    )


def _has_default_schedule(settings: SweepSettings) -> bool:
    sections = (settings.train, settings.sparse, settings.finetune)
    # A time limit may lower the epoch counts.
    if settings.time or any(section.model_fields_set & _STEP_DEPENDENT_FIELDS for section in sections):
        return False
    # The penalty is applied once per step, so only `auto` has the same effect at any batch size.
    return settings.get_search_dimensions()["sparsity"] in (AUTO, 0)


def _is_memory_predictable(settings: SweepSettings, workload: Workload) -> bool:
    """The memory estimate assumes half precision, and at most the base model's input size."""
    shapes = map(parse_image_size, settings.search.get("imgsz", ()))
    max_pixel_count = max(map(count_pixels, shapes), default=0)
    return settings.train.precision != "float32" and max_pixel_count <= count_pixels(workload.model.imgsz)


def _select_batch_size(workload: Workload, allocation: TrialResources, warm_start: WarmStart | None) -> int:
    batch_size, image_count = workload.train.batch, len(workload.dataset.splits["train"])
    max_batch_size = min(MAX_GPU_BATCH_SIZE, image_count // MIN_STEPS_PER_EPOCH)
    if warm_start and warm_start.batch:
        max_batch_size = min(max_batch_size, warm_start.batch)
    while (
        allocation.gpus
        and 2 * batch_size <= max_batch_size
        and workload.estimate_gpu_memory_bytes(2 * batch_size) <= allocation.gpu_memory_bytes
    ):
        batch_size *= 2
    return batch_size
