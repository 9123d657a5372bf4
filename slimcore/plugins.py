"""Registries of criteria, schedules and runtimes, and the protocols that their entries implement.

An entry is either built in or declared as an entry point by an installed distribution. It is imported on
first use, so listing the names imports neither torch nor numpy.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast, get_args, get_origin, runtime_checkable

from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from slimcore.errors import SlimError

if TYPE_CHECKING:
    import onnx

    from slimcore.data.dataset import Dataset
    from slimcore.export.exported_model import ExportedModel
    from slimcore.export.formats import ExportFormat
    from slimcore.export.precision import CalibrationImages
    from slimcore.latency.client import TargetClient
    from slimcore.latency.target import Target
    from slimcore.pruning.context import SelectionInputs, SelectionResult
    from slimcore.yolo.checkpoint import Checkpoint

WEIGHTED_OP_TYPES = ("Conv", "ConvTranspose", "Gemm")


@runtime_checkable
class Criterion(Protocol):
    """Selects the channels and blocks that a pruning step removes."""

    requires_dataset: bool
    """Whether `select` reads the dataset. If so, `slimsweep prune` requires `--data`."""
    is_iterative: bool
    """Whether the pruning ratio is reached in several steps, with a new selection for each."""

    def select(self, inputs: "SelectionInputs") -> "SelectionResult":
        """Return the plan for one pruning step, without modifying the model."""


@runtime_checkable
class SparsitySchedule(Protocol):
    """Scales the L1 coefficient on γ during sparse training."""

    def __call__(self, progress: float, /) -> float:
        """Return the coefficient's factor at `progress`, which runs from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class QuantizationScheme:
    """Where ONNX Runtime's quantizer inserts INT8 nodes.

    The default quantizes only the inputs of layers with weights. It suits a runtime that fuses the
    following operations into the convolution.
    """

    op_types: tuple[str, ...] = WEIGHTED_OP_TYPES
    extra_options: Mapping[str, Any] = field(
        default_factory=lambda: {
            "OpTypesToExcludeOutputQuantization": WEIGHTED_OP_TYPES,
            "QuantizeBias": False,
        }
    )
    has_symmetric_activations: bool = False
    """Whether activations are int8 with a zero point of 0, instead of uint8."""
    may_run_on_cpu: bool = True
    """If so, weights have 7 bits and the first layer stays in float32."""


@runtime_checkable
class RuntimeSpec(Protocol):
    """Everything that slimsweep knows about an inference runtime. Subclass it to inherit the defaults."""

    backend: str
    """The class that runs models on the target, as `module:Class`. That module's source is sent there."""
    file_suffix: str
    """Ends the name of the released file or directory, after `model`."""
    format_name: str | None = None
    """The value of `release --format`. By default the runtime's name."""
    default_provider: str = "cpu"
    """The hardware that it runs on if the target sets no `provider`, such as `cpu`, `gpu` or `npu`."""
    quantization: QuantizationScheme = QuantizationScheme()
    builds_on_target: bool = False
    """Whether the released files are written by the backend's `build`, on the target."""
    computes_in_file_precision: bool = True
    """False if the target's `precision` applies regardless of how the weights are stored."""
    supports_continuous_runs: bool = True
    """Whether the backend can run a model in a loop on the target, for frame time and `--sustained`."""
    compiles_onnx: bool = False
    """Whether the target compiles float32 ONNX itself, and selects which layers it quantizes.

    The runtime then has no release format. Its artifact is `model.onnx`, measured in the target's precision.
    """
    runs_on_host: bool = True
    """False if the model may run on a device other than the machine on which the backend runs."""
    converter_packages: tuple[str, ...] = ()
    """The distributions that `convert` requires. A release records their versions."""

    def check_target(self, target: "Target") -> None:
        """Raise `ValueError` if the runtime does not support the settings of `target`."""

    def convert(
        self, model: "onnx.ModelProto", precision: str, images: "CalibrationImages"
    ) -> dict[str, bytes]:
        """Convert a model for the backend. This runs on the driver, so the target needs no converter.

        Args:
            model: A float32 model with a static input shape.
            precision: `fp32`, `fp16` or `int8`.
            images: INT8 calibration images. Empty if the result is only used to measure latency.

        Returns:
            The content of each file by suffix. The backend receives the path of the first.
        """
        from slimcore.export.precision import convert_to_fp16, quantize_to_int8

        if precision == "int8":
            model = quantize_to_int8(model, self.quantization, images)
        elif precision == "fp16":
            model = convert_to_fp16(model)
        return {".onnx": model.SerializeToString()}

    def create_exported_model(
        self,
        checkpoint: "Checkpoint",
        onnx_path: Path,
        export_format: "ExportFormat",
        client: "TargetClient",
        dataset: "Dataset | None",
    ) -> "ExportedModel":
        """Return what a release writes and measures. The arguments are those of `ExportedModel`."""
        from slimcore.export.exported_model import ExportedModel

        return ExportedModel(checkpoint, onnx_path, export_format, client, dataset)

    def describe_artifact_metrics(self, target_name: str, target: "Target") -> str | None:
        """Return a warning if the metrics of a release's artifact on `target` are not simply that file's."""
        return None


