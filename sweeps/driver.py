"""Runs or resumes a whole sweep, from its settings to its Pareto front."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from slimcore import stages
from slimcore.errors import SlimError
from slimcore.files import require_writable
from slimcore.latency.layer_model import measure_layer_latency_model
from slimcore.results import LayerLatencyModel
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.evaluator import get_evaluator_version
from sweeps.config.schema import SweepSettings, TrackingSettings
from sweeps.console.progress import ProgressReporter
from sweeps.console.tables import format_preflight_report
from sweeps.execution import cluster, nodes
from sweeps.execution.controller import TrialController
from sweeps.execution.periodic import run_periodically
from sweeps.execution.tune_adapter import run_trials
from sweeps.latency.service import LatencyService, create_latency_services
from sweeps.logs import ConsoleHandler, DriverLogHandler, redirect_logs
from sweeps.pipeline.cache import (
    BaselineAnalysis,
    StageManifest,
    find_input_stage,
    find_probes_stage,
    save_stage_checkpoint,
)
from sweeps.pipeline.context import TrialContext
from sweeps.planning import migration, resume
from sweeps.planning.deadline import Deadline
from sweeps.planning.output_directory import check_sweep_directory
from sweeps.planning.preflight import SweepPlan, run_preflight
from sweeps.planning.recovery import recover_damaged_files
from sweeps.planning.rescoring import rescore_stale_trials
from sweeps.planning.resources import detect_local_resources
from sweeps.planning.tracking_store import describe_tracking
from sweeps.search.early_stopping import EarlyStoppingPolicy
from sweeps.search.space import SearchSpace
from sweeps.search.study import STARTUP_TRIAL_COUNT, SweepSearch
from sweeps.search.trial_metrics import TrialMetrics
from tracking.analysis.baseline import diagnose_baseline
from tracking.analysis.diagnostics import describe_undetected_classes
from tracking.analysis.results_table import ResultsTable
from tracking.publisher import ResultPublisher
from tracking.records import SweepRecord, TrialRecord
from tracking.status import find_default_release
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

logger = logging.getLogger(__name__)

STORAGE_RETRY_TIMEOUT_S = 1800.0
MLFLOW_SYNC_DELAY_S = 20.0
"""MLflow takes seconds of CPU time to import, which at first are better spent on the trials."""
LATENCY_RETRY_INTERVAL_S = 5.0
"""A latency service is woken by each export. This interval only retries after an error."""
LOG_UPLOAD_INTERVAL_S = 30.0


def run_sweep(
    settings: SweepSettings,
    out: str | Path,
    *,
    address: str | None,
    deadline: Deadline,
    console: Console,
    verbose: bool = False,
    callbacks: Sequence[Any] = (),
) -> ResultsTable:
    """Run the sweep in the directory `out`, or resume the one that it holds.

    Args:
        settings: The sweep's settings.
        out: A path or an S3 URI.
        address: A Ray cluster's. None uses the caller's connection, or else starts an embedded cluster.
        deadline: The time limit.
        console: Receives progress and warnings.
        verbose: Also print why trials and slots are waiting.
        callbacks: Ray Tune callbacks.

    Raises:
        SlimError: An input is invalid, the sweep was aborted, or no trial has a result.
    """
    # S3 outages are waited out only once it has answered, and only for the records and the stage cache.
    fail_fast_directory = SweepDirectory(out)
    previous = fail_fast_directory.read_sweep() if fail_fast_directory.has_sweep() else None
    directory = SweepDirectory(out, STORAGE_RETRY_TIMEOUT_S)
    require_writable(directory.local_directory)
    is_embedded = address is None and not cluster.is_connected()
    print_line = functools.partial(console.print, soft_wrap=True)
    driver_log = DriverLogHandler(fail_fast_directory.driver_log, settings.tracking.uri)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            redirect_logs([ConsoleHandler(console, verbose=verbose), driver_log], logging.DEBUG)
        )
        if is_embedded:
            node_resources = [detect_local_resources()]
        else:
            stack.enter_context(cluster.connect_cluster(address))
            node_resources = nodes.list_node_resources(settings.resources)
        plan = run_preflight(settings, node_resources, previous)
        check_sweep_directory(directory, plan.settings, plan.dataset)
        stack.enter_context(directory.lock())
        # Read again, since another driver may have held the lock until now.
        previous = resume.read_resumable_sweep(directory, plan)
        tracking = describe_tracking(settings, directory, previous)
        print_line("\n".join(format_preflight_report(plan.report.model_copy(update={"tracking": tracking}))))
        sweep, repository = _open_records(directory, plan, previous)
        # Not earlier, because a directory that has a log and no `sweep.json` is refused.
        stack.enter_context(driver_log.open_file())
        stack.enter_context(run_periodically(driver_log.upload, LOG_UPLOAD_INTERVAL_S))
        trust = plan.settings.trust_model
        recover_damaged_files(directory.root, sweep, repository, trust=trust, warn=logger.warning)
        rescore_stale_trials(
            directory.root, sweep, repository, plan.dataset, trust=trust, announce=print_line
        )
        if not is_embedded:
            nodes.require_shared_storage(fail_fast_directory.settings)

        publisher = ResultPublisher(fail_fast_directory, sweep, repository, settings.tracking.uri)
        stack.callback(publisher.publish_final_results, logger.warning)
        latency_services = _load_latency_services(plan, directory, repository)
        reporter = ProgressReporter(console, sweep, repository, plan.report.epochs, deadline)
        get_context = functools.cache(lambda: create_trial_context(plan, directory))
        controller = TrialController(
            repository,
            plan.budget,
            references={trial_id: reference.path for trial_id, reference in plan.references.items()},
            resized_shapes=plan.resized_shapes,
            should_extend_pick=plan.budget.extend_pick,
            policy=EarlyStoppingPolicy.from_settings(plan.settings),
            deadline=deadline,
            latency_services=latency_services,
            create_search=lambda analysis: _create_search(
                plan, get_context(), repository, reporter, analysis
            ),
            diagnose_baseline=_create_baseline_check(sweep),
            report_progress=reporter.report_trial,
        )
        slot_count = plan.report.allocation.slots
        with _run_background_tasks(publisher, latency_services, slot_count), reporter.display_progress():
            if controller.has_pending_trials():
                # The context is created before Ray starts, as it benchmarks layers on the idle machine.
                run_trials(controller, get_context(), plan.report.allocation, callbacks)
        if controller.error:
            raise SlimError(controller.error)
        for service in latency_services:
            for warning in service.measure_remaining_models(deadline.is_expired):
                logger.warning(warning)
            if notice := service.describe_disturbed_trials():
                logger.warning(notice)
        if directory.root.is_remote:
            repository.repair_records()
        table = _validate_results(ResultsTable.from_records(sweep, repository.list_trials()))
        directory.write_sweep(sweep.model_copy(update={"is_finished": True}))
        return table


def create_trial_context(plan: SweepPlan, directory: SweepDirectory) -> TrialContext:
    """Put the input models and the layer latency model in the stage cache, and return the trials' inputs."""

    def store_model(name: str, model: Checkpoint) -> StageManifest:
        entry = find_input_stage(directory.root, name, plan.model.imgsz)
        return entry.read_manifest() or entry.write_manifest(save_stage_checkpoint(entry, model))

    return TrialContext(
        settings=plan.settings.model_copy(update={"tracking": TrackingSettings()}),
        dataset=plan.dataset,
        root=directory.root,
        input_model=store_model(plan.model_digest, plan.model),
        references={name: store_model(name, reference.model) for name, reference in plan.references.items()},
        input_key=find_input_stage(directory.root, plan.model_digest, plan.model.imgsz).key,
        from_scratch=plan.from_scratch,
        layer_times=_get_layer_latency_model(plan, directory),
        evaluator=get_evaluator_version(),
    )


