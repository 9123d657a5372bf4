"""Copies values from the previous run's settings into the trial records, before those are replaced."""

from collections.abc import Iterable

from slimcore.latency.target import Target
from sweeps.config.schema import get_default_settings
from sweeps.config.search_space import SEARCHABLE_SECTIONS
from sweeps.pipeline.cache import LayerProbeStage, StageCacheEntry, find_probes_stage
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, format_imgsz_setting
from tracking.storage.path import StoragePath
from tracking.storage.trial_repository import TrialRepository


def record_fixed_settings(
    repository: TrialRepository, previous: SweepRecord, searched_names: Iterable[str]
) -> None:
    """Give each existing trial its value of every setting that was fixed before and is searched now."""
    fixed_values = {}
    for name in searched_names:
        if name == "imgsz":
            fixed_values[name] = format_imgsz_setting(previous.imgsz)
        elif name in (section := previous.settings[SEARCHABLE_SECTIONS[name]]):
            fixed_values[name] = section[name]
        elif name not in previous.settings["search"]:
            # The setting was introduced after the previous run, which had its default.
            fixed_values[name] = get_default_settings()[SEARCHABLE_SECTIONS[name]][name]
    for trial in repository.list_trials():
        if trial.is_searched:
            missing = {name: value for name, value in fixed_values.items() if name not in trial.settings}
            repository.update_trial(trial.id, settings=trial.settings | missing)


def migrate_latency_model(root: StoragePath, repository: TrialRepository, previous: SweepRecord) -> None:
    """Attribute the latency model that slimsweep 0.1.0 stored to the device and trials that it belongs to.

    That version's key omitted the device, and its records omitted the model.
    """
    if previous.evaluator is not None:
        return
    target_name = previous.targets[0]
    target = Target.parse(previous.settings["targets"][target_name])
    manifest = StageCacheEntry.from_inputs(root, LayerProbeStage, target, previous.imgsz).read_manifest()
    if manifest is None:
        return
    for trial in repository.list_trials():
        if trial.prune and trial.prune.measure == "latency":
            repository.update_trial(trial.id, layer_times=manifest.times)
        if trial.id == BASELINE_TRIAL_ID and target_name in trial.timings:
            entry = find_probes_stage(root, target, trial.timings[target_name].device, previous.imgsz)
            entry.write_manifest(manifest)
