"""Flags that are generated from the settings classes, and flags that several commands share."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo
from rich.console import Console

from slimcore.config.base import Settings
from slimcore.image_size import ImageSize, parse_image_size
from slimcore.plugins import list_choices

Command = Callable[..., None]
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _parse_image_size_flag(text: str) -> ImageSize:
    try:
        return parse_image_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


SweepDirectoryArgument = Annotated[str, typer.Argument(metavar="DIR", help="The sweep directory.")]
AddressOption = Annotated[str | None, typer.Option(help="A Ray cluster's HOST:PORT, or auto.")]
TrustModelOption = Annotated[
    bool, typer.Option("--trust-model", help="Allow the checkpoint to execute code when loaded.")
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace a previous output of slimsweep at --out.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ImageSizeOption = Annotated[
    Any,
    typer.Option(
        parser=_parse_image_size_flag,
        metavar="SIDE|HEIGHT,WIDTH",
        help="The input size, such as 320 or 192,320. By default the checkpoint's.",
    ),
]
OutputFileOption = Annotated[Path, typer.Option(help="The .pt file to write.")]


def add_settings_flags(*settings_types: type[Settings]) -> Callable[[Command], Command]:
    """Add a flag to a command for each field of `settings_types`.

    A field with a `metavar` in its `json_schema_extra` is a repeatable flag, whose strings the field's
    validator parses. Any other mapping has no flag.

    The command's `**settings` receives only the flags that the user passed.
    """

    def decorate(command: Command) -> Command:
        fields = {
            name: field
            for settings_type in settings_types
            for name, field in settings_type.model_fields.items()
        }
        fields = {
            name: field
            for name, field in fields.items()
            if get_origin(field.annotation) is not dict or _get_metavar(field)
        }
        explicit_parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]

        def run(**arguments: Any) -> None:
            passed_arguments = {}
            for name, value in arguments.items():
                if name not in fields or value is not None:
                    passed_arguments[name] = _unwrap_enum(value)
            command(**passed_arguments)

        parameters = [
            *explicit_parameters,
            *(_create_parameter(name, field) for name, field in fields.items()),
        ]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _create_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    value_type: Any = field.annotation
    if choices := list_choices(field):
        value_type = _create_choice_enum(name, choices)
    elif get_origin(value_type) is tuple or _get_metavar(field):
        value_type = list[str]
    flags = f"--{name.replace('_', '-')}"
    default_text = ""
    if field.default is True:
        flags += f"/--no-{flags.removeprefix('--')}"
        default_text = "  [default: on]"
    elif field.default not in (None, (), {}) and value_type is not bool:
        default_text = f"  [default: {field.default}]"
    option = typer.Option(flags, metavar=_get_metavar(field), help=f"{field.description}{default_text}")
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _get_metavar(field: FieldInfo) -> str | None:
    extra = field.json_schema_extra
    return str(extra["metavar"]) if isinstance(extra, dict) and "metavar" in extra else None


def _create_choice_enum(name: str, values: tuple[str, ...]) -> Any:
    return StrEnum(name, {f"CHOICE_{index}": value for index, value in enumerate(values)})


def _unwrap_enum(value: Any) -> Any:
    return value.value if isinstance(value, StrEnum) else value
