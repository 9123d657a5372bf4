"""Resolution, validation and redaction of MLflow tracking URIs."""

import os
import re
import shlex
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from slimcore.errors import SlimError
from tracking.records import SweepRecord

SQLITE_SCHEME = "sqlite:///"
URI_VARIABLE = "MLFLOW_TRACKING_URI"
_HTTP_SCHEMES = ("http://", "https://")
_PATH_PREFIXES = ("file:", "/", ".", "~")
_DATABASE_SCHEMES = ("postgres", "mysql", "mssql")
_EXPECTED_FORMS = "http://HOST:PORT or sqlite:///FILE"


class DamagedDatabaseError(SlimError):
    """The SQLite file is corrupt or is not a database."""


def redact_uri(uri: str) -> str:
    """Remove the user, password and query, any of which can hold a token.

    A URI that `check_uri` accepts keeps its host and path. In a malformed one, an `@` after `/`, `?` or `#`
    may end a password, so everything but the scheme is masked.
    """
    if uri.startswith((SQLITE_SCHEME, *_PATH_PREFIXES)):
        return uri
    if _is_server_uri(uri):
        return strip_userinfo(uri)
    remainder = re.sub(r"^[\w+.-]+://", "", uri)
    scheme = uri.removesuffix(remainder)
    userinfo, _, address = remainder.rpartition("@")
    if re.search(r"[/\\?#]", userinfo):
        return f"{scheme}***"
    return scheme + re.split(r"[?#]", address)[0]


def strip_userinfo(text: str) -> str:
    """Remove the user and password from the authority of each URI in `text`."""
    return re.sub(r"://[^/]*@", "://", text)


def is_ambiguous(uri: str) -> bool:
    """Return whether an HTTP URI has an `@` in its path, which may end a password with an unencoded `/`."""
    return uri.startswith(_HTTP_SCHEMES) and "@" in redact_uri(uri)


def to_sqlite_uri(database: Path) -> str:
    """Return the SQLAlchemy URI of the file `database`."""
    # SQLAlchemy decodes the path, and treats `?` as the start of the query.
    return SQLITE_SCHEME + re.sub(r"[%?]", lambda match: quote(match[0]), database.as_posix())


def get_sqlite_path(uri: str) -> Path | None:
    """Return the database path of a SQLite URI, or None for any other scheme."""
    if not uri.startswith(SQLITE_SCHEME):
        return None
    encoded_path, _, _ = uri.removeprefix(SQLITE_SCHEME).partition("?")
    return Path(unquote(encoded_path))


def resolve_uri(uri: str, base_directory: Path = Path()) -> str:
    """Resolve a SQLite path against `base_directory`, or strip trailing slashes from any other URI."""
    database = get_sqlite_path(uri)
    return to_sqlite_uri((base_directory / database.expanduser()).resolve()) if database else uri.rstrip("/")


def get_stored_uri(sweep: SweepRecord) -> str | None:
    """Return the tracking URI stored in `sweep`, with the password of a matching `MLFLOW_TRACKING_URI`.

    Version 0.1.0 recorded `https://hub/user/a@corp/proxy` as `https://corp/proxy`, indistinguishable from
    a correct URI with a path. Credentials are sent to such a URI only after the user confirms it.

    Raises:
        SlimError: The URI may name the wrong host, credentials are set, and `MLFLOW_TRACKING_URI` differs.
    """
    uri = sweep.tracking_uri
    environment_uri = os.environ.get(URI_VARIABLE, "").strip().rstrip("/")
    if redact_uri(environment_uri) == uri and _is_server_uri(environment_uri):
        return environment_uri
    if sweep.is_tracking_uri_exact or not uri or not _is_server_uri(uri) or not urlsplit(uri).path:
        return uri
    if not _has_credentials():
        return uri
    raise SlimError(
        f"Your MLflow login was not sent to {uri}: slimsweep 0.1.0 recorded that URI, and recorded the "
        "wrong host if the path had an @. If it is your server, confirm it with "
        f"`export MLFLOW_TRACKING_URI={shlex.quote(uri)}`. Otherwise resume the sweep with "
        "`slimsweep run` and its original tracking.uri, which is then recorded in full."
    )


