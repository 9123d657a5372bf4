import errno
import os
from pathlib import Path

import pytest

from tracking.storage.path import StorageError, StoragePath


@pytest.mark.parametrize(
    ("error_code", "expected_advice"),
    [
        (errno.ENOSPC, " Free some space on its disk."),
        (errno.EACCES, " Check the permissions of that path and of its parent directories."),
        (errno.EROFS, " Use a writable file system."),
        (errno.EIO, ""),
    ],
)
def test_write_error_has_advice_for_its_errno(error_code, expected_advice, tmp_path, monkeypatch):
    def raise_os_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(Path, "write_bytes", raise_os_error)
    with pytest.raises(StorageError) as raised:
        StoragePath.from_uri(tmp_path / "trials.csv").write(b"")
    assert (
        str(raised.value) == f"Cannot use {tmp_path}/trials.csv: {os.strerror(error_code)}.{expected_advice}"
    )


def test_write_error_reports_file_at_directory_path(tmp_path):
    (tmp_path / "trials").touch()
    with pytest.raises(StorageError, match="A file has the name of a directory"):
        StoragePath.from_uri(tmp_path / "trials/t001.json").write(b"")
