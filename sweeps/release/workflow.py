"""The `release` workflow: preconditions, trial selection, export, installation and registration."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.metadata import PackageNotFoundError
from pathlib import Path

from slimcore.api import ProgressCallback
from slimcore.data.dataset import Dataset
from slimcore.data.write_protection import require_outside_dataset
from slimcore.errors import SlimError
from slimcore.files import compute_sha256
from slimcore.latency.target import Target
from slimcore.plugins import RUNTIMES
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.toolchains import describe_unsupported_architecture
from slimcore.yolo.topology import get_level_strides, has_removed_levels
from slimcore.yolo.transforms import describe_export_preprocessing
from sweeps.config.loader import resolve_path
from sweeps.latency.connections import connect_cluster_if_configured, connect_targets
from sweeps.pipeline.cache import load_stored_checkpoint
from sweeps.planning.output_directory import require_local_path
from sweeps.planning.rescoring import find_stale_trials, update_stored_scores
from sweeps.planning.stored_dataset import has_same_evaluation_splits
from sweeps.planning.versions import get_package_versions
from sweeps.release.builder import ReleaseBuilder
from sweeps.release.dataset import (
    evaluate_on_changed_dataset,
    read_release_dataset,
    update_dataset_summary,
)
from sweeps.release.extra_finetune import run_extra_finetune
from sweeps.release.options import ReleaseOptions
from sweeps.release.output_directory import ReleaseDirectory, lock_directory, read_manifest
from sweeps.release.plan import (
    ArtifactSpec,
    format_release_arguments,
    get_baseline,
    get_target_name,
    plan_artifacts,
    require_complete_trial,
    require_known_limit_names,
    select_trial,
)
from sweeps.trust import require_trusted_programs
from tracking.analysis.artifact_latency import list_precision_warnings
from tracking.analysis.precision import get_target_profile
from tracking.analysis.summary import list_model_warnings, summarize_model
from tracking.limits import Limits
from tracking.mlflow_backend.location import get_release_uri, get_store_directory
from tracking.mlflow_backend.uri import check_tracking
from tracking.records import SweepRecord, TrialRecord
from tracking.release_manifest import (
    CHECKPOINT_FILE_NAME,
    MANIFEST_FILE_NAME,
    MODEL_CARD_FILE_NAME,
    Release,
    ReleaseManifest,
)
from tracking.reports.model_card import render_model_card
from tracking.storage.integrity import verify_stored_file
from tracking.storage.sweep_directory import SweepDirectory, SweepLockedError


def create_release(
    sweep_directory: SweepDirectory,
    output_directory: Path,
    options: ReleaseOptions,
    limits: Limits,
    *,
    formats: Sequence[str] = (),
    address: str | None = None,
    overwrite: bool = False,
    announce: Callable[[str], None] | None = None,
    watch: ProgressCallback | None = None,
    dataset: Dataset | None = None,
) -> Release:
    """Export, measure, write and register one trial of the sweep in `sweep_directory`.

    The output directory, the registry, the targets and the dataset are checked before any model is
    evaluated, trained or exported.

    Args:
        sweep_directory: The sweep to release from.
        output_directory: The local directory to write the release to.
        options: The trial, target and registry options.
        limits: The limits that the user set. The others default to the sweep's.
        formats: Export formats, such as `onnx:int8`. Defaults to the target's format.
        address: The address of the Ray cluster, if a target is one of its nodes.
        overwrite: Whether to replace a previous release in `output_directory`.
        announce: Receives progress messages.
        watch: Receives the training progress of `options.finetune_epochs`.
        dataset: The sweep's dataset, if the caller has already read it.

    Returns:
        The manifest, the installed files and the registered version.

    Raises:
        SlimError: A precondition fails or an artifact exceeds a limit, and `output_directory` is unchanged.
            Or registration fails, and the installed files remain.
    """
    require_local_path(output_directory)
    options = options.model_copy(update={"data": resolve_path(options.data)})
    output_directory = output_directory.expanduser().resolve()
    sweep, trials = sweep_directory.read_sweep(), sweep_directory.read_trials()
    options = options.model_copy(update={"name": options.name or sweep.registered_model})
    target_name = get_target_name(sweep, trials, options.target)
    require_known_limit_names(sweep, trials, limits)
    baseline = get_baseline(trials)
    targets = {name: Target.parse(config) for name, config in sweep.get_target_settings(target_name).items()}
    specs = plan_artifacts(formats, target_name, targets, options.unmeasured)
    require_trusted_programs(
        {spec.target_name: spec.target.model_dump() for spec in specs}, sweep_directory.root.path
    )
    # Stale scores must not affect the selection, so it is deferred until they are updated.
    is_stale = not options.unmeasured and bool(find_stale_trials(trials))
    selection = None if is_stale else select_trial(sweep, trials, options, limits)
    if is_stale and options.trial is not None:
        require_complete_trial(sweep, trials, options.trial, target_name)
    log = announce or (lambda _: None)
    advice = _suggest_unmeasured(options, formats)
    load_model = functools.partial(_load_model, sweep_directory, sweep, options.trust_model)
    versions = _get_exporter_versions(specs)

    with ExitStack() as stack:
        release_directory = _open_release_directory(
            stack, sweep_directory, sweep, options, specs, output_directory, overwrite
        )
        tracking_uri = _check_registry(sweep_directory, sweep, options)
        stack.enter_context(connect_cluster_if_configured(address))
        required_targets = {} if options.unmeasured else {spec.target_name: spec.target for spec in specs}
        with connect_targets(required_targets, advice) as clients:
            loaded_trial = selection.trial if selection else baseline
            model = load_model(loaded_trial)
            if dataset is None and not options.unmeasured:
                dataset = read_release_dataset(sweep, options.data, model, advice)
        if dataset and not has_same_evaluation_splits(sweep, dataset):
            trials = evaluate_on_changed_dataset(
                sweep_directory.root, sweep, trials, dataset, log, trust=options.trust_model
            )
        elif dataset and is_stale:
            _update_stale_scores(sweep_directory, dataset, options, tracking_uri, log)
            sweep, trials = sweep_directory.read_sweep(), sweep_directory.read_trials()
        sweep = update_dataset_summary(sweep, dataset)
        selection = select_trial(sweep, trials, options, limits)
        trial, baseline = selection.trial, get_baseline(trials)
        log(selection.reason)
        if trial.id != loaded_trial.id:
            model = load_model(trial)
        if dataset:
            verify_stored_file(sweep_directory.root, str(baseline.onnx))

        staging_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        create_builder = functools.partial(
            ReleaseBuilder, sweep_directory.root, sweep, {record.id: record for record in trials}
        )
        released_trial = trial
        builder = create_builder(trial, target_name, selection.limits, staging_directory)
        if options.finetune_epochs and dataset:
            builder.check_checkpoint(specs, include_accuracy=False)
            released_trial = run_extra_finetune(
                sweep_directory.root,
                sweep,
                trial,
                options.finetune_epochs,
                model,
                load_model(baseline),
                dataset,
                watch,
                trust=options.trust_model,
            )
            model = load_model(released_trial)
            builder = create_builder(released_trial, target_name, selection.limits, staging_directory)
            log(
                f"Fine-tuning changed the val score from {_get_score(trial):.4f} ({trial.id}) "
                f"to {_get_score(released_trial):.4f} ({released_trial.id})."
            )
        for line in summarize_model(builder.table, builder.row, selection.limits):
            log(line)
        artifacts = builder.build_artifacts(model, specs, clients, dataset, log)
        warnings = list_model_warnings(
            sweep, [baseline, released_trial], builder.table, builder.row, selection.limits
        )
        precision, target = builder.row.score_precision, targets[target_name]
        if dataset and (warning := target.runtime_spec.describe_artifact_metrics(target_name, target)):
            warnings.append(warning)
        is_compiled_on_target = dataset is not None and target.runtime_spec.compiles_onnx
        if not is_compiled_on_target and all(spec.format.precision != precision for spec in specs):
            warnings.append(
                f"The sweep's results on {target_name} are those of a file in {precision}, which this "
                "release does not contain. Use the metrics of its own files."
            )
        warnings += list_precision_warnings(artifacts)
        if unsupported := describe_unsupported_architecture(model, get_target_profile(sweep, target_name)):
            warnings.append(unsupported)
        for warning in warnings:
            log(f"Warning: {warning}")
        assert released_trial.measures
        manifest = ReleaseManifest(
            trial=trial.id,
            row=builder.row,
            metric=selection.table.metric,
            evaluator=released_trial.measures.evaluator,
            why=selection.reason,
            warnings=tuple(warnings),
            finetune_epochs=options.finetune_epochs,
            class_names=tuple(model.model.names.values()),
            remaining_strides=get_level_strides(model.model) if has_removed_levels(model.model) else (),
            preprocessing=describe_export_preprocessing(model.model, model.imgsz),
            arguments=format_release_arguments(options, trial.id, formats, selection.limits),
            versions=versions,
            artifacts=artifacts,
        )
        model_card = render_model_card(
            sweep_directory, sweep, selection.table, baseline, released_trial, manifest
        )
        manifest = _write_card_and_manifest(staging_directory, model_card, manifest)
        files = release_directory.install_release_files(staging_directory)

        from tracking.mlflow_backend.registry import register_model  # MLflow takes seconds to import.

        try:
            registration = register_model(
                sweep_directory,
                sweep,
                tracking_uri,
                trial,
                manifest,
                staging_directory,
                options.name,
                options.alias,
                log,
            )
        except SlimError as error:
            raise SlimError(
                f"The files are in {output_directory}, but were not registered. {error} "
                "Then rerun the command with --overwrite."
            ) from None
    return Release(
        **dict(manifest),
        files=files,
        name=registration.name,
        version=registration.registered.version,
        registration=registration,
    )


def check_destination(
    sweep_directory: SweepDirectory,
    sweep: SweepRecord,
    options: ReleaseOptions,
    specs: Sequence[ArtifactSpec],
    output_directory: Path,
    overwrite: bool,
) -> None:
    """Check the exporters, `output_directory` and the registry as `create_release` does, without trials."""
    _get_exporter_versions(specs)
    with ExitStack() as stack:
        directory = output_directory.expanduser().resolve()
        _open_release_directory(stack, sweep_directory, sweep, options, specs, directory, overwrite)
        _check_registry(sweep_directory, sweep, options)


def _open_release_directory(
    stack: ExitStack,
    sweep_directory: SweepDirectory,
    sweep: SweepRecord,
    options: ReleaseOptions,
    specs: Sequence[ArtifactSpec],
    output_directory: Path,
    overwrite: bool,
) -> ReleaseDirectory:
    """Lock `output_directory` until `stack` closes, and check that the release can be installed in it."""
    # A directory that already contains a release is known not to be part of the dataset.
    if not read_manifest(output_directory):
        for source in {sweep.data, options.data or sweep.data}:
            if "://" not in source:
                require_outside_dataset(
                    output_directory, source, sweep.task, [sweep_directory.local_directory, Path(sweep.model)]
                )
    stack.enter_context(lock_directory(output_directory))
    release_directory = ReleaseDirectory(
        path=output_directory,
        artifact_names=[CHECKPOINT_FILE_NAME, *(spec.format.file_name for spec in specs)],
        overwrite=overwrite,
        previous=read_manifest(output_directory),
        sweep_directory=sweep_directory,
    )
    release_directory.check_output_directory()
    return release_directory


def _update_stale_scores(
    sweep_directory: SweepDirectory,
    dataset: Dataset,
    options: ReleaseOptions,
    tracking_uri: str | None,
    log: Callable[[str], None],
) -> None:
    try:
        update_stored_scores(
            sweep_directory, dataset, trust=options.trust_model, tracking_uri=tracking_uri, announce=log
        )
    except SweepLockedError:
        raise SlimError(
            f"The scores in {sweep_directory.root.path} come from another evaluator, and cannot be updated "
            "while another process holds the sweep's lock. Wait for it to finish, or release with the same "
            "versions of slimsweep and Ultralytics as the sweep."
        ) from None


def _write_card_and_manifest(directory: Path, model_card: str, manifest: ReleaseManifest) -> ReleaseManifest:
    """Write both files to `directory`, and return `manifest` with the card's digest."""
    card_path = directory / MODEL_CARD_FILE_NAME
    card_path.write_text(model_card, encoding="utf-8")
    manifest = manifest.model_copy(update={"card_sha256": compute_sha256(card_path)})
    (directory / MANIFEST_FILE_NAME).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return manifest


