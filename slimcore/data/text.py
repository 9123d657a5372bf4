"""Size-limited reading of user-supplied text files: YAML, labels and image lists."""

import stat
from pathlib import Path

from slimcore.errors import SlimError


def read_text(path: Path, *, max_mib: int, errors: str = "strict") -> str:
    """Read a UTF-8 file and strip its byte-order mark.

    Args:
        path: The file.
        max_mib: The maximum file size, in MiB.
        errors: The error handler for `bytes.decode`.

    Raises:
        SlimError: The file is unreadable, not a regular file, too large or not UTF-8.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SlimError(f"{path} is not a regular file. Replace it with a text file.")
        if status.st_size > max_mib << 20:
            raise SlimError(f"{path} is over the limit of {max_mib} MiB. Check that it is the right file.")
        return path.read_bytes().decode("utf-8-sig", errors)
    except OSError as error:
        raise SlimError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SlimError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_lines(path: Path, *, max_mib: int, max_lines: int, max_length: int) -> list[str]:
    """Read the lines of a UTF-8 file.

    Raises:
        SlimError: `read_text` fails, or the file exceeds `max_lines` or has a line over `max_length`
            characters.
    """
    text = read_text(path, max_mib=max_mib)
    # Count before splitting, because a short line takes many times its length in memory.
    if max(text.count("\n"), text.count("\r")) > max_lines:
        raise SlimError(
            f"{path}:{max_lines + 1}: over the limit of {max_lines:,} lines. Check that it is the right file."
        )
    lines = text.splitlines()
    if len(text) <= max_length:
        return lines
    for line_number, line in enumerate(lines, 1):
        if len(line) > max_length:
            raise SlimError(
                f"{path}:{line_number}: the line is over the limit of {max_length:,} characters. "
                "Check that it is the right file."
            )
    return lines
