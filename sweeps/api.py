"""The commands that work on a whole sweep. Each imports only what it needs, so that `pick` starts fast."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from slimcore.config.base import parse_settings_groups
from slimcore.errors import SlimError
from slimcore.files import PathArgument, require_writable
from slimcore.signals import interrupt_on_termination
from sweeps.picking import pick_model
from sweeps.planning.deadline import Deadline
from sweeps.release.options import ReleaseOptions
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.limits import Limits
from tracking.reports.csv_report import write_csv
from tracking.status import SweepStatus, read_status
from tracking.storage.integrity import find_damaged_weights
from tracking.storage.sweep_directory import SweepDirectory

if TYPE_CHECKING:
    from slimcore.api import ProgressCallback
    from sweeps.config.schema import SweepSettings
    from sweeps.planning.preflight import PreflightReport
    from tracking.release_manifest import Release

logger = logging.getLogger(__name__)


@interrupt_on_termination()
def run(
    file: PathArgument | None = None,
    *,
    model: PathArgument | None = None,
    data: PathArgument | None = None,
    trials: int | None = None,
    time: str | None = None,
    out: PathArgument | None = None,
    warm_start: PathArgument | None = None,
    address: str | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    verbose: bool = False,
    callbacks: Sequence[Any] = (),
    **limits: Any,
) -> ResultsTable:
    """Run a sweep, or resume the one in `out`.

    Args:
        file: A sweep file. The other arguments override it.
        model: A checkpoint, or an architecture YAML to train first.
        data: The dataset's YAML, or a classification directory.
        trials: The total number of trials.
        time: The time limit, such as `2h`.
        out: The sweep's directory or S3 URI. By default `runs/MODEL`.
        warm_start: An earlier sweep's directory. Its best settings and its trials guide the search.
        address: A Ray cluster's HOST:PORT, or `auto`.
        settings: Any settings of a sweep file. Keys may be dotted.
        quiet: Print nothing.
        verbose: Also print why trials and slots are waiting.
        callbacks: Instances of `ray.tune.Callback`.
        limits: Those of `pick`.

    Returns:
        The results on the first target.

    Raises:
        SlimError: An input is invalid, the sweep was aborted, or no trial has a result.
    """
    console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
    with (
        _print_resume_hint_on_interrupt(console),
        _load_settings(
            file, settings, limits, model=model, data=data, trials=trials, time=time, warm_start=warm_start
        ) as user_settings,
    ):
        deadline = Deadline(user_settings.time)
        from sweeps.trust import check_sweep_file, trust_programs

        check_sweep_file(file, settings or {})
        trust_programs({name: target.model_dump() for name, target in user_settings.targets.items()})
        directory = out or _get_default_directory(user_settings)
        from sweeps.planning.tracking_store import resolve_tracking

        sweep_settings = resolve_tracking(user_settings, file, SweepDirectory(directory))
        from sweeps.console.tables import build_models_table
        from sweeps.driver import run_sweep
        from tracking.status import find_default_release

        table = run_sweep(
            sweep_settings,
            directory,
            address=_resolve_cluster_address(address),
            deadline=deadline,
            console=console,
            verbose=verbose,
            callbacks=callbacks,
        )
    for target_table in (
        table,
        *(results(directory, target=name) for name in list(sweep_settings.targets)[1:]),
    ):
        console.print(
            "",
            f"Pareto front on {target_table.target}",
            build_models_table([*target_table.front, *target_table.measured_references], target_table.metric),
            sep="\n",
        )
    _, reason = find_default_release(table)
    console.print(f"\nPick: {reason}", soft_wrap=True)
    console.print(f"\nReport: {SweepDirectory(directory).report.path}", soft_wrap=True)
    return table


@interrupt_on_termination()
def check(
    file: PathArgument | None = None,
    *,
    model: PathArgument | None = None,
    data: PathArgument | None = None,
    trials: int | None = None,
    time: str | None = None,
    out: PathArgument | None = None,
    warm_start: PathArgument | None = None,
    address: str | None = None,
    settings: Mapping[str, Any] | None = None,
    **limits: Any,
) -> "PreflightReport":
    """Check the settings, model, dataset and resources as `run` does, and write nothing.

    The arguments are those of `run`. If `out` is given, it is checked too, and a sweep in it must be
    resumable.
    """
    with _load_settings(
        file, settings, limits, model=model, data=data, trials=trials, time=time, warm_start=warm_start
    ) as user_settings:
        from sweeps.planning.tracking_store import describe_tracking, resolve_tracking
        from sweeps.trust import check_sweep_file

        check_sweep_file(file, settings or {})
        directory = SweepDirectory(out or _get_default_directory(user_settings))
        sweep_settings = resolve_tracking(user_settings, file, directory)
        previous = directory.read_sweep() if directory.has_sweep() else None
        from sweeps.planning.output_directory import check_sweep_directory
        from sweeps.planning.preflight import run_preflight
        from sweeps.planning.resources import detect_local_resources
        from sweeps.planning.resume import read_resumable_sweep

        with ExitStack() as stack:
            if address := _resolve_cluster_address(address):
                from sweeps.execution import cluster, nodes

                stack.enter_context(cluster.connect_cluster(address))
                node_resources = nodes.list_node_resources(sweep_settings.resources)
            else:
                node_resources = [detect_local_resources()]
            plan = run_preflight(sweep_settings, node_resources, previous if out else None)
        if out:
            require_writable(directory.local_directory)
            check_sweep_directory(directory, plan.settings, plan.dataset)
            read_resumable_sweep(directory, plan)
        tracking = describe_tracking(sweep_settings, directory, previous)
        return plan.report.model_copy(update={"tracking": tracking})


def get_default_directory(file: PathArgument | None, settings: Mapping[str, Any], **flags: Any) -> Path:
    """Return the directory that `run` uses without `out`. `flags` are its `model` and `data`."""
    with _load_settings(file, settings, {}, **flags) as sweep_settings:
        return _get_default_directory(sweep_settings)


def _get_default_directory(settings: "SweepSettings") -> Path:
    return Path("runs", Path(settings.model).stem)


@contextmanager
def _print_resume_hint_on_interrupt(console: Console) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        console.print("Interrupted. Run the same command to resume.")
        raise


@contextmanager
def _load_settings(
    file: PathArgument | None, settings: Mapping[str, Any] | None, limits: Mapping[str, Any], **flags: Any
) -> Iterator["SweepSettings"]:
    from sweeps.config.loader import attach_source_location
    from sweeps.config.schema import read_settings

    flags |= {f"limits.{name}": limit for name, limit in limits.items()}
    overrides = {**(settings or {}), **{key: value for key, value in flags.items() if value is not None}}
    sweep_settings = read_settings(file, overrides)
    with attach_source_location(file, overrides):
        yield sweep_settings


def _resolve_cluster_address(address: str | None) -> str | None:
    """A command that was submitted through Ray Jobs uses the job's cluster."""
    is_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    return address or (os.environ.get("RAY_ADDRESS") if is_job else None)


