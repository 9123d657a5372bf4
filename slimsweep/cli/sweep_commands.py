"""The commands that run a sweep or read one."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import slimsweep
from slimcore.errors import SlimError
from slimsweep.cli.exit_codes import ExitCode, report_errors
from slimsweep.cli.flags import (
    AddressOption,
    Command,
    JsonOption,
    OverwriteOption,
    SweepDirectoryArgument,
    TrustModelOption,
    add_settings_flags,
    console,
)
from slimsweep.cli.stage_commands import create_epoch_printer
from sweeps.release.options import ReleaseOptions
from tracking.limits import Limits

SweepFileArgument = Annotated[
    Path | None, typer.Argument(metavar="[SWEEP.yaml]", help="A sweep file. Flags override it.")
]
ModelOption = Annotated[
    str | None, typer.Option(help="A .pt checkpoint, or an architecture YAML to train first.")
]
DataOption = Annotated[str | None, typer.Option(help="The dataset's YAML, or a classification directory.")]
TrialsOption = Annotated[int | None, typer.Option(help="The total number of trials.")]
TimeOption = Annotated[str | None, typer.Option(help="The time limit of this run, such as 2h or 90m.")]
TargetOption = Annotated[
    str | None, typer.Option(help="The target whose latency is used. By default the sweep's first.")
]
ReferencesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--reference",
        metavar="CHECKPOINT",
        help="Another checkpoint to evaluate and benchmark for comparison.",
    ),
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as finetune.epochs=96."),
]


def demo(out: Annotated[Path, typer.Option(help="The output directory.")] = Path("runs/demo")) -> None:
    """Run a small real sweep on generated images."""
    slimsweep.demo(out)


def _add_sweep_flags(command: Callable[..., None]) -> Command:
    """Give `command` the flags of a sweep. It receives them as the arguments of `slimsweep.run`."""

    def parse_flags(
        file: SweepFileArgument = None,
        model: ModelOption = None,
        data: DataOption = None,
        trials: TrialsOption = None,
        time: TimeOption = None,
        out: Annotated[
            str | None,
            typer.Option(help="The sweep's directory, or s3://BUCKET/PREFIX. By default runs/MODEL."),
        ] = None,
        warm_start: Annotated[
            str | None,
            typer.Option(
                metavar="DIR", help="An earlier sweep, whose best settings and trials guide this one."
            ),
        ] = None,
        references: ReferencesOption = None,
        address: AddressOption = None,
        assignments: OverridesOption = None,
        trust_model: TrustModelOption = False,
        verbose: Annotated[
            bool, typer.Option("--verbose", help="Print why trials and slots are waiting.")
        ] = False,
        as_json: JsonOption = False,
        **limits: Any,
    ) -> None:
        with report_errors(as_json=as_json):
            settings = _parse_overrides(assignments, trust_model, references)
        arguments: dict[str, Any] = {"file": file, "model": model, "data": data, "trials": trials}
        arguments |= {"time": time, "out": out}
        arguments |= {"warm_start": warm_start, "address": address, "settings": settings, **limits}
        command(arguments, verbose=verbose, as_json=as_json)

    parse_flags.__name__, parse_flags.__doc__ = command.__name__, command.__doc__
    return add_settings_flags(Limits)(parse_flags)


@_add_sweep_flags
def run(arguments: dict[str, Any], *, verbose: bool, as_json: bool) -> None:
    """Run a sweep within the limits, if any are set. The same command resumes it."""
    from sweeps.api import get_default_directory

    with report_errors(as_json=as_json):
        slimsweep.run(**arguments, verbose=verbose)
        if not as_json:
            return
        directory = arguments["out"] or get_default_directory(
            arguments["file"], arguments["settings"], model=arguments["model"], data=arguments["data"]
        )
        sweep_status = slimsweep.status(directory)
    print(sweep_status.model_dump_json(indent=2))


@_add_sweep_flags
def check(arguments: dict[str, Any], *, verbose: bool, as_json: bool) -> None:
    """Validate a run's arguments. Show its plan, with the estimated time and disk use."""
    from sweeps.console import tables

    with report_errors(as_json=as_json):
        preflight_report = slimsweep.check(**arguments)
    if as_json:
        print(preflight_report.model_dump_json(indent=2))
    else:
        console.print("\n".join(tables.format_preflight_report(preflight_report)), "", sep="\n")
        console.print(tables.build_classes_table(preflight_report))


