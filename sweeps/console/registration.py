"""Formats a release's registry entry, and compares it with the version that its alias replaced."""

from rich.console import RenderableType

from sweeps.console.tables import build_table
from tracking.registered_version import RegisteredVersion, Registration


def format_registration(registration: Registration, metric: str) -> list[RenderableType]:
    """Return the lines and the table to print. `metric` is the name of the task's metric."""
    name, alias = registration.name, registration.alias
    registered, replaced = registration.registered, registration.replaced
    output: list[RenderableType] = [
        f"Registered as models:/{name}/{registered.version} in {registration.tracking_uri}"
    ]
    if alias is None:
        return output
    if replaced is None:
        return [*output, f"The alias {alias} is new, and refers to version {registered.version}."]
    columns = [_format_version(version, metric) for version in (replaced, registered)]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    output += [
        f"The alias {alias} moved from version {replaced.version} to version {registered.version}.",
        "",
        build_table(
            ["", f"version {replaced.version}", f"version {registered.version}"],
            [row for row in rows if any(row[1:])],
        ),
    ]
    if differences := registered.list_measurement_differences(replaced):
        output.append(
            f"These figures may not be comparable. Different or not recorded: {', '.join(differences)}."
        )
    return output


def _format_version(version: RegisteredVersion, metric: str) -> dict[str, str]:
    """Return the cells by row label. A cell is empty if the version has no such tag."""
    cells = {
        name: version.tags.get(name, "")
        for name in ("sweep", "trial", "input_shape", "target", "score_precision")
    }
    formats = {
        "map50_95": (f"{metric}, val", "{:.4f}"),
        "test_map50_95": (f"{metric}, test", "{:.4f}"),
        "map_drop": ("drop", "{:.4f}"),
        "mean_recall": ("mean recall", "{:.3f}"),
        "conf": ("at conf", "{:g}"),
        "latency_ms": ("ms", "{:.3g}"),
        "speedup": ("speedup", "{:.2f}×"),
        "params": ("parameters", "{:,.0f}"),
    }
    for name, (label, template) in formats.items():
        cells[label] = template.format(version.metrics[name]) if name in version.metrics else ""
    return cells
