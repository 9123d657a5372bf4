"""Writes `trials.csv`."""

import csv
import io

from tracking.analysis.results_table import ResultsTable
from tracking.storage.sweep_directory import SweepDirectory


def write_csv(directory: SweepDirectory, table: ResultsTable) -> None:
    """Write the rows and references of `table` to `trials.csv` in `directory`."""
    text = io.StringIO()
    writer = csv.DictWriter(text, table.list_columns())
    writer.writeheader()
    for row in (*table.rows, *table.references):
        writer.writerow({name: _escape_formula(cell) for name, cell in row.to_flat_dict().items()})
    directory.csv.write(text.getvalue().encode())


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
