"""Graceful shutdown on termination signals."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block on SIGTERM or SIGHUP, so that it cleans up as on Ctrl-C.

    A signal that the caller handles or ignores is left to the caller, as are all signals if this is not
    the main thread. The default actions are restored afterwards.

    Raises:
        SystemExit: A signal ended the block. The code is 128 plus its number, as shells report it.
    """
    process_id = os.getpid()
    received_signals: list[int] = []

    def raise_interrupt(signal_number: int, _frame: FrameType | None) -> None:
        if os.getpid() != process_id:
            # A forked child has inherited the handler, and has nothing to clean up.
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
        received_signals.append(signal_number)
        # `timeout` signals both the process and its group. A repeat must not interrupt the cleanup.
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    handled_signals = []
    if threading.current_thread() is threading.main_thread():
        handled_signals = [
            signal_number
            for signal_number in _TERMINATION_SIGNALS
            if signal.getsignal(signal_number) == signal.SIG_DFL
        ]
    try:
        for signal_number in handled_signals:
            signal.signal(signal_number, raise_interrupt)
        yield
    except BaseException:
        # The cleanup can raise another exception, such as when the signal also reached a child process.
        if received_signals:
            raise SystemExit(128 + received_signals[0]) from None
        raise
    finally:
        for signal_number in handled_signals:
            signal.signal(signal_number, signal.SIG_DFL)
