"""Export formats, and the file names by which stock Ultralytics recognizes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from slimcore.errors import SlimError
from slimcore.latency.target import Precision, Target
from slimcore.plugins import RUNTIMES


@dataclass(frozen=True)
class ExportFormat:
    """A value of `release --format`."""

    format_type: str
    precision: str

    @classmethod
    def from_target(cls, target: Target) -> "ExportFormat":
        """Return the format that the target's runtime loads, in the target's precision."""
        if target.runtime_spec.compiles_onnx:
            return ONNX_FORMAT
        format_type = next(
            format_type for format_type, runtime in _iterate_formats() if runtime == target.runtime
        )
        return cls(format_type, target.precision)

    @classmethod
    def parse(cls, text: str) -> "ExportFormat":
        """Parse `FORMAT[:PRECISION]`, such as `openvino:int8`. An omitted precision is empty.

        Raises:
            SlimError: The format is unknown, or its runtime does not support the precision.
        """
        format_type, _, precision = text.strip().lower().partition(":")
        runtime = _find_runtime(format_type)
        if runtime is None or precision not in {"", *get_args(Precision)}:
            format_names = ", ".join(name for name, _ in _iterate_formats())
            raise SlimError(
                f"Invalid format '{text}'. Expected pt, or one of {format_names}, "
                "which may end in :fp32, :fp16 or :int8."
            )
        Target.parse({"runtime": runtime, "precision": precision or "fp32"})
        return cls(format_type, precision)

    def __str__(self) -> str:
        return f"{self.format_type}:{self.precision}"

    @property
    def runtime(self) -> str:
        """The name of the runtime that loads this format."""
        runtime = _find_runtime(self.format_type)
        assert runtime
        return runtime

    @property
    def file_name(self) -> str:
        """The name of the released file or directory, such as `model_int8.onnx`."""
        stem = "model" if self.precision == "fp32" else f"model_{self.precision}"
        return stem + RUNTIMES[self.runtime].file_suffix


ONNX_FORMAT = ExportFormat("onnx", "fp32")


def _find_runtime(format_name: str) -> str | None:
    return next((runtime for name, runtime in _iterate_formats() if name == format_name), None)


def _iterate_formats() -> Iterator[tuple[str, str]]:
    """Yield each format's name and its runtime. Built-in ones come first, and import no plugin.

    Raises:
        SlimError: Two runtimes have the same format name or file suffix.
    """
    owners: dict[str, str] = {}
    for runtime in RUNTIMES:
        spec = RUNTIMES[runtime]
        if spec.compiles_onnx:
            continue
        format_name = (spec.format_name or runtime).lower()
        for key in (f"format_name '{format_name}'", f"file_suffix '{spec.file_suffix}'"):
            if owners.setdefault(key, runtime) != runtime:
                raise SlimError(f"The runtimes '{owners[key]}' and '{runtime}' have the same {key}.")
        yield format_name, runtime
