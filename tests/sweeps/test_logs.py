import contextlib
import io
import logging

import pytest
from rich.console import Console

from sweeps.logs import ConsoleHandler, DriverLogHandler, redirect_logs
from tracking.storage.sweep_directory import SweepDirectory

logger = logging.getLogger("sweeps.example")


@contextlib.contextmanager
def open_driver_log(directory, tracking_uri=None):
    handler = DriverLogHandler(SweepDirectory(directory).driver_log, tracking_uri)
    with redirect_logs([handler], logging.DEBUG):
        logger.warning("Before the lock.")
        with handler.open_file():
            yield


@pytest.mark.parametrize(
    ("verbose", "expected"), [(False, "Warning: Retrying.\n"), (True, "Waiting.\nWarning: Retrying.\n")]
)
def test_console_shows_warnings_once_and_waits_only_if_verbose(verbose, expected, caplog):
    output = io.StringIO()
    handler = ConsoleHandler(Console(file=output, force_terminal=False), verbose=verbose)
    with redirect_logs([handler], logging.DEBUG):
        logger.debug("Starting.")
        logger.info("Waiting.")
        logger.warning("Retrying.", exc_info=ValueError("cause"))
        logger.error("Traceback.")
    logger.info("Below the restored level.")
    logger.warning("After the sweep.")
    assert (output.getvalue(), caplog.messages) == (expected, ["After the sweep."])


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_driver_log_is_appended_to_and_has_the_final_traceback(is_remote, tmp_path, request):
    directory = request.getfixturevalue("s3_uri") if is_remote else tmp_path
    with open_driver_log(directory):
        logger.debug("First run.")
    with pytest.raises(ZeroDivisionError), open_driver_log(directory):
        logger.info("Second run: %d", 1 // 0)
    text = SweepDirectory(directory).driver_log.read().decode()
    assert text.count("WARNING sweeps.example: Before the lock.") == 2
    assert text.index("First run.") < text.index("Traceback") < text.index("ZeroDivisionError")


def test_driver_log_has_no_traceback_for_an_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_driver_log(tmp_path):
        raise KeyboardInterrupt
    assert SweepDirectory(tmp_path).driver_log.read().decode().endswith("The driver has been interrupted.\n")


@pytest.mark.parametrize(
    "tracking_uri",
    [
        "http://me:s3cret%2F1@127.0.0.1:5000",
        "https://s3cret%2F1@127.0.0.1",
        "postgresql://me@127.0.0.1/db?password=s3cret%2F1",
    ],
)
def test_driver_log_masks_credentials(tracking_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s3cret-key")
    error = OSError(f"{tracking_uri}/api refused s3cret/1, s3cret-key and http://you:s3cret2@proxy")
    with open_driver_log(tmp_path, tracking_uri):
        logger.warning("Cannot reach %s.", tracking_uri, exc_info=error)
    text = (tmp_path / "driver.log").read_text()
    assert "s3cret" not in text
    assert text.count("127.0.0.1") == 2


def test_unwritable_driver_log_prints_nothing_and_catches_up(tmp_path, capsys):
    (tmp_path / "driver.log").mkdir()
    with open_driver_log(tmp_path):
        logger.warning("While it is unwritable.")
        (tmp_path / "driver.log").rmdir()
    assert "While it is unwritable." in (tmp_path / "driver.log").read_text()
    assert capsys.readouterr().err == ""
