"""Generates docs/settings.md from the settings classes."""

import json
from collections.abc import Iterator

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from slimcore.config.base import Settings
from slimcore.latency.target import Target
from slimcore.plugins import list_choices
from sweeps.config.schema import SweepSettings
from sweeps.config.search_space import DEFAULT_SEARCH, SEARCHABLE_SECTIONS

_INTRODUCTION = """\
# Settings

<!-- Written by `python -m sweeps.config.settings_reference > docs/settings.md`. -->

These are the keys of a sweep file and of `--set KEY=VALUE`. `sparsify`, `prune` and `finetune` take
their stage's settings as flags, such as `--layer-cap 0.9`.

A setting marked † can go under `search`. Those with a default search are searched unless you fix them,
under `search` or under their stage. In a single stage they have the other default.

[Plugins](plugins.md) add choices to `schedule`, `criterion` and `runtime`.
"""


def render_settings_reference() -> str:
    """Return the page as Markdown. Its choices include those of installed plugins."""
    sections = [
        (f"`{name}`", name, type(field.default))
        for name, field in SweepSettings.model_fields.items()
        if isinstance(field.default, Settings)
    ]
    all_sections: list[tuple[str, str, type[Settings]]] = [
        ("Top level", "", SweepSettings),
        *sections,
        ("`targets.NAME`", "", Target),
    ]
    return "\n".join([_INTRODUCTION, *("\n".join(_render_section(*section)) for section in all_sections)])


def _render_section(title: str, key: str, settings_type: type[Settings]) -> Iterator[str]:
    summary = settings_type.__doc__
    if key and SweepSettings.model_fields[key].description:
        summary = SweepSettings.model_fields[key].description
    yield f"## {title}\n\n{summary}\n\n| Setting | Default | Meaning |\n| --- | --- | --- |"
    for name, field in settings_type.model_fields.items():
        if not isinstance(field.default, Settings):
            is_searchable = SEARCHABLE_SECTIONS.get(name) == key
            meaning = f"{field.description}{_format_choices(field)}".replace("|", "\\|")
            marker = " †" if is_searchable else ""
            yield f"| `{name}`{marker} | {_format_default(name, field, is_searchable)} | {meaning} |"
    yield ""


def _format_default(name: str, field: FieldInfo, is_searchable: bool) -> str:
    if field.is_required():
        return "required"
    defaults = [] if field.default is None else [_format_code(field.default)]
    if is_searchable and DEFAULT_SEARCH.get(name, field.default) != field.default:
        defaults.append(f"search: {_format_code(DEFAULT_SEARCH[name])}")
    return "; ".join(defaults)


def _format_choices(field: FieldInfo) -> str:
    choices = list_choices(field)
    if len(choices) < 2:
        return ""
    return f" One of {', '.join(map(_format_code, choices))}."


def _format_code(value: object) -> str:
    return "`" + json.dumps(to_jsonable_python(value)).replace('"', "") + "`"


if __name__ == "__main__":
    print(render_settings_reference(), end="")
