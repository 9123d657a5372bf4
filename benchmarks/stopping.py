"""Measures how often early stopping would stop a Pareto-optimal trial, by replaying completed trials.

    python benchmarks/stopping.py runs/ships sweep.work/peer.json

Each argument is a sweep directory, run with `stop_early: false`, or the peer of benchmarks/sweep.py.
Its trials are replayed through the product's stopping rule in `ORDER_COUNT` random orders.
"""

import argparse
import json
import random
import statistics
from pathlib import Path

import moocore

from slimcore.results import EpochMetrics, PruneReport
from sweeps.search.successive_halving import LATENCY_NOISE_FACTOR, check_pareto_rank, list_rung_epochs
from tracking.records import TrialRecord
from tracking.storage.sweep_directory import SweepDirectory

ORDER_COUNT = 500
Run = tuple[TrialRecord, float, float]
"""A trial, its final mAP, and its latency relative to the base model's."""


def read_sweep_runs(path: Path) -> list[Run]:
    directory = SweepDirectory(path)
    target = directory.read_sweep().targets[0]
    trials = [trial for trial in directory.read_trials() if trial.is_searched and not trial.draft]
    if any(trial.status == "stopped" and trial.curves.get("finetune") for trial in trials):
        raise SystemExit(f"{path} has trials that were stopped early, so their final mAP is unknown.")
    return [
        _create_run(
            trial.id,
            trial.curves["finetune"],
            trial.measures.val.map50_95,
            trial.timings[target].latency_ratio,
        )
        for trial in trials
        if trial.measures
    ]


def read_peer_runs(path: Path) -> list[Run]:
    runs = []
    for index, result in enumerate(json.loads(path.read_text())):
        scores = {int(epoch): {"map50_95": score} for epoch, score in result["rung_scores"].items()}
        curve = tuple(
            EpochMetrics(epoch=epoch, values=scores.get(epoch, {})) for epoch in range(1, 2 * max(scores) + 1)
        )
        runs.append(_create_run(str(index), curve, result["val"], 1 / result["speedup"]))
    return runs


def _create_run(name: str, curve: tuple[EpochMetrics, ...], score: float, latency_ratio: float) -> Run:
    report = PruneReport(
        measure="latency", ratio_reached=1 - latency_ratio, safe_gamma=0, safe_ratio=0, layers=()
    )
    return (
        TrialRecord(id=name, status="running", started=0, curves={"finetune": curve}, prune=report),
        score,
        latency_ratio,
    )


def replay_trials(trials: list[TrialRecord]) -> dict[str, int]:
    """Return the number of epochs that each trial completes if `trials` run in this order."""
    seen: list[TrialRecord] = []
    for trial in trials:
        curve = trial.curves["finetune"]
        end = next(
            (epoch for epoch in list_rung_epochs(len(curve)) if check_pareto_rank(trial, seen, epoch, "")),
            len(curve),
        )
        seen.append(trial.model_copy(update={"curves": {"finetune": curve[:end]}}))
    return {trial.id: len(trial.curves["finetune"]) for trial in seen}


def summarize_replays(runs: list[Run]) -> str:
    points = [(score, latency_ratio) for _, score, latency_ratio in runs]
    on_front = moocore.is_nondominated(points, maximise=[True, False])
    front = [run for run, is_optimal in zip(runs, on_front, strict=True) if is_optimal]
    trials = [trial for trial, _, _ in runs]
    epochs = len(trials[0].curves["finetune"])
    generator, saved_fractions, map_losses = random.Random(0), [], []
    for _ in range(ORDER_COUNT):
        epoch_counts = replay_trials(generator.sample(trials, len(trials)))
        saved_fractions.append(1 - statistics.mean(epoch_counts.values()) / epochs)
        finished = [
            point for trial, point in zip(trials, points, strict=True) if epoch_counts[trial.id] == epochs
        ]
        for trial, score, latency_ratio in front:
            if epoch_counts[trial.id] < epochs:
                max_ratio = LATENCY_NOISE_FACTOR * latency_ratio
                scores = [other_score for other_score, ratio in finished if ratio <= max_ratio]
                map_losses.append(score - max(scores, default=0))
    summary = (
        f"{len(runs)} trials, {len(front)} on the front; "
        f"{statistics.mean(saved_fractions):.0%} of the epochs saved; "
        f"{len(map_losses) / len(front) / ORDER_COUNT:.1%} of the front stopped"
    )
    if map_losses:
        summary += f", with a maximum mAP loss of {max(map_losses):.3f} at equal latency"
    return summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("records", type=Path, nargs="+")
    for path in parser.parse_args().records:
        runs = read_sweep_runs(path) if path.is_dir() else read_peer_runs(path)
        print(f"{path}: {summarize_replays(runs)}")
