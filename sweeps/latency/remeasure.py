"""Measures a stored sweep's latencies again, or on a new target."""

import functools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from slimcore.errors import SlimError
from slimcore.latency.target import Target
from slimcore.plugins import RUNTIMES
from sweeps.config.loader import resolve_working_directory
from sweeps.config.profile_search import restrict_search
from sweeps.latency.connections import check_commands, connect_cluster_if_configured, connect_targets
from sweeps.latency.service import create_latency_services
from sweeps.trust import require_trusted_programs, trust_programs
from tracking.analysis.precision import list_unevaluated_targets
from tracking.analysis.results_table import ResultsTable
from tracking.mlflow_backend.uri import get_stored_uri
from tracking.publisher import ResultPublisher
from tracking.records import BASELINE_TRIAL_ID, SweepRecord
from tracking.storage.integrity import open_stored_file
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository


def remeasure_latency(
    directory: SweepDirectory,
    name: str | None,
    overrides: Mapping[str, Any],
    address: str | None,
    warn: Callable[[str], None],
) -> ResultsTable:
    """Measure every complete trial, evaluate it in a new target's precision, and publish the results.

    Args:
        directory: The sweep's directory.
        name: The target to measure on. None means all of the sweep's targets.
        overrides: Settings of that target, which describe it if it is new.
        address: The Ray cluster whose nodes are targets, if any.
        warn: Receives each missing or disturbed measurement.
    """
    target_settings = directory.read_sweep().get_target_settings(name)
    targets = _select_targets(target_settings, name, overrides)
    stored_settings = {key: values for key, values in target_settings.items() if key in targets}
    require_trusted_programs(stored_settings, directory.root.path)
    trust_programs({key: target.model_dump() for key, target in targets.items()})
    tracking_uri = get_stored_uri(directory.read_sweep())
    with directory.lock(), connect_cluster_if_configured(address):
        with connect_targets(targets) as clients:
            sweep, repository = directory.read_sweep(), TrialRepository(directory)
        if BASELINE_TRIAL_ID in repository and (baseline_file := repository[BASELINE_TRIAL_ID].onnx):
            check_commands(clients, functools.partial(_copy_stored_file, directory, baseline_file))
        target_settings |= {
            target_name: target.model_dump(mode="json") for target_name, target in targets.items()
        }
        former_targets = {
            target_name: values
            for target_name, values in sweep.former_targets.items()
            if target_name not in target_settings
        }
        settings = sweep.settings | {"targets": target_settings}
        if "search" in settings:
            settings["search"] = restrict_search(settings["search"], targets.values())
        sweep = sweep.model_copy(
            update={"targets": tuple(target_settings), "former_targets": former_targets, "settings": settings}
        )
        directory.write_sweep(sweep)
        _evaluate_missing_precisions(directory, sweep, repository, warn)
        for service in create_latency_services(repository, directory.root, clients, sweep.imgsz):
            if _is_reconfigured_command(targets[service.target], stored_settings.get(service.target)):
                service.load_cached_measurements()
                warnings = service.measure_remaining_models()
                warnings.append(
                    f"Kept the stored latencies on {service.target}. To measure every model again, run "
                    "`slimsweep latency` without changing a setting."
                )
            else:
                warnings = service.remeasure_models()
            for warning in warnings:
                warn(warning)
            if notice := service.describe_disturbed_trials():
                warn(notice)
        ResultPublisher(directory, sweep, repository, tracking_uri).publish_final_results(warn)
    return ResultsTable.from_records(sweep, repository.list_trials(), name)


def _is_reconfigured_command(target: Target, stored_settings: dict[str, Any] | None) -> bool:
    """Return whether a stored `command` target changed, which only `LATENCY_INDEPENDENT_FIELDS` can do."""
    if not target.command or stored_settings is None:
        return False
    return target.model_dump() != Target.parse(stored_settings).model_dump()


def _copy_stored_file(directory: SweepDirectory, file: str, destination: Path) -> None:
    with open_stored_file(directory.root, file) as path:
        shutil.copyfile(path, destination)


def _evaluate_missing_precisions(
    directory: SweepDirectory, sweep: SweepRecord, repository: TrialRepository, warn: Callable[[str], None]
) -> None:
    """Evaluate the models in a new target's precision. That requires the dataset, unlike a measurement."""
    trials = [trial for trial in repository.list_trials() if list_unevaluated_targets(sweep, trial)]
    if not trials:
        return
    # These import torch, which measuring latency does not require.
    from sweeps.planning.rescoring import rescore_stale_trials
    from sweeps.planning.stored_dataset import read_sweep_dataset

    try:
        dataset = read_sweep_dataset(directory.root, sweep, trials[0])
        rescore_stale_trials(directory.root, sweep, repository, dataset, trust=False, announce=warn)
    except SlimError as error:
        warn(
            f"{len(trials)} models have only float32 scores. {error} To evaluate them, resume the sweep "
            "with `slimsweep run`, with every target in its settings."
        )


def _select_targets(
    target_settings: dict[str, Any], name: str | None, overrides: Mapping[str, Any]
) -> dict[str, Target]:
    if not name:
        if overrides:
            raise SlimError("A new target needs a name. Add --target NAME.")
        return {target_name: Target.parse(settings) for target_name, settings in target_settings.items()}
    if name not in target_settings and name not in RUNTIMES and not overrides:
        raise SlimError(
            f"This sweep has no target `{name}`. Its targets are: {', '.join(target_settings)}. "
            "To add one, describe it with flags such as --runtime and --ssh."
        )
    previous_settings = target_settings.get(name, {"runtime": name} if name in RUNTIMES else {})
    settings = previous_settings | dict(overrides)
    resolve_working_directory(settings)
    target = Target.parse(settings)
    if (
        name in target_settings
        and Target.parse(previous_settings).get_runtime_settings() != target.get_runtime_settings()
    ):
        raise SlimError(
            f"The measurements on `{name}` used other settings. Give the new target another name."
        )
    return {name: target}
