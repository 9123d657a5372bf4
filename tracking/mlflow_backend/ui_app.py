"""An `mlflow.app` plugin that keeps the columns of a sweep's view after Back or a reload.

MLflow applies a shared view once, and afterwards reads the columns from the browser's local storage. This
plugin adds a script to the index page that stores them there. `ui_server` copies this file for the server's
process, so it imports nothing from slimsweep.
"""

import os
from pathlib import Path
from typing import Any

COLUMNS_VARIABLE = "SLIMSWEEP_UI_COLUMNS"
"""The environment variable that holds the column keys, as a JSON array."""

_SCRIPT = r"""<script>
{
  const match = location.hash.match(/^#\/experiments\/(\d+)\/runs.*viewStateShareKey=/);
  if (match) {
    const key = `MLflowLocalStorage-1.1-ExperimentPage-["${match[1]}"]-ReactComponentState`;
    const state = JSON.parse(localStorage.getItem(key) ?? "{}");
    state.selectedColumns = [...new Set([...(state.selectedColumns ?? []), ...COLUMNS])];
    localStorage.setItem(key, JSON.stringify(state));
  }
}
</script>"""


def create_app() -> Any:
    """Return MLflow's own ASGI application, with the script in its index page."""
    from mlflow.server import app
    from mlflow.server.fastapi_app import create_fastapi_app

    script = _SCRIPT.replace("COLUMNS", os.environ[COLUMNS_VARIABLE])
    index_page = Path(str(app.static_folder), "index.html").read_text(encoding="utf-8")
    app.view_functions["serve"] = lambda: index_page.replace("</head>", f"{script}</head>")
    return create_fastapi_app()
