"""The settings of a target: the runtime and the machine on which latency is measured."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from slimcore.config.base import EntryError, Settings
from slimcore.plugins import RUNTIMES, RuntimeSpec
from slimcore.profiles import ProfileName

Precision = Literal["fp32", "fp16", "int8"]
HOST_TARGET_NAME = "host CPU"
COMMAND_RUNTIME = "command"
LATENCY_INDEPENDENT_FIELDS = frozenset(
    {"profile", "ssh", "resource", "python", "inference_command", "command_timeout", "working_directory"}
)
"""The settings that do not affect a target's measurements, such as its address. They may change."""
_GPU_PROVIDER_PATTERN = re.compile("cuda|tensorrt|rocm|migraphx|gpu|vulkan", re.IGNORECASE)


def get_conversion_key(runtime: str, precision: str) -> str | None:
    """Return `RUNTIME:PRECISION`, or None for fp32, in which a file has its checkpoint's accuracy."""
    return None if precision == "fp32" else f"{runtime}:{precision}"


class Target(Settings):
    """A runtime on this machine, on a device reached over SSH, or on a node of the Ray cluster."""

    runtime: Annotated[str, RUNTIMES] = "onnxruntime"
    """The inference runtime."""
    provider: str | None = None
    """An ONNX Runtime provider such as `cuda`, an OpenVINO device such as `GPU`, or NCNN's `vulkan`."""
    precision: Precision = "fp32"
    """The compute precision. NCNN does not support `int8`."""
    threads: int = Field(1, ge=1)
    """The number of inference threads."""
    options: dict[str, str | int | float | bool] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The provider's options, OpenVINO's properties, or flags of `trtexec`."""
    profile: ProfileName = "none"
    """An NPU toolchain. The search, `pick` and `release` are restricted to the models that it accepts."""
    ssh: str | None = None
    """The SSH destination: a host from your SSH configuration, or `user@host`."""
    resource: str | None = None
    """The custom resource of the Ray node to measure on."""
    python: str | None = None
    """The interpreter that has the runtime. By default `python3` over SSH, and otherwise slimsweep's own."""
    command: str | None = None
    """For `runtime: command`, your program that measures a model, such as `./measure.sh {onnx}`."""
    inference_command: str | None = None
    """Your program that runs `{onnx}` on `{inputs}` and writes to `{outputs}`, to score a release."""
    command_timeout: float = Field(1800, gt=0, le=3500)
    """The time limit for each run of a command, in seconds."""
    working_directory: str | None = None
    """Where the commands run. By default the sweep file's directory, or over SSH the home directory."""

    @field_validator("ssh")
    @classmethod
    def _validate_ssh(cls, ssh: str | None) -> str | None:
        if ssh is not None and not re.fullmatch(r"(ssh://)?(\w[\w.@-]*@)?[\w\[][\w.:%\[\]-]*", ssh):
            # The value is omitted from the message, as it may contain a password.
            raise ValueError(
                "Expected HOST, USER@HOST or ssh://USER@HOST:PORT. Set keys and options in ~/.ssh/config."
            )
        return ssh

    @model_validator(mode="after")
    def _validate_runtime_options(self) -> Self:
        if self.ssh and self.resource:
            raise ValueError("`ssh` and `resource` are mutually exclusive. Keep one of them.")
        for name in ("command", "inference_command", "working_directory"):
            if getattr(self, name) and self.runtime != COMMAND_RUNTIME:
                raise EntryError(f"`{name}` requires runtime=command, but runtime={self.runtime}.", name)
        self.runtime_spec.check_target(self)
        return self

    def get_runtime_settings(self) -> dict[str, Any]:
        """Return the settings that identify the target, which are all but `LATENCY_INDEPENDENT_FIELDS`."""
        return self.model_dump(exclude=set(LATENCY_INDEPENDENT_FIELDS))

    @property
    def runtime_spec(self) -> RuntimeSpec:
        return RUNTIMES[self.runtime]

    @property
    def conversion_key(self) -> str | None:
        """Identifies the file whose accuracy applies to this target. None if that is the checkpoint's."""
        return get_conversion_key(self.runtime, self.precision)

    @property
    def device(self) -> str:
        """The device on which training pauses during a measurement: `cpu`, `gpu` or `external`.

        No trial trains on `external`, whose lock only keeps commands from measuring at the same time.
        """
        if self.command and not self.provider:
            return "external"
        return "gpu" if _GPU_PROVIDER_PATTERN.search(self._get_provider()) else "cpu"

    @property
    def is_local(self) -> bool:
        """Whether the target is the driver's machine."""
        return not (self.ssh or self.resource)

    @property
    def has_additive_latency(self) -> bool:
        """Whether latency is a sum over layers, as on a CPU. An accelerator fuses and overlaps them."""
        if self.command:
            # Fitting the layer model would run the command on dozens of probe models.
            return False
        return self._get_provider().lower() in {"cpu", "cpuexecutionprovider"}

    def _get_provider(self) -> str:
        return self.provider or self.runtime_spec.default_provider
