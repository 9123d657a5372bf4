"""Prune an Ultralytics YOLO model for an edge device, and select from a measured Pareto front.

These names are the public interface. Each is imported lazily, so that running a single stage never
loads Ray or MLflow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slimcore.api import finetune, prune, sparsify
    from slimcore.errors import LimitError, SlimError
    from slimcore.latency.api import latency
    from sweeps.api import check, pick, release, report, results, retime, run, status, trust, ui
    from sweeps.demo import demo
    from tracking.analysis.gain import split_gains

_MODULES = {
    "slimcore.api": ("finetune", "prune", "sparsify"),
    "slimcore.errors": ("LimitError", "SlimError"),
    "slimcore.latency.api": ("latency",),
    "sweeps.api": ("check", "pick", "release", "report", "results", "retime", "run", "status", "trust", "ui"),
    "sweeps.demo": ("demo",),
    "tracking.analysis.gain": ("split_gains",),
}
__all__ = [
    "LimitError",
    "SlimError",
    "check",
    "demo",
    "finetune",
    "latency",
    "pick",
    "prune",
    "release",
    "report",
    "results",
    "retime",
    "run",
    "sparsify",
    "split_gains",
    "status",
    "trust",
    "ui",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name not in names:
            continue
        if module in ("slimcore.api", "slimcore.latency.api"):
            from slimcore.openmp import limit_openmp_spinning

            # This import loads torch. A sweep gives each trial its own cores, and a single stage does not.
            with limit_openmp_spinning():
                importlib.import_module(module)
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'slimsweep' has no attribute {name!r}")
