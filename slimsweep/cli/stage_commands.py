"""The commands that operate on a single model, without Ray or MLflow."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import slimsweep
from slimcore.config.stage_settings import (
    FinetuneSettings,
    PruneSettings,
    PruningScopeSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.errors import SlimError
from slimcore.latency.frame_time import DEFAULT_CONF, FrameTimeMeasurement
from slimcore.latency.target import HOST_TARGET_NAME, Target
from slimcore.plugins import RUNTIMES
from slimcore.profiles import ProfileSettings
from slimsweep.cli.flags import (
    AddressOption,
    ImageSizeOption,
    JsonOption,
    OutputFileOption,
    OverwriteOption,
    TrustModelOption,
    add_settings_flags,
    console,
)

if TYPE_CHECKING:
    from slimcore.results import EvaluationResult

ModelOption = Annotated[Path, typer.Option(help="A .pt checkpoint.")]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Defaults to the first GPU, if any.")
]
ThreadsOption = Annotated[int | None, typer.Option(help="The number of CPU cores to use. By default all.")]
DataOption = Annotated[Path, typer.Option(help="A dataset YAML, or a classification directory.")]


@add_settings_flags(SparseSettings, PruningScopeSettings, TrainSettings)
def sparsify(
    model: ModelOption,
    data: DataOption,
    out: OutputFileOption,
    imgsz: ImageSizeOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    trust_model: TrustModelOption = False,
    overwrite: OverwriteOption = False,
    **settings: Any,
) -> None:
    """Train with the L1 penalty on BatchNorm scales."""
    options = {
        "imgsz": imgsz,
        "device": device,
        "threads": threads,
        "trust_model": trust_model,
        "overwrite": overwrite,
    }
    _run_training_command(slimsweep.sparsify, model, data, out, options | settings)


@add_settings_flags(FinetuneSettings, TrainSettings)
def finetune(
    model: Annotated[Path, typer.Option(help="A .pt checkpoint, or an architecture YAML.")],
    data: DataOption,
    out: OutputFileOption,
    teacher: Annotated[
        Path | None, typer.Option(help="The distillation teacher, usually the unpruned model.")
    ] = None,
    imgsz: ImageSizeOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    trust_model: TrustModelOption = False,
    overwrite: OverwriteOption = False,
    **settings: Any,
) -> None:
    """Train a model. Its architecture and channel counts do not change."""
    options = {
        "imgsz": imgsz,
        "device": device,
        "threads": threads,
        "trust_model": trust_model,
        "overwrite": overwrite,
    }
    _run_training_command(slimsweep.finetune, model, data, out, options | settings | {"teacher": teacher})


def _run_training_command(
    run_stage: Callable[..., "EvaluationResult"], model: Path, data: Path, out: Path, options: dict[str, Any]
) -> None:
    from sweeps.console.tables import format_evaluation

    evaluation = run_stage(model, data, out, watch=create_epoch_printer(), **options)
    console.print(f"{out}: {format_evaluation(evaluation)}")


def create_epoch_printer() -> Callable[[Any], None]:
    """Return a training progress callback that prints the metrics of each new epoch."""
    printed_count = 0

    def print_new_epochs(progress: Any) -> None:
        nonlocal printed_count
        for epoch_metrics in progress.curve[printed_count:]:
            values = "  ".join(f"{name} {value:.3g}" for name, value in epoch_metrics.values.items())
            console.print(f"epoch {epoch_metrics.epoch} ({progress.completed_fraction:.0%})  {values}")
        printed_count = len(progress.curve)

    return print_new_epochs


@add_settings_flags(PruneSettings, ProfileSettings, TrainSettings)
def prune(
    model: ModelOption,
    out: OutputFileOption,
    data: Annotated[
        Path | None, typer.Option(help="A dataset YAML. Required by --levels and --criterion fisher.")
    ] = None,
    imgsz: ImageSizeOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    trust_model: TrustModelOption = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Remove channels, layers and detection levels from a model."""
    from sweeps.console import tables

    report = slimsweep.prune(
        model,
        out,
        data=data,
        imgsz=imgsz,
        device=device,
        threads=threads,
        trust_model=trust_model,
        overwrite=overwrite,
        **settings,
    )
    if as_json:
        print(report.model_dump_json(indent=2))
        return
    console.print(tables.build_layers_table(report))
    lines = tables.format_prune_report(report)
    if settings.get("levels", "keep") != "keep" and not report.levels:
        lines.append("No detection level was removed: the dataset requires all of them.")
    console.print("", *lines, f"Wrote {out}", sep="\n")


@add_settings_flags(Target)
def latency(
    path: Annotated[
        str,
        typer.Argument(
            metavar="DIR|MODEL",
            help="A sweep directory, a .pt, .onnx or .tflite file, or an NCNN or OpenVINO directory.",
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option(
            help="A target of the sweep, a runtime, or a name for the target that the flags define."
        ),
    ] = None,
    base: Annotated[
        Path | None, typer.Option(help="A baseline model, measured interleaved with MODEL.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="A dataset. Also measure the frame time of a .pt MODEL on its val images, "
            "with preprocessing and NMS."
        ),
    ] = None,
    conf: Annotated[
        float | None,
        typer.Option(help=f"The confidence threshold for the frame time. By default {DEFAULT_CONF}."),
    ] = None,
    sustained: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Also run MODEL continuously, such as for 60s, to show throttling."
        ),
    ] = None,
    address: AddressOption = None,
    imgsz: ImageSizeOption = None,
    trust_model: TrustModelOption = False,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Measure latency on a target. It takes one model, or every model of a sweep."""
    from slimcore.export.native_model import find_native_runtime
    from slimcore.latency.sustained import SustainedMeasurement
    from sweeps.console import tables
    from sweeps.console.latency import build_sustained_table, format_frame_budget, format_sustained_result

    if "://" in path or (Path(path).is_dir() and not find_native_runtime(Path(path))):
        if base or imgsz or data or conf is not None or sustained is not None:
            raise SlimError(
                "--data, --conf, --sustained, --base and --imgsz apply only to a model file, "
                "not to a sweep directory."
            )
        warn = functools.partial(typer.echo, err=True)
        table = slimsweep.retime(path, target=target, address=address, warn=warn, **settings)
        console.print(
            table.model_dump_json(indent=2)
            if as_json
            else tables.build_models_table(table.eligible_rows, table.metric)
        )
        return
    if target in RUNTIMES:
        settings = {"runtime": target} | settings
    elif target not in {None, HOST_TARGET_NAME} and not settings:
        raise SlimError(
            f"--target {target} is not a runtime. Define the target with flags such as --runtime and --ssh."
        )
    measurement = slimsweep.latency(
        path,
        base=base,
        data=data,
        conf=conf,
        sustained=sustained,
        imgsz=imgsz,
        trust_model=trust_model,
        **settings,
    )
    default_name = "the command target" if "command" in settings else HOST_TARGET_NAME
    lines = [tables.format_latency(measurement, target or settings.get("ssh") or default_name)]
    if base:
        lines.append(f"{1 / measurement.latency_ratio:.2f}× as fast as {base}")
    if isinstance(measurement, FrameTimeMeasurement):
        lines += format_frame_budget(path, measurement.frame_time, has_baseline=base is not None)
    console.print(measurement.model_dump_json(indent=2) if as_json else "\n".join(lines))
    if isinstance(measurement, SustainedMeasurement) and not as_json:
        console.print("", build_sustained_table(measurement.sustained), "", sep="\n")
        console.print(format_sustained_result(measurement.sustained))


COMMANDS = (sparsify, prune, finetune, latency)