def _parse_overrides(
    assignments: list[str] | None, trust_model: bool, references: list[str] | None
) -> dict[str, Any]:
    from slimcore.config.yaml_loader import read_value

    settings: dict[str, Any] = {}
    if trust_model:
        settings["trust_model"] = True
    if references:
        settings["references"] = references
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SlimError("--set takes KEY=VALUE, such as --set finetune.epochs=96.")
        settings[key.strip()] = read_value(value, f"--set {key}")
    return settings


def status(folder: SweepDirectoryArgument, target: TargetOption = None, as_json: JsonOption = False) -> None:
    """Show a sweep's state and pick. Exit codes: 0 finished, 1 failed, 4 running, 5 incomplete."""
    from sweeps.console import tables
    from tracking.status import SweepState

    with report_errors(as_json=as_json):
        sweep_status = slimsweep.status(folder, target=target)
    if as_json:
        print(sweep_status.model_dump_json(indent=2))
    else:
        console.print("\n".join(tables.format_status(sweep_status)))
        if sweep_status.front:
            console.print("", tables.build_models_table(sweep_status.front, sweep_status.metric), sep="\n")
    exit_codes = {
        SweepState.FINISHED: ExitCode.SUCCESS,
        SweepState.FAILED: ExitCode.ERROR,
        SweepState.RUNNING: ExitCode.RUNNING,
        SweepState.INCOMPLETE: ExitCode.INCOMPLETE,
    }
    raise typer.Exit(exit_codes[sweep_status.state])


def report(folder: SweepDirectoryArgument) -> None:
    """Rebuild report.html and trials.csv."""
    console.print(f"Report: {slimsweep.report(folder, warn=console.print)}")


def ui(folder: SweepDirectoryArgument, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Serve MLflow's UI for a sweep on 127.0.0.1."""
    slimsweep.ui(folder, port=port, announce=console.print)


@add_settings_flags(Limits)
def pick(
    folder: SweepDirectoryArgument, target: TargetOption = None, as_json: JsonOption = False, **limits: Any
) -> None:
    """Select the fastest or the most accurate model within the limits."""
    from sweeps.console.tables import build_models_table
    from sweeps.picking import pick_model
    from tracking.storage.sweep_directory import SweepDirectory

    directory = SweepDirectory(folder)
    result = pick_model(directory, target, Limits.parse(limits), functools.partial(print, file=sys.stderr))
    row, table = result.row, result.table
    if as_json:
        fields = row.model_dump(exclude={"settings"}) | {"why": result.reason, "warnings": result.warnings}
        print(json.dumps(row.settings | fields, indent=2))
        return
    compared_rows = [other for other in table.measured if other.trial == row.trial or other.is_base]
    console.print(result.reason, "", build_models_table(compared_rows, table.metric), "", sep="\n")
    console.print(*result.summary, *(f"Warning: {warning}" for warning in result.warnings), sep="\n")
    console.print(f"\nWeights: {(directory.root / str(row.weights)).path}")


@add_settings_flags(Limits, ReleaseOptions)
def release(
    folder: Annotated[
        str,
        typer.Argument(metavar="DIR|MODEL", help="A sweep directory, or a .pt file with --base and --data."),
    ],
    out: Annotated[Path, typer.Option(help="The directory to write.")],
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="pt, onnx, openvino, ncnn, litert or engine, which may end in :fp16 or :int8. "
            "By default the target's own. model.pt and model.onnx are always written.",
        ),
    ] = None,
    address: AddressOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Write the pick's files and model card. Each is evaluated, benchmarked and registered in MLflow."""
    from sweeps.console import tables
    from sweeps.console.latency import format_frame_times
    from sweeps.console.registration import format_registration

    format_names = [name for value in formats or () for name in value.split(",")]
    callbacks = {"announce": console.print, "watch": create_epoch_printer()}
    with report_errors(as_json=as_json):
        created_release = slimsweep.release(
            folder, out, formats=format_names, address=address, overwrite=overwrite, **callbacks | settings
        )
    if as_json:
        print(created_release.model_dump_json(indent=2))
        return
    console.print(
        "",
        tables.build_artifacts_table(created_release),
        "",
        *format_frame_times(created_release),
        f"Written to {created_release.files[0].parent}",
        sep="\n",
    )
    console.print(*format_registration(created_release.registration, created_release.metric), sep="\n")


def trust(
    source: Annotated[
        str, typer.Argument(metavar="DIR|FILE", help="A sweep directory, or the sweep.yaml in it.")
    ],
) -> None:
    """Allow a stored sweep to run code on this machine. That covers its commands and trust_model."""
    lines = [f"Trusted {program}" for program in slimsweep.trust(source)]
    console.print("\n".join(lines) or f"{source} runs no program of its own.")


COMMANDS = (demo, check, run, status, report, ui, pick, release, trust)
