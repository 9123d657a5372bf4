"""A sweep must preserve its caller's signal handlers and environment, and unrelated processes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from slimcore.signals import interrupt_on_termination
from sweeps.execution.overrides import override_environment
from sweeps.execution.scratch_directory import create_scratch_directory

pytestmark = pytest.mark.slow


def test_override_environment_restores_only_its_own_variables(monkeypatch):
    monkeypatch.setenv("OVERRIDDEN", "before")
    monkeypatch.setenv("UNRELATED", "before")
    with override_environment({"OVERRIDDEN": "during", "ADDED": "during"}):
        assert (os.environ["OVERRIDDEN"], os.environ["ADDED"]) == ("during", "during")
        os.environ["UNRELATED"] = "set by another thread"
    assert [os.getenv(name) for name in ("OVERRIDDEN", "ADDED", "UNRELATED")] == [
        "before",
        None,
        "set by another thread",
    ]


@pytest.fixture
def default_sigterm():
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, previous)


def test_sigterm_finishes_cleanup_despite_repeat_and_exits_with_143(default_sigterm):
    events = []

    @interrupt_on_termination()
    def run_until_terminated():
        try:
            signal.raise_signal(signal.SIGTERM)
            events.append("continued")
        finally:
            signal.raise_signal(signal.SIGTERM)
            events.append("cleaned up")

    with pytest.raises(SystemExit, match="143"):
        run_until_terminated()
    assert (events, signal.getsignal(signal.SIGTERM)) == (["cleaned up"], signal.SIG_DFL)


def test_custom_sigterm_handler_stays_installed(default_sigterm):
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    with interrupt_on_termination():
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM] * 2


def test_no_handler_is_installed_off_main_thread(default_sigterm):
    get_handler = interrupt_on_termination()(signal.getsignal)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_handler, signal.SIGTERM).result() == signal.SIG_DFL


def test_scratch_cleanup_removes_only_orphaned_directories_and_ray_processes(tmp_path, request):
    def start_process(title, directory):
        (tmp_path / title).unlink(missing_ok=True)
        (tmp_path / title).symlink_to(sys.executable)
        command = [tmp_path / title, "-c", "input()"]
        process = psutil.Popen(command, cwd=directory, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        request.addfinalizer(process.communicate)
        return process

    orphaned, unrelated = tmp_path / "slimdead", tmp_path / "slim-notes"
    for directory in (orphaned, unrelated):
        directory.mkdir()
    with create_scratch_directory(tmp_path) as active:
        (orphaned / ".slimsweep-driver").touch()
        orphan = start_process("ray::Agent", orphaned)
        other_processes = [start_process("shell", orphaned)]
        other_processes += [start_process("ray::Agent", directory) for directory in (active, unrelated)]
        with create_scratch_directory(tmp_path):
            assert orphan.wait(30) == -signal.SIGKILL
        assert [process.poll() for process in other_processes] == [None] * 3
        assert [directory.exists() for directory in (orphaned, active, unrelated)] == [False, True, True]
    assert not active.exists()
