"""A sweep's progress: a live display in a terminal, and plain lines otherwise."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from sweeps.config.schema import SweepSettings
from sweeps.config.search_space import AUTO, get_bounds_or_choices
from sweeps.console import tables
from sweeps.console.time_estimate import RemainingTimeEstimator
from sweeps.execution.trial_state import Phase, TrialState
from sweeps.pipeline.cache import BaselineAnalysis
from sweeps.planning.deadline import Deadline
from tracking.analysis.results_table import ResultsTable
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.trial_repository import TrialRepository

LOG_INTERVAL_S = 30.0
"""Between plain lines on one trial's progress within a stage."""
FRONT_PAUSE_FACTOR = 50
"""The live front is rebuilt only after this multiple of the CPU time that its last rebuild took."""
MAX_ROWS = 12
MAX_TRIALS_FOR_FRONT_SUMMARY = 100
"""With more trials, the Pareto front is too long for a line."""


class ProgressReporter:
    """Shows the controller's trial states. It never changes them.

    Args:
        console: Where to print.
        sweep: The sweep's record.
        repository: The trial records.
        epochs: The epoch count of each training stage, by name.
        deadline: The sweep's time limit.
    """

    def __init__(
        self,
        console: Console,
        sweep: SweepRecord,
        repository: TrialRepository,
        epochs: dict[str, int],
        deadline: Deadline,
    ) -> None:
        self._console = console
        self._sweep = sweep
        self._repository = repository
        self._epochs = epochs
        self._deadline = deadline
        self._unfinished_states: dict[str, TrialState] = {}
        self._last_lines: dict[str, tuple[str, float]] = {}
        """By trial id: the stage and the monotonic time of its last plain line."""
        self._ended_count = 0
        self._time_estimator: RemainingTimeEstimator | None = None
        """It starts with the first training step."""
        self._front_table: RenderableType = ""
        self._front_due_time = 0.0
        self._front_revision: int | None = None

    def show_baseline_analysis(self, analysis: BaselineAnalysis, settings: SweepSettings) -> None:
        """Print a lowered batch size, and the detection levels that can be removed."""
        if analysis.batch < settings.train.batch:
            self._print(
                f"The batch is lowered from {settings.train.batch} to {analysis.batch} to fit the GPU."
            )
        are_levels_searched = get_bounds_or_choices(settings.get_search_dimensions()["levels"]) != ["keep"]
        if analysis.unneeded:
            hint = (
                ""
                if are_levels_searched or settings.list_profiles()
                else " To try without, add --set 'search.levels=[keep,heads,stage]'."
            )
            self._print(f"No class needs {' or '.join(analysis.unneeded.removed)}.{hint}")
        elif are_levels_searched:
            self._print("Every detection level is needed by some class, so none will be removed.")

    @contextmanager
    def display_progress(self) -> Iterator[None]:
        """Show the live display during the block, if the console is a terminal."""
        if self._console.quiet or not self._console.is_interactive:
            yield
            return
        with Live(
            console=self._console, get_renderable=self._render_screen, refresh_per_second=1, transient=True
        ):
            yield

    def report_trial(self, state: TrialState) -> None:
        """Take in a trial that has started, advanced or ended."""
        if self._console.quiet:
            return
        trial = state.record
        if state.phase is Phase.ENDED or trial.id not in self._unfinished_states:
            self._ended_count = sum(
                record.is_searched and record.status != "running" for record in self._repository.list_trials()
            )
        if state.phase is Phase.ENDED:
            self._unfinished_states.pop(trial.id, None)
            self._update_time_estimate()
            self._print(self._format_trial_result(self._repository[trial.id]))
            return
        self._unfinished_states[trial.id] = state
        is_training = state.stage in self._epochs
        if trial.is_searched and is_training and state.progress:
            self._time_estimator = self._time_estimator or RemainingTimeEstimator(self._epochs["finetune"])
        self._update_time_estimate()
        if self._console.is_interactive or not self._is_line_due(state):
            return
        if state.stage == "starting":
            self._print_trial_line(state, self._format_settings(trial))
        elif is_training and (state.progress or state.is_blocked):
            self._print_trial_line(state, f"{state.progress:.0%}; {self._format_overall_progress()}")

    def _print(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def _is_line_due(self, state: TrialState) -> bool:
        stage, printed_at = self._last_lines.get(state.record.id, ("", 0.0))
        return stage != state.stage or time.monotonic() - printed_at > LOG_INTERVAL_S

    def _print_trial_line(self, state: TrialState, detail: str) -> None:
        self._last_lines[state.record.id] = (state.stage, time.monotonic())
        self._print(f"{state.record.id}  {_format_stage(state)}  {detail}".rstrip())

    def _format_trial_result(self, trial: TrialRecord) -> str:
        if not trial.measures:
            return f"{trial.id}  {trial.status}: {trial.reason}"
        line = f"{trial.id}  complete  {tables.format_evaluation(trial.measures)}"
        for key, converted in trial.measures.converted.items():
            line += f"; val {converted.val.map50_95:.3f} as {key}"
        trials = self._repository.list_trials()
        if len(trials) > MAX_TRIALS_FOR_FRONT_SUMMARY:
            return line
        front = ResultsTable.from_records(self._sweep, trials).front
        return f"{line}; front: {', '.join(row.trial for row in front)}" if front else line

    def _render_screen(self) -> Group:
        grid = Table.grid(padding=(0, 2))
        for state in list(self._unfinished_states.values())[:MAX_ROWS]:
            bar = ProgressBar(total=1, completed=state.progress, width=16)
            grid.add_row(
                state.record.id, f"{_format_stage(state):10}", bar, self._format_settings(state.record)
            )
        return Group("", self._format_overall_progress(), grid, "", self._render_front())

    def _render_front(self) -> RenderableType:
        if (
            self._front_revision != self._repository.results_revision
            and time.monotonic() >= self._front_due_time
        ):
            start_cpu_time = time.thread_time()
            self._front_revision = self._repository.results_revision
            results = ResultsTable.from_records(self._sweep, self._repository.list_trials())
            rows = results.front[:: len(results.front) // (MAX_ROWS + 1) + 1]
            self._front_table = tables.build_models_table(rows, results.metric) if rows else ""
            self._front_due_time = time.monotonic() + FRONT_PAUSE_FACTOR * (
                time.thread_time() - start_cpu_time
            )
        return self._front_table

    def _format_overall_progress(self) -> str:
        total_count, remaining_s = self._sweep.trials, self._deadline.get_remaining_seconds()
        line = f"{self._ended_count}{f' of {total_count}' if total_count else ''} trials done"
        if self._time_estimator and self._time_estimator.seconds is not None:
            remaining_s = min(remaining_s, self._time_estimator.seconds)
        if remaining_s == math.inf:
            return line
        return f"{line}, about {timedelta(seconds=round(max(0, remaining_s)))} left"

    def _update_time_estimate(self) -> None:
        if not (self._time_estimator and self._sweep.trials):
            return
        # A stage that is resumed or cached jumps from no progress. That changes the key, so it is not timed.
        remaining_epochs = {
            f"{trial_id} {state.stage} {state.progress > 0}": self._count_remaining_epochs(state)
            for trial_id, state in self._unfinished_states.items()
            if state.record.is_searched and state.is_active
        }
        unstarted_count = max(0, self._sweep.trials - self._ended_count - len(remaining_epochs))
        self._time_estimator.update(time.monotonic(), remaining_epochs, unstarted_count)

    def _count_remaining_epochs(self, state: TrialState) -> float:
        trial = state.record
        finetune_epochs = trial.draft or self._epochs["finetune"]
        if trial.prune:
            finetune_progress = {"finetune": state.progress, "measure": 1, "convert": 1}.get(state.stage, 0)
            return finetune_epochs * (1 - finetune_progress)
        sparse_epochs = self._epochs["sparse"] if trial.settings.get("sparsity") and not trial.extends else 0
        sparse_progress = {"sparse": state.progress, "levels": 1, "prune": 1}.get(state.stage, 0)
        return sparse_epochs * (1 - sparse_progress) + finetune_epochs

    def _format_settings(self, trial: TrialRecord) -> str:
        """Format the settings that differ between trials."""
        if trial.reference:
            return trial.reference
        if trial.extends:
            return f"extends {trial.extends}"
        assignments = []
        for name, dimension in self._sweep.settings["search"].items():
            is_varied = dimension == AUTO or len(get_bounds_or_choices(dimension)) > 1
            if is_varied and name in trial.settings:
                assignments.append(f"{name}={trial.settings[name]}")
        return " ".join(assignments)


def _format_stage(state: TrialState) -> str:
    return f"awaits {state.stage}" if state.is_blocked else state.stage
