"""Paths on the local file system or S3, with atomic writes."""

import functools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pyarrow import fs

from slimcore.errors import SlimError, describe_os_error, format_error
from slimcore.files import write_atomically

S3_SCHEME = "s3://"
_TRANSIENT_ERROR_PATTERN = re.compile(
    r"NETWORK_CONNECTION|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|SLOW_DOWN|TIMEOUT|HTTP status 5"
)
_RETRY_INTERVAL_S = 2


class StorageError(SlimError):
    """A read or write failed on the local file system or S3."""


class TransientStorageError(StorageError):
    """S3 is unreachable or overloaded, so a retry may succeed."""


WriteGuard = Callable[[], None]
"""A callback that runs before each write or delete attempt, and raises `StorageError` to block it."""

_WRITE_GUARDS: dict[str, WriteGuard] = {}
"""Guards keyed by directory path. They apply to every `StoragePath` in this process."""


@dataclass(frozen=True)
class StoragePath:
    """A local or S3 path. It holds no credentials: each process uses the AWS credential chain."""

    path: str
    retry_timeout_s: float = 0
    """How long to retry an operation after transient S3 errors."""
    write_guard: WriteGuard | None = field(default=None, compare=False, repr=False)
    """Inherited by child paths, and pickled with them for other processes."""

    @classmethod
    def from_uri(cls, uri: str | Path, retry_timeout_s: float = 0) -> "StoragePath":
        """Parse a local path, which is made absolute, or an `s3://BUCKET/PREFIX` URI.

        Raises:
            SlimError: `uri` has another scheme, credentials or a query.
        """
        if "://" not in str(uri):
            return cls(Path(uri).expanduser().resolve().as_posix())
        if not re.fullmatch(r"s3://[\w.-]+(/[^?]*)?", str(uri)):
            # The message omits the URI, because it may contain credentials.
            raise SlimError(
                "Give a path or an s3://BUCKET/PREFIX URI. Set credentials in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and a custom endpoint in AWS_ENDPOINT_URL."
            )
        return cls(str(uri).rstrip("/"), retry_timeout_s)

    def __truediv__(self, name: str) -> "StoragePath":
        return replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_remote(self) -> bool:
        return self.path.startswith(S3_SCHEME)

    def get_info(self) -> fs.FileInfo:
        return self._run_with_retry(lambda filesystem, path: filesystem.get_file_info(path))

    def get_region(self) -> str | None:
        """Return the region for which requests to this S3 path are signed."""
        return self._run_with_retry(lambda filesystem, _: filesystem.region or None)

    def get_file_type(self) -> fs.FileType:
        return self.get_info().type

    def exists(self) -> bool:
        return self.get_file_type() != fs.FileType.NotFound

    def list_entries(self, *, recursive: bool = False) -> list[fs.FileInfo]:
        """List this directory's entries. The list is empty if the directory does not exist."""
        return self._run_with_retry(
            lambda filesystem, path: filesystem.get_file_info(
                fs.FileSelector(path, allow_not_found=True, recursive=recursive)
            )
        )

    def list_children(self) -> list["StoragePath"]:
        """List this directory's children in name order, excluding hidden and partially written files."""
        return [
            self / name
            for name in sorted(entry.base_name for entry in self.list_entries())
            if not name.startswith(".")
        ]

    def read(self) -> bytes:
        def read_file(filesystem: fs.FileSystem, path: str) -> bytes:
            with filesystem.open_input_file(path) as file:
                return file.read()

        return self._run_with_retry(read_file)

    def write(self, content: bytes) -> None:
        """Replace this file's content atomically."""

        def upload_object(filesystem: fs.FileSystem, path: str) -> None:
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)

        def write_file(filesystem: fs.FileSystem, path: str) -> None:
            if self.is_remote:
                # A thread receives no KeyboardInterrupt. An interrupted upload leaves an empty object.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(upload_object, filesystem, path).result()
            else:
                with write_atomically(Path(path)) as temporary_path:
                    temporary_path.write_bytes(content)

        self._run_with_retry(write_file, is_write=True)

    def delete(self) -> None:
        """Delete this file or directory tree, if it exists."""
        file_type = self.get_file_type()
        if file_type == fs.FileType.File:
            self._run_with_retry(lambda filesystem, path: filesystem.delete_file(path), is_write=True)
        elif file_type != fs.FileType.NotFound:
            self._run_with_retry(lambda filesystem, path: filesystem.delete_dir(path), is_write=True)

    @contextmanager
    def guard_writes(self, guard: WriteGuard) -> Iterator[None]:
        """Call `guard` before this process writes or deletes anything in this directory."""
        _WRITE_GUARDS[self.path] = guard
        try:
            yield
        finally:
            if _WRITE_GUARDS.get(self.path) is guard:
                del _WRITE_GUARDS[self.path]

    def check_write_guards(self) -> None:
        """Raise `StorageError` if a guard blocks writes to this path."""
        if self.write_guard:
            self.write_guard()
        for directory, guard in _WRITE_GUARDS.copy().items():
            if f"{self.path}/".startswith(f"{directory}/"):
                guard()

    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        """Yield a local path for this file: a temporary copy if it is on S3. The file need not exist."""
        if not self.is_remote:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as temporary_directory:
            if self.exists():
                Path(temporary_directory, self.name).write_bytes(self.read())
            yield Path(temporary_directory, self.name)

    def upload_from(self, path: Path) -> None:
        """Store the content of `path`, which `open_local_copy` yielded. A local file needs no upload."""
        if self.is_remote:
            self.write(path.read_bytes())

    def _run_with_retry[T](
        self, operation: Callable[[fs.FileSystem, str], T], *, is_write: bool = False
    ) -> T:
        deadline = time.monotonic() + self.retry_timeout_s
        while True:
            try:
                if is_write:
                    self.check_write_guards()
                return self._run_once(operation)
            except TransientStorageError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_INTERVAL_S)

    def _run_once[T](self, operation: Callable[[fs.FileSystem, str], T]) -> T:
        path = self.path.removeprefix(S3_SCHEME)
        try:
            return operation(
                _get_s3_filesystem(path.partition("/")[0]) if self.is_remote else fs.LocalFileSystem(), path
            )
        except FileNotFoundError:
            raise
        except OSError as error:
            if not self.is_remote:
                raise StorageError(f"Cannot use {self.path}: {describe_os_error(error)}") from error
            is_transient = bool(_TRANSIENT_ERROR_PATTERN.search(str(error)))
            raise create_s3_error(self, error, is_transient=is_transient) from error


def create_s3_error(file: StoragePath, cause: Exception, *, is_transient: bool) -> StorageError:
    """Return the error for a failed S3 request, with its remedy."""
    message = f"Cannot use {file.path}: {format_error(cause).rstrip('.')}."
    if is_transient:
        return TransientStorageError(f"{message} Check the network, the S3 server and AWS_ENDPOINT_URL.")
    return StorageError(f"{message} Check the bucket, AWS_ENDPOINT_URL and the credentials.")


def get_s3_endpoint() -> str | None:
    """Return the URL of the S3-compatible server in the environment, or None for AWS."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def _get_s3_filesystem(bucket: str) -> fs.FileSystem:
    return _connect_s3(bucket, get_s3_endpoint())


@functools.cache
def _connect_s3(bucket: str, endpoint: str | None) -> fs.FileSystem:
    # Resolving a bucket's region sends a request to AWS, so skip it for a custom endpoint.
    if endpoint:
        return fs.S3FileSystem(endpoint_override=endpoint, allow_delayed_open=True)
    return fs.S3FileSystem(region=fs.resolve_s3_region(bucket), allow_delayed_open=True)
