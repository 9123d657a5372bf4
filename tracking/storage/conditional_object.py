"""Compare-and-swap on an S3 object. pyarrow has no conditional PUT, so this uses boto3."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import NamedTuple

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from tracking.storage.path import S3_SCHEME, StoragePath, create_s3_error, get_s3_endpoint

_CONFLICT_CODES = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}
_REQUEST_TIMEOUT_S = 5


class ObjectVersion(NamedTuple):
    content: bytes
    etag: str | None
    """None if the object does not exist. Its content is then empty."""


class ConditionalObject:
    """An S3 object that is only written if nobody has changed it since it was read.

    Each method raises `StorageError` if its request fails.
    """

    def __init__(self, file: StoragePath) -> None:
        self._file = file
        bucket, _, key = file.path.removeprefix(S3_SCHEME).partition("/")
        self._location = {"Bucket": bucket, "Key": key}
        endpoint = get_s3_endpoint()
        # The endpoint is interpreted as pyarrow does, so that both clients reach the same server.
        if endpoint and "://" not in endpoint:
            endpoint = f"https://{endpoint}"
        config = Config(
            connect_timeout=_REQUEST_TIMEOUT_S,
            read_timeout=_REQUEST_TIMEOUT_S,
            retries={"mode": "standard"},
            s3={"addressing_style": "path" if endpoint else "auto"},
            ignore_configured_endpoint_urls=True,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._convert_errors():
            session = boto3.Session()
            # Without credentials, pyarrow sends unsigned requests, whereas boto3 would send none.
            if session.get_credentials() is None:
                config = config.merge(Config(signature_version=UNSIGNED))
            self._client = session.client(
                "s3", region_name=file.get_region(), endpoint_url=endpoint, config=config
            )

    def read(self) -> ObjectVersion:
        """Return the current version."""
        with self._convert_errors():
            try:
                response = self._client.get_object(**self._location)
            except self._client.exceptions.NoSuchKey:
                return ObjectVersion(b"", None)
            return ObjectVersion(response["Body"].read(), response["ETag"])

    def write_if_unchanged(self, version: ObjectVersion, content: bytes) -> bool:
        """Replace `version` with `content`, which must be unique. Return False if another write was first."""
        condition = {"IfMatch": version.etag} if version.etag else {"IfNoneMatch": "*"}
        with self._convert_errors():
            try:
                self._client.put_object(**self._location, Body=content, **condition)
            except exceptions.ClientError as error:
                if error.response["Error"]["Code"] not in _CONFLICT_CODES:
                    raise
                # If a response is lost, boto3 retries, and the retry conflicts with the first attempt.
                return self.read().content == content
        return True

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            is_transient = status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED
            raise create_s3_error(self._file, error, is_transient=is_transient) from error
        except exceptions.BotoCoreError as error:
            is_transient = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
            raise create_s3_error(self._file, error, is_transient=is_transient) from error
