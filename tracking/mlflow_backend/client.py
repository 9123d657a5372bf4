"""Access to a sweep's MLflow experiment, on a tracking server or in a SQLite database."""

import re
import shlex
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException, RestException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy.exc import SQLAlchemyError

from slimcore.errors import SlimError, describe_os_error
from tracking.mlflow_backend.location import DATABASE_NAME, SHARED_STORE_SUFFIX, get_store_directory
from tracking.mlflow_backend.uri import (
    DamagedDatabaseError,
    check_uri,
    get_sqlite_path,
    is_ambiguous,
    redact_uri,
    resolve_uri,
    strip_userinfo,
    to_sqlite_uri,
)
from tracking.records import SweepRecord
from tracking.storage.sweep_directory import SweepDirectory

SWEEP_TAG = "slimsweep.sweep"
TRIAL_TAG = "slimsweep.trial"


class MlflowExperimentClient:
    """Access to one sweep's runs. It uses only `MlflowClient`, which ignores variables like `MLFLOW_RUN_ID`.

    Args:
        directory: The sweep directory.
        sweep: The sweep's record.
        uri: The tracking URI. None selects the sweep's default database.
    """

    def __init__(self, directory: SweepDirectory, sweep: SweepRecord, uri: str | None) -> None:
        default_database = (
            get_store_directory(directory.local_directory, sweep.registered_model) / DATABASE_NAME
        )
        self.uri = resolve_uri(uri) if uri else to_sqlite_uri(default_database)
        check_uri(self.uri)
        self.database = get_sqlite_path(self.uri)
        self.filter = f"tags.`{SWEEP_TAG}` = '{sweep.id}'"
        self._is_default_database = self.database == default_database
        self._sweep = sweep
        self._lock = FileLock((self.database or default_database).with_name(".mlflow.lock"))
        self._experiment_id: str | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        """Connect, and set `client` and `experiment_id`. A file lock prevents duplicate runs.

        Raises:
            SlimError: The experiment was deleted, or an MLflow call inside the `with` block failed.
        """
        with _convert_mlflow_errors(self.uri), self._lock:
            if self.database and not self.database.exists():
                _create_database(self.database)
            self.client = MlflowClient(self.uri, registry_uri=self.uri)
            if self.database and self.database.parent.suffix == SHARED_STORE_SUFFIX:
                self._relocate_shared_store(self.database)
            self.experiment_id = self._experiment_id or self.get_or_create_experiment(self._sweep.experiment)
            # Invalidate the cached ID if the block fails, because the server may have been replaced.
            self._experiment_id = None
            yield
            self._experiment_id = self.experiment_id

    def search_runs(self, *conditions: str) -> list[Run]:
        """Return this sweep's runs that match all of the MLflow filter `conditions`, newest first."""
        query = " and ".join([self.filter, *conditions])
        page = self.client.search_runs([self.experiment_id], query)
        runs = list(page)
        while page.token:
            page = self.client.search_runs([self.experiment_id], query, page_token=page.token)
            runs += page
        return runs

    def create_run(self, name: str, trial_id: str, start_time: float) -> Run:
        """Create a run tagged with the sweep ID and `trial_id`. `start_time` is a Unix time in seconds."""
        tags = {SWEEP_TAG: self._sweep.id, TRIAL_TAG: trial_id}
        return self.client.create_run(self.experiment_id, to_milliseconds(start_time), tags, run_name=name)

    def upload_artifact(self, run: Run, path: Path, artifact_path: str | None = None) -> None:
        """Upload the file or directory `path` under `artifact_path` in the run's artifacts.

        Raises:
            SlimError: The upload failed.
        """
        # `MlflowClient.log_artifact` caches each run's artifact URI, which is stale after a directory move.
        try:
            repository = get_artifact_repository(run.info.artifact_uri, tracking_uri=self.uri)
            if path.is_dir():
                repository.log_artifacts(str(path), artifact_path)
            else:
                repository.log_artifact(str(path), artifact_path)
        except Exception as error:  # Each artifact store's client has its own exception types.
            if isinstance(error, OSError) and error.filename:
                cause = describe_os_error(error)
            else:
                cause = (
                    f"{_redact_error_message(error)}. Check that this machine has write access to that store."
                )
            destination = strip_userinfo(run.info.artifact_uri).partition("?")[0]
            raise SlimError(f"MLflow cannot store {path.name} at {destination}: {cause}") from None

    def _relocate_shared_store(self, database: Path) -> None:
        """Update the artifact URIs of every sweep in a shared store that has moved."""
        # MLflow created its default experiment at ROOT/0 with the database.
        old_root = self.client.get_experiment("0").artifact_location.removesuffix("/0")
        is_managed_root = old_root.endswith(f"{SHARED_STORE_SUFFIX}/mlartifacts")
        if is_managed_root and old_root != get_artifact_root(database):
            _update_artifact_paths(database, old_root)

    def get_or_create_experiment(self, name: str) -> str:
        """Return the ID of the experiment `name`. Raise a `SlimError` if it was deleted."""
        artifact_root = get_artifact_root(self.database) if self.database else None
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            # Without this tag, the UI opens its GenAI pages.
            tags = {"mlflow.experimentKind": "custom_model_development"}
            return self.client.create_experiment(name, artifact_root, tags)
        if experiment.lifecycle_stage == "deleted":
            raise _create_deleted_error(self.uri, name, experiment.experiment_id)
        if self.database and self._is_default_database and experiment.artifact_location != artifact_root:
            _update_artifact_paths(self.database, experiment.artifact_location)
        return experiment.experiment_id


def get_artifact_root(database: Path) -> str:
    """Return the URI of the artifact directory for the SQLite file `database`."""
    return database.with_name("mlartifacts").as_uri()