def _open_records(
    directory: SweepDirectory, plan: SweepPlan, previous: SweepRecord | None
) -> tuple[SweepRecord, TrialRepository]:
    """Repair and migrate the trial records of a `previous` run, and write this run's sweep record."""
    directory.repair_records(logger.warning)
    repository = TrialRepository(directory)
    if previous:
        migration.record_fixed_settings(repository, previous, plan.settings.get_search_dimensions())
        migration.migrate_latency_model(directory.root, repository, previous)
    return resume.write_sweep(directory, plan, previous), repository


def _create_baseline_check(sweep: SweepRecord) -> Callable[[TrialRecord], str | None]:
    """Return a function that gives the baseline's error, and logs its warning once if it has no error."""
    warn_once = functools.cache(logger.warning)

    def check_baseline(baseline: TrialRecord) -> str | None:
        error = diagnose_baseline(sweep, baseline)
        if error is None and (warning := describe_undetected_classes(sweep, baseline)):
            warn_once(f"{warning}.")
        return error

    return check_baseline


def _load_latency_services(
    plan: SweepPlan, directory: SweepDirectory, repository: TrialRepository
) -> list[LatencyService]:
    services = create_latency_services(repository, directory.root, plan.target_clients, plan.model.imgsz)
    for service in services:
        if service.load_cached_measurements():
            logger.warning(
                "The device, runtime or mode of %s has changed, so every model is measured again.",
                service.target,
            )
    return services


