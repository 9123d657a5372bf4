"""The command-line interface. Commands import their dependencies lazily, so that `--help` is fast."""

import gc
import importlib.metadata
import sys
from typing import Annotated

import typer

from slimcore.errors import SlimError, format_error
from slimcore.signals import interrupt_on_termination
from slimsweep.cli import stage_commands, sweep_commands

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"slimsweep {importlib.metadata.version('slimsweep')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Prune an Ultralytics YOLO model for an edge device, and select from a measured Pareto front."""


for command in (*sweep_commands.COMMANDS, *stage_commands.COMMANDS):
    app.command()(interrupt_on_termination()(command))


def main() -> None:
    """Run the command line. A `SlimError` or `OSError` is printed as one line, with exit status 1."""
    # Imports, labels and records allocate many long-lived objects, so frequent collection frees little.
    gc.set_threshold(100_000)
    try:
        app(prog_name="slimsweep")
    except (SlimError, OSError) as error:
        sys.exit(f"Error: {format_error(error)}")
