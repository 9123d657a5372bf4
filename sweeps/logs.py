"""Routes a running sweep's log records to the console and to `driver.log`.

| Level | Content | Console |
| --- | --- | --- |
| DEBUG | The start and end of each trial | Never |
| INFO | Why a trial or a slot is waiting | With `--verbose` |
| WARNING | Recoverable problems | Always, without the traceback |
| ERROR | Tracebacks of failures | Never: a progress line or the sweep's exception reports the failure |
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from rich.console import Console

from tracking.mlflow_backend.uri import redact_uri, strip_userinfo
from tracking.storage.path import StorageError, StoragePath

logger = logging.getLogger(__name__)

_PACKAGE_NAMES = ("slimcore", "sweeps", "tracking")
_SECRET_VARIABLES = (
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "RAY_AUTH_TOKEN",
)


@contextlib.contextmanager
def redirect_logs(handlers: Sequence[logging.Handler], level: int) -> Iterator[None]:
    """Send our packages' records from `level` up to `handlers`, and to no other handler."""
    loggers = [logging.getLogger(name) for name in _PACKAGE_NAMES]
    previous_states = [(package.handlers, package.level, package.propagate) for package in loggers]
    try:
        for package in loggers:
            package.handlers = list(handlers)
            package.setLevel(level)
            package.propagate = False
        yield
    finally:
        for package, (previous_handlers, previous_level, propagate) in zip(
            loggers, previous_states, strict=True
        ):
            package.handlers = previous_handlers
            package.setLevel(previous_level)
            package.propagate = propagate


class ConsoleHandler(logging.Handler):
    """Prints warnings, and with `verbose` also INFO records."""

    def __init__(self, console: Console, *, verbose: bool) -> None:
        super().__init__(logging.INFO if verbose else logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            message = record.getMessage().removeprefix("Warning: ")
            self._console.print(f"Warning: {message}", style="yellow", soft_wrap=True)
        elif record.levelno == logging.INFO:
            self._console.print(record.getMessage(), style="dim", soft_wrap=True)


class DriverLogHandler(logging.Handler):
    """Appends records to a sweep's log, with credentials masked.

    Records are buffered until the file is opened, which needs the sweep's lock, and while a write fails.

    Args:
        file: The log. On S3 it is a local copy that `upload` stores.
        tracking_uri: The user's tracking URI, with any credentials.
    """

    def __init__(self, file: StoragePath, tracking_uri: str | None) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._file = file
        self._tracking_uri = tracking_uri
        self._local_path: Path | None = None
        self._buffered_lines: list[str] = []
        self._needs_upload = False

    def emit(self, record: logging.LogRecord) -> None:
        self._buffered_lines.append(f"{_mask_credentials(self.format(record), self._tracking_uri)}\n")
        if self._local_path is None:
            return
        # A full disk must end the sweep with its own message, and not with a logging error.
        with contextlib.suppress(OSError):
            with self._local_path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.writelines(self._buffered_lines)
            self._buffered_lines.clear()
            self._needs_upload = True

    @contextlib.contextmanager
    def open_file(self) -> Iterator[None]:
        """Write to the log during the block, including any exception that ends it."""
        with self._file.open_local_copy() as path:
            self._local_path = path
            try:
                logger.debug("The driver has started, with process id %d.", os.getpid())
                yield
                logger.debug("The driver has finished.")
            except KeyboardInterrupt:
                logger.debug("The driver has been interrupted.")
                raise
            except BaseException:
                logger.exception("The driver has failed.")
                raise
            finally:
                self.upload()
                self._local_path = None

    def upload(self) -> None:
        """Store new records on S3. After a failure, the next call tries again."""
        if self._local_path is None or not self._needs_upload:
            return
        self._needs_upload = False
        try:
            self._file.upload_from(self._local_path)
        except StorageError:
            self._needs_upload = True


def _mask_credentials(text: str, tracking_uri: str | None) -> str:
    secrets = [os.environ.get(name) for name in _SECRET_VARIABLES]
    if tracking_uri:
        text = text.replace(tracking_uri, redact_uri(tracking_uri))
        parts = urlsplit(tracking_uri)
        # In an HTTP URI, a user name without a password is a token.
        token = parts.username if parts.scheme in ("http", "https") else None
        password = parts.password or token or ""
        secrets += [password, unquote(password), parts.query]
        secrets += [value for name, value in parse_qsl(parts.query) if name.lower() in ("password", "pwd")]
    for secret in secrets:
        if secret:
            text = text.replace(secret, "***")
    return "\n".join(strip_userinfo(line) for line in text.split("\n"))
