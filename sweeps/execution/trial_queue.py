"""The order in which a sweep's trials start, including those that a previous run left unfinished."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sweeps.execution.trial_state import Phase, TrialState
from sweeps.planning.budget import SweepBudget
from sweeps.planning.deadline import Deadline
from sweeps.search.early_stopping import count_finetune_epochs
from sweeps.search.study import SweepSearch
from tracking.records import BASELINE_TRIAL_ID, RESIZED_TRIAL_PREFIX, StopReason, TrialRecord
from tracking.storage.trial_repository import TrialRepository


class TrialQueue:
    """Decides which trial starts next, and creates each trial's `TrialState`.

    The baseline runs first and alone, because the search space is scaled to it and it must pass its check.
    Then come the baseline's other input shapes, the references, and the trials that a previous run left
    unfinished or failed. New trials start once every shape is evaluated, since those scores guide the search.

    A method's `search` is None until the baseline has been analyzed.

    Args:
        repository: The stored records.
        budget: The number of trials and of drafts.
        references: The paths of the reference models, by trial id.
        resized_shapes: The other input shapes at which to evaluate the baseline, as `HEIGHTxWIDTH`.
        should_extend_pick: Whether this run's last trial continues the fine-tuning of the likely pick.
        should_requeue: Returns whether a stored trial was stopped by a constraint that it now meets.
        deadline: The sweep's time limit.
        get_time: Returns the Unix time, for `TrialRecord.started`.
    """

    def __init__(
        self,
        repository: TrialRepository,
        budget: SweepBudget,
        *,
        references: Mapping[str, str],
        resized_shapes: Sequence[str],
        should_extend_pick: bool,
        should_requeue: Callable[[TrialRecord], bool],
        deadline: Deadline,
        get_time: Callable[[], float],
    ) -> None:
        self._repository = repository
        self._budget = budget
        self._should_extend_pick = should_extend_pick
        self._deadline = deadline
        self._get_time = get_time
        self._states: dict[str, TrialState] = {}
        self._queue: deque[TrialState] = deque()
        self._trial_count = sum(record.is_searched for record in repository.list_trials())
        self._max_trial_count = budget.trials or math.inf
        self._unused_ids = (
            trial_id for number in itertools.count(1) if (trial_id := f"t{number:03}") not in repository
        )

        self._resized_states = self._enqueue_resized_baselines(resized_shapes)
        self._enqueue_references(references)
        self._enqueue_unfinished_trials(should_requeue)

    def get_state(self, trial_id: str) -> TrialState:
        """Return the state of a trial that has been queued or started in this run."""
        return self._states[trial_id]

    def has_queued_trials(self) -> bool:
        """Return whether a trial that already has a state is waiting to start."""
        return bool(self._queue)

    def has_unstarted_trials(self) -> bool:
        """Return whether a trial is queued, the budget allows a new one, or the baseline is yet to run."""
        if self._queue or self._trial_count < self._max_trial_count:
            return True
        return BASELINE_TRIAL_ID not in self._states and not self._repository.is_complete(BASELINE_TRIAL_ID)

    def is_waiting_for_baseline(self, search: SweepSearch | None) -> bool:
        """Return whether the next trial requires a result of the running baseline, at any of its shapes."""
        if BASELINE_TRIAL_ID not in self._states:
            return False
        if search is None or not search.is_ready():
            return True
        return not self._queue and not self._are_shapes_evaluated()

    def pop_next_trial(self, search: SweepSearch | None) -> TrialState | None:
        """Return the trial to start, or None if none can start now. Requires `has_unstarted_trials`."""
        # A resumed sweep also passes through the baseline's cached stages, to read their analysis.
        if BASELINE_TRIAL_ID not in self._states:
            return self._add_state(BASELINE_TRIAL_ID)
        is_search_ready = search is not None and search.is_ready()
        if self._queue and (is_search_ready or self._queue[0].record.id == BASELINE_TRIAL_ID):
            return self._reset_record(self._queue.popleft(), search)
        if search and is_search_ready and self._are_shapes_evaluated():
            return self._create_searched_trial(search)
        return None

    def requeue_trial(self, state: TrialState) -> None:
        """Queue a trial whose worker died. The baseline goes first, because the others wait for it."""
        if state.record.id == BASELINE_TRIAL_ID:
            self._queue.appendleft(state)
        else:
            self._queue.append(state)

    def _enqueue_resized_baselines(self, shapes: Sequence[str]) -> list[TrialState]:
        """Queue each of `shapes` that is not complete, and each other shape that was interrupted."""
        interrupted_shapes = [
            record.settings["imgsz"]
            for record in self._repository.list_trials()
            if record.is_resized and record.status == "running"
        ]
        states = []
        for shape in dict.fromkeys([*shapes, *interrupted_shapes]):
            trial_id = f"{RESIZED_TRIAL_PREFIX}{shape}"
            if not self._repository.is_complete(trial_id):
                states.append(self._add_state(trial_id, settings={"imgsz": shape}))
        self._queue.extend(states)
        return states

    def _enqueue_references(self, references: Mapping[str, str]) -> None:
        for record in self._repository.list_trials():
            if record.reference and record.status == "running" and record.id not in references:
                self._repository.update_trial(
                    record.id,
                    status="stopped",
                    stop_reason=StopReason.REFERENCE_REMOVED,
                    reason="it was interrupted, and is no longer listed in `references`",
                )
        for trial_id, path in references.items():
            if not self._repository.is_complete(trial_id):
                self._queue.append(self._add_state(trial_id, reference=path))

    def _enqueue_unfinished_trials(self, should_requeue: Callable[[TrialRecord], bool]) -> None:
        """Queue interrupted and failed trials, and those stopped by a constraint that they now meet."""
        for record in self._repository.list_trials():
            if not record.is_searched:
                continue
            if should_requeue(record):
                record = self._repository.update_trial(
                    record.id, status="running", reason=None, stop_reason=None, ended=None
                )
            if record.status in ("running", "failed"):
                self._states[record.id] = TrialState(
                    record=record,
                    checked_epoch_count=count_finetune_epochs(record),
                    has_failed_in_previous_run=record.status == "failed",
                )
                self._queue.append(self._states[record.id])

    def _are_shapes_evaluated(self) -> bool:
        return all(state.phase is Phase.ENDED for state in self._resized_states)

    def _add_state(self, trial_id: str, **fields: Any) -> TrialState:
        record = TrialRecord(id=trial_id, status="running", started=self._get_time(), **fields)
        self._states[trial_id] = TrialState(record=record)
        return self._states[trial_id]

    def _create_searched_trial(self, search: SweepSearch) -> TrialState | None:
        trial_id = next(self._unused_ids)
        search.refresh_trials(self._repository.__getitem__)
        is_last_trial = self._trial_count + 1 == self._max_trial_count or self._deadline.is_last_round()
        if self._should_extend_pick and is_last_trial and (parent := search.suggest_extension(trial_id)):
            self._should_extend_pick = False
            self._trial_count += 1
            return self._add_state(trial_id, settings=parent.settings, extends=parent.id)
        settings = search.suggest_settings(trial_id)
        # With only a time limit, a small grid would otherwise be repeated until the deadline.
        if self._max_trial_count == math.inf and search.is_exhausted:
            self._max_trial_count = self._trial_count
            return None
        self._trial_count += 1
        draft_epochs = self._budget.draft_epochs if self._trial_count <= self._budget.drafts else None
        return self._add_state(trial_id, settings=settings, draft=draft_epochs)

    def _reset_record(self, state: TrialState, search: SweepSearch | None) -> TrialState:
        """Replace the record of `state` with that of a new attempt, and return `state`."""
        previous = state.record
        state.record = TrialRecord(
            id=previous.id,
            status="running",
            started=self._get_time(),
            settings=previous.settings,
            draft=previous.draft,
            reference=previous.reference,
        )
        if search and search.needs_new_settings(previous):
            search.refresh_trials(self._repository.__getitem__)
            state.update_record(settings=search.suggest_settings(previous.id))
            state.has_failed_in_previous_run = False
            state.checked_epoch_count = 0
        elif previous.extends and self._repository.is_complete(previous.extends):
            # Otherwise that trial's weights were damaged, and this one is trained from the start.
            state.update_record(extends=previous.extends)
        elif previous.status == "running":
            state.update_record(prune=previous.prune, layer_times=previous.layer_times)
        return state
