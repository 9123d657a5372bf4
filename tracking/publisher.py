"""Rebuilds the CSV, the report and the MLflow runs from the records."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from slimcore.errors import SlimError
from tracking.analysis.results_table import ResultsTable
from tracking.records import SweepRecord
from tracking.reports.csv_report import write_csv
from tracking.reports.html_report import write_report
from tracking.storage.lease import LeaseLostError
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

if TYPE_CHECKING:
    from tracking.mlflow_backend.sync import MlflowSynchronizer

logger = logging.getLogger(__name__)


class ResultPublisher:
    """Keeps a sweep's derived outputs up to date. The caller must hold the sweep's lock.

    Args:
        directory: The sweep's directory.
        sweep: The sweep's record.
        repository: The trial records.
        tracking_uri: The MLflow store, with any password. None is `mlflow.db` in `directory`.
    """

    def __init__(
        self,
        directory: SweepDirectory,
        sweep: SweepRecord,
        repository: TrialRepository,
        tracking_uri: str | None,
    ) -> None:
        self._directory = directory
        self._sweep = sweep
        self._repository = repository
        self._tracking_uri = tracking_uri
        self._written_revision: int | None = None

    @cached_property
    def _synchronizer(self) -> "MlflowSynchronizer":
        from tracking.mlflow_backend.sync import MlflowSynchronizer  # MLflow takes seconds to import.

        return MlflowSynchronizer(self._directory, self._sweep, self._tracking_uri)

    def write_reports(self, *, live: bool = True) -> None:
        """Write `trials.csv` and `report.html`. `live` ones are written only if a result has changed."""
        revision = self._repository.results_revision
        if live and revision == self._written_revision:
            return
        trials = self._repository.list_trials()
        write_csv(self._directory, ResultsTable.from_records(self._sweep, trials))
        write_report(self._directory, self._sweep, trials, live=live)
        self._written_revision = revision

    def sync_mlflow(self) -> None:
        """Send what has changed since the last call."""
        self._synchronizer.sync(self._repository.list_trials())

    def publish_final_results(self, warn: Callable[[str], None]) -> None:
        """Write the final reports and end the MLflow runs. A failure is passed to `warn`."""
        try:
            self.write_reports(live=False)
            self._synchronizer.sync(self._repository.list_trials(), finished=True)
        except LeaseLostError:
            # Releasing the lock reports it, and the other driver publishes the results.
            return
        except SlimError as error:
            logger.debug("Cannot publish the results.", exc_info=True)
            warn(
                f"{error} The results are safe in {self._directory.root.path}. Run again to fill in the rest."
            )
