"""Parsing and formatting of human-readable durations."""

import re

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_COMPONENT_PATTERN = r"(\d+(?:\.\d+)?) *(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) *"


def parse_duration(text: str) -> float:
    """Convert a duration such as `2h`, `90 min` or `1h30m` to seconds.

    Raises:
        ValueError: `text` is malformed, has no unit or is zero.
    """
    text = text.strip().lower()
    seconds = 0.0
    if re.fullmatch(f"({_COMPONENT_PATTERN})+", text):
        for count, unit in re.findall(_COMPONENT_PATTERN, text):
            seconds += float(count) * _SECONDS_PER_UNIT[unit[0]]
    if not seconds:
        raise ValueError(
            f"{text!r} is not a duration. Expected a positive number with a unit, such as 2h, 90m or 1h30m."
        )
    return seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives at least 2. Days, hours and minutes get two digits."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{float(f'{seconds / unit_seconds:.2g}'):g} {unit}"
    return f"{seconds:.0f} s"
