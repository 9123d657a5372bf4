"""The `command` runtime, in which the user's own program compiles and runs each model."""

import io
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from slimcore.config.base import EntryError
from slimcore.latency.agent.command_backend import CALIBRATION_SUFFIX, PLACEHOLDER_PATTERN
from slimcore.plugins import QuantizationScheme, RuntimeSpec

if TYPE_CHECKING:
    import onnx

    from slimcore.data.dataset import Dataset
    from slimcore.export.exported_model import ExportedModel
    from slimcore.export.formats import ExportFormat
    from slimcore.export.precision import CalibrationImages
    from slimcore.latency.client import TargetClient
    from slimcore.latency.target import Target
    from slimcore.yolo.checkpoint import Checkpoint

_REQUIRED_PLACEHOLDERS = {"command": ("onnx",), "inference_command": ("onnx", "inputs", "outputs")}
_OPTIONAL_PLACEHOLDERS = ("precision", "threads", "calibration")
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "2>/dev/null", ">/dev/null"}
_MAX_CALIBRATION_BYTES = 96 << 20
"""The calibration images are sent with every request for an INT8 release."""


class CommandSpec(RuntimeSpec):
    """The program always receives float32 ONNX, because vendors' compilers quantize it themselves."""

    backend = "slimcore.latency.agent.command_backend:CommandBackend"
    file_suffix = ".onnx"
    default_provider = "external"
    quantization = QuantizationScheme(may_run_on_cpu=False)
    supports_continuous_runs = False
    compiles_onnx = True
    runs_on_host = False

    def check_target(self, target: "Target") -> None:
        if not target.command:
            raise ValueError('runtime=command requires `command`, such as "./measure.sh {onnx}".')
        if target.options:
            raise EntryError("runtime=command accepts no `options`. Add arguments to `command`.", "options")
        if target.provider not in {None, "cpu", "gpu"}:
            raise EntryError(
                "With runtime=command, `provider` is the device on which training pauses: cpu or gpu. "
                "Omit it for any other device.",
                "provider",
            )
        split_commands(target)

    def convert(
        self, model: "onnx.ModelProto", precision: str, images: "CalibrationImages"
    ) -> dict[str, bytes]:
        """Return the unmodified model, and uint8 calibration images. Without `images`, one is random."""
        import numpy as np

        from slimcore.export.conversion import get_tensor_shape

        shape = get_tensor_shape(model.graph.input[0])
        batches = []
        for image in images:
            batches.append((image * 255).round().astype(np.uint8))
            if len(batches) * image.size >= _MAX_CALIBRATION_BYTES:
                break
        if not batches:
            batches.append(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        np.save(buffer := io.BytesIO(), np.concatenate(batches))
        return {".onnx": model.SerializeToString(), CALIBRATION_SUFFIX: buffer.getvalue()}

    def create_exported_model(
        self,
        checkpoint: "Checkpoint",
        onnx_path: Path,
        export_format: "ExportFormat",
        client: "TargetClient",
        dataset: "Dataset | None",
    ) -> "ExportedModel":
        from slimcore.export.command_model import CommandModel

        return CommandModel(checkpoint, onnx_path, client, dataset)

    def describe_artifact_metrics(self, target_name: str, target: "Target") -> str | None:
        if not target.inference_command:
            return (
                f"The latency of model.onnx is that of the command on {target_name}, but its accuracy is "
                f"from ONNX Runtime in {target.precision}. To score the device's outputs, set "
                "inference_command."
            )
        if target.precision != "fp32":
            return (
                f"model.onnx is in fp32. Its metrics are those of the {target.precision} model that the "
                f"command on {target_name} compiled from it, which this release does not contain."
            )
        return None


def split_commands(target: "Target") -> dict[str, list[str]]:
    """Return the arguments of `command`, and of `inference_command` if it is set, by the setting's name.

    Raises:
        EntryError: A command has unbalanced quotes, a shell operator, or an unknown or missing placeholder.
    """
    commands = {}
    for name in _REQUIRED_PLACEHOLDERS:
        if text := getattr(target, name):
            commands[name] = _split_command(name, text)
    return commands


def _split_command(name: str, text: str) -> list[str]:
    try:
        # A shell removes a line continuation, but shlex would make it an argument.
        arguments = shlex.split(text.replace("\\\n", ""))
    except ValueError as error:
        raise EntryError(f"`{name}` cannot be split into arguments: {error}.", name) from None
    if operators := _SHELL_OPERATORS.intersection(arguments):
        raise EntryError(
            f"`{name}` contains the shell operator {min(operators)}, but runs without a shell. "
            "Move it into a script.",
            name,
        )
    placeholders = PLACEHOLDER_PATTERN.findall(text)
    known_placeholders = (*_REQUIRED_PLACEHOLDERS[name], *_OPTIONAL_PLACEHOLDERS)
    if unknown := [placeholder for placeholder in placeholders if placeholder not in known_placeholders]:
        choices = ", ".join(f"{{{placeholder}}}" for placeholder in known_placeholders)
        raise EntryError(f"`{name}` has the unknown placeholder {{{unknown[0]}}}. Use {choices}.", name)
    if missing := [required for required in _REQUIRED_PLACEHOLDERS[name] if required not in placeholders]:
        raise EntryError(f"`{name}` must contain the placeholder {{{missing[0]}}}.", name)
    return arguments
