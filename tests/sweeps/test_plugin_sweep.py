"""A sweep on Ray that uses the distribution in tests/plugin_package."""

import json
import os
from pathlib import Path

import pytest

import slimsweep
from tests.conftest import SHORT_BENCHMARK_CLI

pytestmark = pytest.mark.starts_ray

PLUGIN_PACKAGE = Path(__file__).parents[1] / "plugin_package"


def test_plugins_run_on_a_ray_worker_and_the_sweep_opens_without_them(
    trained_checkpoint_path, get_dataset_path, run_cli, tmp_path
):
    sweep_file, output_directory = tmp_path / "sweep.yaml", tmp_path / "sweep"
    settings = {
        "model": str(trained_checkpoint_path),
        "data": str(get_dataset_path("detect")),
        "trials": 1,
        "stop_early": False,
        "search": {"criterion": "filter_l2", "schedule": "quadratic", "sparsity": 0.001, "ratio": 0.3},
        "sparse": {"epochs": 1},
        "prune": {"measure": "flops", "mode": "channels", "levels": "keep"},
        "finetune": {"epochs": 1, "echo": 1},
        "resources": {"parallel": 1},
        "targets": {"local": {"runtime": "reference"}},
    }
    sweep_file.write_text(json.dumps(settings))
    import_path = os.pathsep.join([str(PLUGIN_PACKAGE), *filter(None, [os.getenv("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": import_path}
    run_cli("run", sweep_file, "--out", output_directory, program=SHORT_BENCHMARK_CLI, env=environment)

    # This process does not have the plugin on its import path.
    table = slimsweep.results(output_directory)
    [row] = (row for row in table.rows if not row.is_base)
    assert (row.status, row.settings["criterion"]) == ("complete", "filter_l2")
    assert row.gflops < 0.8 * table.base.gflops
    assert row.latency_ms > 0
    assert slimsweep.pick(output_directory, max_map_drop=1).trial in {"base", row.trial}
    assert "filter_l2" in Path(slimsweep.report(output_directory)).read_text()