def to_milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def check_connection(uri: str) -> None:
    """Raise `SlimError` unless the tracking server at `uri` responds to an API request."""
    with _convert_mlflow_errors(uri):
        MlflowClient(uri, registry_uri=uri).search_experiments(max_results=1)


def check_experiment(uri: str, name: str) -> None:
    """Raise `SlimError` if the store is unreadable or the experiment `name` is deleted. Write nothing."""
    with _convert_mlflow_errors(uri):
        if database := get_sqlite_path(uri):
            deleted_id = _find_deleted_experiment(database, name)
        else:
            experiment = MlflowClient(uri, registry_uri=uri).get_experiment_by_name(name)
            is_deleted = experiment and experiment.lifecycle_stage == "deleted"
            deleted_id = experiment.experiment_id if experiment and is_deleted else None
    if deleted_id is not None:
        raise _create_deleted_error(uri, name, deleted_id)


def _find_deleted_experiment(database: Path, name: str) -> str | None:
    """Query SQLite directly, because `MlflowClient` creates its tables in any database that it opens."""
    with closing(sqlite3.connect(database)) as connection:
        if not connection.execute("PRAGMA table_info(experiments)").fetchone():
            return None
        query = "SELECT experiment_id FROM experiments WHERE name = ? AND lifecycle_stage = 'deleted'"
        row = connection.execute(query, [name]).fetchone()
    return str(row[0]) if row else None


def _create_deleted_error(uri: str, name: str, experiment_id: str) -> SlimError:
    command = _format_mlflow_command("experiments", "restore", "-x", experiment_id)
    login_hint = ""
    if redact_uri(uri) != uri:
        login_hint = " (set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD first)"
    return SlimError(
        f"The MLflow experiment {name!r} was deleted. Restore it with "
        f"`MLFLOW_TRACKING_URI={shlex.quote(redact_uri(uri))} {command}`{login_hint}, "
        "or run the sweep with another tracking.experiment."
    )


def _format_mlflow_command(*arguments: str) -> str:
    """Use `sys.executable`, because the virtual environment may not be activated."""
    return shlex.join([sys.executable, "-m", "mlflow", *arguments])


def _create_database(database: Path) -> None:
    """Create the database atomically, because MLflow cannot open one whose migrations were interrupted."""
    temporary_path = database.with_name(f".{database.name}.partial")
    temporary_path.unlink(missing_ok=True)
    SqlAlchemyStore(to_sqlite_uri(temporary_path), get_artifact_root(database)).engine.dispose()
    temporary_path.replace(database)


def _update_artifact_paths(database: Path, old_root: str) -> None:
    """Rewrite the absolute artifact URIs after the directory has moved. MLflow has no API for this."""
    with closing(sqlite3.connect(database)) as connection, connection:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column} || '/', :old || '/') = 1",
                {"old": old_root, "new": get_artifact_root(database)},
            )


@contextmanager
def _convert_mlflow_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
        # MLflow's messages quote the URI with its password, so they are not chained.
        if get_sqlite_path(uri) and _is_corruption(error):
            raise DamagedDatabaseError(
                f"MLflow at {uri} cannot be used: the file is not a database, or is damaged. Restore it, or "
                "move it away: the runs are then rebuilt from the records, but registered models are not."
            ) from None
        if not is_ambiguous(uri):
            raise SlimError(f"MLflow at {redact_uri(uri)} {_describe_failure(error, uri)}") from None
        raise SlimError(
            f"MLflow {_describe_failure(error, uri)} The URI is not shown, as it has an @ after a /. "
            "If that / is part of a password, write it as %2F."
        ) from None


def _is_corruption(error: BaseException | None) -> bool:
    """Check the SQLite error code, unwrapping the SQLAlchemy and MLflow exceptions around it."""
    while error and not isinstance(error, sqlite3.Error):
        error = error.__cause__ or error.__context__
    return getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _redact_error_message(error: Exception) -> str:
    """Return the first line of the message, with each URI masked up to its last `@`."""
    return re.sub(r"://\S*@", "://***@", strip_userinfo(str(error))).partition("\n")[0]


def _describe_failure(error: Exception, uri: str) -> str:
    detail = _redact_error_message(error)
    if isinstance(error, OSError) and error.filename:
        return f"cannot be used: {error.filename}: {describe_os_error(error)}"
    status = error.get_http_status_code() if isinstance(error, MlflowException) else None
    if get_sqlite_path(uri):
        if "out-of-date database schema" in detail:
            command = _format_mlflow_command("db", "upgrade", uri)
            return f"has another MLflow version's schema. If it is older, back it up and run `{command}`."
        if status == HTTPStatus.BAD_REQUEST:
            return f"rejected a request: {detail[:200].rstrip('.')}."
        return f"cannot be used: {detail[:200].rstrip('.')}."
    if "Invalid Host header" in detail:
        host = urlsplit(redact_uri(uri)).netloc
        return f"does not accept that host name (403). Start the server with `--allowed-hosts {host}`."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"refused access ({status}). Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
            "or MLFLOW_TRACKING_TOKEN, for a user with write permission."
        )
    if "SSLError" in detail:
        return "failed the TLS handshake. Check http or https, or set MLFLOW_TRACKING_SERVER_CERT_PATH."
    if match := re.search(r"too many (\d+) error responses", detail):
        return f"repeatedly returned HTTP status {match[1]}. See the server's log."
    if "failed with exception" in detail or "failed with timeout" in detail:
        return "does not answer. Start the server, or correct the tracking URI."
    # An error from MLflow's own API is a RestException. Any other response came from another service.
    if isinstance(error, RestException):
        return f"rejected a request: {detail[:200].rstrip('.')}."
    return f"returned an error: {detail[:200]}. Check that the tracking URI is the server's root."
