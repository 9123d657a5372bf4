"""Sweep results: trial records, storage, analysis, reports and MLflow synchronization."""

import os

import slimcore  # noqa: F401 (sets the dependencies' environment variables before they are imported)

# MLflow reads these options only from the environment. With its defaults, it prints over the progress
# display, retries an unreachable server for minutes, and its server downloads a catalog of language models.
_MLFLOW_DEFAULTS = {
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
for _name, _value in _MLFLOW_DEFAULTS.items():
    os.environ.setdefault(_name, _value)
