"""User-facing errors, which are reported without a traceback, and their formatting."""

import errno
import os

_ADVICE_BY_ERRNO = {
    errno.ENOSPC: "Free some space on its disk.",
    errno.EDQUOT: "Free some of your disk quota.",
    errno.EACCES: "Check the permissions of that path and of its parent directories.",
    errno.EPERM: "Check the owner and the attributes of that path.",
    errno.EROFS: "Use a writable file system.",
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`.",
    errno.EEXIST: "A file has the name of a directory in that path.",
    errno.ENOTDIR: "A file has the name of a directory in that path.",
    errno.ENAMETOOLONG: "Use a shorter path.",
}


class SlimError(Exception):
    """An error that the user can correct. The one-line message states the cause and the remedy."""


class LimitError(SlimError):
    """The inputs are valid, but no model that may be released satisfies the limits."""


def describe_os_error(error: OSError) -> str:
    """Format the cause of a file system error, followed by the remedy if its errno has one."""
    if not error.errno:
        return f"{format_error(error).rstrip('.')}."
    return f"{os.strerror(error.errno)}. {_ADVICE_BY_ERRNO.get(error.errno, '')}".rstrip()


def sanitize_utf8(text: str) -> str:
    """Replace surrogate escapes, for JSON. File names need not be UTF-8, as in a zip file from Windows."""
    return text.encode(errors="replace").decode()


def format_error(error: BaseException) -> str:
    """Format `error` as one line.

    The message of an error from a DataLoader worker contains a traceback, with the cause on its last line.
    """
    lines = sanitize_utf8(str(error)).strip().splitlines() or [""]
    if "Traceback" in str(error):
        return lines[-1].removeprefix(f"{__name__}.SlimError: ")
    return lines[0] if isinstance(error, SlimError) else f"{type(error).__name__}: {lines[0]}"
