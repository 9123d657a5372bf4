"""Rounds displayed figures so that a limit copied from one does not exclude the model that has it."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def round_up(value: float, decimals: int) -> float:
    """Round a cost or a drop up to `decimals` decimal places."""
    # Adding 0.0 normalizes -0.0.
    return float(_to_decimal(value).quantize(Decimal(10) ** -decimals, ROUND_CEILING)) + 0.0


def round_down(value: float, decimals: int) -> float:
    """Round a recall down to `decimals` decimal places."""
    return float(_to_decimal(value).quantize(Decimal(10) ** -decimals, ROUND_FLOOR))


def round_up_significant(value: float, digits: int) -> float:
    """Round a cost up to `digits` significant digits."""
    return float(Context(prec=digits, rounding=ROUND_CEILING).create_decimal(_to_decimal(value)))


def _to_decimal(value: float) -> Decimal:
    """Convert the shortest representation, since the exact value of the float 0.1 is above 0.1."""
    return Decimal(str(value))
