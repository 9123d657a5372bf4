"""The commands' exit codes, and the JSON form of an error."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from enum import IntEnum

import typer

from slimcore.errors import LimitError, SlimError, format_error


class ExitCode(IntEnum):
    """The documented exit codes. A usage error exits with 2, and a signal with 128 plus its number."""

    SUCCESS = 0
    ERROR = 1
    LIMITS_NOT_MET = 3
    RUNNING = 4
    INCOMPLETE = 5


@contextmanager
def report_errors(*, as_json: bool) -> Iterator[None]:
    """Run a command's work, and exit with `LIMITS_NOT_MET` on a `LimitError`.

    With `as_json`, stdout is reserved for one JSON object: the block's output goes to stderr, and an
    error is printed to stdout as well.
    """
    try:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            yield
    except (SlimError, OSError) as error:
        exit_code = ExitCode.LIMITS_NOT_MET if isinstance(error, LimitError) else ExitCode.ERROR
        if as_json:
            print(json.dumps({"error": format_error(error), "exit_code": exit_code}, indent=2))
        if exit_code is ExitCode.ERROR:
            raise
        print(f"Error: {format_error(error)}", file=sys.stderr)
        raise typer.Exit(exit_code) from None