def results(folder: PathArgument, *, target: str | None = None) -> ResultsTable:
    """Return the rows of `trials.csv`, with the front on this target or else the first."""
    return ResultsTable.from_directory(SweepDirectory(folder), target)


def status(folder: PathArgument, *, target: str | None = None) -> SweepStatus:
    """Return a sweep's state, trial counts, pick and front, also while it runs."""
    return read_status(SweepDirectory(folder), target)


def report(folder: PathArgument, *, warn: Callable[[str], None] = print) -> Path:
    """Rebuild `report.html` and `trials.csv` from the trial records. `warn` gets each damaged checkpoint."""
    from tracking.reports.html_report import write_report

    directory = SweepDirectory(folder)
    sweep, trials = directory.read_sweep(), directory.read_trials()
    for trial_id, error in find_damaged_weights(directory.root, trials).items():
        warn(f"Warning: {trial_id}: {error}")
    write_csv(directory, ResultsTable.from_records(sweep, trials))
    return write_report(directory, sweep, trials, live=any(trial.status == "running" for trial in trials))


@interrupt_on_termination()
def retime(
    folder: PathArgument,
    *,
    target: str | None = None,
    address: str | None = None,
    warn: Callable[[str], None] = print,
    **settings: Any,
) -> ResultsTable:
    """Measure every model's latency again, on all targets or on one. `settings` describe a new target."""
    from sweeps.latency import remeasure

    return remeasure.remeasure_latency(
        SweepDirectory(folder), target, settings, _resolve_cluster_address(address), warn
    )


def trust(source: PathArgument) -> list[str]:
    """Allow a stored sweep's commands, and its `trust_model`, to take effect on this machine.

    Args:
        source: The sweep's directory, or the `sweep.yaml` in it.

    Returns:
        A description of each program.
    """
    from sweeps.trust import trust_stored_programs

    return trust_stored_programs(str(source))


def ui(folder: PathArgument, *, port: int = 5000, announce: Callable[[str], None] = print) -> None:
    """Serve MLflow's UI for a sweep on 127.0.0.1 until interrupted."""
    from tracking.mlflow_backend.ui_server import serve_ui

    serve_ui(SweepDirectory(folder), port, announce)


def pick(
    folder: PathArgument,
    *,
    target: str | None = None,
    warn: Callable[[str], None] = logger.warning,
    **limits: Any,
) -> ResultRow:
    """Select the fastest or the most accurate model within the limits.

    Args:
        folder: The sweep's directory.
        target: The target to select on, by default the sweep's first.
        warn: Receives each warning about the selected model, such as a limit that could not be checked.
        limits: The settings under `limits`, which override the sweep's.

    Raises:
        SlimError: No model satisfies the limits, or the selected model's weights are damaged.
    """
    result = pick_model(SweepDirectory(folder), target, Limits.parse(limits), warn)
    for warning in result.warnings:
        warn(warning)
    return result.row


@interrupt_on_termination()
def release(
    folder: PathArgument,
    out: PathArgument,
    *,
    formats: Sequence[str] = (),
    address: str | None = None,
    overwrite: bool = False,
    announce: Callable[[str], None] | None = None,
    watch: "ProgressCallback | None" = None,
    **settings: Any,
) -> "Release":
    """Write the pick's measured files and model card to `out`, and register a version in MLflow.

    `folder` is a sweep's directory, or a checkpoint if `base` and `data` are given.
    `settings` are the limits of `pick`, and `trial`, `allow_base`, `target`, `finetune_epochs`, `name`,
    `alias`, `data`, `base`, `unmeasured`, `trust_model` and `tracking_uri`.
    """
    options, limits = parse_settings_groups(
        {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()},
        ReleaseOptions,
        Limits,
    )
    formats = [formats] if isinstance(formats, str) else formats
    if str(folder).endswith(".pt") and not SweepDirectory(folder).has_sweep():
        from sweeps.release.checkpoint import release_checkpoint

        return release_checkpoint(
            folder, Path(out), options, limits, formats=formats, overwrite=overwrite, announce=announce
        )
    if options.base:
        raise SlimError(f"--base applies only to a single checkpoint, and {folder} is not a .pt file.")
    from sweeps.release import workflow

    return workflow.create_release(
        SweepDirectory(folder),
        Path(out),
        options,
        limits,
        formats=formats,
        address=_resolve_cluster_address(address),
        overwrite=overwrite,
        announce=announce,
        watch=watch,
    )
