"""Names in the MLflow model registry. Importing this module does not import MLflow."""

import re


def validate_model_name(name: str | None) -> str | None:
    """Return `name`, or raise `ValueError` if it cannot be part of the URI `models:/NAME/1`."""
    if name is not None and not re.fullmatch(r"(?!\.$|\.\.)[\w.-]{1,256}", name):
        raise ValueError(
            "An MLflow model name must have 1 to 256 letters, digits, `_`, `-` or `.`, "
            "and must not be `.` or start with `..`."
        )
    return name


def derive_model_name(text: str) -> str:
    """Return `text` with a hyphen for each run of characters that a model name cannot contain."""
    return re.sub(r"[^\w.-]+", "-", text)