def check_uri(uri: str, source: str = "tracking.uri") -> None:
    """Raise a `SlimError` that names `source` unless `uri` is a valid HTTP(S) or absolute SQLite URI."""
    if problem := _describe_uri_error(uri):
        raise SlimError(f"{source} {redact_uri(uri)} {problem}.")


def check_server(uri: str) -> None:
    """Raise `SlimError` if `uri` is invalid, or is the URI of an unreachable tracking server."""
    check_uri(uri)
    if not get_sqlite_path(uri):
        from tracking.mlflow_backend.client import check_connection  # MLflow takes seconds to import.

        check_connection(uri)


def check_tracking(uri: str | None, experiment: str, store_directory: Path) -> None:
    """Check that runs can be logged to `experiment`, without writing anything.

    Args:
        uri: The tracking URI. None is `mlflow.db` in `store_directory`.
        experiment: The experiment's name. It need not exist yet.
        store_directory: The directory of the sweep's default database.

    Raises:
        SlimError: The store is invalid, unreachable or read-only, or the experiment was deleted.
    """
    if uri:
        check_uri(uri)
    database = get_sqlite_path(uri) if uri else store_directory / "mlflow.db"
    if database:
        if uri or database.exists():
            _check_database_is_writable(database)
        if not database.exists():
            return
        uri = to_sqlite_uri(database)
    from tracking.mlflow_backend.client import check_experiment  # MLflow takes seconds to import.

    assert uri
    check_experiment(uri, experiment)


def _check_database_is_writable(database: Path) -> None:
    # SQLite creates its journal file in the database's directory.
    directory = next(parent for parent in database.parents if os.path.lexists(parent))
    if not directory.is_dir():
        raise SlimError(f"Cannot create the MLflow database {database}: {directory} is not a directory.")
    for path in (directory, database):
        if os.path.lexists(path) and not os.access(path, os.W_OK):
            raise SlimError(f"Cannot write the MLflow database {database}: {path} is read-only.")


def _has_credentials() -> bool:
    from mlflow.utils.credentials import get_default_host_creds  # MLflow takes seconds to import.

    credentials = get_default_host_creds("http://localhost")
    return bool(credentials.password or credentials.token or credentials.auth or credentials.aws_sigv4)


def _is_server_uri(uri: str) -> bool:
    # Parsers disagree on where the host ends if there is a backslash, a tab or a line break.
    if not uri.startswith(_HTTP_SCHEMES) or re.search(r"[?#\\\t\r\n]", uri):
        return False
    try:
        parts = urlsplit(uri)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _describe_uri_error(uri: str) -> str | None:
    if database := get_sqlite_path(uri):
        if not database.is_absolute():
            return f"depends on the working directory. Use {resolve_uri(uri)}"
        if database.is_dir():
            return "is a directory. Add the database's file name, such as mlflow.db"
        return None
    if _is_server_uri(uri):
        return None
    if uri.startswith(_HTTP_SCHEMES):
        return (
            "is not a server's address. Use http://HOST:PORT without a query or fragment, "
            "with any / \\ ? # [ ] in a password percent-encoded"
        )
    if uri.startswith(_PATH_PREFIXES):
        return f"is a file store, which MLflow does not support. Use {_EXPECTED_FORMS}"
    if re.match(r"databricks(-uc)?(:|$)", uri):
        return f"names a Databricks workspace, which slimsweep does not support. Use {_EXPECTED_FORMS}"
    if "://" in uri and uri.startswith(_DATABASE_SCHEMES):
        return f"is not {_EXPECTED_FORMS}. Access any other database through `mlflow server`"
    return f"is not {_EXPECTED_FORMS}"
