"""The result of an early-stopping rule that applies."""

from typing import NamedTuple

from tracking.records import StopReason


class StopVerdict(NamedTuple):
    """Why a trial stops. Control flow reads `reason`, and only users read `message`."""

    reason: StopReason
    message: str
