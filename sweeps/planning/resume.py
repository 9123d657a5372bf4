"""Checks that a stored sweep can be resumed with a plan, and writes the sweep's record."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from slimcore.data.digest import compute_evaluation_digests
from slimcore.errors import SlimError
from slimcore.latency.target import Target
from slimcore.stages import CPU_ECHO_FACTOR
from slimcore.yolo.evaluator import get_evaluator_version
from slimcore.yolo.examples import create_examples
from sweeps.config.schema import get_default_measure, get_default_settings
from sweeps.planning.preflight import SweepPlan
from sweeps.planning.tracking_store import describe_tracking
from sweeps.planning.versions import get_package_versions
from sweeps.trust import trust_checkpoints
from tracking.mlflow_backend.uri import redact_uri
from tracking.records import SweepRecord
from tracking.storage.sweep_directory import SweepDirectory

_RESUMABLE_KEYS = {
    "model",
    "data",
    "references",
    "trust_model",
    "warm_start",
    "trials",
    "time",
    "drafts",
    "extend_pick",
    "limits",
    "keep_intermediates",
    "objectives",
    "search",
    "sampler",
    "stop_early",
    "resources",
    "targets",
    "tracking",
    "min_baseline_score",
    "train.cuda_graph",
    "train.augmentation",
}
"""Settings that may change on resume, because they do not affect a trial's result for fixed parameters.

`model` and `data` are compared by digest instead of by path.
"""


def read_resumable_sweep(directory: SweepDirectory, plan: SweepPlan) -> SweepRecord | None:
    """Return the sweep stored in `directory`, or None if there is none.

    Raises:
        SlimError: The model, the dataset or a setting of `plan` differs, so the results are not comparable.
    """
    if not directory.has_sweep():
        return None
    previous = directory.read_sweep()
    if change := next(_iterate_incompatible_changes(previous, plan), None):
        raise SlimError(
            f"{directory.root.path} contains a sweep with {change}, so the results would not be comparable. "
            "Choose another --out, or revert the change."
        )
    return previous


def _iterate_incompatible_changes(previous: SweepRecord, plan: SweepPlan) -> Iterator[str]:
    if previous.model_digest != plan.model_digest:
        yield f"another model (originally read from {previous.model})"
    if previous.data_digest != plan.dataset.digest:
        yield f"other images or labels (originally read from {previous.data})"
    current_values = dict(_flatten_settings(plan.settings.to_config_dict()))
    resumable_names = _RESUMABLE_KEYS | _list_changed_defaults(previous, plan)
    # A setting that was introduced after the previous run had its default value in that run.
    previous_values = dict(_flatten_settings(get_default_settings()))
    previous_values.update(_flatten_settings(previous.settings))
    # A setting that is searched is absent from its section, and each trial records its own value.
    for name in sorted(previous_values.keys() & current_values.keys()):
        section = name.partition(".")[0]
        is_resumable = name in resumable_names or section in resumable_names
        if not is_resumable and previous_values[name] != current_values[name]:
            yield f"{name} = {previous_values[name]}, not {current_values[name]}"


def _list_changed_defaults(previous: SweepRecord, plan: SweepPlan) -> set[str]:
    """List the settings whose values differ only because their defaults depend on the hardware."""
    names = set()
    previous_target = Target.parse(previous.settings["targets"][previous.targets[0]])
    target = next(iter(plan.settings.targets.values()))
    was_default = previous.settings["prune"]["measure"] == get_default_measure(previous_target)
    if was_default and plan.settings.prune.measure == get_default_measure(target):
        names.add("prune.measure")
    # slimsweep 0.1.0 stored this default unresolved.
    if previous.settings["finetune"]["echo"] is None and plan.settings.finetune.echo in {1, CPU_ECHO_FACTOR}:
        names.add("finetune.echo")
    return names


def _flatten_settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def write_sweep(directory: SweepDirectory, plan: SweepPlan, previous: SweepRecord | None) -> SweepRecord:
    """Write the record of `plan` to `directory`, and return it.

    When resuming, the id, name, creation time, version history and removed targets come from `previous`.
    The consent to `trust_model` is recorded too, so that the stored sweep file resumes on this machine.
    """
    settings: dict[str, Any] = plan.settings.to_config_dict() | {"trials": plan.report.trials}
    name = previous.name if previous else directory.root.name
    previous_targets = previous.former_targets | previous.settings["targets"] if previous else {}
    versions = get_package_versions("ray", "optuna", "mlflow")
    version_history = [previous.versions, *previous.later_versions] if previous else [versions]
    if versions != version_history[-1]:
        version_history.append(versions)
    tracking = plan.settings.tracking
    sweep = SweepRecord(
        id=previous.id if previous else uuid.uuid4().hex,
        name=name,
        created=previous.created if previous else time.time(),
        task=plan.model.task,
        class_names=tuple(plan.dataset.names.values()),
        imgsz=plan.model.imgsz,
        model=plan.settings.model,
        model_digest=plan.model_digest,
        data=plan.settings.data,
        data_digest=plan.dataset.digest,
        split_digests=compute_evaluation_digests(plan.dataset),
        images={split: len(samples) for split, samples in plan.dataset.splits.items()},
        objects=plan.report.splits["val"].classes,
        trials=plan.report.trials,
        objectives=plan.settings.objectives,
        targets=tuple(plan.settings.targets),
        former_targets={
            key: config for key, config in previous_targets.items() if key not in plan.settings.targets
        },
        tracking_uri=tracking.uri and redact_uri(tracking.uri),
        is_tracking_uri_from_environment=tracking.is_uri_from_environment,
        is_tracking_uri_exact=True,
        dataset_warnings=plan.dataset.warnings,
        experiment=describe_tracking(plan.settings, directory, previous).experiment,
        is_finished=False,
        settings=settings,
        versions=version_history[0],
        later_versions=tuple(version_history[1:]),
        evaluator=get_evaluator_version(),
        recorded_score=plan.model.recorded_score,
        warm_start=plan.warm_start,
        trained_imgsz=plan.model.trained_imgsz,
        examples=(previous and previous.examples) or create_examples(plan.dataset),
    )
    directory.write_sweep(sweep)
    if plan.settings.trust_model:
        trust_checkpoints(directory)
    return sweep
