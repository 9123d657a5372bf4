import threading

from slimcore.errors import SlimError
from sweeps.execution.periodic import run_periodically


def test_failing_task_is_logged_once_for_each_outage_and_retried(caplog):
    errors = ["Unreachable.", "Unreachable.", None, "Unreachable.", "Refused (403)."]
    finished = threading.Event()

    def run_task():
        if not errors:
            finished.set()
        elif error := errors.pop(0):
            raise SlimError(error)

    with run_periodically(run_task, 0.001):
        assert finished.wait(30)
    messages = [message.partition(" Training continues")[0] for message in caplog.messages]
    assert messages == ["Unreachable.", "Unreachable.", "Refused (403)."]
    assert all(record.exc_info for record in caplog.records)


def test_wakeup_and_exit_end_the_pause():
    wakeup, calls = threading.Event(), threading.Semaphore(0)
    with run_periodically(calls.release, 3600, wakeup=wakeup):
        assert calls.acquire(timeout=30)
        wakeup.set()
        assert calls.acquire(timeout=30)
    assert not calls.acquire(blocking=False)