class Registry[Entry]:
    """The implementations that one setting can name. `Annotated[str, registry]` declares that setting."""

    def __init__(self, group: str, protocol: type, builtins: Mapping[str, str]) -> None:
        """Create a registry.

        Args:
            group: The entry point group in which distributions declare their entries.
            protocol: What every entry must implement.
            builtins: The built-in entries as `module:attribute`, by name. A plugin cannot replace one.
        """
        self._group, self._protocol, self._builtins = group, protocol, builtins

    def __iter__(self) -> Iterator[str]:
        """Yield the built-in names, and then the plugins' names in alphabetical order."""
        yield from self._builtins
        yield from sorted(self._list_entry_points().names - self._builtins.keys())

    def __contains__(self, name: object) -> bool:
        return any(name == known_name for known_name in self)

    def __getitem__(self, name: str) -> Entry:
        """Import the entry `name`, and instantiate it if it is a class.

        Raises:
            SlimError: Its plugin is missing, ambiguous, fails to import or does not implement the protocol.
        """
        if name in self._builtins:
            return _instantiate(pkgutil.resolve_name(self._builtins[name]))
        entry_point = self._find_entry_point(name)
        description = f"The entry point '{name}' in {self._group} ({_format_distribution(entry_point)})"
        try:
            entry = _instantiate(entry_point.load())
        except Exception as error:
            raise SlimError(f"{description} failed to load: {type(error).__name__}: {error}") from error
        # A subclass passes `isinstance` even if it leaves a required attribute unset.
        missing = [key for key in inspect.get_annotations(self._protocol) if not hasattr(entry, key)]
        if missing or not isinstance(entry, self._protocol):
            detail = f" It has no `{missing[0]}`." if missing else ""
            raise SlimError(f"{description} does not implement {self._protocol.__name__}.{detail}")
        return cast(Entry, entry)

    def get_distribution(self, name: str) -> str | None:
        """Return the plugin that provides `name` as `package==version`, or None for a built-in entry."""
        if name in self._builtins:
            return None
        return _format_distribution(self._find_entry_point(name))

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self._validate_name, handler(source))

    def _validate_name(self, value: Any) -> str:
        """Return the registered name that `value` matches, in any letter case."""
        for name in self:
            if isinstance(value, str) and name in {value, value.lower()}:
                if name not in self._builtins:
                    # Report a broken plugin before any training starts.
                    _ = self[name]
                return name
        raise PydanticCustomError(
            "unregistered_name",
            "Expected one of {names}. A plugin's package must be installed on every node",
            {"names": ", ".join(map(repr, self))},
        )

    def _list_entry_points(self) -> metadata.EntryPoints:
        return _scan_entry_points(tuple(sys.path)).select(group=self._group)

    def _find_entry_point(self, name: str) -> metadata.EntryPoint:
        matches = list(self._list_entry_points().select(name=name))
        if not matches:
            raise SlimError(f"No package provides '{name}' in {self._group}. Install it on every node.")
        if len(matches) > 1:
            distributions = " and ".join(sorted(map(_format_distribution, matches)))
            raise SlimError(f"{distributions} each provide '{name}' in {self._group}. Keep only one.")
        return matches[0]


CRITERIA: Registry[Criterion] = Registry(
    "slimsweep.criteria",
    Criterion,
    {
        "gamma": "slimcore.pruning.selection.threshold:GAMMA_CRITERION",
        "gamma_weights": "slimcore.pruning.selection.threshold:GAMMA_WEIGHTS_CRITERION",
        "fisher": "slimcore.pruning.fisher_criterion:FisherCriterion",
    },
)
SCHEDULES: Registry[SparsitySchedule] = Registry(
    "slimsweep.schedules",
    SparsitySchedule,
    {
        "constant": "slimcore.training.schedules:get_constant_factor",
        "linear": "slimcore.training.schedules:compute_linear_factor",
        "cosine": "slimcore.training.schedules:compute_cosine_factor",
        "step": "slimcore.training.schedules:compute_step_factor",
    },
)
RUNTIMES: Registry[RuntimeSpec] = Registry(
    "slimsweep.runtimes",
    RuntimeSpec,
    {
        "onnxruntime": "slimcore.latency.runtimes:OnnxRuntimeSpec",
        "openvino": "slimcore.latency.runtimes:OpenVinoSpec",
        "ncnn": "slimcore.latency.runtimes:NcnnSpec",
        "litert": "slimcore.latency.litert_runtime:LiteRtSpec",
        "command": "slimcore.latency.command_runtime:CommandSpec",
        "tensorrt": "slimcore.latency.runtimes:TensorRtSpec",
    },
)


def list_choices(field_info: FieldInfo) -> tuple[str, ...]:
    """Return the values that a setting accepts, or an empty tuple if it is not an enumeration."""
    if registry := _find_registry(field_info):
        return tuple(registry)
    if get_origin(field_info.annotation) is Literal:
        return get_args(field_info.annotation)
    return ()


def get_plugin_versions(settings: BaseModel) -> dict[str, str]:
    """Return `package==version` by field name, for each field of `settings` that names a plugin."""
    versions = {}
    for name, field_info in type(settings).model_fields.items():
        registry = _find_registry(field_info)
        if registry and (distribution := registry.get_distribution(getattr(settings, name))):
            versions[name] = distribution
    return versions


def _find_registry(field_info: FieldInfo) -> Registry[Any] | None:
    return next((item for item in field_info.metadata if isinstance(item, Registry)), None)


@functools.cache
def _scan_entry_points(import_path: tuple[str, ...]) -> metadata.EntryPoints:
    """Read every distribution's entry points. `import_path` is only the cache key."""
    return metadata.entry_points()


def _format_distribution(entry_point: metadata.EntryPoint) -> str:
    assert entry_point.dist
    return f"{entry_point.dist.name}=={entry_point.dist.version}"


def _instantiate(entry: Any) -> Any:
    return entry() if isinstance(entry, type) else entry