def _check_registry(
    sweep_directory: SweepDirectory, sweep: SweepRecord, options: ReleaseOptions
) -> str | None:
    """Check that the release can be registered, and return the tracking URI."""
    from tracking.mlflow_backend.registry import check_registry  # MLflow takes seconds to import.

    tracking_uri = get_release_uri(sweep, options.tracking_uri)
    store_directory = get_store_directory(sweep_directory.local_directory, sweep.registered_model)
    try:
        check_tracking(tracking_uri, sweep.experiment, store_directory)
    except SlimError as error:
        raise SlimError(f"{error} To use another registry, pass --tracking-uri.") from None
    check_registry(sweep_directory, sweep, tracking_uri, options.name)
    return tracking_uri


def _get_exporter_versions(specs: Sequence[ArtifactSpec]) -> dict[str, str]:
    """Return the versions of the packages that export `specs`. Raise a `SlimError` if one is missing."""
    package_names = ["onnx"]
    for spec in specs:
        package_names += RUNTIMES[spec.format.runtime].converter_packages
    try:
        return get_package_versions(*package_names)
    except PackageNotFoundError as error:
        raise SlimError(f"This release requires {error.name}. Run `pip install {error.name}`.") from None


def _suggest_unmeasured(options: ReleaseOptions, formats: Sequence[str]) -> str:
    """Return the remedy to suggest if the dataset or a target is unavailable."""
    conflicts = []
    if any(text.strip().lower() not in {"pt", "onnx", "onnx:fp32"} for text in formats):
        conflicts.append("--format")
    if options.finetune_epochs:
        conflicts.append("--finetune-epochs")
    action = f"replace {' and '.join(conflicts)} with" if conflicts else "add"
    return f"Or {action} --unmeasured to export only model.pt and model.onnx."


def _get_score(trial: TrialRecord) -> float:
    assert trial.measures
    return trial.measures.val.map50_95


def _load_model(
    sweep_directory: SweepDirectory, sweep: SweepRecord, trust: bool, trial: TrialRecord
) -> Checkpoint:
    if not trial.weights:
        raise SlimError(f"The record of {trial.id} in {sweep_directory.root.path} has no weights path.")
    model = load_stored_checkpoint(sweep_directory.root, trial.weights, trust=trust)
    return model.with_input_size(sweep.get_trial_imgsz(trial))