@contextlib.contextmanager
def _run_background_tasks(
    publisher: ResultPublisher, latency_services: Sequence[LatencyService], slot_count: int
) -> Iterator[None]:
    # These threads share the interpreter lock with the one that steps the workers. With many slots they
    # run less often, and each call then covers more changes.
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            run_periodically(publisher.write_reports, 0.5, pause_factor=max(20, 2 * slot_count))
        )
        stack.enter_context(
            run_periodically(
                publisher.sync_mlflow, max(5, slot_count), initial_delay_s=MLFLOW_SYNC_DELAY_S, pause_factor=3
            )
        )
        for service in latency_services:
            stack.enter_context(
                run_periodically(service.measure_next_model, LATENCY_RETRY_INTERVAL_S, wakeup=service.wakeup)
            )
        yield


def _get_layer_latency_model(plan: SweepPlan, directory: SweepDirectory) -> LayerLatencyModel | None:
    """It is measured once for each first target and cached, so that a resumed sweep prunes as before."""
    if plan.settings.prune.measure != "latency":
        return None
    client, imgsz = next(iter(plan.target_clients.values())), plan.model.imgsz
    entry = find_probes_stage(directory.root, client.target, client.conditions.device, imgsz)
    manifest = entry.read_manifest()
    if manifest is None:
        logger.info("The sweep is waiting for the first target's layer latencies.")
        manifest = entry.write_manifest(StageManifest(times=measure_layer_latency_model(client, imgsz)))
    return manifest.times


def _create_search(
    plan: SweepPlan,
    context: TrialContext,
    repository: TrialRepository,
    reporter: ProgressReporter,
    analysis: BaselineAnalysis,
) -> SweepSearch:
    settings = plan.settings
    reporter.show_baseline_analysis(analysis, settings)
    train_settings = settings.train.model_copy(update={"batch": analysis.batch})

    def compute_full_strength_sparsity(schedule: str) -> float:
        sparse_settings = settings.sparse.model_copy(update={"schedule": schedule})
        return stages.compute_sparsity_coefficient(
            analysis.gamma, plan.dataset, sparse_settings, train_settings
        )

    channel_block = context.layer_times.block if context.layer_times else None
    startup_trial_count = max(STARTUP_TRIAL_COUNT, plan.report.allocation.slots)
    target_name, target = next(iter(settings.targets.items()))
    metrics = TrialMetrics(
        repository.list_trials(),
        target_name,
        settings.limits,
        imgsz=plan.model.imgsz,
        conversion_key=target.conversion_key,
        object_counts=plan.report.splits["val"].classes,
    )
    return SweepSearch(
        SearchSpace(settings.get_search_dimensions(), compute_full_strength_sparsity, channel_block),
        settings.objectives,
        metrics,
        (trial for trial in repository.list_trials() if trial.is_searched),
        seed=settings.train.seed,
        sampler=settings.sampler,
        startup_trial_count=min(plan.report.trials or sys.maxsize, startup_trial_count),
        warm_start=plan.warm_start,
    )


def _validate_results(table: ResultsTable) -> ResultsTable:
    rows = [row for row in table.rows if row.is_pruned]
    if not rows:
        message = "The time ran out before any trial ended. Run the same command to resume."
        if not any(row.is_resized for row in table.front):
            raise SlimError(message)
        logger.warning(message)
    elif not any(row.status == "complete" for row in rows):
        outcomes = dict.fromkeys("was stopped" if row.status == "stopped" else "failed" for row in rows)
        message = f"Every trial {' or '.join(outcomes)}. {rows[0].trial}: {rows[0].reason}"
        # The unpruned model at a smaller shape may still meet the limits.
        if "failed" in outcomes or find_default_release(table)[0] is None:
            raise SlimError(message)
        logger.warning("%s", message)
    if not table.front:
        raise SlimError("No latency could be measured, so there is no front. Run the same command to retry.")
    return table
